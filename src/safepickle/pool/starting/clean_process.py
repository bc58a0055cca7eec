"""What makes a process a worker where multiprocess has not started it."""

from __future__ import annotations

import builtins
import signal
import sys
from types import ModuleType
from typing import Any

from safepickle.pool.backends import multiprocess
from safepickle.pool.transport.sockets import Ends
from safepickle.pool.worker import life


def import_path() -> list[str]:
    return [entry for entry in sys.path if type(entry) is str]


def identity(process: Any) -> dict[str, Any]:
    """The attributes of the parent's Process that the worker's has too."""
    names = "_name", "_identity", "_parent_pid", "_parent_name"
    return {name: getattr(process, name) for name in names}


def live(
    attributes: dict[str, Any], ends: Ends, parent_sentinel: int, inheritance: life.Inheritance
) -> int:
    """Serve the parent, and return the exit code."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if inheritance.settings is None:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        vars(sys.modules["__main__"])["__builtins__"] = builtins
    process = multiprocess.Process(target=life.run, args=(ends, inheritance))
    vars(process).update(attributes)
    code: int = process._bootstrap(parent_sentinel=parent_sentinel)
    multiprocess.util._exit_function()
    return code
