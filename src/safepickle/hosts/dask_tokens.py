"""Names for DataFrame expressions whose functions hold what dask cannot hash, such as a lock.

dask raises there, so no token that exists today is changed.
"""

from __future__ import annotations

import contextvars
import hashlib
from collections.abc import Callable
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.pickler import dump_chunks
from safepickle.reducers.calls import Plan, Reduction
from safepickle.reducers.session import Session

_retrying = contextvars.ContextVar("retrying", default=False)
# Equal copies of these types stand for different originals.
_UNIQUE_PACKAGES = frozenset({"_thread", "_io", "_queue", "_contextvars", "logging", "weakref"})


class _IdentitySession(Session):
    def __init__(self) -> None:
        super().__init__()
        self.addresses: list[int] = []

    def plan(self, cls: type) -> Plan | None:
        plan = super().plan(cls)
        if not any(base.__module__ in _UNIQUE_PACKAGES for base in cls.__mro__):
            return plan

        def note(obj: Any, session: Session) -> Reduction:
            self.addresses.append(id(obj))
            return NotImplemented if plan is None else plan(obj, session)

        self.plans[cls] = note
        return note


def _token(obj: Any) -> tuple[str, list[int]]:
    """Equal only for objects that have the same payload, and the very same locks and files."""
    session, digest = _IdentitySession(), hashlib.sha256()
    for chunk in dump_chunks(obj, session):
        digest.update(chunk)
    return digest.hexdigest(), session.addresses


def patch_tokenize(module: Any, changes: Changes) -> None:
    refusal = module.TokenizationError

    def name_expression(stock: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        try:
            return stock(*args, **kwargs)
        except refusal:
            earlier = _retrying.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _retrying.reset(earlier)

    def normalize(stock: Callable[[Any], Any], obj: Any) -> Any:
        try:
            return stock(obj)
        except refusal:
            if not _retrying.get():
                raise
        return _token(obj)

    changes.redirect(module._tokenize_deterministic, name_expression)
    changes.redirect(module._normalize_pickle, normalize)
