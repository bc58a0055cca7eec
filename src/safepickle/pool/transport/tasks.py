"""What the engine hands to the supervisor."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Any, NamedTuple, Protocol

from safepickle.errors import printable
from safepickle.pool.transport.payloads import Payload

# What a task's payload holds, and what is done with it.
CALL = 0  # a function, arguments and keywords
ONE = 1  # an item for the job's function
MAP = 2  # a list of items; the first exception ends the task
STARMAP = 3  # the same, and each item is a tuple of arguments
EACH = 4  # a list of items, each with its own outcome

_next_serial = itertools.count(1).__next__


class SharedPayload:
    """A payload that a worker gets once, and is told to forget when the parent has dropped it."""

    __slots__ = ("_dropped", "payload", "serial")

    def __init__(self, dropped: collections.deque[int], payload: Payload) -> None:
        self._dropped = dropped
        self.payload = payload
        self.serial = _next_serial()

    def __del__(self) -> None:
        self._dropped.append(self.serial)


class TaskHeader(NamedTuple):
    """What a worker must know before a task. Most tasks of a job have the same one."""

    meta: bytes
    shared: tuple[SharedPayload, ...]
    keep: object = None  # what must stay alive until the result is loaded


class Job(Protocol):
    """One call of the API, which may be many tasks."""

    is_abandoned: bool

    def begin(self) -> bool:
        """Called as each task is sent. False if it is no longer wanted."""

    def settle(self, task: Task, succeeded: bool, value: Any) -> None:
        """Called once for each task, in the supervisor's thread."""

    def abort(self, error: BaseException) -> None:
        """End the job at once, from any thread."""

    def describe(self, task: Task) -> str: ...


class Task:
    """One call, or one chunk of a map."""

    __slots__ = (
        *("count", "header", "index", "job", "keep", "lost_workers"),
        *("payload", "sent_at", "serial"),
    )

    header: TaskHeader
    payload: Payload
    keep: Any  # what must stay alive until the worker has loaded the payload
    sent_at: float
    serial: int  # what its worker calls it

    def __init__(self, job: Job, index: int = 0, count: int = 1) -> None:
        self.job = job
        self.index = index  # of its first item
        self.count = count
        self.lost_workers = 0  # workers that died while it was next in line

    def __str__(self) -> str:
        return printable(self.job.describe(self))


def name_of(func: Any) -> str:
    while type(func) is functools.partial:
        func = func.func
    name = getattr(func, "__qualname__", None) if callable(func) else None
    return name if type(name) is str else type(func).__qualname__
