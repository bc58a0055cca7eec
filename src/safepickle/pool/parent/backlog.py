"""Tasks that are packed and wait for a worker. Any thread adds; only the supervisor takes."""

from __future__ import annotations

import collections
import threading

from safepickle.pool.transport.tasks import Task

_CAPACITY = 32 << 20  # bytes, beyond which the feeders pause
_OVERHEAD = 4096  # for each task, so that the number of small ones is bounded too


class Backlog:
    """A queue of tasks that is bounded by their size."""

    def __init__(self) -> None:
        self.tasks: collections.deque[Task] = collections.deque()
        self._lock = threading.RLock()
        self._room = threading.Condition(self._lock)
        self._bytes_in = self._bytes_out = 0
        self._waiting = 0
        self._is_closed = False

    def add(self, task: Task) -> None:
        with self._lock:
            if not self._is_closed:
                # In this order, Ctrl-C can never leave a count that makes the feeders wait.
                size = task.payload.size + _OVERHEAD
                self.tasks.append(task)
                self._bytes_in += size

    def take(self) -> Task:
        task = self.tasks.popleft()
        self._bytes_out += task.payload.size + _OVERHEAD
        return task

    def put_back(self, latest_first: list[Task]) -> None:
        self._bytes_out -= sum(task.payload.size + _OVERHEAD for task in latest_first)
        self.tasks.extendleft(latest_first)

    def has_room(self) -> bool:
        return self._bytes_in - self._bytes_out < _CAPACITY or self._is_closed

    def wait_for_room(self) -> None:
        with self._lock:
            self._waiting += 1
            self._room.wait_for(self.has_room)
            self._waiting -= 1

    def announce_room(self) -> None:
        if self._waiting and self.has_room():
            with self._lock:
                self._room.notify_all()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.tasks.clear()
            self._room.notify_all()
