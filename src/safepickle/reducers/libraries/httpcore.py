"""The connection pools under httpx's clients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.reducers.calls import Reduction
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.tls import client_context

if TYPE_CHECKING:
    from safepickle.reducers.session import Session


def reduce_pool(pool: Any, session: Session) -> Reduction:
    """The copy has the same settings, and connects when it is first used."""
    expect(pool, "_connections", "_requests", "_ssl_context")
    contexts = {
        name: client_context(vars(pool).get(name), session)
        for name in ("_ssl_context", "_proxy_ssl_context")
    }
    return from_state(pool, with_changes(pool, _connections=[], _requests=[], **contexts))
