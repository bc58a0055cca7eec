"""multiprocess and multiprocessing. A program may mix their objects, so a worker serves both."""

from __future__ import annotations

import importlib
from typing import Any

from safepickle.imports import import_quietly


def _library(name: str) -> Any:
    for part in ("connection", "pool", "spawn", "util"):
        import_quietly(f"{name}.{part}")
    return importlib.import_module(name)


multiprocess = _library("multiprocess")
multiprocessing = _library("multiprocessing")
LIBRARIES = (multiprocess, multiprocessing)
