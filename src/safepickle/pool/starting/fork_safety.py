"""Whether a fork is safe beside this process's threads, of which it keeps none but its own.

Each function returns what stands in the way of a fork, or None.
"""

from __future__ import annotations

import array
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from safepickle.pool.parent.call_thread import PoolThread

_TASKS = Path("/proc/self/task")
_RESTARTED_AFTER_FORK = "jemalloc_bg_thd"  # pyarrow's allocator
_SEE_TO_A_FORK = ("libarrow.", "libtorch_cpu.")
_SYSTEM = ("libc.", "libc-", "libpthread", "libstdc++", "ld-")
_PATIENCE, _TICK = 0.02, 0.001  # seconds, for a thread that is just ending
_STACK_BYTES = 512  # the frames of a wait, and the return address into its caller


def python_threads() -> str | None:
    def others() -> list[threading.Thread]:
        threads = threading.enumerate()
        return [t for t in threads if t is not threading.current_thread() and not _is_harmless(t)]

    if (found := others()) and all(type(thread) is PoolThread for thread in found):
        _wait_for(lambda: not others())
        found = others()
    return f"the thread {found[0].name!r} is running" if found else None


def _is_harmless(thread: threading.Thread) -> bool:
    """Whether a thread holds nothing that a child needs, or the child makes its own."""
    if type(thread) is PoolThread:
        return thread.is_idle()
    work = getattr(thread, "_target", None) or type(thread)
    name = f"{getattr(work, '__module__', '')}.{getattr(work, '__qualname__', '')}"
    return name in _HARMLESS


_HARMLESS = (
    "tqdm._monitor.TMonitor",
    "multiprocessing.queues.Queue._feed",
    "multiprocess.queues.Queue._feed",
)


def file_locks() -> str | None:
    """filelock's newer releases list their locks, and refuse to use them after a fork."""
    modules = map(sys.modules.get, ("filelock._core._fork", "filelock._api"))
    is_used = any(getattr(module, "_FORK_OBJECTS", None) for module in modules)
    return "a FileLock does not survive a fork" if is_used else None


def named_native_threads() -> str | None:
    """Before the fork, which some runtimes complain of. CUDA and JAX name their threads."""
    own = _read("/proc/self/comm")
    names = {name for name in _native_threads().values() if name not in (own, "")}
    return f"the native thread {min(names)!r} is running" if names else None


def remaining_native_threads() -> str | None:
    """After the fork, at which OpenBLAS has ended its threads."""
    if _wait_for(lambda: all(map(_is_made_anew_in_a_child, _native_threads()))):
        return None
    return "a library runs native threads"


def _native_threads() -> dict[str, str]:
    """The names of the threads that Python does not know, by their ids."""
    known = {str(thread.native_id) for thread in threading.enumerate()}
    names = {tid: _read(_TASKS / tid / "comm") for tid in set(os.listdir(_TASKS)) - known}
    return {tid: name for tid, name in names.items() if name != _RESTARTED_AFTER_FORK}


def _is_made_anew_in_a_child(tid: str) -> bool:
    """Arrow's pools and torch's have no names, so they are told by the code in which they wait."""
    call = _read(_TASKS / tid / "syscall").split()
    if len(call) < 3:  # it is running
        return False
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        stack = array.array("L", os.pread(memory.fileno(), _STACK_BYTES, int(call[-2], 16)))
    code = _code_of_libraries(len(sys.modules))
    callers = (name for word in stack for span, name in code if word in span)
    return next(callers, "").startswith(_SEE_TO_A_FORK)


@functools.lru_cache(maxsize=1)
def _code_of_libraries(module_count: int) -> list[tuple[range, str]]:
    """Where each one's code lies, but for those that everyone waits through."""
    found = []
    for line in _read("/proc/self/maps").splitlines():
        span, mode, *_, path = line.split()
        if "x" in mode and not (name := os.path.basename(path)).startswith(_SYSTEM):
            found.append((range(*(int(end, 16) for end in span.split("-"))), name))
    return found


def _wait_for(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_TICK)
    return True


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8", "replace").strip()
    except (FileNotFoundError, ProcessLookupError, PermissionError):  # the thread has ended
        return ""
