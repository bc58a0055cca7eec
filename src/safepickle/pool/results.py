"""What the pool's calls return. Each is the job that the supervisor reports to."""

from __future__ import annotations

import math
import queue
import threading
import weakref
from typing import Any, Generic, TypeVar

from safepickle.pool.backends import multiprocess
from safepickle.pool.errors import WaitTimeoutError
from safepickle.pool.log_forwarding import logger
from safepickle.pool.parent.engine import Engine
from safepickle.pool.transport.remote_errors import RemoteError, catchable
from safepickle.pool.transport.tasks import Task, name_of

_stock: Any = multiprocess.pool
T = TypeVar("T")
Outcome = tuple[bool, Any]


def progress_bar(wanted: bool, func: Any, items: Any) -> Any:
    if not wanted:
        return None
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from error
    return tqdm(desc=name_of(func), total=len(items) if hasattr(items, "__len__") else None)


class _Latch:
    """A `threading.Event` that is set once, at a fraction of the cost."""

    __slots__ = ("_gate", "_is_set")

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._gate.release()

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set and self._gate.acquire(
            True, -1 if timeout is None else max(timeout, 0)
        ):
            self._gate.release()
        return self._is_set


class _Job:
    """What the results of all calls share."""

    is_abandoned = may_rest = False
    _bar: Any = None
    _job: int
    _cache: dict[int, Any]
    _pool: Any  # an unfinished job keeps its pool alive

    def _set_up(self, pool: Any, func: Any) -> None:
        self._engine: Engine = pool._engine
        self._name = name_of(func)
        self._pool, self._cache, self._job = pool, pool._cache, next(_stock.job_counter)

    def begin(self) -> bool:
        return self._job in self._cache

    def describe(self, task: Task) -> str:
        last = task.index + task.count - 1
        items = f"item {last}" if task.count == 1 else f"items {task.index} to {last}"
        return f"the task {self._name}() on {items}"

    def _claim(self) -> bool:
        """True for the one caller that is to finish the job."""
        if self._cache.pop(self._job, None) is None:
            return False
        self._show_progress(None)
        return True

    def _show_progress(self, count: int | None) -> None:
        if self._bar is not None:
            try:
                self._bar.close() if count is None else self._bar.update(count)
            except Exception:
                self._bar = None
                logger.exception("the progress bar failed")


