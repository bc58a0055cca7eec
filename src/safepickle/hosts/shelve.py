"""The values on a shelf."""

from __future__ import annotations

import pickle
from types import ModuleType

from safepickle.hosts import stores
from safepickle.hosts.changes import Changes


def _patch(shelve: ModuleType, changes: Changes) -> None:
    name = "dumps" if hasattr(shelve, "dumps") else "Pickler"  # the first since 3.15
    if getattr(shelve, name) is getattr(pickle, name):  # many programs put dill's there
        changes.replace(shelve, name, getattr(stores.PICKLE, name))


SEAMS = {"shelve": _patch}
