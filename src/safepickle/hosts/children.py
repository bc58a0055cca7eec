"""Carrying the patch to child processes, and noting what each one inherits of `__main__`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.pool import daemons
from safepickle.script import snapshots

_KEY = "safepickle"


class _Carrier:
    """An entry in a process's `_config`, which spawn pickles. Loading it patches."""

    def __init__(self, snapshot: snapshots.MainSnapshot | None = None) -> None:
        self.snapshot = snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return _resume, (activation.hosts_on(), self.snapshot)


def _resume(hosts: list[str], snapshot: snapshots.MainSnapshot | None) -> _Carrier:
    for host in hosts:
        activation.turn_on(host)
    if snapshot is not None:
        snapshot.arrive()
    return _Carrier()


def _patch_processes(process: Any, changes: Changes) -> None:
    def start(stock: Callable[[Any], None], child: Any) -> None:
        with daemons.allowed_children([process] if daemons.is_pool_worker else []):
            start_noted(stock, child)

    def start_noted(stock: Callable[[Any], None], child: Any) -> None:
        method = getattr(child, "_start_method", None) or _default_method(process.__package__)
        if method not in snapshots.START_METHODS:  # loky's workers have a pickler of their own
            child._config[_KEY] = _Carrier()
            return stock(child)
        with snapshots.starting(child, method) as snapshot:
            child._config[_KEY] = _Carrier(snapshot)
            try:
                return stock(child)
            finally:
                del child._config[_KEY]

    config = process.current_process()._config
    changes.wrap(process.BaseProcess, "start", start)
    config[_KEY] = _Carrier()
    changes.on_undo(lambda: config.pop(_KEY, None))


def _default_method(package: str) -> str:
    """Starting a plain `Process` settles the default in the same way."""
    return __import__(package).get_start_method()  # type: ignore[no-any-return]


SEAMS = {"multiprocessing.process": _patch_processes, "multiprocess.process": _patch_processes}
