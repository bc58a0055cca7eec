"""What the pool and the executor share: jobs go in, and are packed at the workers' pace."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from safepickle.errors import raised_by_signal_handler
from safepickle.pool import signals
from safepickle.pool.parent.call_thread import CallThread, PoolThread
from safepickle.pool.parent.encoder import JobEncoder
from safepickle.pool.parent.host_encoder import HostJobEncoder
from safepickle.pool.parent.supervisor import Supervisor
from safepickle.pool.policy import Policy
from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport.tasks import CALL, Job, Task

Encoder = JobEncoder | HostJobEncoder
_LONGEST_STOP = 2.0  # the supervisor may be stuck in the user's code, in a load
_LAST_CALLS = 0.5
_SLOW_TO_PICKLE = 1 << 14


class Stream(Job, Protocol):
    """A job of many items."""

    may_rest: bool  # nobody wants its outcomes, and its input can wait until the pool is closed

    def may_read(self, count: int) -> bool:
        """Wait until more than `count` items are wanted. False if the job is over."""

    def end_input(self, count: int, error: BaseException | None) -> None: ...


class Engine:
    """A pool's threads, and the way of a job from its caller to the supervisor."""

    def __init__(self, launcher: Launcher, policy: Policy) -> None:
        self.policy = policy
        self.pool_encoder, self.way = launcher.pool_encoder, launcher.way
        # Users' callbacks may be slow, or wait for other tasks, so the supervisor runs none.
        self.callbacks = CallThread("safepickle-callbacks")
        self._feeder = CallThread("safepickle-feeder")
        self._pid = os.getpid()
        self.is_terminated = False
        self._resting: list[tuple[Any, Iterator[Any], int]] | None = []  # None once they are woken
        self._resting_lock = threading.Lock()
        self.supervisor = Supervisor(launcher, policy, self._close_threads)
        self.jobs, self.logs = self.supervisor.jobs, self.supervisor.logs
        self._threads = [self.supervisor.thread, self._feeder.thread, self.callbacks.thread]
        try:
            for thread in (self.logs.thread, *reversed(self._threads)):
                thread.start()
        except RuntimeError:  # no more threads are allowed
            self.supervisor.shut_down()
            raise

    def _close_threads(self) -> None:
        self.wake_resting()
        self._feeder.close()
        self.callbacks.close()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a pool works only in the process that made it; make another here")

    def enter(self, key: int, job: Job, start: Callable[..., None], *arguments: Any) -> None:
        """List a job and start it. Ctrl-C in between must not leave one that `join` waits for."""
        try:
            self.jobs[key] = job
            start(job, *arguments)
        except BaseException as error:
            job.abort(error)
            raise

    def admit(self, job: Job) -> bool:
        """Call it once `job` is in `jobs`: the supervisor may have taken its last look before."""
        failure = self.supervisor.failure
        if failure is not None:
            job.abort(failure())
        return failure is None

    def call(self, job: Job, func: Any, args: Any, kwargs: Any) -> None:
        task, encoder = Task(job), self.pool_encoder.for_job(CALL, func)
        if self._is_clear() or self.attempt(task, encoder.look_ahead):
            self.submit_in_turn(task, encoder.pack_call, args, kwargs)

    def submit_in_turn(self, task: Task, pack: Callable[..., None], *arguments: Any) -> None:
        """Packed at once, unless that would add to a large backlog or pass an earlier job."""
        if not self.admit(task.job):
            return
        if self._is_clear():
            self.submit(task, pack, *arguments)
        else:
            self._feeder.put(self._submit_later, task, pack, *arguments)

    def waiting(self) -> int:
        """How many tasks, or unread inputs, no worker has yet."""
        return len(self._feeder.unfinished) + len(self.supervisor.backlog.tasks)

    def _is_clear(self) -> bool:
        return not self._feeder.unfinished and self.supervisor.backlog.has_room()

    def _submit_later(self, task: Task, pack: Callable[..., None], *arguments: Any) -> None:
        self.supervisor.backlog.wait_for_room()
        if self.supervisor.failure is None:
            self.submit(task, pack, *arguments)

    def submit(self, task: Task, pack: Callable[..., None], *arguments: Any) -> None:
        if self.attempt(task, pack, task, *arguments):
            self.supervisor.submit(task)

    def attempt(self, task: Task, step: Callable[..., None], *arguments: Any) -> bool:
        """An error in a step towards a task is that task's outcome."""
        try:
            step(*arguments)
        except BaseException as error:
            self.supervisor.call(task.job.settle, task, False, error)
            if _interrupts_caller(error):
                raise
            return False
        return True

    def stream(
        self, job: Stream, mode: int, func: Any, items: Iterable[Any], size: int, is_lazy: bool
    ) -> None:
        """A lazy input may block for ever, so it is read by a thread of its own."""
        if not self.admit(job):
            return
        encoder = self.pool_encoder.for_job(mode, func)
        try:
            encoder.pack_function()
            feed = functools.partial(self._feed, job, encoder, items, size)
            if is_lazy:
                with signals.deferred():  # an exception in `start` can become a RuntimeError
                    PoolThread("safepickle-input", feed).start()
            else:
                self._feeder.put(feed)
        except BaseException as error:
            job.abort(error)
            if _interrupts_caller(error):
                raise

    def _feed(self, job: Stream, encoder: Encoder, items: Iterable[Any], size: int) -> None:
        supervisor = self.supervisor
        count, failure = 0, None
        try:
            source = iter(items)
        except BaseException as error:
            source, failure = iter(()), error
        while failure is None and job.may_read(count):
            if job.may_rest and self._put_to_rest(encoder.func, source, size):
                break
            if not supervisor.backlog.has_room():
                supervisor.backlog.wait_for_room()
            chunk: list[Any] = []
            try:
                chunk += itertools.islice(source, size)  # keeps those read before an error
            except BaseException as error:
                failure = error
                if not self.policy.keeps_items_before_input_error:
                    break
            if chunk:
                self._feed_chunk(Task(job, count, len(chunk)), encoder, chunk)
                count += len(chunk)
            if len(chunk) < size:
                break
        supervisor.call(job.end_input, count, failure)

    def _put_to_rest(self, func: Any, source: Iterator[Any], size: int) -> bool:
        with self._resting_lock:
            if self._resting is not None:
                self._resting.append((func, source, size))
            return self._resting is not None

    def wake_resting(self) -> list[tuple[Any, Iterator[Any], int]]:
        """The function, the unread input and the chunk size of each `imap` that was left early."""
        with self._resting_lock:
            resting, self._resting = self._resting, None
        return resting or []

    def _feed_chunk(self, task: Task, encoder: Encoder, chunk: list[Any]) -> None:
        if self.attempt(task, encoder.pack_items, task, chunk):
            if task.payload.size > _SLOW_TO_PICKLE:
                self.supervisor.send_at_once(task)
            else:
                self.supervisor.submit(task)

    def close(self) -> None:
        self.supervisor.is_closed = True
        self.supervisor.workers.wake()

    def stop(self, error: type[Exception] = RuntimeError) -> None:
        """Have the supervisor end everything. It is safe to call this again after Ctrl-C."""
        if os.getpid() == self._pid:
            self.is_terminated = True
            message = "the pool was terminated before this task had finished"
            self.supervisor.stop(functools.partial(error, message))

    def terminate(self) -> None:
        if os.getpid() != self._pid:
            return
        self.stop()
        supervisor = self.supervisor
        self._join([supervisor.thread], _LONGEST_STOP)
        if supervisor.thread.is_alive() and supervisor.thread is not threading.current_thread():
            for process in supervisor.workers.processes:
                process.kill()
            supervisor.abort_jobs()
        self._join(self._threads[1:], _LAST_CALLS)
        self._finish_logs()

    def join(self) -> None:
        """The feeder is done unless the pool was stopped, and may then be stuck in an input."""
        self.check_process()
        patience = _LONGEST_STOP if self.is_terminated else None
        self._join([self.supervisor.thread, self.callbacks.thread], patience)
        self._join([self._feeder.thread], _LAST_CALLS)
        self._finish_logs()

    def _finish_logs(self) -> None:
        self.logs.catch_up(_LONGEST_STOP)
        if not self.logs.unfinished:
            self._join([self.logs.thread], _LAST_CALLS)

    def call_back(self, callback: Callable[..., object], *arguments: object) -> None:
        """Run the user's code, after the log records that came before its task's outcome."""
        if self.logs.unfinished:
            self.callbacks.put(self.logs.catch_up)
        self.callbacks.put(callback, *arguments)

    def _join(self, threads: list[PoolThread], timeout: float | None) -> None:
        current = threading.current_thread()
        if current is not self.supervisor.thread:
            for thread in threads:
                if thread is not current:
                    thread.join(timeout)


def _interrupts_caller(error: BaseException) -> bool:
    """Whether an error is the program's own, such as an exit on a signal, and not just a task's."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and (
        isinstance(error, KeyboardInterrupt) or raised_by_signal_handler(error)
    )
