"""Redis clients. The copy has the same settings, and connects when it is first used."""

from __future__ import annotations

from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.threads import made_for_copy

builtin = Family(Holds.VIEW)


@builtin("redis.connection.ConnectionPool", "redis.asyncio.connection.ConnectionPool")
def reduce_pool(pool: Any, context: Context) -> Reduction:
    """A pool goes without its connections. Its `reset` would also change what it shares."""
    expect(pool, "max_connections")
    empty: dict[str, Any] = {"_created_connections": 0, "_background_releases": set()}
    if "pool" in vars(pool):  # a blocking pool, whose queue has None for a connection not yet made
        expect(pool, "_connections")
        slots = made_for_copy(type(pool.pool)(pool.pool.maxsize), context)
        for _ in range(slots.maxsize):
            slots.put_nowait(None)
        empty.update(pool=slots, _connections=[])
    else:
        expect(pool, "_available_connections", "_in_use_connections")
        empty.update(_available_connections=[], _in_use_connections=set())
    return from_state(pool, with_changes(pool, **empty))


@builtin("redis.connection.AbstractConnection", "redis.asyncio.connection.AbstractConnection")
def reduce_connection(connection: Any, context: Context) -> Reduction:
    """A client holds one itself only while the server keeps state for it."""
    if getattr(connection, "_sock", None) or getattr(connection, "_writer", None):
        raise UnpicklableError(
            "a subscription, WATCH or single connection cannot move; send a client with a pool"
        )
    return LEFT_TO_PICKLE
