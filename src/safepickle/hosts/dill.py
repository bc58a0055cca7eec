"""dill's `dump`, `dumps` and `Pickler`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.picklers import unwatched, watch_class
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hosts.patching import destinations
else:
    destinations = lazy_module("hosts.patching.destinations")


class DillHost(Host):
    """dill's pickler is written in Python, and has a writer of its own for many types."""

    sends_code = True

    def prepare(self, pickler: Any, options: Mapping[str, Any]) -> None:
        pickler._safepickle_chose_fmode = options.get("fmode") is not None or bool(pickler._fmode)

    def rewind(self, pickler: Any) -> None:
        super().rewind(pickler)
        pickler._postproc.clear()
        if pickler._session:
            pickler._first_pass = True

    def can_start_again(self, pickler: Any) -> bool:
        return not pickler._session  # only dill writes a module that its loader puts back in place

    def trial_pickler(self, pickler: Any) -> Any:
        cls = unwatched(sys.modules["dill._dill"].Pickler)
        return cls(_Nowhere(), pickler.proto, byref=pickler._byref, recurse=pickler._recurse)

    def destination(self, pickler: Any) -> destinations.HostDestination:
        if pickler._recurse:
            return destinations.HostDestination()
        return destinations.LoadersGlobals(classes_by_name=bool(pickler._byref))


class _Nowhere:
    def write(self, data: bytes) -> None: ...


def _patch_pickler(dill: Any, changes: Changes) -> None:
    for name in ("_session", "dispatch"):
        getattr(dill.Pickler, name)
    watch_class(dill.Pickler, changes, HOST)


HOST = DillHost()
SEAMS = {"dill": _patch_pickler}
