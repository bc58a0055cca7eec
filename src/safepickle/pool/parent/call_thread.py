"""Threads for the user's code, which may be slow or stuck, and so never runs in the supervisor."""

from __future__ import annotations

import collections
import functools
import queue
import threading
import time
from collections.abc import Callable

from safepickle.pool.log_forwarding import logger

_TICK = 0.0005


class PoolThread(threading.Thread):
    """A thread of a pool. While it `is_idle`, another pool may fork beside it."""

    def __init__(
        self, name: str, run: Callable[[], object], is_idle: Callable[[], bool] = bool
    ) -> None:
        super().__init__(target=run, name=name, daemon=True)
        self.is_idle = is_idle

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.is_idle = lambda: True  # and lets go of the pool


class CallThread:
    """A thread that makes calls in order."""

    def __init__(self, name: str) -> None:
        # A call is taken off only once it is made. So no count is kept that Ctrl-C could upset.
        self.unfinished: collections.deque[Callable[[], object]] = collections.deque()
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread
        self._lock = threading.RLock()
        self._is_closed = False
        self._finished = 0
        self._moved_at = 0.0
        self.thread = PoolThread(name, self._run, lambda: not self.unfinished)

    def put(self, call: Callable[..., object], *arguments: object) -> None:
        with self._lock:
            if not self._is_closed:
                if not self.unfinished:
                    self._moved_at = time.monotonic()
                try:
                    self.unfinished.append(functools.partial(call, *arguments))
                finally:
                    self._wakes.put(True)
                return
        call(*arguments)

    def catch_up(self, patience: float = 0.5) -> None:
        """Wait for the calls put so far, unless one of them takes over `patience` seconds."""
        if self.unfinished and threading.current_thread() is not self.thread:
            with self._lock:
                target = self._finished + len(self.unfinished)
            while self._finished < target and time.monotonic() < self._moved_at + patience:
                time.sleep(_TICK)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._wakes.put(False)

    def _run(self) -> None:
        while self._wakes.get():
            while self.unfinished:
                try:
                    self.unfinished[0]()
                except BaseException:
                    logger.exception("a callback of the pool raised an exception")
                with self._lock:
                    made = self.unfinished.popleft()
                    self._finished += 1
                    self._moved_at = time.monotonic()
                del made  # outside the lock, since the user's finalizers may run
