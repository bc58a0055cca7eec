"""The Python stack of every thread of a process, even one that is stuck in C with the GIL held.

faulthandler writes them from inside a signal handler, which needs no help from the interpreter.
Windows has no signal for that. There a thread writes them whenever the file has grown, and keeps
putting off faulthandler's timer, which writes them once that thread cannot get the GIL.
"""

from __future__ import annotations

import contextlib
import faulthandler
import linecache
import mmap
import os
import re
import signal
import threading
import time

from safepickle.errors import printable

# A real-time signal where there is one, since programs have their own uses for the others.
_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", 0)
_PATIENCE = 1.0
_QUIET = 0.02
_THREAD_TICK, _STUCK = 0.1, 0.5
_ANSWERED = b"\f"  # what lies before this in the file is out of date
_FRAME = re.compile(r'  File "(.+)", line (\d+) in ')
_watched: set[int] = set()


def listen(fd: int) -> None:
    """Let `capture` see this process. `fd` is a regular file, which must stay open."""
    if _SIGNAL:
        faulthandler.register(_SIGNAL, file=fd, all_threads=True)
    elif fd not in _watched:
        _watched.add(fd)
        name, size = "safepickle-stacks", os.fstat(fd).st_size
        threading.Thread(target=_answer, args=(fd, size), name=name, daemon=True).start()


def _answer(fd: int, size: int) -> None:
    while True:
        faulthandler.dump_traceback_later(_STUCK, file=fd)
        time.sleep(_THREAD_TICK)
        if os.fstat(fd).st_size > size:
            os.lseek(fd, 0, os.SEEK_END)
            faulthandler.dump_traceback(fd)
            os.write(fd, _ANSWERED)
            size = os.fstat(fd).st_size


def capture(pid: int, fd: int) -> str:
    """The stacks of a process that listens on the same file. The signal would end any other.

    `fd` is open for reading and appending.
    """
    start = _read(fd).rfind(_ANSWERED) + 1 if not _SIGNAL else os.fstat(fd).st_size
    if not _SIGNAL:
        os.write(fd, b"\n")
    asked = size = os.fstat(fd).st_size
    with contextlib.suppress(ProcessLookupError):
        if _SIGNAL:
            os.kill(pid, _SIGNAL)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(_QUIET)
            before, size = size, os.fstat(fd).st_size
            if asked < before == size:
                break
    text = _read(fd)[start:].decode("ascii", "replace").strip()
    lines = [shown for line in text.splitlines() for shown in _with_source(line)]
    return "\n".join(map(printable, lines)) or "(no stacks: the process does not answer)"


def _read(fd: int) -> bytes:
    """Mapped, since a read would move the position that the other process writes at."""
    if not os.fstat(fd).st_size:
        return b""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapping:
        return mapping[:]


def _with_source(line: str) -> list[str]:
    frame = _FRAME.match(line)
    source = linecache.getline(frame[1], int(frame[2])).strip() if frame else ""
    return [line, f"    {source}"] if source else [line]
