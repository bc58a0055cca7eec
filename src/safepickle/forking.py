"""Keeps a fork from landing in the middle of one of our own first-use imports."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from typing import Any

# A module that another thread is importing at a fork stays locked in the child for ever.
importing = threading.RLock()
_forker = threading.local()
_PATIENCE = 5.0  # seconds; the importing thread may itself be waiting for the one that forks


@functools.cache
def part(name: str) -> Any:
    """A module of ours that is imported on first use, to keep `import safepickle` quick."""
    with importing:
        return importlib.import_module(f"safepickle.{name}")


def _before_fork() -> None:
    _forker.holds_lock = importing.acquire(timeout=_PATIENCE)


def _in_parent() -> None:
    if _forker.holds_lock:
        importing.release()


def _in_child() -> None:
    if _forker.holds_lock:
        importing.release()
    else:
        importing._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
