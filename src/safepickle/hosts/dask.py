"""dask's `processes` scheduler, and everything that distributed pickles."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from safepickle.dumping.context import ByValue, DumpContext
from safepickle.dumping.driver import DEFAULT_PROTOCOL, dump_chunks
from safepickle.hosts import dask_errors, dask_headers, dask_tokens
from safepickle.hosts.changes import Changes, StandIn
from safepickle.hosts.cloudpickle import stock_dumps
from safepickle.pool.copies import dump_or_leave, warn_of_copies
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer

# What `install` was given. dask's pickler is the process's, so this is too.
by_value: ByValue = None
# dask's serializers for these do what pickle does, and are only faster at the top of a message.
_PICKLED_AS_THEY_ARE = frozenset(
    {"builtins", "array", "dask", "distributed", "numpy", "pandas", "pyarrow", "scipy", "torch"}
)


class _DaskSession(DumpContext):
    """As in dask, an object that pickle refuses goes through its `dask_serialize` function."""

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        plan = super().reducer_for(cls)
        if str(cls.__module__).partition(".")[0] not in _PICKLED_AS_THEY_ARE:
            serializers = _serializers(cls)
            if serializers is not None and self.registry.lookup(cls) is None:
                plan = self.reducers[cls] = functools.partial(_reduce_custom, plan, *serializers)
        return plan


def _serializers(cls: type) -> tuple[Any, Any] | None:
    protocol = sys.modules.get("distributed.protocol")
    try:
        return protocol and (  # type: ignore[return-value]
            protocol.dask_serialize.dispatch(cls),
            protocol.dask_deserialize.dispatch(cls),
        )
    except TypeError:  # it has none
        return None


def _reduce_custom(
    plan: BuiltinReducer | None, serialize: Any, deserialize: Any, obj: Any, context: DumpContext
) -> Reduction:
    try:
        pickle.dumps(obj, 5, buffer_callback=lambda buffer: None)
    except Exception:
        return deserialize, serialize(obj)
    return NotImplemented if plan is None else plan(obj, context)


def dumps(obj: Any, protocol: int | None = None, *, buffer_callback: Any = None) -> bytes:
    """Buffers are handed over only once the dump has succeeded, and all go out of band."""
    protocol = protocol or DEFAULT_PROTOCOL
    context = _DaskSession(protocol, by_value=by_value, wrappers=[lambda _, inner: inner])
    buffers: list[pickle.PickleBuffer] = []
    collect = buffers.append if buffer_callback is not None and protocol >= 5 else None
    payload = b"".join(dump_chunks(obj, context, collect))
    warn_of_copies(obj, context)
    for buffer in buffers:
        buffer_callback(buffer)
    return payload


def _dumps_or_stock(stock: Callable[..., bytes], x: Any, **options: Any) -> bytes:
    if type(x) in ATOMS or (type(x) is type and x in ATOMS):  # a task's result, and its type
        return pickle.dumps(x, options.get("protocol") or DEFAULT_PROTOCOL)
    return dump_or_leave(lambda: dumps(x, **options), lambda: stock(x, **options))


def _patch_pickle(module: Any, changes: Changes) -> None:
    changes.redirect(module.dumps, _dumps_or_stock)
    changes.on_undo(lambda: globals().update(by_value=None))


def _patch_worker(worker: Any, changes: Changes) -> None:
    dask_headers.patch_log_event("Worker", worker, changes)
    dask_errors.patch_transfers(worker, changes)


def _patch_shuffle(module: Any, changes: Changes) -> None:
    changes.replace(module, "pickle", StandIn(pickle, dumps=dumps))


def _patch_processes(module: Any, changes: Changes) -> None:
    """The setting `func_dumps` would do, but dask sends its settings to workers as JSON."""
    changes.replace(module, "_dumps", _dumps_for_processes)


def _dumps_for_processes(obj: Any) -> bytes:
    return dump_or_leave(lambda: dumps(obj), lambda: stock_dumps(obj))


SEAMS = {
    "dask.multiprocessing": _patch_processes,
    "dask.tokenize": dask_tokens.patch_tokenize,
    "distributed.protocol.pickle": _patch_pickle,
    "distributed.protocol.core": dask_errors.patch_messages,
    "distributed.protocol.serialize": dask_headers.patch_serialize,
    "distributed.shuffle._core": _patch_shuffle,
    "distributed.shuffle._pickle": _patch_shuffle,
    "distributed.client": functools.partial(dask_headers.patch_log_event, "Client"),
    "distributed.nanny": functools.partial(dask_headers.patch_log_event, "Nanny"),
    "distributed.worker": _patch_worker,
}
