"""`joblib.Memory` under `patch(fingerprints=True)`. Only the keys change; the store is joblib's."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.errors import attempt
from safepickle.hosts.changes import Changes
from safepickle.imports import lazy_module
from safepickle.rebuild.constants import SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle import hashing
else:
    hashing = lazy_module("hashing")


def _patch_memory(memory: ModuleType, changes: Changes) -> None:
    cached = memory.MemorizedFunc
    name = "_get_args_id" if hasattr(cached, "_get_args_id") else "_get_argument_hash"  # before 1.4
    changes.wrap(cached, name, functools.partial(_key, memory))
    # joblib empties the cache when the function's text changes. Here the code is in each key.
    changes.replace(cached, "_check_previous_func_code", lambda self, stacklevel=2: True)
    changes.wrap(memory, "_build_func_identifier", _folder)


def _key(
    memory: ModuleType,
    stock: Callable[..., str],
    cached: Any,
    /,
    *args: object,
    **kwargs: object,
) -> str:
    """One fingerprint covers both, since an argument may name one of the function's globals."""
    func = cached.func
    arguments = memory.filter_args(func, cached.ignore, args, kwargs)
    if cached.mmap_mode is not None:
        arguments = {name: _unmapped(value) for name, value in arguments.items()}
    if type(func) is MethodType:  # its instance is among the arguments, unless that is ignored
        func = func.__func__, type(func.__self__)
    work = {"function": func, "arguments": arguments}
    fingerprint, refusal = attempt(hashing.fingerprint, work)
    if refusal is None:
        return str(fingerprint)
    stock_key, _ = attempt(lambda: stock(cached, *args, **kwargs))
    if stock_key is None:  # joblib would have failed too, and our error has the path
        raise refusal
    warnings.warn(f"this call is computed again each time: {refusal}", RuntimeWarning, 2)
    key = hashlib.blake2b(stock_key.encode(), digest_size=16).hexdigest()
    folder = getattr(cached, "func_id", None) or memory._build_func_identifier(cached.func)
    cached.store_backend.clear_item([folder, key])
    return key


def _unmapped(value: Any) -> object:
    """With `mmap_mode`, joblib takes a mapped array and one in memory for the same argument."""
    numpy = sys.modules.get("numpy")
    return value.view(numpy.ndarray) if numpy and type(value) is numpy.memmap else value


def _folder(stock: Callable[[object], str], func: object) -> str:
    """joblib names a script's folder after its file, which a restored notebook does not have."""
    folder = stock(func)
    if getattr(func, "__module__", None) in SCRIPT_NAMES:
        return os.path.join("__main__", os.path.basename(folder))
    return folder


SEAMS = {"joblib.memory": _patch_memory}
