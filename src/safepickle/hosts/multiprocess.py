"""multiprocess: its pipes, queues and processes, and its pool."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.children.pipes import write_message
from safepickle.hosts.multiprocess_messages import HOST, dumps, loads
from safepickle.hosts.patching.picklers import watch_class
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hosts import multiprocess_pool
else:
    multiprocess_pool = lazy_module("hosts.multiprocess_pool")


def _patch_pickler(reduction: Any, changes: Changes) -> None:
    cls = reduction.ForkingPickler
    stock_dumps = vars(cls)["dumps"].__func__

    def dumps_message(owner: type, obj: Any, protocol: Any = None, *args: Any, **named: Any) -> Any:
        if owner is not cls or args or named or hasattr(cls, "reducer_override"):
            return stock_dumps(owner, obj, protocol, *args, **named)
        return memoryview(dumps(obj, protocol))

    watch_class(cls, changes, HOST, write=write_message)
    changes.add(cls, "dumps", classmethod(dumps_message))
    changes.replace(cls, "loads", staticmethod(loads))


def _patch_pool(pool: Any, changes: Changes) -> None:
    stock_class = pool.Pool

    def init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is not stock_class:  # ThreadPool, and users' subclasses
            return stock(self, *args, **kwargs)
        # Rebinding the name would miss those who have imported it, and ThreadPool calls it.
        self.__class__ = multiprocess_pool.HostPool
        multiprocess_pool.HostPool.__init__(self, *args, **kwargs)

    if os.name == "posix":
        changes.wrap(stock_class, "__init__", init)


SEAMS = {"multiprocess.reduction": _patch_pickler, "multiprocess.pool": _patch_pool}
