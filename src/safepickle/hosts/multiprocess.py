"""multiprocess: its pipes, queues and processes, and its pool."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safepickle import pool as pools
from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import pickler_for_pipes, take_over_pipes


def _our_pickler(host: Any, file: Any, protocol: int | None = None, **options: Any) -> Any:
    buffer_callback = options.get("buffer_callback")
    return pickler_for_pipes(host, file, protocol, by_value=True, buffer_callback=buffer_callback)


def _patch_pickler(reduction: Any, changes: Changes) -> None:
    take_over_pipes(reduction.ForkingPickler, changes, _our_pickler)


def _patch_pool(pool: Any, changes: Changes) -> None:
    stock_class = pool.Pool

    def init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        if type(self) is not stock_class:  # ThreadPool, and users' subclasses
            return stock(self, *args, **kwargs)
        # Rebinding the name would miss those who have imported it, and ThreadPool calls it.
        self.__class__ = pools.HostPool
        pools.HostPool.__init__(self, *args, **kwargs)

    if os.name == "posix":
        changes.wrap(stock_class, "__init__", init)


SEAMS = {"multiprocess.reduction": _patch_pickler, "multiprocess.pool": _patch_pool}
