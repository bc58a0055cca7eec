"""multiprocess and multiprocessing. A program may mix their objects, so a worker serves both."""

from __future__ import annotations

import importlib
import threading
from typing import Any

from safepickle.imports import import_quietly


def _library(name: str) -> Any:
    for part in ("connection", "pool", "spawn", "util"):
        import_quietly(f"{name}.{part}")
    return importlib.import_module(name)


multiprocess = _library("multiprocess")
multiprocessing = _library("multiprocessing")
LIBRARIES = (multiprocess, multiprocessing)


def _futures_process() -> Any:
    """Import the executor's module, whose exit hook is an error once the main thread has ended."""
    variables = vars(threading)
    is_late = variables["_SHUTTING_DOWN"]
    variables["_SHUTTING_DOWN"] = False
    try:
        return importlib.import_module("concurrent.futures.process")
    finally:
        variables["_SHUTTING_DOWN"] |= is_late


futures_process = _futures_process()
