"""Importing dill, or what depends on it, without the changes that dill makes to `pickle`."""

from __future__ import annotations

import importlib
import pickle
import sys
from types import ModuleType


def import_quietly(name: str) -> ModuleType:
    """Import a module. If that is what first imports dill, put `pickle`'s table back as it was."""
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
