"""dill's `dump`, `dumps` and `Pickler`."""

from __future__ import annotations

import pickle
from types import ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.dumping.pickler import dumps
from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import take_over
from safepickle.imports import lazy_module
from safepickle.rebuild import names
from safepickle.reducers.calls import Reduction
from safepickle.reducers.loggers import is_registered

if TYPE_CHECKING:
    from safepickle.hosts import dill_pickler
else:
    dill_pickler = lazy_module("hosts.dill_pickler")


def _our_pickler(host: Any, file: Any, protocol: int | None = None, **options: Any) -> Any:
    if host._session:  # a whole module, which dill's loader puts back in place
        return None
    return dill_pickler.PatchedDillPickler(host, file, **options)


def _rescue(pickler: Any, obj: Any) -> Reduction:
    """For sessions and subclasses, which keep their output: only what would raise is changed."""
    if type(pickler).__module__.startswith("datasets.") and (
        activation.is_on("datasets") or activation.why_dropped("datasets")
    ):
        return NotImplemented  # it hashes the output, and a logger's is not stable enough for that
    if type(obj) is ModuleType and obj.__name__.partition(".")[0] == "safepickle":
        return names.module, (obj.__name__,)  # dill would copy an editable install's insides
    reduce = getattr(type(obj), "__reduce__", None)
    if getattr(reduce, "__qualname__", "") != "Logger.__reduce__" or type(obj) in pickler.dispatch:
        return NotImplemented
    if is_registered(obj) or type(obj) in getattr(pickler, "dispatch_table", ()):
        return NotImplemented
    return pickle.loads, (dumps(obj),)  # whole, since dill would truncate a handler's file


def _patch_pickler(dill: Any, changes: Changes) -> None:
    for name in ("_session", "dispatch"):
        getattr(dill.Pickler, name)
    take_over(dill.Pickler, changes, _our_pickler)
    changes.add(dill.Pickler, "reducer_override", _rescue)


SEAMS = {"dill": _patch_pickler}
