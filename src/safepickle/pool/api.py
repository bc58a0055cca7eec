"""`Pool`, with the methods of multiprocess's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from safepickle.imports import public
from safepickle.pool import signals
from safepickle.pool.backends import LIBRARIES, multiprocess
from safepickle.pool.parent.engine import Engine
from safepickle.pool.policy import Policy
from safepickle.pool.results import (
    ApplyResult,
    IMapIterator,
    IMapJob,
    IMapUnorderedIterator,
    MapResult,
    progress_bar,
)
from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport import tasks

if TYPE_CHECKING:  # multiprocess has no types, and a base without them would allow any misspelling
    from multiprocessing.pool import Pool as _StockPool
else:
    _StockPool = multiprocess.pool.Pool

_stock: Any = multiprocess.pool
T = TypeVar("T")
Item = TypeVar("Item")
P = TypeVar("P", bound="Pool")
Callback = Callable[[Any], object] | None


@public
class Pool(_StockPool):
    """A `multiprocess.pool.Pool` in which every task ends in a result or an exception.

    `context` is a context of multiprocess or multiprocessing, or a start method's name. Without
    one, workers are forked from the script if that is safe, and otherwise start clean. A task that
    has run for `stall_warning` seconds has its worker's stacks logged, and one that has run for
    `task_timeout` seconds fails with them.
    With `sync_globals=False`, a global is sent again only when its name is bound anew.
    """

    _state = _stock.INIT
    _policy = Policy()

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        stall_warning: float | None = None,
        task_timeout: float | None = None,
        sync_globals: bool = True,
    ) -> None:
        self._pool: list[Any] = []
        self._finalizers: list[Any] = []
        processes = (self._policy.default_workers() or 1) if processes is None else processes
        self._processes = operator.index(processes)
        if self._processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        policy = self._policy._replace(syncs_data=sync_globals).with_limits(
            self._processes,
            maxtasksperchild,
            stall_warning=stall_warning,
            task_timeout=task_timeout,
        )
        launcher = Launcher(policy, initializer, initargs, context, self.Process)
        self._ctx, self._maxtasksperchild = launcher.context, maxtasksperchild
        self._initializer, self._initargs = initializer, initargs
        try:
            with signals.deferred():
                self._start(Engine(launcher, policy))
        except BaseException:
            self.terminate()
            launcher.end_server()
            raise

    def _start(self, engine: Engine) -> None:
        self._engine, self._cache = engine, engine.jobs
        self._pool = engine.supervisor.workers.processes
        # At exit either library would otherwise end its children, and wait for their replacements.
        self._finalizers = [
            library.util.Finalize(self, engine.terminate, exitpriority=15) for library in LIBRARIES
        ]
        self._state = _stock.RUN

    def __repr__(self) -> str:
        is_ours = self._policy.host is None
        plain: str = super().__repr__()
        return f"{plain[:-1]}, {self._engine.way}>" if is_ours and self._finalizers else plain

    def apply(
        self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> T:
        return _wait(self.apply_async(func, args, kwds))

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult[T]:
        self._check_running()
        result: ApplyResult[T] = ApplyResult(self, func, callback, error_callback)
        self._engine.enter(result._job, result, self._engine.call, func, args, kwds or {})
        return result

    def map(
        self,
        func: Callable[[Item], T],
        iterable: Iterable[Item],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[T]:
        return _wait(self._map(tasks.MAP, func, iterable, chunksize, None, None, progress))

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[T]:
        return _wait(self._map(tasks.STARMAP, func, iterable, chunksize, None, None, progress))

    def map_async(
        self,
        func: Callable[[Item], T],
        iterable: Iterable[Item],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        progress: bool = False,
    ) -> MapResult[T]:
        return self._map(tasks.MAP, func, iterable, chunksize, callback, error_callback, progress)

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        progress: bool = False,
    ) -> MapResult[T]:
        mode = tasks.STARMAP
        return self._map(mode, func, iterable, chunksize, callback, error_callback, progress)

    def imap(  # type: ignore[override]
        self,
        func: Callable[[Item], T],
        iterable: Iterable[Item],
        chunksize: int = 1,
        *,
        progress: bool = False,
    ) -> IMapIterator[T]:
        return self._imap(IMapIterator, func, iterable, chunksize, progress)

    def imap_unordered(  # type: ignore[override]
        self,
        func: Callable[[Item], T],
        iterable: Iterable[Item],
        chunksize: int = 1,
        *,
        progress: bool = False,
    ) -> IMapIterator[T]:
        return self._imap(IMapUnorderedIterator, func, iterable, chunksize, progress)

    def __enter__(self: P) -> P:
        self._check_running()
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def close(self) -> None:
        if self._state == _stock.RUN:
            for func, items, size in self._engine.wake_resting():
                self.imap_unordered(func, items, size)
            self._state = _stock.CLOSE
            for job in list(self._cache.values()):
                if isinstance(job, IMapJob):
                    job.read_to_end()
            self._engine.close()

    def terminate(self) -> None:
        self._state = _stock.TERMINATE
        if any(finalize.still_active() for finalize in self._finalizers):
            self._engine.terminate()  # first, so that they are still there after Ctrl-C
            for finalize in self._finalizers:
                finalize.cancel()

    def join(self) -> None:
        if self._state == _stock.RUN:
            raise ValueError("Pool is still running")
        self._engine.join()

    def _check_running(self) -> None:
        _stock.Pool._check_running(self)
        self._engine.check_process()

    def _repopulate_pool(self) -> None:
        """The supervisor replaces a worker as soon as it has gone."""

    def _map(
        self,
        mode: int,
        func: Callable[..., T],
        iterable: Iterable[Any],
        chunksize: int | None,
        callback: Callback,
        error_callback: Callback,
        progress: bool,
    ) -> MapResult[T]:
        self._check_running()
        items: Any = iterable if isinstance(iterable, Sized) else list(iterable)
        if not len(items):
            result: MapResult[T] = MapResult(self, func, None, None)
            self._engine.enter(result._job, result, MapResult.end_input, 0, None)
            return result
        if chunksize is None:
            chunksize = math.ceil(len(items) / (4 * self._processes))
        size = _checked_chunksize(chunksize)
        bar = progress_bar(progress, func, items)
        result = MapResult(self, func, callback, error_callback, bar)
        result._chunksize, result._number_left = size, math.ceil(len(items) / size)
        self._engine.enter(result._job, result, self._engine.stream, mode, func, items, size, False)
        return result

    def _imap(
        self,
        kind: type[IMapIterator[T]],
        func: Callable[..., T],
        items: Any,
        chunksize: int,
        progress: bool,
    ) -> IMapIterator[T]:
        self._check_running()
        size = _checked_chunksize(chunksize)
        window = max(self._policy.read_ahead, 4 * size * self._processes)
        bar = progress_bar(progress, func, items)
        job = IMapJob(self, func, kind is IMapIterator, size > 1, window, bar)
        result = kind(job)
        mode = tasks.EACH if size > 1 else tasks.ONE
        self._engine.enter(job._job, job, self._engine.stream, mode, func, items, size, True)
        return result


def _wait(result: ApplyResult[T]) -> T:
    try:
        result.wait()
    except KeyboardInterrupt:
        result.abandon()
        raise
    return result.get()


def _checked_chunksize(chunksize: int) -> int:
    if chunksize < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")
    return operator.index(chunksize)
