"""A warning for a queue or event that is sent to another process, where it is only a copy."""

from __future__ import annotations

import functools
import sys
import threading
import warnings

from safepickle.dumping.context import DumpContext
from safepickle.errors import type_name
from safepickle.introspect.collector import reachable
from safepickle.introspect.origins import package_defining

# Their objects only carry a call's arguments.
_CARRIERS = frozenset(
    {"multiprocessing", "multiprocess", "concurrent", "loky", "joblib", "dask", "safepickle"}
)
_CONTAINERS = (tuple, list, dict, functools.partial)


def warn_of_copies(obj: object, context: DumpContext | None = None) -> None:
    """Call after a dump, whose context tells at once that it met neither."""
    queue = sys.modules.get("queue")
    kinds = (threading.Event, queue.Queue, queue.SimpleQueue) if queue else (threading.Event,)
    if context is not None and not any(issubclass(cls, kinds) for cls in context.plans):
        return
    for part in reachable([obj], enters=_carries_arguments):
        if issubclass(type(part), kinds):
            warnings.warn(
                f"a {type_name(type(part))} that is sent to another process is a copy, and nothing "
                "done to it there is seen here; use the one from multiprocessing.Manager()",
                RuntimeWarning,
                stacklevel=2,
            )
            return


def _carries_arguments(cls: type) -> bool:
    return cls in _CONTAINERS or package_defining(cls) in _CARRIERS
