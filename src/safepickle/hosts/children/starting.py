"""Carrying the patch to each child process, and noting how it starts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.children import family, receiving
from safepickle.pool.starting import openmp
from safepickle.pool.worker import daemons

_KEY = "safepickle"
_METHODS = ("fork", "spawn", "forkserver")


class _Carrier:
    """An entry in a process's `_config`, which spawn pickles. Loading it patches."""

    def __init__(self, ancestors: tuple[int, ...] = (), method: str | None = None) -> None:
        self.ancestors, self.method = ancestors, method

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume, (activation.hosts_on(), self.ancestors, self.method)


def _resume(hosts: list[str], ancestors: tuple[int, ...], method: str | None) -> _Carrier:
    for host in hosts:
        activation.turn_on(host)
    return _Carrier(ancestors, method)


def _patch_processes(process: Any, changes: Changes) -> None:
    library = process.__package__

    def start(stock: Callable[[Any], None], child: Any) -> None:
        # Starting a plain Process settles the default method in the same way.
        method = getattr(child, "_start_method", None) or __import__(library).get_start_method()
        own = process.current_process()._config.get(_KEY, _Carrier())
        child._config[_KEY] = _Carrier((*own.ancestors, os.getpid()), method)
        if method in _METHODS:  # loky's workers have a pickler of their own
            family.note_start(child, library, method)
        with daemons.allowed_children([process] if daemons.is_pool_worker else []):
            stock(child)

    def bootstrap(stock: Callable[..., int], child: Any, *args: Any, **kwargs: Any) -> int:
        carrier = child._config.get(_KEY)
        if carrier is not None and carrier.method in _METHODS:
            family.arrive()
            receiving.start(carrier.ancestors, carrier.method == "fork")
            if family.is_pool_worker(child):
                _watch_worker(child, library)
            else:
                receiving.watch_process(library, [getattr(child, "_target", None), child.run])
        return stock(child, *args, **kwargs)

    changes.wrap(process.BaseProcess, "start", start)
    changes.wrap(process.BaseProcess, "_bootstrap", bootstrap)
    changes.on_undo(lambda: process.current_process()._config.pop(_KEY, None))


def _watch_worker(worker: Any, library: str) -> None:
    """In the child: learn what its initializer sets, and when each task is over."""
    tasks, results, initializer, initargs, *rest = worker._args
    get = tasks.get

    def next_task(*args: Any, **kwargs: Any) -> Any:
        receiving.end_task()
        return get(*args, **kwargs)

    tasks.get = next_task
    watched = functools.partial(receiving.initialize, library, initializer)
    worker._args = tasks, results, watched, () if initializer is None else initargs, *rest


def _before_fork() -> None:
    if activation.is_on("children"):
        openmp.rest()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)

SEAMS = {"multiprocessing.process": _patch_processes, "multiprocess.process": _patch_processes}
