"""The connection pools under httpx's clients."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.tls import used_by_client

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
    for_proxy = getattr(vars(pool).get("_proxy"), "ssl_context", None)
    for tls in (pool._ssl_context, vars(pool).get("_proxy_ssl_context"), for_proxy):
        used_by_client(tls, context)
    return from_state(pool, with_changes(pool, _connections=[], _requests=[]))
