"""Pickling that is right, or refused with the path to the culprit.

"Safe" means reliable. Loading a pickle runs code: load only what you trust.
"""

from __future__ import annotations

import importlib
import pickle
from pickle import HIGHEST_PROTOCOL, PickleBuffer, PickleError, PicklingError, UnpicklingError
from typing import TYPE_CHECKING, Any

from cloudpickle import (
    list_registry_pickle_by_value,
    register_pickle_by_value,
    unregister_pickle_by_value,
)

from safepickle.errors import Culprit, LoadError, UnpicklableError
from safepickle.forking import importing
from safepickle.pickler import DEFAULT_PROTOCOL, Pickler, dump, dumps
from safepickle.rebuild import tracking  # noqa: F401  (it must see every fork)
from safepickle.unpickler import Unpickler, load, loads

if TYPE_CHECKING:
    from safepickle.copying import copy as copy
    from safepickle.copying import pickles as pickles
    from safepickle.diagnose import explain as explain
    from safepickle.diagnose import scan as scan
    from safepickle.dill_pickler import DillPickler as DillPickler
    from safepickle.hashing import fingerprint as fingerprint
    from safepickle.hashing import fingerprint_diff as fingerprint_diff
    from safepickle.hosts import patch as patch
    from safepickle.hosts import unpatch as unpatch
    from safepickle.pool import Pool as Pool
    from safepickle.pool import ProcessPoolExecutor as ProcessPoolExecutor
    from safepickle.pool import TaskTimeoutError as TaskTimeoutError
    from safepickle.pool import WorkerDiedError as WorkerDiedError
    from safepickle.reducers.catalog import builtin_registry as builtin_registry
    from safepickle.registry import Registry as Registry
    from safepickle.registry import default_registry as default_registry
    from safepickle.registry import register as register
    from safepickle.registry import unregister as unregister
    from safepickle.storage import local_path as local_path
    from safepickle.unpickler import NUMPY_NAMES as NUMPY_NAMES
    from safepickle.unpickler import STDLIB_NAMES as STDLIB_NAMES

__version__ = "0.1.0"

CloudPickler = Pickler
HANDLE_FMODE, CONTENTS_FMODE, FILE_FMODE = range(3)  # dill's values for `fmode`
settings: dict[str, Any] = {
    "protocol": DEFAULT_PROTOCOL,
    "byref": False,
    "fmode": HANDLE_FMODE,
    "recurse": True,
    "ignore": False,
}  # so that code written for dill can set them; they change nothing

_MODULE_BY_LAZY_NAME = {
    "Registry": "registry",
    "default_registry": "registry",
    "register": "registry",
    "unregister": "registry",
    "builtin_registry": "reducers.catalog",
    "copy": "copying",
    "pickles": "copying",
    "DillPickler": "dill_pickler",
    "explain": "diagnose",
    "scan": "diagnose",
    "fingerprint": "hashing",
    "fingerprint_diff": "hashing",
    "patch": "hosts",
    "unpatch": "hosts",
    "Pool": "pool",
    "ProcessPoolExecutor": "pool",
    "TaskTimeoutError": "pool",
    "WorkerDiedError": "pool",
    "local_path": "storage",
    "NUMPY_NAMES": "unpickler",
    "STDLIB_NAMES": "unpickler",
}

__all__ = [
    "DEFAULT_PROTOCOL",
    "HIGHEST_PROTOCOL",
    "CloudPickler",
    "Culprit",
    "LoadError",
    "PickleBuffer",
    "PickleError",
    "Pickler",
    "PicklingError",
    "UnpicklableError",
    "Unpickler",
    "UnpicklingError",
    "dump",
    "dumps",
    "list_registry_pickle_by_value",
    "load",
    "loads",
    "register_pickle_by_value",
    "unregister_pickle_by_value",
]
__all__ += [name for name in pickle.__all__ if name not in __all__]
__all__ += list(_MODULE_BY_LAZY_NAME)


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_LAZY_NAME:
        with importing:
            module = importlib.import_module(f"{__name__}.{_MODULE_BY_LAZY_NAME[name]}")
        value = globals()[name] = getattr(module, name)
        return value
    if name == "dask":
        return importlib.import_module(f"{__name__}.dask")
    if name in pickle.__all__:  # the opcodes
        return getattr(pickle, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
