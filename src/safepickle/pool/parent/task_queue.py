"""`Pool._taskqueue`, which published recipes use for an `istarmap`, and to throttle submissions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from safepickle.pool.parent.engine import Engine
from safepickle.pool.transport.remote_errors import catchable
from safepickle.pool.transport.tasks import Task, name_of

# As multiprocess has it: the job's number, the task's, a function, its arguments and keywords.
StockTask = tuple[int, int, Callable[..., Any], Any, Any]


class TaskQueue:
    """Takes what multiprocess's own methods put on the queue, and tells how much is waiting."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def qsize(self) -> int:
        return self._engine.waiting()

    def empty(self) -> bool:
        return not self.qsize()

    def put(self, batch: tuple[Iterable[StockTask], Callable[[int], None] | None]) -> None:
        """The input may block for ever, so it is read by a thread of its own."""
        threading.Thread(
            target=self._feed, args=batch, name="safepickle-input", daemon=True
        ).start()

    def _feed(self, tasks: Iterable[StockTask], set_length: Callable[[int], None] | None) -> None:
        engine, count = self._engine, 0
        for number, index, func, args, kwargs in tasks:
            result = engine.jobs.get(number)
            if result is None or engine.supervisor.failure is not None:
                return
            engine.supervisor.backlog.wait_for_room()
            engine.call(_Part(result, index, func), func, args, kwargs)
            count = index + 1
        if set_length is not None:
            engine.supervisor.call(set_length, count)


class _Part:
    """One task of a result object of multiprocess's own."""

    is_abandoned = False

    def __init__(self, result: Any, index: int, func: object) -> None:
        self._result, self._index, self._name = result, index, name_of(func)

    def begin(self) -> bool:
        return True

    def settle(self, task: Task, succeeded: bool, value: Any) -> None:
        outcome = value if succeeded else catchable(value, str(task), True)
        self._result._set(self._index, (succeeded, outcome))

    def abort(self, error: BaseException) -> None:
        self._result._set(self._index, (False, error))

    def describe(self, task: Task) -> str:
        return f"the task {self._name}() on chunk {self._index}"
