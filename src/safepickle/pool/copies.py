"""Copies that are not what their sender may take them for."""

from __future__ import annotations

import functools
import gc
import io
import logging
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from safepickle.dumping.context import DumpContext
from safepickle.errors import UnpicklableError, type_name
from safepickle.reducers.calls import Call

T = TypeVar("T")

# Their objects only carry a call's arguments.
_CARRIERS = frozenset(
    {"multiprocessing", "multiprocess", "concurrent", "loky", "joblib", "dask", "safepickle"}
)
_CONTAINERS = (tuple, list, dict, functools.partial)
_reported: set[str] = set()


def dump_or_leave(ours: Callable[[], T], theirs: Callable[[], T]) -> T:
    """Our payload. Where we refuse what the host accepts, the program keeps the host's."""
    try:
        return ours()
    except Exception as error:
        refusal = error
    try:
        result = theirs()
    except Exception:  # ours has the paths
        pass
    else:
        _report(refusal)
        return result
    try:
        raise refusal
    finally:
        del refusal  # or its traceback's frame would keep it, and the object, alive


def _report(refusal: Exception) -> None:
    culprits = refusal.culprits if isinstance(refusal, UnpicklableError) else []
    kind = culprits[0].type if culprits else type_name(type(refusal))
    if kind not in _reported:
        _reported.add(kind)
        logging.getLogger("safepickle").warning(
            "The patched library's own pickler was used, and its copy may not work: %s", refusal
        )


def stock_multiprocess_dumps(obj: Any) -> bytes:
    """What unpatched multiprocess would send, as a payload that `pickle.loads` reads."""
    from multiprocess.reduction import ForkingPickler

    file = io.BytesIO()
    stock: Any = pickle._Pickler
    stock.dump(ForkingPickler(file), obj)
    return pickle.dumps(Call(ForkingPickler.loads, file.getvalue()))


def warn_of_copies(obj: Any, context: DumpContext) -> None:
    """Call after a dump. A queue or event that is an argument was meant to be shared."""
    queue = sys.modules.get("queue")
    kinds = (threading.Event, queue.Queue, queue.SimpleQueue) if queue else (threading.Event,)
    if not any(issubclass(cls, kinds) for cls in context.reducers):
        return
    seen: set[int] = set()
    waiting = [obj]
    for part in waiting:
        cls = type(part)
        if issubclass(cls, kinds):
            warnings.warn(
                f"a {type_name(cls)} that is sent to another process is a copy, and nothing done "
                "to it there is seen here; use the one from multiprocessing.Manager()",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        carries = cls in _CONTAINERS or str(cls.__module__).partition(".")[0] in _CARRIERS
        if carries and id(part) not in seen:
            seen.add(id(part))
            waiting += gc.get_referents(part)
