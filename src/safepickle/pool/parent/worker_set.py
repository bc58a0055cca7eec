"""A pool's workers: starting them, reading their replies, replacing them and stopping them."""

from __future__ import annotations

import errno
import functools
import logging
import math
import selectors
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from safepickle.errors import raised_by_signal_handler
from safepickle.pool import log_forwarding
from safepickle.pool.errors import BrokenProcessPool, WorkerDiedError, broken, describe_exit
from safepickle.pool.parent.backlog import Backlog
from safepickle.pool.parent.call_thread import CallThread
from safepickle.pool.parent.worker_handle import WorkerHandle
from safepickle.pool.policy import Policy
from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport import channel as kinds
from safepickle.pool.transport.descriptors import private, socket_pair
from safepickle.pool.transport.payloads import Payload
from safepickle.pool.transport.remote_errors import RemoteError
from safepickle.pool.transport.sockets import attempts
from safepickle.pool.transport.tasks import Task

GRACE = 0.5  # seconds between SIGTERM and SIGKILL
_LONGEST_DEATH = 5.0  # even SIGKILL waits for a process that is stuck in the kernel
_DEATH_TICK = 0.001
_SPARE_STARTS = 5  # failed starts in a row that are borne
_KILLS = (-9, -15)  # SIGKILL and SIGTERM
_MOST_LOST_WORKERS = 10

ErrorFactory = Callable[[], BaseException]  # each caller gets an exception of its own


class Owner(Protocol):
    """The part of the supervisor that the workers report to."""

    backlog: Backlog
    logs: CallThread

    def log(self, level: int, text: str, error: BaseException | None = None) -> None: ...

    def wants_workers(self) -> bool: ...

    def on_reply(self, task: Task, kind: int, reply: Payload) -> None: ...

    def fail_all(self, failure: ErrorFactory) -> None: ...


