"""dask's `processes` scheduler, and everything that distributed pickles."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from safepickle.errors import add_note
from safepickle.hosts import dask_headers
from safepickle.hosts.changes import Changes, StandIn
from safepickle.hosts.cloudpickle import stock_dumps
from safepickle.pickler import DEFAULT_PROTOCOL, dump_chunks
from safepickle.pool.copies import dump_or_leave, warn_of_copies
from safepickle.reducers.calls import Reduction
from safepickle.reducers.session import ByValue, Plan, Session

# What `install` was given. dask's pickler is the process's, so this is too.
by_value: ByValue = None
# dask's serializers for these do what pickle does, and are only faster at the top of a message.
_PICKLED_AS_THEY_ARE = frozenset(
    {"builtins", "array", "dask", "distributed", "numpy", "pandas", "pyarrow", "scipy", "torch"}
)


class _DaskSession(Session):
    """As in dask, an object that pickle refuses goes through its `dask_serialize` function."""

    def plan(self, cls: type) -> Plan | None:
        plan = super().plan(cls)
        if str(cls.__module__).partition(".")[0] not in _PICKLED_AS_THEY_ARE:
            serializers = _serializers(cls)
            if serializers is not None and self.registry.lookup(cls) is None:
                plan = self.plans[cls] = functools.partial(_reduce_custom, plan, *serializers)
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
    plan: Plan | None, serialize: Any, deserialize: Any, obj: Any, session: Session
) -> Reduction:
    try:
        pickle.dumps(obj, 5, buffer_callback=lambda buffer: None)
    except Exception:
        return deserialize, serialize(obj)
    return NotImplemented if plan is None else plan(obj, session)


def dumps(obj: Any, protocol: int | None = None, *, buffer_callback: Any = None) -> bytes:
    """Buffers are handed over only once the dump has succeeded, and all go out of band."""
    protocol = protocol or DEFAULT_PROTOCOL
    session = _DaskSession(protocol, by_value=by_value)
    buffers: list[pickle.PickleBuffer] = []
    collect = buffers.append if buffer_callback is not None and protocol >= 5 else None
    payload = b"".join(dump_chunks(obj, session, collect))
    warn_of_copies(obj, session)
    for buffer in buffers:
        buffer_callback(buffer)
    return payload


def _dumps_or_stock(stock: Callable[..., bytes], x: Any, **options: Any) -> bytes:
    return dump_or_leave(lambda: dumps(x, **options), lambda: stock(x, **options))


def _patch_pickle(module: Any, changes: Changes) -> None:
    changes.redirect(module.dumps, _dumps_or_stock)
    changes.on_undo(lambda: globals().update(by_value=None))


def _fail(error: BaseException) -> NoReturn:
    raise error


def _failing_task(error: Exception, note: str) -> Any:
    from dask._task_spec import Task

    add_note(error, note)
    return Task(None, functools.partial(_fail, error))


def _patch_messages(core: Any, changes: Changes) -> None:
    """The scheduler sends tasks in batches, and a fault in one would end the worker's stream with
    the client still waiting. Such a task is replaced with one that raises the fault."""
    from dask._task_spec import GraphNode

    stock = core.pickle

    def dumps(x: Any, **options: Any) -> Any:
        try:
            return stock.dumps(x, **options)
        except Exception as error:
            if not isinstance(x, GraphNode):
                raise
            task = _failing_task(error, "The scheduler could not pass this task on to a worker.")
            return stock.dumps(task, **options)

    def loads(payload: bytes, **options: Any) -> Any:
        try:
            return stock.loads(payload, **options)
        except Exception as error:
            if GraphNode.__module__.encode() not in payload[:64]:  # its class is named first
                raise
            return _failing_task(
                error,
                "The worker could not load this task. If it lacks a module of yours, "
                "call safepickle.dask.install(client, by_value='local').",
            )

    changes.replace(core, "pickle", StandIn(stock, dumps=dumps, loads=loads))


def _patch_shuffle(module: Any, changes: Changes) -> None:
    changes.replace(module, "pickle", StandIn(pickle, dumps=dumps))


def _patch_processes(module: Any, changes: Changes) -> None:
    """The setting `func_dumps` would do, but dask sends its settings to workers as JSON."""
    changes.replace(module, "_dumps", _dumps_for_processes)


def _dumps_for_processes(obj: Any) -> bytes:
    return dump_or_leave(lambda: dumps(obj), lambda: stock_dumps(obj))


SEAMS = {
    "dask.multiprocessing": _patch_processes,
    "distributed.protocol.pickle": _patch_pickle,
    "distributed.protocol.core": _patch_messages,
    "distributed.protocol.serialize": dask_headers.patch_serialize,
    "distributed.shuffle._core": _patch_shuffle,
    "distributed.shuffle._pickle": _patch_shuffle,
    "distributed.client": functools.partial(dask_headers.patch_log_event, "Client"),
    "distributed.nanny": functools.partial(dask_headers.patch_log_event, "Nanny"),
    "distributed.worker": functools.partial(dask_headers.patch_log_event, "Worker"),
}
