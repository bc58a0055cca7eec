"""The parent's record of one worker: its process, its sockets, and the tasks that it holds."""

from __future__ import annotations

import collections
import math
import os
import tempfile
import time

from safepickle.pool.starting.launcher import Launcher
from safepickle.pool.transport import channel as kinds
from safepickle.pool.transport.descriptors import Descriptor
from safepickle.pool.transport.sockets import WINDOW
from safepickle.pool.transport.tasks import Task, TaskHeader
from safepickle.pool.worker import stacks

# Tasks queue up in a worker only while they are quick: about this much work, in nanoseconds.
_QUEUED_WORK = 8_000_000
_LARGEST_QUEUED = 1 << 18


class WorkerHandle:
    """One worker, as the supervisor sees it."""

    def __init__(
        self, launcher: Launcher, task_limit: int | None, has_stacks: bool, may_queue: bool
    ) -> None:
        self._stack_file = None
        if has_stacks:
            with tempfile.TemporaryFile("a+b") as file:
                self._stack_file = Descriptor(os.dup(file.fileno()))
        self.process, self.sockets, self._shared = launcher.launch(self._stack_file)
        self.tasks: collections.deque[Task] = collections.deque()
        self.tasks_left = task_limit or math.inf
        self.is_ready = False
        self.is_connected = True
        self.was_stopped = False
        self._longest_queue = WINDOW if may_queue else 1
        self.is_writing = False
        self.busy_since = time.monotonic()
        self.has_stalled = False
        self.kill_at = math.inf
        self.depth = 1
        self._answered = 0  # the serial of the latest reply
        self._header: bytes | None = None

    def takes(self, task: Task) -> bool:
        held = len(self.tasks)
        return not held or (
            held < self.depth
            and held < self.tasks_left
            and task.payload.size < _LARGEST_QUEUED
            and self.sockets.serial - self._answered < WINDOW
        )

    def assign(self, task: Task, now: float) -> None:
        header = task.header
        if header.meta is not self._header:
            self._share(header)
        if not self.tasks:
            self.busy_since = now
        task.sent_at, task.serial = now, self.sockets.next_ticket()
        self.tasks.append(task)
        self.sockets.channel.put(kinds.TASK, task.serial, header.meta, task.payload)

    def _share(self, header: TaskHeader) -> None:
        for shared in header.shared:
            if shared.serial not in self._shared:
                self._shared.add(shared.serial)
                self.sockets.channel.put(kinds.SHARE, shared.serial, b"", shared.payload)
        self._header = header.meta

    def forget(self, serials: list[int]) -> None:
        for serial in self._shared.intersection(serials):
            self._shared.remove(serial)
            self.sockets.channel.put(kinds.FORGET, serial)

    def complete(self, serial: int, nanoseconds: int, now: float) -> Task:
        """The task that a reply names. Any but the oldest would be a fault in the protocol."""
        if serial != self.tasks[0].serial:
            raise RuntimeError(f"a worker answered task {serial}, not {self.tasks[0].serial}")
        self._answered = serial
        self.depth = min(self._longest_queue, 1 + _QUEUED_WORK // (nanoseconds + 1))
        self.tasks_left -= 1
        self.busy_since, self.has_stalled = now, False
        return self.tasks.popleft()

    def withdraw(self) -> list[Task]:
        """Tasks that it will now never start, the latest first. All such, once it has ended."""
        self.depth = 1
        serials = self.sockets.withdraw() if self.is_connected else self.sockets.withdraw_all()
        withdrawn = [task for task in reversed(self.tasks) if task.serial in serials]
        self.tasks = collections.deque(task for task in self.tasks if task.serial not in serials)
        return withdrawn

    def stacks(self) -> str:
        assert self._stack_file is not None
        return stacks.capture(self.process.pid, self._stack_file.fd)

    def has_ended(self) -> bool:
        if self.process.exitcode is not None:
            return True
        if os.name == "posix" and not self.is_connected:
            try:
                os.kill(self.process.pid, 0)
            except (ProcessLookupError, PermissionError):  # the program reaps its own children
                return self.process.join(0.1) is None
        return False

    def close(self) -> None:
        """The Process stays usable, as callers may still read its exit code."""
        self.sockets.close()
        self._stack_file = None
        popen = self.process._popen
        if self.process.exitcode is None:
            popen.returncode = 255  # as multiprocess has it where the code was lost
        self.process.join()
        popen.close()
