"""A pool's workers: starting them, hearing from them, replacing them and seeing them off."""

from __future__ import annotations

import contextlib
import functools
import math
import selectors
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, Protocol

from safepickle.pool import channel as kinds
from safepickle.pool import logs
from safepickle.pool.backlog import Backlog
from safepickle.pool.descriptors import make_room, socket_pair
from safepickle.pool.errors import WorkerDiedError, broken, describe_exit
from safepickle.pool.faults import Fault
from safepickle.pool.launcher import Launcher
from safepickle.pool.member import Member
from safepickle.pool.parcels import Parcel
from safepickle.pool.tasks import Task

GRACE = 0.5  # seconds between SIGTERM and SIGKILL
_LONGEST_DEATH = 5.0  # even SIGKILL waits for a process that is stuck in the kernel
_DEATH_TICK = 0.001
_SPARE_STARTS = 5  # failed starts in a row that are borne
_KILLS = (-9, -15)  # SIGKILL and SIGTERM
_MOST_STRANDINGS = 10
_DESCRIPTORS_PER_WORKER = 8

Failure = Callable[[], BaseException]  # each caller gets an exception of its own


class Policy(NamedTuple):
    workers: int
    task_limit: int | None
    stall_warning: float | None
    task_timeout: float | None
    traceback_class: Callable[..., BaseException]
    exit_grace: float  # for threads that a worker's tasks left running
    # A future can be cancelled until it is sent, and one failed start breaks an executor.
    is_executor: bool = False


class Employer(Protocol):
    backlog: Backlog

    def wants_workers(self) -> bool: ...

    def hear(self, task: Task, kind: int, reply: Parcel) -> None: ...

    def break_down(self, failure: Failure) -> None: ...


