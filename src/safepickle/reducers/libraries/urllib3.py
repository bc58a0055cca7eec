"""urllib3's connection pools, which boto3's clients hold too."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.threads import made_for_copy
from safepickle.reducers.stdlib.tls import client_context

builtin = Family(Holds.VIEW)


@builtin("urllib3.poolmanager.PoolManager")
def reduce_manager(manager: Any, context: Context) -> Reduction:
    expect(manager, "pools", "connection_pool_kw")
    pools = type(manager.pools)(manager.pools._maxsize, manager.pools.dispose_func)
    options = _with_context(manager.connection_pool_kw, context)
    return from_state(manager, with_changes(manager, pools=pools, connection_pool_kw=options))


@builtin("urllib3.connectionpool.HTTPConnectionPool")
def reduce_pool(pool: Any, context: Context) -> Reduction:
    expect(pool, "pool", "conn_kw", "QueueCls")
    slots = pool.pool  # None once closed
    slots = slots and made_for_copy(pool.QueueCls(slots.maxsize), context)
    for _ in range(slots.maxsize if slots else 0):
        slots.put(None)  # room for a connection that is not made yet
    options = _with_context(pool.conn_kw, context)
    return from_state(pool, with_changes(pool, pool=slots, conn_kw=options))


def _with_context(options: dict[str, Any], context: Context) -> dict[str, Any]:
    if "ssl_context" not in options:
        return options
    return {**options, "ssl_context": client_context(options["ssl_context"], context)}
