"""The pool that `patch()` puts in the place of multiprocess's."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from safepickle.hosts import multiprocess_messages as messages
from safepickle.hosts.children import family, receiving, submissions
from safepickle.pool.api import Callback, Pool, T
from safepickle.pool.parent.task_queue import TaskQueue
from safepickle.pool.policy import Policy
from safepickle.pool.results import ApplyResult


class _Pickling:
    """The pool's messages are those of a patched multiprocess."""

    loads = staticmethod(messages.loads)
    end_task = staticmethod(receiving.end_task)

    def receiver(self, method: str, initializer: object) -> family.Receiver:
        return family.Receiver(messages.HOST.library, method, initializer)

    def dump_task(self, obj: object, receiver: Any, job: object, is_start: bool = False) -> bytes:
        receiver = receiver.before_initializer() if is_start else receiver
        return messages.dumps(obj, route=family.Route([receiver], True, is_start, job))

    def dump_result(self, obj: object) -> bytes:
        return messages.dumps(obj)

    def initialize(self, initializer: Callable[..., object] | None, args: Iterable[Any]) -> None:
        receiving.initialize(messages.HOST.library, initializer, *args)


class HostPool(Pool):
    """Ends every task as `Pool` does, and otherwise behaves as multiprocess's own."""

    _policy = Policy(
        host=_Pickling(),
        default_workers=getattr(os, "process_cpu_count", os.cpu_count),
        forwards_logs=False,
        leaves_ctrl_c_to_parent=False,
        tunes_libraries=False,
        workers_are_daemons=True,
        read_ahead=math.inf,
        keeps_items_before_input_error=False,
        keeps_cause=False,
        calls_back_on_terminate=False,
        exit_grace=math.inf,
    )

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult[T]:
        # Otherwise the engine packs it at once.
        if self._engine.waiting() and (
            call := submissions.packed_call(messages.HOST, self._route(), func, args, kwds)
        ):
            func, args, kwds = cast(Any, call), (), {}
        return super().apply_async(func, args, kwds, callback, error_callback)

    def map_async(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._start_map(super().map_async, func, args, kwargs)

    def starmap_async(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        return self._start_map(super().starmap_async, func, args, kwargs)

    def _start_map(self, start: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        return submissions.run_map(
            messages.HOST, self._route(), lambda sent: start(sent, *args, **kwargs), func
        )

    def _route(self) -> family.Route:
        return family.Route([cast(Any, self._engine.pool_encoder).receiver], is_task=True)

    @property
    def _taskqueue(self) -> TaskQueue:
        return TaskQueue(self._engine)
