"""The Python stack of every thread of a process, even one that is stuck in C with the GIL held.

faulthandler writes them from inside a signal handler, which needs no help from the interpreter.
"""

from __future__ import annotations

import contextlib
import faulthandler
import linecache
import os
import re
import signal
import time

from safepickle.errors import printable

# A real-time signal where there is one, since programs have their own uses for the others.
_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", 0)
_PATIENCE = 1.0
_QUIET = 0.02
_FRAME = re.compile(r'  File "(.+)", line (\d+) in ')


def listen(fd: int) -> None:
    """Let `capture` see this process. `fd` is a regular file, which must stay open."""
    if _SIGNAL:
        faulthandler.register(_SIGNAL, file=fd, all_threads=True)


def stop_listening() -> None:
    if _SIGNAL:
        faulthandler.unregister(_SIGNAL)


def capture(pid: int, fd: int) -> str:
    """The stacks of a process that listens on the same file. The signal would end any other."""
    if not _SIGNAL:
        return "(no stacks on this platform)"
    start = size = os.fstat(fd).st_size
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _SIGNAL)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(_QUIET)
            before, size = size, os.fstat(fd).st_size
            if start < before == size:
                break
    text = os.pread(fd, size - start, start).decode("ascii", "replace")
    lines = [shown for line in text.splitlines() for shown in _with_source(line)]
    return "\n".join(map(printable, lines)) or "(no stacks: the process does not answer signals)"


def _with_source(line: str) -> list[str]:
    frame = _FRAME.match(line)
    source = linecache.getline(frame[1], int(frame[2])).strip() if frame else ""
    return [line, f"    {source}"] if source else [line]
