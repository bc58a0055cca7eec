"""Redis clients. The copy has the same settings, and connects when it is first used."""

from __future__ import annotations

import os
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
    """The library says what an empty pool looks like, by resetting a blank one."""
    expect(pool, "reset", "max_connections")
    connections = "_available_connections", "_in_use_connections", "_connections", "pool"
    blank = object.__new__(type(pool))
    settings = {name: value for name, value in vars(pool).items() if name not in connections}
    vars(blank).update(settings, pid=os.getpid())  # with another pid it would act as after a fork
    blank.reset()
    counted = *connections, "_created_connections"
    empty = {name: value for name, value in vars(blank).items() if name in counted}
    made_for_copy(empty.get("pool"), context)
    return from_state(pool, with_changes(pool, **empty))


@builtin("redis.connection.AbstractConnection", "redis.asyncio.connection.AbstractConnection")
def reduce_connection(connection: Any, context: Context) -> Reduction:
    """A client holds one itself only while the server keeps state for it."""
    if getattr(connection, "_sock", None) or getattr(connection, "_writer", None):
        raise UnpicklableError(
            "a subscription, WATCH or single connection cannot move; send a client with a pool"
        )
    return LEFT_TO_PICKLE