class WorkerSet:
    """A pool's workers. But for `wake` and `processes`, they are for the thread that holds `lock`.

    That is the supervisor, which lets go only while it waits.
    """

    def __init__(self, launcher: Launcher, policy: Policy, owner: Owner) -> None:
        self.active: list[WorkerHandle] = []
        self.leaving: list[WorkerHandle] = []
        self.processes: list[Any] = []
        self._launcher, self._policy, self._owner = launcher, policy, owner
        self._failed_starts = 0.0
        self.kills_at_once = False
        self.lock = threading.Lock()
        self.lock.acquire()
        self._selector = selectors.DefaultSelector()
        if hasattr(self._selector, "fileno"):
            private(self._selector)
        self._woken, self._waker = socket_pair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def wake(self) -> None:
        try:
            self._waker.send(b".")
        except OSError as error:  # it is full of wake-ups, or the pool has ended
            if raised_by_signal_handler(error):
                raise

    def exchange(self, timeout: float) -> None:
        """Wait for the workers, read and write what can be, and reap those that ended."""
        if self.leaving and not all(worker.is_connected for worker in self.leaving):
            timeout = _DEATH_TICK
        self.lock.release()
        try:
            ready = self._selector.select(timeout)
        finally:
            self.lock.acquire()
        for key, events in ready:
            if key.data is None:
                self._woken.recv(4096)
            elif key.fileobj is key.data.sockets.lifeline:
                self._drain(key.data)
            elif key.data.is_connected:
                if events & selectors.EVENT_WRITE:
                    self.flush(key.data)
                if events & selectors.EVENT_READ:
                    self._read(key.data)
        if self.leaving:
            self._reap()

    def flush(self, worker: WorkerHandle) -> None:
        if not worker.is_connected:
            return
        try:
            is_writing = not worker.sockets.flush()
        except ConnectionError:  # reading finds its last replies, and then its end
            is_writing = False
        if is_writing != worker.is_writing:
            worker.is_writing = is_writing
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_writing else 0)
            self._selector.modify(worker.sockets.channel.socket, events, worker)

    def _read(self, worker: WorkerHandle) -> bool:
        """False if there was nothing to read."""
        try:
            frames = worker.sockets.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            self._disconnect(worker)
            return False
        now = time.monotonic()
        for kind, serial, meta, payload in frames:
            if kind == kinds.LOG:
                self._owner.logs.put(log_forwarding.receive, payload.data)
            elif kind == kinds.READY:
                worker.is_ready, self._failed_starts = True, 0
            elif kind == kinds.NOT_READY:
                self._on_initializer_error(worker, RemoteError(*payload.load()))
            elif worker.tasks:  # not if it was evicted
                task = worker.complete(serial, int.from_bytes(meta, "little"), now)
                self._owner.on_reply(task, kind, payload)
        if not worker.tasks_left and worker in self.active:
            self.stop_worker(worker, self._policy.exit_grace)
            self._refill()
        return True

    def poll(self) -> None:
        """Find the workers whose death did not end their lifeline, as a descendant holds it."""
        for worker in [worker for worker in self.active if worker.process.exitcode is not None]:
            self._drain(worker)

    def _drain(self, worker: WorkerHandle) -> None:
        """Read the last replies of a worker that has ended."""
        worker.sockets.end_replies()
        for _ in attempts():
            while worker.is_connected and self._read(worker):
                pass
            if not worker.is_connected:
                return
        self._disconnect(worker)

    def start_worker(self) -> None:
        policy = self._policy
        worker = WorkerHandle(
            self._launcher, policy.task_limit, policy.times_tasks, not policy.is_executor
        )
        self.active.append(worker)
        self.processes[:] = [worker.process for worker in self.active]
        for sock in (worker.sockets.channel.socket, worker.sockets.lifeline):
            self._selector.register(sock, selectors.EVENT_READ, worker)
        self.flush(worker)

    def start_all(self) -> None:
        for count in range(self._policy.workers):
            try:
                self.start_worker()
            except OSError as error:
                if error.errno != errno.EMFILE or not count:
                    raise
                text = f"the limit on open files leaves room for only {count} of the pool's workers"
                self._owner.log(logging.WARNING, text)
                return

    def _refill(self) -> None:
        if self._owner.wants_workers():
            try:
                self.start_worker()
            except Exception as error:
                self._after_failed_start(functools.partial(broken, "cannot start a worker", error))

    def _on_initializer_error(self, worker: WorkerHandle, remote: RemoteError) -> None:
        def failure() -> BaseException:
            cause = remote.rebuild(self._policy)
            return broken("a worker's initializer failed", cause)

        if worker in self.active:
            self.stop_worker(worker, GRACE)
            self._after_failed_start(failure)

    def _after_failed_start(self, failure: ErrorFactory, weight: float = 1) -> None:
        """Try again a few times, and then go on with the workers that did start."""
        self._failed_starts += weight
        is_executor = self._policy.is_executor
        may_retry = self._failed_starts <= _SPARE_STARTS and not (is_executor and weight == 1)
        if may_retry and self._owner.wants_workers():
            self._refill()
        elif is_executor or not self.active:
            self._owner.fail_all(failure)
        elif any(worker.is_ready for worker in self.active):
            self.processes[:] = [worker.process for worker in self.active]
            self._owner.log(logging.ERROR, "a worker cannot start, and is not replaced", failure())

    def stop_worker(self, worker: WorkerHandle, grace: float) -> None:
        worker.was_stopped = True
        worker.sockets.channel.put(kinds.STOP)
        self.flush(worker)
        self._mark_leaving(worker, grace)

    def _mark_leaving(self, worker: WorkerHandle, grace: float) -> None:
        self.active.remove(worker)
        self.leaving.append(worker)
        worker.kill_at = time.monotonic() + grace

    def kill_task(self, worker: WorkerHandle) -> bool:
        """End a worker because of its first task. False if it may have begun another."""
        first = worker.tasks[0]
        unstarted = worker.withdraw()
        if any(task is not first for task in worker.tasks):
            self._owner.backlog.put_back(unstarted)
            return False
        self._owner.backlog.put_back([task for task in unstarted if task is not first])
        worker.tasks.clear()
        worker.process.terminate()
        self.stop_worker(worker, GRACE)
        self._refill()
        return True

    def _disconnect(self, worker: WorkerHandle) -> None:
        if worker.is_connected:
            worker.is_connected = False
            self._selector.unregister(worker.sockets.channel.socket)
            self._selector.unregister(worker.sockets.lifeline)
        if worker in self.active:
            self._mark_leaving(worker, GRACE)
            self._rescue_tasks(worker)
            if worker.is_ready:
                self._refill()

    def _rescue_tasks(self, worker: WorkerHandle) -> None:
        unstarted = worker.withdraw()
        if unstarted and not worker.tasks:
            unstarted[-1].lost_workers += 1
            # Merely receiving this task may be what kills its workers.
            if unstarted[-1].lost_workers > _MOST_LOST_WORKERS:
                worker.tasks.append(unstarted.pop())
        self._owner.backlog.put_back(unstarted)

    def _reap(self) -> None:
        now = time.monotonic()
        for worker in list(self.leaving):
            if worker.has_ended():
                self._drain(worker)
                self._on_exit(worker)
            elif now >= worker.kill_at:
                worker.kill_at = math.inf
                worker.process.kill()

    def _on_exit(self, worker: WorkerHandle) -> None:
        pid, exitcode = worker.process.pid, worker.process.exitcode
        self.leaving.remove(worker)
        worker.close()
        fate = f"worker {pid} {describe_exit(exitcode)}"
        for task in worker.tasks:
            task.job.settle(task, False, WorkerDiedError(f"{fate} during {task}", exitcode))
        if not worker.is_ready and not worker.was_stopped:
            message = f"{fate} as it started, in an import or the initializer"
            self._after_failed_start(
                functools.partial(BrokenProcessPool, message), self._failure_weight(exitcode)
            )

    def _failure_weight(self, exitcode: int | None) -> float:
        """A kill comes from outside, though an initializer may have run out of memory."""
        if exitcode not in _KILLS:
            return 1
        return 0.5 if self._launcher.has_initializer else 0.05

    def stop_all(self) -> None:
        """An idle worker is asked, so that it flushes its output and its queues."""
        for worker in list(self.active):
            if self.kills_at_once:
                worker.process.kill()
            elif worker.tasks or not worker.is_ready:
                worker.withdraw()
                worker.process.terminate()
            self.stop_worker(worker, GRACE)
        deadline = time.monotonic() + GRACE
        for worker in self.leaving:
            worker.was_stopped, worker.kill_at = True, min(worker.kill_at, deadline)
            worker.tasks.clear()
        try:
            while self.leaving and time.monotonic() < deadline + _LONGEST_DEATH:
                self.exchange(GRACE / 25)
        finally:
            for worker in self.leaving:
                worker.close()
            self._selector.close()
            self._woken.close()
            self._waker.close()
            self._launcher.close()
