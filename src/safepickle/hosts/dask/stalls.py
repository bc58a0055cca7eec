"""The stacks of a dask worker whose task has run too long.

A worker that is stuck in C with the GIL can report nothing. So it keeps a list of its running tasks
in a file, and its nanny reads that and asks for the stacks. A worker without one watches itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import threading
import time
from typing import Any

from safepickle.errors import printable
from safepickle.pool.worker import stacks

TOPIC = "safepickle-stalls"
_TASKS, _STACKS = "safepickle-tasks.json", "safepickle-stacks.txt"
_RUNNING = ("executing", "long-running")
_one_capture = threading.Lock()  # workers in one process share its signal


class Watch:
    """Reports each task of one worker once. `server` is that worker, or its nanny."""

    def __init__(self, server: Any, seconds: float) -> None:
        self._server, self._seconds = server, seconds
        self._reported: set[tuple[str, float]] = set()
        self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._seconds / 4))
            with contextlib.suppress(FileNotFoundError):  # the worker is starting or stopping
                await self._check()

    async def _check(self) -> None:
        folder = getattr(self._server, "worker_dir", None) or self._server.local_directory
        with open(os.path.join(folder, _TASKS), encoding="utf-8") as file:
            board = json.load(file)
        running = set(board["tasks"].items())
        self._reported &= running
        now = time.time()
        late = sorted(task for task in running - self._reported if now - task[1] >= self._seconds)
        if late and board["pid"] in (os.getpid(), getattr(self._server, "pid", None)):
            self._reported.update(late)
            text = await asyncio.to_thread(_capture, board["pid"], os.path.join(folder, _STACKS))
            for key, start in late:
                where = f"worker {board['address']} (pid {board['pid']})"
                report = (
                    f"task {printable(key)} has run for {now - start:.1f} s in {where}:\n{text}"
                )
                self._server.log_event(TOPIC, report)


def _capture(pid: int, path: str) -> str:
    with _one_capture:
        if pid == os.getpid():
            return stacks.capture(pid, _listen(path))
        with open(path, "a+b") as file:
            return stacks.capture(pid, file.fileno())


_files: dict[str, int] = {}


def _listen(path: str) -> int:
    """Write stacks on a signal, for good: a late signal from the nanny would end the worker."""
    if path not in _files:
        _files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    stacks.listen(_files[path])
    return _files[path]


class Board:
    """A worker's list of its running tasks. A task is on it before its thread starts."""

    def __init__(self, worker: Any) -> None:
        self._address = worker.address
        self._path = os.path.join(worker.local_directory, _TASKS)
        self._tasks: dict[str, float] = {}
        _listen(os.path.join(worker.local_directory, _STACKS))
        self._write()

    def note(self, key: Any, state: str) -> None:
        name = str(key)
        if state in _RUNNING and name not in self._tasks:
            self._tasks[name] = time.time()
            self._write()
        elif state not in _RUNNING and self._tasks.pop(name, None) is not None:
            self._write()

    def _write(self) -> None:
        with open(self._path + ".new", "w", encoding="utf-8") as file:
            json.dump({"pid": os.getpid(), "address": self._address, "tasks": self._tasks}, file)
        os.replace(file.name, self._path)
