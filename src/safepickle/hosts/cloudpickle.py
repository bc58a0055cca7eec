"""cloudpickle's `dump`, `dumps` and `Pickler`, and those of the libraries that embed a copy."""

from __future__ import annotations

import pickle
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.cloudpickle_loads import mend_loads
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.output import HeldBack, Output
from safepickle.hosts.patching.picklers import unwatched, watch_class, write_to
from safepickle.hosts.patching.watching import WatchedDump
from safepickle.imports import lazy_module
from safepickle.introspect.origins import package_of

if TYPE_CHECKING:
    from safepickle.hosts.patching import destinations
else:
    destinations = lazy_module("hosts.patching.destinations")


class CloudpickleHost(Host):
    """`cls` is the pickler of cloudpickle, or of a library's own copy of it."""

    sends_code = True

    def __init__(self, cls: Any, to_process: bool = False) -> None:
        super().__init__(to_process)
        is_stock = cls.reducer_override.__module__ == cls.__module__
        self.override = cls.reducer_override if is_stock else None
        self.peer = sys.modules[cls.__module__.removesuffix("_fast")]
        for name in ("_PICKLE_BY_VALUE_MODULES", "_get_or_create_tracker_id"):
            getattr(self.peer, name)  # a host that lacks one is left unpatched
        self._cls = unwatched(cls)
        self._init = getattr(cls.__init__, "__wrapped__", cls.__init__)

    def destination(self, pickler: object) -> destinations.HostDestination:
        return destinations.WithModules(self.peer)

    def is_overridden(self) -> bool:
        """Whether the program has patched the class itself, which we then leave alone."""
        return self._cls.reducer_override is not self.override

    def dumps(self, obj: object, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
        pickler = self._cls.__new__(self._cls)
        held = HeldBack()
        if self.is_overridden():
            self._init(pickler, held, protocol, buffer_callback)
            pickler.dump(obj)
        elif buffer_callback is None:
            self._init(pickler, held, protocol)
            WatchedDump(self, pickler, pickler.proto, held).write(obj, _stock_dump)
        else:
            output = Output(held, self.takes_all_buffers)
            self._init(pickler, output, protocol, output.through(buffer_callback))
            write_to(output, WatchedDump(self, pickler, pickler.proto, output), obj, _stock_dump)
        return b"".join(held)


_stock_dump = pickle.Pickler.dump


class _Direct(CloudpickleHost):
    def stands_back(self) -> bool:
        """Told by who calls, since the place where dask hashes differs between its releases.

        With our reducers two locks would have one token, and their tasks would be merged. And a
        dask that could not be patched would send tasks that its scheduler cannot pass on.
        """
        frame: FrameType | None = sys._getframe() if "dask" in sys.modules else None
        caller = __name__
        while frame is not None and package_of(caller) in ("safepickle", "cloudpickle"):
            caller, frame = str(frame.f_globals.get("__name__")), frame.f_back
        package = package_of(caller)
        if package == "distributed" or caller in ("dask.local", "dask.multiprocessing"):
            return activation.why_dropped("dask") is not None
        return package in ("dask", "dask_expr")


def _patch_pickler(module: Any, changes: Changes) -> None:
    host = _Direct(module.Pickler)
    watch_class(module.Pickler, changes, host)
    changes.reroute(module.dumps, host.dumps)
    mend_loads(host.peer, changes)


SEAMS = {"cloudpickle": _patch_pickler}
