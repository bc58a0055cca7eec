"""The settings of what a dump makes afresh, read from the object and not from its reducer.

Each reader leaves out only the live resource, so a setting that nobody thought of is compared too.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterable
from types import GetSetDescriptorType
from typing import Any

from safepickle.diagnose.attributes import real_attributes
from safepickle.errors import type_name
from safepickle.hashing.nodes import Form, Node
from safepickle.rebuild.bytecode import closure_variables

Parts = dict[str, Any]
SettingsReader = Callable[[Any], Parts]

_TLS_EXTENSIONS = {10: ".<curves>", 13: ".<signature algorithms>", 16: ".<ALPN protocols>"}
_ENGINE_MAKERS = ("sqlalchemy.engine.create", "sqlalchemy.engine.default")
_WEAK_MACHINERY = ("data", "_remove", "_pending_removals", "_iterating", "_dirty_len")


def reader_for(lineage: Iterable[str]) -> SettingsReader | None:
    """The reader for the first of these names of a class and its bases that has one."""
    return next((_READERS[name] for name in lineage if name in _READERS), None)


def _without(*live: str) -> SettingsReader:
    return functools.partial(real_attributes, without=live)


def _tls_context(context: Any) -> Parts:
    """It is read through its base in C, since a subclass may answer for another context."""
    base = sys.modules["_ssl"]._SSLContext
    parts = real_attributes(context)
    for name, field in vars(base).items():
        if type(field) is GetSetDescriptorType:
            parts[f".{name}"] = field.__get__(context)
    authorities = [hashlib.sha256(der).digest() for der in base.get_ca_certs(context, True)]
    return {
        **parts,
        **_hello(context),
        ".get_ciphers()": " ".join(cipher["name"] for cipher in base.get_ciphers(context)),
        ".get_ca_certs()": b"".join(sorted(authorities)),
        # This also counts revocation lists, and certificates that are no authority's.
        ".cert_store_stats()": base.cert_store_stats(context),
    }


def _hello(context: Any) -> Parts:
    """The settings that have no getter, from the first message of a handshake in memory."""
    ssl = sys.modules["ssl"]
    if context.protocol == ssl.PROTOCOL_TLS_SERVER:
        return {}
    sent, wrap = ssl.MemoryBIO(), sys.modules["_ssl"]._SSLContext._wrap_bio
    with contextlib.suppress(ssl.SSLError):  # no answer comes
        wrap(context, ssl.MemoryBIO(), sent, False, "localhost").do_handshake()
    sent.read(43)  # two headers, a version and a random number

    def field(width: int) -> bytes:
        return bytes(sent.read(int.from_bytes(sent.read(width), "big")))

    field(1), field(2), field(1), sent.read(2)  # session, ciphers, compression, and a length
    extensions = {}
    while sent.pending:
        number = int.from_bytes(sent.read(2), "big")
        extensions[number] = field(2)
    return {label: extensions.get(number) for number, label in _TLS_EXTENSIONS.items()}


def _http_pool(pool: Any) -> Parts:
    parts = real_attributes(pool, ["pool", "num_connections", "num_requests"])
    return {**parts, ".pool.maxsize": pool.pool and pool.pool.maxsize}


def _engine(engine: Any) -> Parts:
    parts = real_attributes(engine, ["dispatch", "logger", "_compiled_cache", "_has_events"])
    capacity = getattr(engine._compiled_cache, "capacity", None)
    return {**parts, **_listeners(engine), ".<query_cache_size>": capacity}


def _sql_pool(pool: Any) -> Parts:
    connections = "_pool", "_conn", "_all_conns", "_fairy", "connection", "_checked_out"
    counters = "_overflow", "_invalidate_time", "_store_traceback", "_checkout_traceback"
    parts = real_attributes(pool, [*connections, *counters, "dispatch", "logger", "_has_events"])
    if "_pool" in vars(pool):
        parts.update({".size()": pool.size(), ".<use_lifo>": pool._pool.use_lifo})
    return {**parts, **_listeners(pool)}


def _dialect(dialect: Any) -> Parts:
    """Its driver and its arguments. The rest is what the first connection tells of the server."""
    arguments = sys.modules["sqlalchemy.util"].get_cls_kwargs(type(dialect))
    prefixes = "", "_", "_on_connect_", "_user_defined_"
    labels = {f".{prefix}{name}" for name in (*arguments, "dbapi") for prefix in prefixes}
    labels.discard(".max_identifier_length")  # the server's, unless it is the user's
    parts = {label: part for label, part in real_attributes(dialect).items() if label in labels}
    return {**parts, **_listeners(dialect)}


def _listeners(target: Any) -> Parts:
    """Each event's listeners in their order, but for those on the class, which stay behind."""
    found = {}
    for event in target.dispatch._event_descriptors:
        own = getattr(event, "local", event).listeners  # a joined event also has its parent's
        if own:
            found[f".dispatch.{event.name}"] = Node("listeners", list(map(_listener, own)))
    return found


