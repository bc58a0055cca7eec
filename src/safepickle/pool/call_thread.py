"""Threads for the user's code, which may be slow or stuck, and so never runs in the supervisor."""

from __future__ import annotations

import functools
import queue
import threading
import time
from collections.abc import Callable

from safepickle.pool.log_forwarding import logger

_TICK = 0.0005


class CallThread:
    """A thread that makes calls in order."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._is_closed = False
        self._finished = 0
        self._moved_at = 0.0
        self.unfinished = 0
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def put(self, call: Callable[..., object], *arguments: object) -> None:
        with self._lock:
            if not self._is_closed:
                if not self.unfinished:
                    self._moved_at = time.monotonic()
                self.unfinished += 1
                self._calls.put(functools.partial(call, *arguments))
                return
        call(*arguments)

    def catch_up(self, patience: float = 0.5) -> None:
        """Wait for the calls put so far, unless one of them takes over `patience` seconds."""
        if self.unfinished and threading.current_thread() is not self.thread:
            with self._lock:
                target = self._finished + self.unfinished
            while self._finished < target and time.monotonic() < self._moved_at + patience:
                time.sleep(_TICK)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._calls.put(None)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call()
            except BaseException:
                logger.exception("a callback of the pool raised an exception")
            del call
            with self._lock:
                self.unfinished -= 1
                self._finished += 1
                self._moved_at = time.monotonic()
