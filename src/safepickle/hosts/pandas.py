"""pandas' `to_pickle`."""

from __future__ import annotations

import pickle
from types import ModuleType

from safepickle.hosts import stores
from safepickle.hosts.changes import Changes


def _patch(module: ModuleType, changes: Changes) -> None:
    if module.pickle is pickle:
        changes.replace(module, "pickle", stores.PICKLE)


SEAMS = {"pandas.io.pickle": _patch}
