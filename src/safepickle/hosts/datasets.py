"""Hugging Face datasets: its pools, and a fingerprint for what it cannot hash."""

from __future__ import annotations

import contextvars
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.hosts import activation, fingerprints
from safepickle.hosts.changes import Changes, StandIn, optional
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle import hashing
    from safepickle.hosts import multiprocess_pool
    from safepickle.hosts.patching import refusals
else:
    hashing = lazy_module("hashing")
    multiprocess_pool = lazy_module("hosts.multiprocess_pool")
    refusals = lazy_module("hosts.patching.refusals")

_takes_random_key = contextvars.ContextVar("takes_random_key", default=False)


def _pool(context: Any, *args: Any, **kwargs: Any) -> Any:
    multiprocess = importlib.import_module("multiprocess")
    kwargs["context"] = multiprocess.get_context(context.get_start_method())
    return multiprocess_pool.HostPool(*args, **kwargs)


def _with_our_pool(context: Any) -> StandIn:
    """A multiprocessing package, or one of its contexts, for datasets' eyes only."""
    return StandIn(
        context,
        Pool=functools.partial(_pool, context),
        get_context=lambda method=None: _with_our_pool(context.get_context(method)),
    )


def _patch_package(name: str, module: Any, changes: Changes) -> None:
    changes.replace(module, name, _with_our_pool(getattr(module, name)))


def _patch_name(module: Any, changes: Changes) -> None:
    changes.replace(module, "Pool", _with_our_pool(importlib.import_module("multiprocess")).Pool)


# A module has one of these, depending on the release, as it imports the package or the class.
_patch_pool = optional(
    functools.partial(_patch_package, "mp"),
    functools.partial(_patch_package, "multiprocessing"),
    _patch_name,
)


def _hashed_bytes(stock: Callable[[Any], bytes], value: Any) -> bytes:
    """Every key stays as datasets has it, a random one too, unless datasets would raise."""
    if not activation.is_on("fingerprints"):
        try:
            return stock(value)
        except Exception as error:  # if ours fails too, its error has the path
            if _takes_random_key.get() or not refusals.is_pickling_error(error):
                raise
    return hashing.fingerprint(value).encode()


def _update_fingerprint(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """datasets catches a failure here, and then computes the result in every run."""
    token = _takes_random_key.set(True)
    try:
        key = stock(*args, **kwargs)
    finally:
        _takes_random_key.reset(token)
    if activation.is_on("fingerprints"):
        fingerprints.note_key(key, *args, **kwargs)
    return key


def _patch_hasher(fingerprint: Any, changes: Changes) -> None:
    changes.replace(fingerprint, "dumps", functools.partial(_hashed_bytes, fingerprint.dumps))
    changes.redirect(fingerprint.update_fingerprint, _update_fingerprint)


SEAMS = {
    "datasets.arrow_dataset": _patch_pool,
    "datasets.builder": _patch_pool,
    "datasets.fingerprint": _patch_hasher,
    "datasets.io.csv": _patch_pool,
    "datasets.io.json": _patch_pool,
    "datasets.io.sql": _patch_pool,
}
