"""What a worker takes from its parent, as of the pool's creation."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
from typing import Any

from safepickle.pool.handles import Handover
from safepickle.pool.libraries import LIBRARIES, multiprocess, multiprocessing


class ParentEnvironment:
    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.path, self.argv = list(sys.path), list(getattr(sys, "argv", ()))
        self.recursion_limit = sys.getrecursionlimit()
        self.directory = None
        with contextlib.suppress(FileNotFoundError):  # it was removed
            self.directory = os.getcwd()

    def adopt(self) -> None:
        if self.directory is not None:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self.directory)
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - os.environ.items())
        if hasattr(time, "tzset"):
            time.tzset()
        sys.path[:], sys.argv = self.path, self.argv
        sys.setrecursionlimit(self.recursion_limit)
        importlib.invalidate_caches()


class MultiprocessingState:
    """What each library would pass to a child of its own, though only one of them starts it."""

    def __init__(self, handover: Handover) -> None:
        self.configs = [library.current_process()._config.copy() for library in LIBRARIES]
        self.methods = [library.get_start_method(allow_none=True) for library in LIBRARIES]
        # With a tracker of its own, a worker would unlink the parent's SharedMemory as it ends.
        self.trackers = {
            name: handover.DupFd(handover.duplicate_for_child(fd))
            for name in (f"{library.__name__}.resource_tracker" for library in LIBRARIES)
            if name in sys.modules and (fd := sys.modules[name]._resource_tracker._fd) is not None
        }

    def adopt(self) -> None:
        for library, config, method in zip(LIBRARIES, self.configs, self.methods, strict=True):
            library.current_process()._config.update(config)
            if library.get_start_method(allow_none=True) is None:
                library.set_start_method(method, force=True)
        for name, handle in self.trackers.items():
            tracker = importlib.import_module(name)._resource_tracker
            if tracker._fd is None:
                tracker._fd = handle.detach()


def enter_other_library(starter: str, forked: bool) -> Any:
    """Do for the library that did not start this process what the other did. Returns it."""
    own, other = LIBRARIES if starter == multiprocess.__name__ else reversed(LIBRARIES)
    if forked:  # its queues and proxies must learn of the fork
        other.process._children = set()
        other.util._finalizer_registry.clear()
        other.util._run_after_forkers()
    if other is multiprocessing:  # logging asks this one for the process's name
        other.current_process().name = own.current_process().name
    for library in LIBRARIES:  # tasks may start processes; the lifeline ends this one
        library.current_process()._config["daemon"] = False
    return other
