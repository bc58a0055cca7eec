"""The `concurrent.futures` API, on the pool's engine."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple, ParamSpec, TypeVar

from safepickle.imports import public
from safepickle.pool import signals
from safepickle.pool.backends import futures_process
from safepickle.pool.errors import BrokenProcessPool
from safepickle.pool.parent.engine import Encoder, Engine
from safepickle.pool.policy import Policy
from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport.tasks import STARMAP, Task, name_of
from safepickle.pool.worker.native_threads import core_count

T = TypeVar("T")
P = ParamSpec("P")
_POLICY = Policy(traceback_class=futures_process._RemoteTraceback, is_executor=True)
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class _FutureJob:
    """The job behind one future."""

    is_abandoned = False

    def __init__(self, engine: Engine, func: Any) -> None:
        self.future: Future[Any] = Future()
        self._engine = engine
        self._name = name_of(func)
        self._lock = threading.Lock()
        self._is_wanted: bool | None = None

    def begin(self) -> bool:
        with self._lock:  # a future is to be asked only once
            if self._is_wanted is None:
                self._is_wanted = self.future.set_running_or_notify_cancel()
        if not self._is_wanted:
            self._engine.jobs.pop(id(self), None)
        return self._is_wanted

    def settle(self, task: Task | None, succeeded: bool, value: Any) -> None:
        if self.begin() and self._engine.jobs.pop(id(self), None) is not None:
            finish = self.future.set_result if succeeded else self.future.set_exception
            self._engine.call_back(finish, value)

    def abort(self, error: BaseException) -> None:
        self.settle(None, False, error)

    def describe(self, task: Task) -> str:
        return f"the task {self._name}()"


class _Mapped(NamedTuple):
    """What `map` submits in its function's place, so that the chunks share one pickle of it."""

    func: Any
    encoder: Encoder
    counter: Iterator[int]


@public
class ProcessPoolExecutor(Executor):
    """As `concurrent.futures.ProcessPoolExecutor`, but a worker's death fails only its own task.

    `mp_context`, `stall_warning`, `task_timeout` and `sync_globals` are as for `Pool`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        stall_warning: float | None = None,
        task_timeout: float | None = None,
        sync_globals: bool = True,
    ) -> None:
        self._max_workers = core_count() if max_workers is None else operator.index(max_workers)
        if self._max_workers < 1:
            raise ValueError("max_workers must be greater than 0")
        if max_tasks_per_child is not None and operator.index(max_tasks_per_child) < 1:
            raise ValueError("max_tasks_per_child must be >= 1")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        policy = _POLICY._replace(syncs_data=sync_globals).with_limits(
            self._max_workers,
            max_tasks_per_child,
            stall_warning=stall_warning,
            task_timeout=task_timeout,
        )
        launcher = Launcher(policy, initializer, initargs, mp_context, _process)
        self._mp_context = launcher.context
        engine = None
        try:
            with signals.deferred():
                engine = self._engine = Engine(launcher, policy)
                _engines.add(engine)
                weakref.finalize(self, engine.close)  # what was submitted still runs
        except BaseException:
            if engine is not None:
                engine.terminate()
            launcher.end_server()
            raise

    def __repr__(self) -> str:
        way = f", {self._engine.way}" if hasattr(self, "_engine") else ""
        return f"{super().__repr__()[:-1]}{way}>"

    @property
    def _processes(self) -> dict[int, Any]:
        """Private in the standard library too, but the usual way to find the workers."""
        return {process.pid: process for process in self._engine.supervisor.workers.processes}

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        engine, target = self._engine, fn  # type: Engine, Any
        self._check_running()
        if type(target) is _Mapped:
            job = _FutureJob(engine, target.func)
            task, pack = Task(job, next(target.counter)), target.encoder.pack_items
            engine.enter(id(job), job, lambda _: engine.submit_in_turn(task, pack, *args))
        else:
            job = _FutureJob(engine, fn)
            engine.enter(id(job), job, engine.call, fn, args, kwargs)
        return job.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """`options` are those that this Python's `Executor.map` has added, such as `buffersize`."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        self._check_running()
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        encoder = self._engine.pool_encoder.for_job(STARMAP, fn)
        mapped: Any = _Mapped(fn, encoder, itertools.count(0, chunksize))
        return _flattened(super().map(mapped, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._engine.close()
        if cancel_futures:
            self._cancel_futures()
        if wait:
            self._engine.join()

    def terminate_workers(self) -> None:
        """Stop at once. Futures that wait are cancelled, and those that run raise."""
        self.shutdown(wait=False, cancel_futures=True)
        self._engine.stop(BrokenProcessPool)
        self._engine.terminate()

    def kill_workers(self) -> None:
        """As `terminate_workers`, but with SIGKILL, so that no handler of a task runs."""
        self._engine.supervisor.workers.kills_at_once = True
        self.terminate_workers()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.terminate_workers()
        self.shutdown()

    def _cancel_futures(self) -> None:
        """Cancel the futures that wait. The first in line count as started, ready or not."""
        for job in list(self._engine.jobs.values())[self._max_workers :]:
            if isinstance(job, _FutureJob) and job.future.cancel():
                job.begin()

    def _check_running(self) -> None:
        supervisor = self._engine.supervisor
        self._engine.check_process()
        if supervisor.is_closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if supervisor.failure is not None:
            raise supervisor.failure()


def _process(context: Any, **options: Any) -> Any:
    return context.Process(**options)


def _flattened(chunks: Iterator[list[Any]]) -> Iterator[Any]:
    """Keeps no reference to what it has given."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


def _finish_at_exit() -> None:
    """As the standard executor does, unless the program is ending by Ctrl-C."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for engine in list(_engines):
        engine.close()
        if was_interrupted and not hasattr(sys, "ps1"):
            engine.terminate()
        engine.join()


# Before `atexit`, by when the interpreter lets no worker be replaced.
with contextlib.suppress(RuntimeError):  # the main thread has ended, and this one waits itself
    vars(threading)["_register_atexit"](_finish_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_engines.clear)
