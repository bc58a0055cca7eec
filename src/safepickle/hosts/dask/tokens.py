"""Names for DataFrame expressions whose functions hold what dask cannot hash, such as a lock.

dask raises there, so no token that exists today is changed.
"""

from __future__ import annotations

import contextvars
import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import context as contexts
    from safepickle.dumping import driver
    from safepickle.reducers.calls import Reduction
    from safepickle.reducers.context import BuiltinReducer, Context
else:
    contexts, driver = lazy_module("dumping.context"), lazy_module("dumping.driver")

_retrying = contextvars.ContextVar("retrying", default=False)
# Equal copies of these types stand for different originals.
_UNIQUE_PACKAGES = frozenset({"_thread", "_io", "_queue", "_contextvars", "logging", "weakref"})


def _token(obj: object) -> tuple[str, list[int]]:
    """Equal only for objects that have the same payload, and the very same locks and files."""
    addresses: list[int] = []

    def wrap(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        def note(part: object, context: Context) -> Reduction:
            addresses.append(id(part))
            return NotImplemented if inner is None else inner(part, context)

        return note if any(base.__module__ in _UNIQUE_PACKAGES for base in cls.__mro__) else inner

    digest = hashlib.sha256()
    for chunk in driver.dump_chunks(obj, contexts.DumpContext(wrappers=[wrap])):
        digest.update(chunk)
    return digest.hexdigest(), addresses


def patch_expressions(module: Any, changes: Changes) -> None:
    from dask.tokenize import TokenizationError as refusal

    def name_expression(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        try:
            return stock(*args, **kwargs)
        except refusal:
            earlier = _retrying.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _retrying.reset(earlier)

    changes.redirect(module._tokenize_deterministic, name_expression)


def patch_normalize(module: Any, changes: Changes) -> None:
    refusal = module.TokenizationError

    def normalize(stock: Callable[[Any], Any], obj: Any) -> Any:
        try:
            return stock(obj)
        except refusal:
            if not _retrying.get():
                raise
        return _token(obj)

    changes.redirect(module._normalize_pickle, normalize)
