"""The errors of a pool."""

from __future__ import annotations

import signal
import traceback
from typing import TYPE_CHECKING

from safepickle.errors import UnpicklableError
from safepickle.imports import public
from safepickle.pool.backends import futures_process, multiprocess, multiprocessing

if TYPE_CHECKING:
    from concurrent.futures.process import BrokenProcessPool as BrokenProcessPool
else:
    BrokenProcessPool = futures_process.BrokenProcessPool


@public
class WorkerDiedError(BrokenProcessPool):
    """A worker ended during this task. The pool has replaced it, and takes more work.

    `exitcode` is as for a `Process`: negative for a signal, and None where it is unknown.
    """

    def __init__(self, message: str = "", exitcode: int | None = None) -> None:
        super().__init__(message)
        self.exitcode = exitcode


@public
class TaskTimeoutError(TimeoutError):
    """A task ran for longer than `task_timeout`. The message has its worker's stacks."""


class UnpicklableResultError(UnpicklableError, multiprocess.pool.MaybeEncodingError):  # type: ignore[misc]
    """The refusal of a result, which code written for multiprocess catches by the second name."""

    def __init__(self, refusal: UnpicklableError) -> None:
        self.args = refusal.args
        self.culprits = refusal.culprits
        self.root = refusal.root
        self.exc, self.value = repr(refusal), "the result"

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[UnpicklableError]]:
        return type(self), (UnpicklableError(str(self), self.culprits, self.root),)


class WaitTimeoutError(multiprocess.TimeoutError, multiprocessing.TimeoutError):  # type: ignore[misc]
    """A wait ran out of time. Code written for either library catches it."""


def summary(error: BaseException) -> str:
    """An error's type and message, even if its `__str__` raises."""
    return "".join(traceback.format_exception_only(error)).strip()


def broken(what: str, cause: BaseException) -> BrokenProcessPool:
    error = BrokenProcessPool(f"{what}: {summary(cause)}")
    error.__cause__ = cause
    return error


def describe_exit(exitcode: int | None) -> str:
    if exitcode is None:
        return "ended for an unknown reason"
    if exitcode >= 0:
        return f"exited with status {exitcode}"
    name = next((s.name for s in signal.Signals if s == -exitcode), f"signal {-exitcode}")
    hint = " (often a lack of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
