"""Process pools in which every task ends in a result or an exception.

caller --> engine --> encoder --> backlog --> supervisor ==sockets==> worker
           (jobs)     (payloads)              (one thread)            (one task at a time)
result <------------------------------------------'
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.pool.api import Pool
    from safepickle.pool.errors import TaskTimeoutError, WorkerDiedError
    from safepickle.pool.executor import ProcessPoolExecutor

__all__ = ["Pool", "ProcessPoolExecutor", "TaskTimeoutError", "WorkerDiedError"]

# Loaded on first use, since `patch()` uses small modules here, and must not import multiprocess.
_MODULE_BY_NAME = {
    "Pool": "api",
    "ProcessPoolExecutor": "executor",
    "TaskTimeoutError": "errors",
    "WorkerDiedError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(lazy_module(f"pool.{_MODULE_BY_NAME[name]}"), name)
