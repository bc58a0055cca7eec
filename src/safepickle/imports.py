"""Importing a module at its first use, safely beside a fork, and without dill's side effects."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
import threading
import time
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

IMPORTED_AT = time.time()  # a source file that is newer may differ from the code that it gave

# A module that another thread is importing at a fork stays locked in the child for ever. So a fork
# waits for this lock.
importing = threading.RLock()
_forker = threading.local()
_PATIENCE = 5.0  # seconds; the importing thread may itself be waiting for the one that forks


class _LazyModule:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):  # tools that inspect every global must not import it
            raise AttributeError(attribute)
        with importing:
            value = getattr(importlib.import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value


def lazy_module(name: str) -> Any:
    """A module of ours, imported at its first use. Import it under TYPE_CHECKING for its types."""
    return _LazyModule(f"safepickle.{name}")


def public(definition: T) -> T:
    """Mark a name of the package. Payloads then know it as `safepickle`'s, wherever it moves."""
    definition.__module__ = "safepickle"
    return definition


def import_quietly(name: str) -> ModuleType:
    """Import a module. If that is what first imports dill, put `pickle`'s table back as it was."""
    with importing:
        if "dill" in sys.modules:
            return importlib.import_module(name)
        table = pickle._Pickler.dispatch
        before = dict(table)
        try:
            return importlib.import_module(name)
        finally:
            table.update(before)
            for added in table.keys() - before.keys():
                del table[added]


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
