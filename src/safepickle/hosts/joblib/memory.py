"""`joblib.Memory` under `patch(fingerprints=True)`. Only the keys change; the store is joblib's."""

from __future__ import annotations

import contextvars
import functools
import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.errors import attempt
from safepickle.hosts.changes import Changes
from safepickle.imports import lazy_module
from safepickle.rebuild.constants import SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.hashing import digests, graph, outlines
    from safepickle.hosts import cache_misses
else:
    digests = lazy_module("hashing.digests")
    graph = lazy_module("hashing.graph")
    outlines = lazy_module("hashing.outlines")
    cache_misses = lazy_module("hosts.cache_misses")

_only_checks = contextvars.ContextVar("only_checks", default=False)


def _patch_memory(memory: ModuleType, changes: Changes) -> None:
    cached = memory.MemorizedFunc
    name = "_get_args_id" if hasattr(cached, "_get_args_id") else "_get_argument_hash"  # before 1.4
    changes.wrap(cached, name, functools.partial(_key, memory))
    # joblib empties the cache when the function's text changes. Here the code is in each key.
    changes.replace(cached, "_check_previous_func_code", lambda self, stacklevel=2: True)
    changes.wrap(memory, "_build_func_identifier", _folder)
    changes.wrap(cached, "check_call_in_cache", _check)


def _check(stock: Callable[..., bool], /, *args: object, **kwargs: object) -> bool:
    """Asking whether a call is cached runs nothing, so it must not be recorded as the last run."""
    token = _only_checks.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _only_checks.reset(token)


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
    folder = getattr(cached, "func_id", None) or memory._build_func_identifier(cached.func)
    store = cached.store_backend
    root, refusal = attempt(graph.Graph(None).read, work)
    if root is not None:
        key = digests.digest_of(root).hex()
        is_local = isinstance(store, memory.FileSystemStoreBackend)
        if is_local and not _only_checks.get() and not store.contains_item([folder, key]):
            outline = outlines.outline_of(root, [*work, *arguments])
            file = Path(store.location, folder, "last_run.json")
            cache_misses.report(os.path.basename(folder), outline, [file])
        return key
    assert refusal is not None
    stock_key, _ = attempt(lambda: stock(cached, *args, **kwargs))
    if stock_key is None:  # joblib would have failed too, and our error has the path
        raise refusal
    warnings.warn(f"this call is computed again each time: {refusal}", RuntimeWarning, 2)
    key = hashlib.blake2b(stock_key.encode(), digest_size=16).hexdigest()
    store.clear_item([folder, key])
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
