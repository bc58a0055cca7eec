"""dill's `dump`, `dumps` and `Pickler`."""

from __future__ import annotations

import pickle
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import take_over
from safepickle.pickler import dumps
from safepickle.reducers.calls import Reduction


def _engine(host: Any, file: Any, protocol: int | None = None, **options: Any) -> Any:
    if host._session:  # a whole module, which dill's loader puts back in place
        return None
    from safepickle.hosts.dill_engine import DillEngine

    return DillEngine(host, file, **options)


def _rescue_logger(pickler: Any, obj: Any) -> Reduction:
    """For sessions and subclasses, which keep their output: only what would raise is changed."""
    reduce = getattr(type(obj), "__reduce__", None)
    if getattr(reduce, "__qualname__", "") != "Logger.__reduce__" or type(obj) in pickler.dispatch:
        return NotImplemented
    from safepickle.reducers.loggers import is_registered

    if is_registered(obj) or type(obj) in getattr(pickler, "dispatch_table", ()):
        return NotImplemented
    return pickle.loads, (dumps(obj),)  # whole, since dill would truncate a handler's file


def _patch_pickler(dill: Any, changes: Changes) -> None:
    for name in ("_session", "dispatch"):
        getattr(dill.Pickler, name)
    take_over(dill.Pickler, changes, _engine)
    changes.add(dill.Pickler, "reducer_override", _rescue_logger)


SEAMS = {"dill": _patch_pickler}
