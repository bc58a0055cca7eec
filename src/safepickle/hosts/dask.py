"""dask's `processes` scheduler, and everything that distributed pickles."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from safepickle.dumping.context import ByValue
from safepickle.dumping.copy_warning import warn_of_copies
from safepickle.dumping.driver import DEFAULT_PROTOCOL, dump_chunks
from safepickle.dumping.like_host import dump_or_leave
from safepickle.hosts import dask_errors, dask_headers, dask_tokens
from safepickle.hosts.changes import Changes, StandIn, optional
from safepickle.hosts.cloudpickle import stock_dumps
from safepickle.hosts.takeover import host_context
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context, leave_to_pickle
from safepickle.registry import default_registry
from safepickle.script.class_rules import LikeCloudpickle

# What `install` was given. dask's pickler is the process's, so this is too.
by_value: ByValue = None
# dask's serializers for these do what pickle does, and are only faster at the top of a message.
_PICKLED_AS_THEY_ARE = frozenset(
    {"builtins", "array", "dask", "distributed", "numpy", "pandas", "pyarrow", "scipy", "torch"}
)


def _with_serializers(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """As in dask, an object that pickle refuses goes through its `dask_serialize` function."""
    if str(cls.__module__).partition(".")[0] not in _PICKLED_AS_THEY_ARE:
        serializers = _serializers(cls)
        if serializers is not None and default_registry.lookup(cls) is None:
            return functools.partial(_reduce_custom, inner or leave_to_pickle, *serializers)
    return inner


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
    inner: BuiltinReducer, serialize: Any, deserialize: Any, obj: Any, context: Context
) -> Reduction:
    try:
        pickle.dumps(obj, 5, buffer_callback=lambda buffer: None)
    except Exception:
        return deserialize, serialize(obj)
    return inner(obj, context)


def dumps(obj: Any, protocol: int | None = None, *, buffer_callback: Any = None) -> bytes:
    """Buffers are handed over only once the dump has succeeded, and all go out of band."""
    protocol = protocol or DEFAULT_PROTOCOL
    context = host_context(
        protocol, LikeCloudpickle(), stock_dumps, _with_serializers, by_value=by_value
    )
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


def _patch_shuffle(module: Any, changes: Changes) -> None:
    changes.replace(module, "pickle", StandIn(pickle, dumps=dumps))


def _patch_processes(module: Any, changes: Changes) -> None:
    """The setting `func_dumps` would do, but dask sends its settings to workers as JSON."""
    changes.replace(module, "_dumps", _dumps_for_processes)


def _dumps_for_processes(obj: Any, **options: Any) -> bytes:
    return dump_or_leave(lambda: dumps(obj, **options), lambda: stock_dumps(obj, **options))


SEAMS = {
    "distributed.protocol.pickle": _patch_pickle,
    "dask.multiprocessing": optional(_patch_processes),
    "dask.tokenize": optional(dask_tokens.patch_normalize, dask_tokens.patch_expressions),
    "dask_expr._util": optional(dask_tokens.patch_expressions),  # a package of its own until 2025
    "distributed.protocol.core": optional(dask_errors.patch_messages),
    "distributed.protocol.serialize": optional(dask_headers.patch_serialize),
    "distributed.shuffle._core": optional(_patch_shuffle),
    "distributed.shuffle._pickle": optional(_patch_shuffle),
    "distributed.client": optional(functools.partial(dask_headers.patch_log_event, "Client")),
    "distributed.nanny": optional(functools.partial(dask_headers.patch_log_event, "Nanny")),
    "distributed.worker": optional(
        functools.partial(dask_headers.patch_log_event, "Worker"), dask_errors.patch_transfers
    ),
}
