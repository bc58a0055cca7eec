"""A warning for a queue or event that is sent to another process, where it is only a copy."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import threading
import warnings
from collections.abc import Iterator
from types import MethodType, SimpleNamespace

from safepickle.dumping.context import DumpContext
from safepickle.errors import type_name
from safepickle.introspect.collector import reachable
from safepickle.introspect.hooks import hooks_of
from safepickle.introspect.origins import is_users, package_defining

# Their objects only carry a call's arguments.
_CARRIERS = frozenset(
    {"multiprocessing", "multiprocess", "concurrent", "loky", "joblib", "dask", "safepickle"}
)
_CONTAINERS = (tuple, list, dict, functools.partial)
_HOLDERS = (
    *_CONTAINERS,
    set,
    frozenset,
    collections.deque,
    collections.OrderedDict,
    collections.defaultdict,
    SimpleNamespace,
    MethodType,
)
# Without a dump to say that there is something to find, a large model is not searched to its end.
_MOST_UNDUMPED = 10_000


def warn_of_copies(obj: object, context: DumpContext | None = None) -> None:
    """Call after a dump, whose context tells at once that it met neither."""
    queue = sys.modules.get("queue")
    kinds = (threading.Event, queue.Queue, queue.SimpleQueue) if queue else (threading.Event,)
    if context is not None and not any(issubclass(cls, kinds) for cls in context.plans):
        return
    for part in _parts(obj, context):
        if issubclass(type(part), kinds):
            warnings.warn(
                f"a {type_name(type(part))} that is sent to another process is a copy, and nothing "
                "done to it there is seen here; use the one from multiprocessing.Manager()",
                RuntimeWarning,
                stacklevel=2,
            )
            return


def _parts(obj: object, context: DumpContext | None) -> Iterator[object]:
    """The arguments, then what the user's objects among them hold. A library's queue is its own."""

    def is_entered(cls: type) -> bool:
        if cls in _HOLDERS or (issubclass(cls, tuple) and is_users(cls)):
            return True
        if context is None:
            return _holds_for_user(cls) and not hooks_of(cls)
        plan = context.plans.get(cls)  # a hook or a reducer may have left the queue behind
        return plan is not None and not plan.runs_foreign_code and _holds_for_user(cls)

    arguments = list(reachable([obj], enters=_carries_arguments))
    yield from arguments
    most = len(arguments) + _MOST_UNDUMPED if context is None else None
    yield from itertools.islice(reachable(arguments, enters=is_entered), most)


def _holds_for_user(cls: type) -> bool:
    """Whether it is the user who gives an instance its parts, and no library's constructor."""
    if issubclass(cls, getattr(sys.modules.get("logging.handlers"), "QueueHandler", ())):
        return True
    constructed = (base for base in cls.__mro__[:-1] if "__init__" in vars(base))
    return is_users(cls) and all(is_users(base) or base in _HOLDERS for base in constructed)


def _carries_arguments(cls: type) -> bool:
    return cls in _CONTAINERS or package_defining(cls) in _CARRIERS
