"""The one thread that deals tasks to the workers, takes their replies and watches the clock.

Callers' threads only append to its queues and wake it, so Ctrl-C cannot leave it half changed.
"""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from safepickle.errors import add_note
from safepickle.pool import channel as kinds
from safepickle.pool.backlog import Backlog
from safepickle.pool.crew import GRACE, Crew, Failure, Policy
from safepickle.pool.errors import TaskTimeoutError, broken
from safepickle.pool.faults import Fault
from safepickle.pool.launcher import Launcher
from safepickle.pool.logs import logger
from safepickle.pool.member import Member
from safepickle.pool.parcels import Parcel
from safepickle.pool.tasks import Job, Task

_IDLE_TICK, _BUSY_TICK = 0.25, 0.02
_NAP, _WELL_STOCKED = 0.0003, 32
_LONGEST_WAIT = 0.02  # behind another task, before it is offered to the other workers


class Supervisor:
    def __init__(self, launcher: Launcher, policy: Policy, on_end: Callable[[], None]) -> None:
        self.jobs: dict[int, Job] = {}
        self.backlog = Backlog()
        self.is_closed = False
        self.failure: Failure | None = None  # once set, no more tasks run
        self.thread = threading.Thread(target=self._run, name="safepickle-pool", daemon=True)
        self.crew = Crew(launcher, policy, self)
        self._policy, self._on_end = policy, on_end
        self._dropped = launcher.packer.dropped
        self._commands: collections.deque[Callable[[], None]] = collections.deque()
        self._wants_waking = True
        self._next_check = self._next_poll = 0.0
        try:
            for _ in range(policy.workers):
                self.crew.hire()
        except BaseException:
            self.shut_down()
            raise

    def submit(self, task: Task) -> None:
        self.backlog.add(task)
        if self._wants_waking:
            self._wants_waking = False
            self.crew.wake()

    def send_at_once(self, task: Task) -> None:
        """For a feeder that pickles on and on, and would keep the GIL from the supervisor."""
        if not self.crew.baton.acquire(timeout=_BUSY_TICK):
            self.submit(task)
            return
        try:
            self.backlog.add(task)
            self._dispatch()
        except Exception as error:
            self._fail(error)
        finally:
            self.crew.baton.release()

    def call(self, command: Callable[..., None], *arguments: Any) -> None:
        """Have the supervisor's thread make a call."""
        self._commands.append(functools.partial(command, *arguments))
        self.crew.wake()

    def stop(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        self.crew.wake()

    def wants_workers(self) -> bool:
        return self.failure is None and (bool(self.jobs) or not self.is_closed)

    def break_down(self, failure: Failure) -> None:
        if self.failure is None and not self.jobs:  # no caller is waiting to be told
            logger.error("the pool's workers cannot start", exc_info=failure())
        self.stop(failure)

    def hear(self, task: Task, kind: int, reply: Parcel) -> None:
        try:
            value = reply.load()
            if kind == kinds.FAULT:
                value = Fault(*value).rebuild(self._policy.traceback_class)
        except BaseException as error:
            add_note(error, f"raised in loading the result of {task}")
            task.job.settle(task, False, error)
        else:
            task.job.settle(task, kind == kinds.VALUE, value)

    def _run(self) -> None:
        try:
            while self.failure is None and (self.crew.members or self.crew.leaving):
                self._step()
        except BaseException as error:
            self._fail(error)
        finally:
            self.shut_down()

    def _fail(self, error: BaseException) -> None:
        self.stop(functools.partial(broken, "the pool's supervisor failed", error))
        logger.error("the pool's supervisor failed", exc_info=error)

    def _step(self) -> None:
        crew = self.crew
        self._dispatch()
        if self._all_are_stocked():  # let replies gather, as waking for each costs more than it
            time.sleep(_NAP)
        now = time.monotonic()  # before the read, so that a task that has replied is never overdue
        crew.exchange(_BUSY_TICK if self.jobs or crew.leaving else _IDLE_TICK)
        while self._commands:
            self._commands.popleft()()
        if self._dropped:
            self._forget_dropped()
        if now >= self._next_check:
            self._check(now)
        if self.is_closed and not self.jobs:
            for member in [m for m in crew.members if m.is_ready and not m.tasks]:
                crew.dismiss(member, self._policy.exit_grace)

    def _all_are_stocked(self) -> bool:
        for member in self.crew.members:
            if len(member.tasks) < _WELL_STOCKED:
                return False
        return bool(self.crew.members)

    def _dispatch(self) -> None:
        """Deal tasks round, to idle workers first."""
        self._wants_waking = True
        waiting = self.backlog.tasks
        if not waiting:
            return
        now = time.monotonic()
        takers = sorted(self.crew.members, key=_load)
        dealt = takers = [
            member for member in takers if member.is_ready and self._deal(member, now)
        ]
        while waiting and takers:
            takers = [member for member in takers if self._deal(member, now)]
        if waiting and all(member.tasks for member in self.crew.members):
            self._wants_waking = False  # a reply will
        for member in dealt:
            self.crew.flush(member)
        self.backlog.announce_room()

    def _deal(self, member: Member, now: float) -> bool:
        waiting = self.backlog.tasks
        while waiting and member.takes(waiting[0]):
            task = self.backlog.take()
            if task.job.begin():
                member.assign(task, now)
                return True
        return False

    def _forget_dropped(self) -> None:
        serials = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for member in self.crew.members:
            member.forget(serials)
            self.crew.flush(member)

    def _check(self, now: float) -> None:
        self._next_check = now + _BUSY_TICK / 2
        if now >= self._next_poll:
            self._next_poll = now + _IDLE_TICK
            self.crew.poll()
        for member in list(self.crew.members):
            if len(member.tasks) > 1 and now - member.tasks[1].sent_at > _LONGEST_WAIT:
                self.backlog.put_back(member.withdraw())
            if member.tasks:
                self._check_duration(member, member.tasks[0], now - member.busy_since)

    def _check_duration(self, member: Member, task: Task, seconds: float) -> None:
        warning, timeout = self._policy.stall_warning, self._policy.task_timeout
        pid = member.process.pid
        if warning is not None and seconds >= warning and not member.has_stalled:
            member.has_stalled = True
            message = "%s has run for %.1f s in worker %d\n%s"
            logger.warning(message, str(task), seconds, pid, member.stacks())
        if timeout is not None and seconds >= timeout:
            message = f"{task} ran for over {timeout:g} s in worker {pid}\n{member.stacks()}"
            if self.crew.evict(member):
                task.job.settle(task, False, TaskTimeoutError(message))
        elif task.job.is_abandoned and seconds >= GRACE:  # a short one may finish, and spare it
            self.crew.evict(member)

    def abort_jobs(self) -> None:
        assert self.failure is not None
        for job in list(self.jobs.values()):
            job.abort(self.failure())

    def shut_down(self) -> None:
        self.failure = self.failure or functools.partial(RuntimeError, "the pool has ended")
        try:
            self.backlog.close()
            self.crew.disband()
        finally:
            self.abort_jobs()
            self._commands.clear()
            self._on_end()


def _load(member: Member) -> int:
    return len(member.tasks)
