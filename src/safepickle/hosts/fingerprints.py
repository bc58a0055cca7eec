"""datasets under `patch(fingerprints=True)`: noticing that `map` or `filter` misses its cache.

The keys themselves are made in `datasets.py`, which asks whether this host is on.
"""

from __future__ import annotations

import contextvars
import functools
import glob
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from safepickle.errors import attempt
from safepickle.hosts.changes import Changes, optional
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hashing import graph, outlines
    from safepickle.hosts import cache_misses
else:
    graph = lazy_module("hashing.graph")
    outlines = lazy_module("hashing.outlines")
    cache_misses = lazy_module("hosts.cache_misses")

# What each key was made from, kept only while its `map` or `filter` runs.
_calls: contextvars.ContextVar[dict[str, dict[str, Any]]] = contextvars.ContextVar("calls")


def note_key(
    key: str, fingerprint: str, transform: object, transform_args: Mapping[str, Any]
) -> None:
    """Remember a key that datasets' `update_fingerprint` made from the other arguments."""
    if "function" in transform_args:
        call = {"dataset": fingerprint, "transform": transform, **transform_args}
        _calls.get({})[key] = dict(sorted(call.items()))


def _keeping_calls(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _calls.set(_calls.get({}))  # `filter` makes the key, and then calls `map`
    try:
        return stock(*args, **kwargs)
    finally:
        _calls.reset(token)


def _cache_file(stock: Callable[[Any, str], str], dataset: Any, fingerprint: str) -> str:
    path = stock(dataset, fingerprint)
    call = _calls.get({}).pop(fingerprint, None)
    file = Path(path)
    # The name is random while caching is off, and each shard adds its number to it.
    if (
        call
        and fingerprint in file.name
        and not any(file.parent.glob(f"{glob.escape(file.stem)}*"))
    ):
        _report(call, file.parent / ".safepickle")
    return path


def _report(call: dict[str, Any], folder: Path) -> None:
    root, _ = attempt(graph.Graph(None).read, call)
    if root is None:  # datasets has said that it takes a random key
        return
    name = _name_of(call["function"])
    # A run on the same input comes first: one function serves several splits, and lambdas share
    # a name.
    records = (f"{name} {call['dataset']}", name)
    files = [folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json" for text in records]
    cache_misses.report(name, outlines.outline_of(root, call), files)


def _name_of(function: Any) -> str:
    while type(function) in (functools.partial, MethodType):
        function = function.__func__ if type(function) is MethodType else function.func
    return (function if type(function) is FunctionType else type(function)).__qualname__


def _patch_dataset(module: Any, changes: Changes) -> None:
    changes.wrap(module.Dataset, "map", _keeping_calls)
    changes.wrap(module.Dataset, "filter", _keeping_calls)
    changes.wrap(module.Dataset, "_get_cache_file_path", _cache_file)


SEAMS = {"datasets.arrow_dataset": optional(_patch_dataset)}
