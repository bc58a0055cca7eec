"""Pickling that is right, or refused with the path to the culprit.

    import safepickle

    safepickle.patch()  # dill, cloudpickle, multiprocess, multiprocessing, joblib, datasets, dask

    double = safepickle.loads(safepickle.dumps(lambda x: 2 * x))  # or use it as you would pickle
    with safepickle.Pool(2) as pool:
        assert pool.map(double, [1, 2]) == [2, 4]

"Safe" means reliable. Loading a pickle runs code: load only what you trust.
"""

from __future__ import annotations

import importlib
import pickle
from pickle import HIGHEST_PROTOCOL, PickleBuffer, PickleError, PicklingError, UnpicklingError
from typing import TYPE_CHECKING, Any

from safepickle import released_paths
from safepickle.errors import Culprit, LoadError, LoadWarning, UnpicklableError
from safepickle.imports import lazy_module, public
from safepickle.rebuild import tracking  # noqa: F401  (it must see every fork)

if TYPE_CHECKING:
    from cloudpickle import list_registry_pickle_by_value as list_registry_pickle_by_value
    from cloudpickle import register_pickle_by_value as register_pickle_by_value
    from cloudpickle import unregister_pickle_by_value as unregister_pickle_by_value

    from safepickle.diagnose import explain as explain
    from safepickle.diagnose import scan as scan
    from safepickle.diagnose import show as show
    from safepickle.diagnose import verify as verify
    from safepickle.dumping.copying import copy as copy
    from safepickle.dumping.copying import pickles as pickles
    from safepickle.dumping.dill_pickler import DillPickler as DillPickler
    from safepickle.dumping.pickler import Pickler as Pickler
    from safepickle.dumping.pickler import dumps as dumps
    from safepickle.files.loading import load as load
    from safepickle.files.local_paths import local_path as local_path
    from safepickle.files.saved_modules import dump_module as dump_module
    from safepickle.files.saved_modules import dump_session as dump_session
    from safepickle.files.saved_modules import load_module as load_module
    from safepickle.files.saved_modules import load_session as load_session
    from safepickle.files.saving import dump as dump
    from safepickle.files.saving import save as save
    from safepickle.hashing import fingerprint as fingerprint
    from safepickle.hashing import fingerprint_diff as fingerprint_diff
    from safepickle.hashing import fingerprint_outline as fingerprint_outline
    from safepickle.hosts import patch as patch
    from safepickle.hosts import unpatch as unpatch
    from safepickle.loading.cautious.ready_lists import NUMPY_NAMES as NUMPY_NAMES
    from safepickle.loading.cautious.ready_lists import STDLIB_NAMES as STDLIB_NAMES
    from safepickle.loading.placeholder import Placeholder as Placeholder
    from safepickle.loading.unpickler import Unpickler as Unpickler
    from safepickle.loading.unpickler import loads as loads
    from safepickle.pool import Pool as Pool
    from safepickle.pool import ProcessPoolExecutor as ProcessPoolExecutor
    from safepickle.pool import TaskTimeoutError as TaskTimeoutError
    from safepickle.pool import WorkerDiedError as WorkerDiedError
    from safepickle.reducers.builtin import builtin_registry as builtin_registry
    from safepickle.reducers.context import ReducerContext as ReducerContext
    from safepickle.registry import Registry as Registry
    from safepickle.registry import default_registry as default_registry
    from safepickle.registry import register as register
    from safepickle.registry import unregister as unregister

    CloudPickler = Pickler

__version__ = "0.2.0"
released_paths.install()
# Marked here, since standalone payloads carry the source of `errors`, which must import nothing.
for _error_class in (Culprit, LoadError, LoadWarning, UnpicklableError):
    public(_error_class)

DEFAULT_PROTOCOL = HIGHEST_PROTOCOL
HANDLE_FMODE, CONTENTS_FMODE, FILE_FMODE = range(3)  # dill's values for `fmode`
settings: dict[str, Any] = {
    "protocol": DEFAULT_PROTOCOL,
    "byref": False,
    "fmode": HANDLE_FMODE,
    "recurse": True,
    "ignore": False,
}  # so that code written for dill can set them; they change nothing

_FROM_CLOUDPICKLE = (
    "list_registry_pickle_by_value",
    "register_pickle_by_value",
    "unregister_pickle_by_value",
)
_MODULE_BY_LAZY_NAME = {
    "dumps": "dumping.pickler",
    "Pickler": "dumping.pickler",
    "CloudPickler": "dumping.pickler",
    "loads": "loading.unpickler",
    "Placeholder": "loading.placeholder",
    "Unpickler": "loading.unpickler",
    "Registry": "registry",
    "default_registry": "registry",
    "register": "registry",
    "unregister": "registry",
    "builtin_registry": "reducers.builtin",
    "ReducerContext": "reducers.context",
    "copy": "dumping.copying",
    "pickles": "dumping.copying",
    "DillPickler": "dumping.dill_pickler",
    "explain": "diagnose",
    "scan": "diagnose",
    "show": "diagnose",
    "verify": "diagnose",
    "fingerprint": "hashing",
    "fingerprint_diff": "hashing",
    "fingerprint_outline": "hashing",
    "patch": "hosts",
    "unpatch": "hosts",
    "Pool": "pool",
    "ProcessPoolExecutor": "pool",
    "TaskTimeoutError": "pool",
    "WorkerDiedError": "pool",
    "local_path": "files.local_paths",
    "dump": "files.saving",
    "save": "files.saving",
    "load": "files.loading",
    "dump_module": "files.saved_modules",
    "dump_session": "files.saved_modules",
    "load_module": "files.saved_modules",
    "load_session": "files.saved_modules",
    "NUMPY_NAMES": "loading.cautious.ready_lists",
    "STDLIB_NAMES": "loading.cautious.ready_lists",
}

__all__ = [
    "DEFAULT_PROTOCOL",
    "HIGHEST_PROTOCOL",
    "Culprit",
    "LoadError",
    "LoadWarning",
    "PickleBuffer",
    "PickleError",
    "PicklingError",
    "UnpicklableError",
    "UnpicklingError",
]
__all__ += [*_MODULE_BY_LAZY_NAME, *_FROM_CLOUDPICKLE]
__all__ += [name for name in pickle.__all__ if name not in __all__]


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext safepickle` calls."""
    lazy_module("hosts.ipython").register_magics(shell)


def _lazy_name(name: str) -> Any:
    if name in _MODULE_BY_LAZY_NAME:
        value = globals()[name] = getattr(lazy_module(_MODULE_BY_LAZY_NAME[name]), name)
        return value
    if name in _FROM_CLOUDPICKLE:
        return getattr(importlib.import_module("cloudpickle"), name)
    if name == "dask":
        return importlib.import_module(f"{__name__}.{name}")
    if name in pickle.__all__:  # the opcodes
        return getattr(pickle, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # or a checker would accept any misspelt name
    __getattr__ = _lazy_name


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
