"""urllib3's connection pools, which requests' sessions and boto3's clients hold too."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.threads import made_for_copy
from safepickle.reducers.stdlib.tls import Use, used_by_client

builtin = Family(Holds.VIEW)

_AUTHORITIES = ("ca_certs", "ca_cert_dir", "ca_cert_data")


@builtin("urllib3.poolmanager.PoolManager")
def reduce_manager(manager: Any, context: Context) -> Reduction:
    """A manager keeps its pools, since each may have been given a setting, such as a pin."""
    return from_state(manager, with_changes(manager, pools=_note_manager(manager, context)))


@builtin("urllib3.connectionpool.HTTPConnectionPool")
def reduce_pool(pool: Any, context: Context) -> Reduction:
    _note_pool(pool, context)
    slots = pool.pool  # None once closed
    slots = slots and made_for_copy(type(slots)(slots.maxsize), context)
    for _ in range(slots.maxsize if slots else 0):
        slots.put(None)  # room for a connection that is not made yet
    return from_state(pool, with_changes(pool, pool=slots))


def note_managers(managers: Iterable[Any], context: Context) -> None:
    """Note the TLS contexts of managers whose owner names the authorities at each request."""
    for manager in managers:
        if hasattr(manager, "connection_pool_kw"):  # an adapter may have another kind
            _note_manager(manager, context)
            _note_options(manager.connection_pool_kw, context).gets_authorities = True


def _note_manager(manager: Any, context: Context) -> Any:
    """Note a manager's TLS contexts. Gives a copy of its pools, which no other thread changes."""
    expect(manager, "pools", "connection_pool_kw")
    expect(manager.pools, "lock", "_container")
    _note_options(manager.connection_pool_kw, context)
    pools = copy.copy(manager.pools)
    with pools.lock:
        pools._container = pools._container.copy()
    for pool in pools._container.values():
        _note_pool(pool, context)
    return pools


def _note_pool(pool: Any, context: Context) -> None:
    expect(pool, "pool", "conn_kw")
    options = {**pool.conn_kw, **vars(pool), "_proxy_config": pool.proxy_config}
    use = _note_options(options, context)
    if pool.pool and any(list(pool.pool.queue)):  # only a connection that worked is put back
        use.got_certificate |= bool(options.get("cert_file"))
        use.got_locations.add((options.get("ca_certs"), options.get("ca_cert_data")))


def _note_options(options: dict[str, Any], context: Context) -> Use:
    """Note the TLS contexts for the proxy and for the server. Gives the use of the latter."""
    for_proxy = getattr(options.get("_proxy_config"), "ssl_context", None)
    for tls in (for_proxy, options.get("ssl_context")):
        use = used_by_client(tls, context)
        use.gets_authorities |= any(map(options.get, _AUTHORITIES))
    return use