class ApplyResult(_Job, _stock.ApplyResult, Generic[T]):  # type: ignore[misc]
    """The outcome of one call."""

    def __init__(self, pool: Any, func: Any, callback: Any, error_callback: Any) -> None:
        self._set_up(pool, func)
        self._event = _Latch()
        self._callback, self._error_callback = callback, error_callback

    def describe(self, task: Task) -> str:
        return f"the task {self._name}()"

    def wait(self, timeout: float | None = None) -> None:
        if self._event.wait(timeout):
            self._engine.logs.catch_up()

    def get(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        if not self._event.is_set():
            raise WaitTimeoutError
        if self._success:
            return self._value  # type: ignore[no-any-return]
        raise self._value

    def settle(self, task: Task, succeeded: bool, value: Any) -> None:
        self._finish(succeeded, value if succeeded else catchable(value, str(task), False))

    def abort(self, error: BaseException) -> None:
        if self._engine.is_terminated and not self._engine.policy.calls_back_on_terminate:
            self._error_callback = None
        self._finish(False, catchable(error, f"pickling {self._name}", False))

    def abandon(self) -> None:
        """The caller has left, so its tasks are dropped, and stopped if they are running."""
        self.is_abandoned = True
        self._finish(False, RuntimeError("the call was interrupted"))

    def _finish(self, succeeded: bool, value: Any) -> None:
        if self._claim():
            self._success, self._value = succeeded, value
            callback = self._callback if succeeded else self._error_callback
            if callback:
                self._engine.call_back(self._announce, callback)
            else:
                self._announce(None)

    def _announce(self, callback: Any) -> None:
        try:
            if callback:
                callback(self._value)
        finally:
            self._event.set()
            self._pool = None


class MapResult(ApplyResult[list[T]], _stock.MapResult):  # type: ignore[misc]
    """Waits for every chunk even after an error, as multiprocess's does."""

    def __init__(
        self, pool: Any, func: Any, callback: Any, error_callback: Any, bar: Any = None
    ) -> None:
        self._bar = bar
        self._chunks: dict[int, list[Any]] = {}
        self._errors: dict[int, BaseException] = {}
        self._settled = self._number_left = 0
        self._total: int | None = None
        super().__init__(pool, func, callback, error_callback)

    describe = _Job.describe

    def may_read(self, count: int) -> bool:
        return self.begin()

    def settle(self, task: Task, succeeded: bool, value: Any) -> None:
        if succeeded:
            self._chunks[task.index] = value
        elif not self._errors:
            self._errors[task.index] = catchable(value, str(task), True)
        self._settled += task.count
        self._number_left -= 1  # private, but the usual way to show a map_async's progress
        self._show_progress(task.count)
        self._finish_if_complete()

    def end_input(self, count: int, error: BaseException | None) -> None:
        if error is not None:
            self._errors[count] = catchable(error, "the input", True)
        self._total = count
        self._finish_if_complete()

    def _finish_if_complete(self) -> None:
        if self._settled == self._total:
            chunks, self._chunks = self._chunks, {}
            if self._errors:
                self._finish(False, self._errors[min(self._errors)])
            else:
                self._finish(True, [v for index in sorted(chunks) for v in chunks[index]])


class IMapJob(_Job):
    """The job behind an `imap`. The caller holds only its iterator, and may drop that."""

    def __init__(
        self, pool: Any, func: Any, is_ordered: bool, is_chunked: bool, window: float, bar: Any
    ) -> None:
        self._set_up(pool, func)
        self._bar = bar
        self._is_ordered, self._is_chunked = is_ordered, is_chunked
        self._window = window
        self._outcomes: queue.SimpleQueue[Outcome | None] = queue.SimpleQueue()  # None ends them
        self._early: dict[int, list[Outcome]] = {}
        self._delivered = self._taken = 0
        self._total: int | None = None
        self._input_error: BaseException | None = None
        self._resume_at = math.inf
        self._resume: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to wake in a finalizer
        self._is_read = True

    def next(self, timeout: float | None) -> Any:
        try:
            outcome = self._outcomes.get(True, timeout and max(timeout, 0))
        except queue.Empty:
            raise WaitTimeoutError from None
        self._engine.logs.catch_up()
        if outcome is None:
            self._outcomes.put(None)
            raise StopIteration
        self._taken += 1
        if self._taken >= self._resume_at:
            self._resume.put(None)
        if outcome[0]:
            return outcome[1]
        raise outcome[1]

    def may_read(self, count: int) -> bool:
        while count - self._taken >= self._window and self.begin():
            resume_at = self._resume_at = count - self._window // 4 * 3
            if self._taken < resume_at and self.begin() and self._window < math.inf:
                self._resume.get()
            self._resume_at = math.inf
        return self.begin()

    def read_to_end(self) -> None:
        """After `close()`, nobody need take the results for the tasks to run."""
        self._window = math.inf
        self._resume.put(None)

    def lose_reader(self) -> None:
        """One that was left early rests until `close`. One never read is run for its effects."""
        self._is_read, self.may_rest = False, bool(self._taken) and self._window < math.inf
        self.read_to_end()

    def settle(self, task: Task, succeeded: bool, value: Any) -> None:
        if not succeeded:
            outcomes = [(False, catchable(value, str(task), True))] * task.count
        elif self._is_chunked:
            outcomes = [(ok, part if ok else self._error(task, part)) for ok, part in value]
        else:
            outcomes = [(True, value)]
        if self._bar is not None:
            self._show_progress(task.count)
        self._accept(task.index, outcomes)
        if self._delivered == self._total:
            self._end(self._input_error)

    def _error(self, task: Task, remote: Any) -> BaseException:
        error = RemoteError(*remote).rebuild(self._engine.policy)
        return catchable(error, str(task), True)

    def _accept(self, index: int, outcomes: list[Outcome]) -> None:
        if self._is_ordered and index != self._delivered:
            self._early[index] = outcomes
            return
        self._deliver(outcomes)
        while self._delivered in self._early:
            self._deliver(self._early.pop(self._delivered))

    def _deliver(self, outcomes: list[Outcome]) -> None:
        self._delivered += len(outcomes)
        for outcome in outcomes if self._is_read else ():
            self._outcomes.put(outcome)

    def end_input(self, count: int, error: BaseException | None) -> None:
        self._total, self._input_error = count, error
        if self._delivered == count:
            self._end(error)

    def abort(self, error: BaseException) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        if self._claim():
            if error is not None:
                self._outcomes.put((False, catchable(error, "the input", True)))
            self._outcomes.put(None)
            self._early = {}
            self._resume.put(None)
            self._pool = None


class IMapIterator(_stock.IMapIterator, Generic[T]):  # type: ignore[misc]
    """Gives one outcome for each item, and carries on after one that has raised."""

    def __init__(self, job: IMapJob) -> None:
        self._source, self._job, self._cache = job, job._job, job._cache
        weakref.finalize(self, job.lose_reader).atexit = False

    def next(self, timeout: float | None = None) -> T:
        return self._source.next(timeout)  # type: ignore[no-any-return]

    __next__ = next

    def __iter__(self) -> IMapIterator[T]:
        return self

    # These are private, but progress bars read them.
    _index = property(lambda self: self._source._delivered)
    _length = property(lambda self: self._source._total)


class IMapUnorderedIterator(IMapIterator[T], _stock.IMapUnorderedIterator):  # type: ignore[misc]
    """Gives the outcomes as they come."""