class Crew:
    """But for `wake` and `processes`, it is for the thread that holds `baton`.

    That is the supervisor, which lets go only while it waits.
    """

    def __init__(self, launcher: Launcher, policy: Policy, employer: Employer) -> None:
        self.members: list[Member] = []
        self.leaving: list[Member] = []
        self.processes: list[Any] = []
        self._launcher, self._policy, self._employer = launcher, policy, employer
        self._failed_starts = 0.0
        self.baton = threading.Lock()
        self.baton.acquire()
        make_room(policy.workers * _DESCRIPTORS_PER_WORKER)
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket_pair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # it is full of wake-ups, or the pool has ended
            self._waker.send(b".")

    def exchange(self, timeout: float) -> None:
        """Wait for the workers, read and write what can be, and bury those that have ended."""
        if self.leaving and not all(member.is_connected for member in self.leaving):
            timeout = _DEATH_TICK
        self.baton.release()
        try:
            ready = self._selector.select(timeout)
        finally:
            self.baton.acquire()
        for key, events in ready:
            if key.data is None:
                self._woken.recv(4096)
                continue
            if events & selectors.EVENT_WRITE:
                self.flush(key.data)
            if events & selectors.EVENT_READ:
                self._read(key.data)
        if self.leaving:
            self._see_off()

    def flush(self, member: Member) -> None:
        if not member.is_connected:
            return
        try:
            is_writing = not member.link.flush()
        except ConnectionError:  # reading finds its last replies, and then its end
            is_writing = False
        if is_writing != member.is_writing:
            member.is_writing = is_writing
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_writing else 0)
            self._selector.modify(member.link.channel.socket, events, member)

    def _read(self, member: Member) -> bool:
        """False if there was nothing to read."""
        try:
            frames = member.link.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            self._disconnect(member)
            return False
        now = time.monotonic()
        for kind, number, _, parcel in frames:
            if kind == kinds.LOG:
                logs.receive(parcel.data)
            elif kind == kinds.READY:
                member.is_ready, self._failed_starts = True, 0
            elif kind == kinds.NOT_READY:
                self._hear_of_initializer(member, Fault(*parcel.load()))
            elif member.tasks:  # not if it was evicted
                self._employer.hear(member.complete(number, now), kind, parcel)
        if not member.tasks_left and member in self.members:
            self.dismiss(member, self._policy.exit_grace)
            self._refill()
        return True

    def poll(self) -> None:
        """Find the workers whose death did not end their channel, as a descendant holds it."""
        for member in [member for member in self.members if member.process.exitcode is not None]:
            self._drain(member)

    def _drain(self, member: Member) -> None:
        while member.is_connected and self._read(member):
            pass
        self._disconnect(member)

    def hire(self) -> None:
        policy = self._policy
        has_stacks = policy.stall_warning is not None or policy.task_timeout is not None
        member = Member(self._launcher, policy.task_limit, has_stacks, not policy.is_executor)
        self.members.append(member)
        self.processes[:] = [member.process for member in self.members]
        self._selector.register(member.link.channel.socket, selectors.EVENT_READ, member)
        self.flush(member)

    def _refill(self) -> None:
        if self._employer.wants_workers():
            try:
                self.hire()
            except Exception as error:
                self._after_failed_start(functools.partial(broken, "cannot start a worker", error))

    def _hear_of_initializer(self, member: Member, fault: Fault) -> None:
        def failure() -> BaseException:
            cause = fault.rebuild(self._policy.traceback_class)
            return broken("a worker's initializer failed", cause)

        if member in self.members:
            self.dismiss(member, GRACE)
            self._after_failed_start(failure)

    def _after_failed_start(self, failure: Failure, blame: float = 1) -> None:
        """Try again a few times, and then go on with the workers that did start."""
        self._failed_starts += blame
        is_executor = self._policy.is_executor
        may_retry = self._failed_starts <= _SPARE_STARTS and not (is_executor and blame == 1)
        if may_retry and self._employer.wants_workers():
            self._refill()
        elif is_executor or not self.members:
            self._employer.break_down(failure)
        elif any(member.is_ready for member in self.members):
            self.processes[:] = [member.process for member in self.members]
            logs.logger.error("a worker cannot start, and is not replaced", exc_info=failure())

    def dismiss(self, member: Member, grace: float) -> None:
        member.is_dismissed = True
        member.link.channel.put(kinds.STOP)
        self.flush(member)
        self._strike_off(member, grace)

    def _strike_off(self, member: Member, grace: float) -> None:
        self.members.remove(member)
        self.leaving.append(member)
        member.kill_at = time.monotonic() + grace

    def evict(self, member: Member) -> bool:
        """End a worker because of its first task. False if it has just finished that one."""
        first = member.tasks[0]
        unstarted = member.withdraw()
        self._employer.backlog.put_back([task for task in unstarted if task is not first])
        if len(member.tasks) > 1:
            return False
        member.tasks.clear()
        member.process.terminate()
        self.dismiss(member, GRACE)
        self._refill()
        return True

    def _disconnect(self, member: Member) -> None:
        if member.is_connected:
            member.is_connected = False
            self._selector.unregister(member.link.channel.socket)
        if member in self.members:
            self._strike_off(member, GRACE)
            self._rescue_tasks(member)
            if member.is_ready:
                self._refill()

    def _rescue_tasks(self, member: Member) -> None:
        unstarted = member.withdraw()
        if unstarted and not member.tasks:
            unstarted[-1].strandings += 1
            if unstarted[-1].strandings > _MOST_STRANDINGS:  # receiving it may be what kills them
                member.tasks.append(unstarted.pop())
        self._employer.backlog.put_back(unstarted)

    def _see_off(self) -> None:
        now = time.monotonic()
        for member in list(self.leaving):
            if member.has_ended():
                self._drain(member)
                self._bury(member)
            elif now >= member.kill_at:
                member.kill_at = math.inf
                member.process.kill()

    def _bury(self, member: Member) -> None:
        pid, exitcode = member.process.pid, member.process.exitcode
        self.leaving.remove(member)
        member.close()
        fate = f"worker {pid} {describe_exit(exitcode)}"
        for task in member.tasks:
            task.job.settle(task, False, WorkerDiedError(f"{fate} during {task}", exitcode))
        if not member.is_ready and not member.is_dismissed:
            message = f"{fate} as it started, in an import or the initializer"
            self._after_failed_start(
                functools.partial(BrokenProcessPool, message), self._blame(exitcode)
            )

    def _blame(self, exitcode: int | None) -> float:
        """A kill comes from outside, though an initializer may have run out of memory."""
        if exitcode not in _KILLS:
            return 1
        return 0.5 if self._launcher.has_initializer else 0.05

    def disband(self) -> None:
        """An idle worker is asked, so that it flushes its output and its queues."""
        for member in list(self.members):
            if member.tasks or not member.is_ready:
                member.withdraw()
                member.process.terminate()
            self.dismiss(member, GRACE)
        deadline = time.monotonic() + GRACE
        for member in self.leaving:
            member.is_dismissed, member.kill_at = True, min(member.kill_at, deadline)
            member.tasks.clear()
        try:
            while self.leaving and time.monotonic() < deadline + _LONGEST_DEATH:
                self.exchange(GRACE / 25)
        finally:
            for member in self.leaving:
                member.close()
            self._selector.close()
            self._woken.close()
            self._waker.close()
            self._launcher.close()
