"""What a worker takes from its parent, as of the pool's creation."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time
from typing import Any

from safepickle.pool.backends import LIBRARIES, multiprocess
from safepickle.pool.transport.shared_objects import Handles

LIMITS: list[int] = []
if sys.platform != "win32":
    import resource

    LIMITS += sorted({v for k, v in vars(resource).items() if k.startswith("RLIMIT_")})


class ParentEnvironment:
    """The state of the process that a worker can take on. The fork server has the rest."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.path, self.argv = list(sys.path), list(getattr(sys, "argv", ()))
        self.limits = [resource.getrlimit(limit) for limit in LIMITS]
        self.cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self.umask = os.umask(0o077)  # setting it is the only way to read it
        os.umask(self.umask)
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
        os.umask(self.umask)
        if self.cores is not None:
            os.sched_setaffinity(0, self.cores)
        for limit, (soft, hard) in zip(LIMITS, self.limits, strict=True):
            own_soft, own_hard = resource.getrlimit(limit)
            # The parent may have lowered the hard one since. macOS refuses to set some at all.
            if own_hard == hard and own_soft != soft:
                resource.setrlimit(limit, (soft, hard))
        importlib.invalidate_caches()


class MultiprocessingState:
    """What each library would pass to a child of its own, though only one of them starts it."""

    def __init__(self, handles: Handles) -> None:
        self.configs = [library.current_process()._config.copy() for library in LIBRARIES]
        self.methods = [library.get_start_method(allow_none=True) for library in LIBRARIES]
        # With a tracker of its own, a worker would unlink the parent's SharedMemory as it ends.
        self.trackers = {
            name: handles.duplicate_for_child(fd)
            for name in (f"{library.__name__}.resource_tracker" for library in LIBRARIES)
            if name in sys.modules and (fd := sys.modules[name]._resource_tracker._fd) is not None
        }

    def adopt(self) -> None:
        for library, config, method in zip(LIBRARIES, self.configs, self.methods, strict=True):
            library.current_process()._config.update(config)
            if library.get_start_method(allow_none=True) is None:
                library.set_start_method(method, force=True)
        for name, fd in self.trackers.items():
            tracker = importlib.import_module(name)._resource_tracker
            if tracker._fd is None:
                tracker._fd = fd


def enter_other_library(starter: str, forked: bool, is_daemon: bool) -> Any:
    """Do for the library that did not start this process what the other did. Returns it."""
    own, other = LIBRARIES if starter == multiprocess.__name__ else reversed(LIBRARIES)
    other.process._children = set()
    if forked:  # its queues and proxies must learn of the fork
        other.util._finalizer_registry.clear()
        other.util._run_after_forkers()
    if not is_daemon:  # tasks may start processes, and ask either library who they are
        process = own.current_process()
        vars(other.current_process()).update(_name=process._name, _identity=process._identity)
        other.process._parent_process = own.parent_process()
        for library in LIBRARIES:
            library.current_process()._config["daemon"] = False
    return other