def _listener(listener: Any) -> object:
    """SQLAlchemy's own count by name, since they note whether they have run."""
    inner = listener
    if getattr(listener, "__module__", None) == "sqlalchemy.util.langhelpers":
        inner = closure_variables(listener).get("fn", listener)
    return inner.__qualname__ if getattr(inner, "__module__", None) in _ENGINE_MAKERS else listener


def _file_lock(lock: Any) -> Parts:
    names = "timeout", "mode", "blocking", "poll_interval", "lifetime", "is_singleton"
    parts = {f".{name}": getattr(lock, name) for name in names if hasattr(lock, name)}
    return {**parts, ".is_thread_local()": lock.is_thread_local()}


def _torch_generator(generator: Any) -> Parts:
    return {".device": str(generator.device), ".get_state()": generator.get_state()}


def _weak_reference(ref: Any) -> Parts:
    return {"()": weakref.ref.__call__(ref), **real_attributes(ref)}


def _weak_method(ref: Any) -> Parts:
    return {"()": weakref.WeakMethod.__call__(ref)}


def _weak_set(items: Any) -> Parts:
    alive = Node("items", list(weakref.WeakSet.__iter__(items)), Form.SET)
    return {"": alive, **real_attributes(items, _WEAK_MACHINERY)}


def _weak_mapping(base: Any, mapping: Any) -> Parts:
    alive = Node("items", [part for pair in base.items(mapping) for part in pair], Form.MAPPING)
    return {"": alive, **real_attributes(mapping, _WEAK_MACHINERY)}


_httpcore_pool = _without("_connections", "_requests")
_redis_pool = _without(
    *("_available_connections", "_in_use_connections", "_connections", "pool"),
    *("_created_connections", "_background_releases", "pid"),
)
_READERS: dict[str, SettingsReader] = {
    "_ssl._SSLContext": _tls_context,
    "requests.sessions.Session": real_attributes,
    "requests.adapters.HTTPAdapter": real_attributes,
    "urllib3.poolmanager.PoolManager": real_attributes,
    "urllib3.connectionpool.HTTPConnectionPool": _http_pool,
    "httpcore.ConnectionPool": _httpcore_pool,
    "httpcore.AsyncConnectionPool": _httpcore_pool,
    "httpcore2.ConnectionPool": _httpcore_pool,
    "httpcore2.AsyncConnectionPool": _httpcore_pool,
    "redis.connection.ConnectionPool": _redis_pool,
    "redis.asyncio.connection.ConnectionPool": _redis_pool,
    "sqlalchemy.engine.base.Engine": _engine,
    "sqlalchemy.pool.base.Pool": _sql_pool,
    "sqlalchemy.engine.default.DefaultDialect": _dialect,
    "filelock._api.BaseFileLock": _file_lock,
    "filelock._core._lock.BaseFileLock": _file_lock,
    "torch._C.Generator": _torch_generator,
    type_name(weakref.ref): _weak_reference,
    "weakref.WeakMethod": _weak_method,
    "_weakrefset.WeakSet": _weak_set,
    "weakref.WeakKeyDictionary": functools.partial(_weak_mapping, weakref.WeakKeyDictionary),
    "weakref.WeakValueDictionary": functools.partial(_weak_mapping, weakref.WeakValueDictionary),
}
