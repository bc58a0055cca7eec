"""The one thread that assigns tasks to the workers, takes their replies and watches the clock.

Callers' threads only append to its queues and wake it, so Ctrl-C cannot leave it half changed.
"""

from __future__ import annotations

import collections
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from safepickle.errors import add_note
from safepickle.pool.errors import TaskTimeoutError, broken
from safepickle.pool.log_forwarding import logger
from safepickle.pool.parent.backlog import Backlog
from safepickle.pool.parent.call_thread import CallThread, PoolThread
from safepickle.pool.parent.worker_handle import WorkerHandle
from safepickle.pool.parent.worker_set import GRACE, ErrorFactory, WorkerSet
from safepickle.pool.policy import Policy
from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport import channel as kinds
from safepickle.pool.transport.payloads import Payload
from safepickle.pool.transport.remote_errors import RemoteError
from safepickle.pool.transport.tasks import Job, Task

_IDLE_TICK, _BUSY_TICK = 0.25, 0.02
_PAUSE, _LONG_QUEUE = 0.0003, 32
_LONGEST_WAIT = 0.02  # behind another task, before it is offered to the other workers


class Supervisor:
    """Owns the workers and the tasks that wait for them."""

    def __init__(self, launcher: Launcher, policy: Policy, on_end: Callable[[], None]) -> None:
        self.jobs: dict[int, Job] = {}
        self.backlog = Backlog()
        self.logs = CallThread("safepickle-logs")  # a user's handler may be slow, or stuck
        self.is_closed = False
        self.failure: ErrorFactory | None = None  # once set, no more tasks run
        self.thread = PoolThread("safepickle-pool", self._run, lambda: not self.jobs)
        self.workers = WorkerSet(launcher, policy, self)
        self._policy, self._on_end = policy, on_end
        self._dropped = launcher.pool_encoder.dropped
        self._commands: collections.deque[Callable[[], None]] = collections.deque()
        self._wants_waking = True
        self._next_check = self._next_poll = 0.0
        try:
            self.workers.start_all()
        except BaseException:
            self.shut_down()
            raise

    def submit(self, task: Task) -> None:
        self.backlog.add(task)
        if self._wants_waking:
            self._wants_waking = False
            self.workers.wake()

    def send_at_once(self, task: Task) -> None:
        """For a feeder that pickles on and on, and would keep the GIL from the supervisor."""
        if not self.workers.lock.acquire(timeout=_BUSY_TICK):
            self.submit(task)
            return
        try:
            self.backlog.add(task)
            self._dispatch()
        except Exception as error:
            self._fail(error)
        finally:
            self.workers.lock.release()

    def call(self, command: Callable[..., None], *arguments: Any) -> None:
        """Have the supervisor's thread make a call."""
        self._commands.append(functools.partial(command, *arguments))
        self.workers.wake()

    def log(self, level: int, text: str, error: BaseException | None = None) -> None:
        self.logs.put(functools.partial(logger.log, level, "%s", text, exc_info=error))

    def stop(self, failure: ErrorFactory) -> None:
        self.failure = self.failure or failure
        self.workers.wake()

    def wants_workers(self) -> bool:
        return self.failure is None and (bool(self.jobs) or not self.is_closed)

    def fail_all(self, failure: ErrorFactory) -> None:
        if self.failure is None and not self.jobs:  # no caller is waiting to be told
            self.log(logging.ERROR, "the pool's workers cannot start", failure())
        self.stop(failure)

    def on_reply(self, task: Task, kind: int, reply: Payload) -> None:
        try:
            value = reply.load()
            if kind == kinds.ERROR:
                value = RemoteError(*value).rebuild(self._policy)
        except BaseException as error:
            add_note(error, f"raised in loading the result of {task}")
            task.job.settle(task, False, error)
        else:
            task.job.settle(task, kind == kinds.VALUE, value)

    def _run(self) -> None:
        try:
            while self.failure is None and (self.workers.active or self.workers.leaving):
                self._step()
        except BaseException as error:
            self._fail(error)
        finally:
            self.shut_down()

    def _fail(self, error: BaseException) -> None:
        self.stop(functools.partial(broken, "the pool's supervisor failed", error))
        self.log(logging.ERROR, "the pool's supervisor failed", error)

    def _step(self) -> None:
        workers = self.workers
        self._dispatch()
        if self._all_have_long_queues():  # waking for each reply costs more than its task did
            time.sleep(_PAUSE)
        now = time.monotonic()  # before the read, so that a task that has replied is never overdue
        workers.exchange(_BUSY_TICK if self.jobs or workers.leaving else _IDLE_TICK)
        while self._commands:
            self._commands.popleft()()
        if self._dropped:
            self._forget_dropped()
        if now >= self._next_check:
            self._check(now)
        if self.is_closed and not self.jobs:
            for worker in [m for m in workers.active if m.is_ready and not m.tasks]:
                workers.stop_worker(worker, self._policy.exit_grace)

    def _all_have_long_queues(self) -> bool:
        for worker in self.workers.active:
            if len(worker.tasks) < _LONG_QUEUE:
                return False
        return bool(self.workers.active)

    def _dispatch(self) -> None:
        """Assign tasks in turn, to idle workers first."""
        self._wants_waking = True
        waiting = self.backlog.tasks
        if not waiting:
            return
        now = time.monotonic()
        takers = sorted(self.workers.active, key=_load)
        assigned = takers = [
            worker for worker in takers if worker.is_ready and self._assign_next(worker, now)
        ]
        while waiting and takers:
            takers = [worker for worker in takers if self._assign_next(worker, now)]
        if waiting and all(worker.tasks for worker in self.workers.active):
            self._wants_waking = False  # every worker is busy, and its reply wakes this thread
        for worker in assigned:
            self.workers.flush(worker)
        self.backlog.announce_room()

    def _assign_next(self, worker: WorkerHandle, now: float) -> bool:
        waiting = self.backlog.tasks
        while waiting and worker.takes(waiting[0]):
            task = self.backlog.take()
            if task.job.begin():
                worker.assign(task, now)
                return True
        return False

    def _forget_dropped(self) -> None:
        serials = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for worker in self.workers.active:
            worker.forget(serials)
            self.workers.flush(worker)

    def _check(self, now: float) -> None:
        self._next_check = now + _BUSY_TICK / 2
        if now >= self._next_poll:
            self._next_poll = now + _IDLE_TICK
            self.workers.poll()
        for worker in list(self.workers.active):
            if len(worker.tasks) > 1 and now - worker.tasks[1].sent_at > _LONGEST_WAIT:
                self.backlog.put_back(worker.withdraw())
            if worker.tasks:
                self._check_duration(worker, worker.tasks[0], now - worker.busy_since)

    def _check_duration(self, worker: WorkerHandle, task: Task, seconds: float) -> None:
        warning, timeout = self._policy.stall_warning, self._policy.task_timeout
        pid = worker.process.pid
        if warning is not None and seconds >= warning and not worker.has_stalled:
            worker.has_stalled = True
            message = f"{task} has run for {seconds:.1f} s in worker {pid}\n{worker.stacks()}"
            self.log(logging.WARNING, message)
        if timeout is not None and seconds >= timeout:
            message = f"{task} ran for over {timeout:g} s in worker {pid}\n{worker.stacks()}"
            if self.workers.kill_task(worker):
                task.job.settle(task, False, TaskTimeoutError(message))
        elif task.job.is_abandoned and seconds >= GRACE:  # a short one may finish, and spare it
            self.workers.kill_task(worker)

    def abort_jobs(self) -> None:
        assert self.failure is not None
        for job in list(self.jobs.values()):
            if hasattr(job, "abort"):
                job.abort(self.failure())
            else:
                _abort_stock_result(job, self.failure())

    def shut_down(self) -> None:
        self.failure = self.failure or functools.partial(RuntimeError, "the pool has ended")
        try:
            self.backlog.close()
            self.workers.stop_all()
        finally:
            self.abort_jobs()
            self._commands.clear()
            self._on_end()
            self.logs.close()


def _abort_stock_result(result: Any, error: BaseException) -> None:
    """End a result object of multiprocess's own, which a recipe has put into the pool."""
    index = getattr(result, "_index", 0)
    result._set(index, (False, error))
    if hasattr(result, "_set_length") and result._job in result._cache:
        result._set_length(result._index)


def _load(worker: WorkerHandle) -> int:
    return len(worker.tasks)
