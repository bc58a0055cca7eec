"""The connection pools under httpx's clients."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.tls import client_context

builtin = Family(Holds.VIEW)


@builtin(
    "httpcore.ConnectionPool",
    "httpcore.AsyncConnectionPool",
    "httpcore2.ConnectionPool",
    "httpcore2.AsyncConnectionPool",
)
def reduce_pool(pool: Any, context: Context) -> Reduction:
    """The copy has the same settings, and connects when it is first used."""
    expect(pool, "_connections", "_requests", "_ssl_context")
    contexts = {
        name: client_context(vars(pool).get(name), context)
        for name in ("_ssl_context", "_proxy_ssl_context")
    }
    return from_state(pool, with_changes(pool, _connections=[], _requests=[], **contexts))
