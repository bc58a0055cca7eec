"""Serialization faults that would leave a client waiting. Each becomes the error of a task."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from safepickle.errors import add_note
from safepickle.hosts.changes import Changes, StandIn

_fetching = contextvars.ContextVar("fetching", default=False)
_TASK_SPEC = "dask._task_spec"
# A tuple's pickle names no class to know it by. These opcodes push a mark, and pop it again.
_TUPLE_TASK = b"U\x09dask-task0"
_NOT_LOADED = (
    "The worker could not load this task. If it lacks a module of yours, "
    "call safepickle.dask.install(client, by_value='local')."
)


class _Undelivered:
    """Stands for a result that did not survive the move from another worker."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _fail, (self.error,)  # nobody else is to take it for the result


def _fail(error: Exception) -> NoReturn:
    raise error


def _failing_task(error: Exception, as_tuple: bool = False) -> Any:
    fail = functools.partial(_fail, error)
    return (fail, (), {}) if as_tuple else sys.modules[_TASK_SPEC].Task(None, fail)


def _is_tuple_task(x: Any) -> bool:
    """Until late 2024 a task was a function, its arguments and its keywords."""
    return type(x) is tuple and len(x) == 3 and callable(x[0]) and type(x[2]) is dict


def patch_messages(core: Any, changes: Changes) -> None:
    """Tasks go to a worker in batches, and a fault in one would end the worker's stream."""
    pickle, deserialize = core.pickle, core.merge_and_deserialize

    def dumps(x: Any, **options: Any) -> Any:
        is_tuple = _is_tuple_task(x)
        try:
            payload = pickle.dumps(x, **options)
            return payload[:2] + _TUPLE_TASK + payload[2:] if is_tuple else payload
        except Exception as error:
            graph_node = getattr(sys.modules.get(_TASK_SPEC), "GraphNode", ())
            if not is_tuple and not isinstance(x, graph_node):
                raise
            add_note(error, "The scheduler could not pass this task on to a worker.")
            return pickle.dumps(_failing_task(error, is_tuple), **options)

    def loads(payload: bytes, **options: Any) -> Any:
        try:
            return pickle.loads(payload, **options)
        except Exception as error:
            is_tuple = payload.startswith(_TUPLE_TASK, 2)
            if not is_tuple and _TASK_SPEC.encode() not in payload[:64]:  # its class comes first
                raise
            add_note(error, _NOT_LOADED)
            return _failing_task(error, is_tuple)

    def merge_and_deserialize(*args: Any, **kwargs: Any) -> Any:
        try:
            return deserialize(*args, **kwargs)
        except Exception as error:
            if not _fetching.get():
                raise
            add_note(error, "An input of this task could not be moved between workers.")
            return _Undelivered(error)

    changes.replace(core, "pickle", StandIn(pickle, dumps=dumps, loads=loads))
    changes.replace(core, "merge_and_deserialize", merge_and_deserialize)


def patch_transfers(worker: Any, changes: Changes) -> None:
    """A worker that cannot fetch a task's input tells nobody, and the task waits for ever."""

    async def gather_dep(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = _fetching.set(True)
        try:
            event = await stock(self, *args, **kwargs)
        finally:
            _fetching.reset(earlier)
        for key, value in getattr(event, "data", {}).items():
            if type(value) is _Undelivered:
                _stand_ins(self)[key] = asyncio.create_task(_drop_when_used(self, key))
        return event

    def send(stock: Callable[..., None], self: Any, message: dict[str, Any]) -> None:
        """The scheduler must not take a stand-in for a replica of the result."""
        if message.get("op") == "add-keys" and _stand_ins(self):
            message = {**message, "keys": [k for k in message["keys"] if k not in _stand_ins(self)]}
        stock(self, message)

    def run(stock: Callable[..., Any], task: Any, data: dict[Any, Any], *args: Any) -> Any:
        error = _delivery_error(data)
        return stock(task if error is None else _failing_task(error), data, *args)

    def pack_data(stock: Callable[..., Any], args: Any, data: Any, **options: Any) -> Any:
        error = _delivery_error(data)
        return stock(args, data, **options) if error is None else _fail(error)

    changes.wrap(worker.Worker, "gather_dep", gather_dep)
    changes.wrap(worker.Worker, "batched_send", send)
    if hasattr(worker, "_run_task_simple"):
        changes.wrap(worker, "_run_task_simple", run)
        changes.wrap(worker, "_run_task_async", run)
    else:  # tasks are tuples, and this puts their inputs into their arguments
        changes.wrap(worker, "pack_data", pack_data)


def _delivery_error(inputs: dict[Any, Any]) -> Exception | None:
    return next((value.error for value in inputs.values() if type(value) is _Undelivered), None)


def _stand_ins(worker: Any) -> dict[object, asyncio.Task[None]]:
    return vars(worker).setdefault("_safepickle_stand_ins", {})  # type: ignore[no-any-return]


async def _drop_when_used(worker: Any, key: object) -> None:
    """Remove a stand-in once the tasks that waited for it have failed. Nobody else would."""
    from distributed.worker_state_machine import PROCESSING, RemoveReplicasEvent

    while True:
        await asyncio.sleep(0.01)
        task = worker.state.tasks.get(key)
        if task is None or not any(other.state in PROCESSING for other in task.dependents):
            break
    worker.handle_stimulus(RemoveReplicasEvent(keys=[key], stimulus_id="safepickle-stand-in"))
    _stand_ins(worker).pop(key, None)
