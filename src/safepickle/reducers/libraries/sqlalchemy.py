"""SQLAlchemy. All of an engine travels but its connections, so a copy is as after `dispose()`."""

from __future__ import annotations

import inspect
import os
import pathlib
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

import sqlalchemy

from safepickle.errors import UnpicklableError
from safepickle.rebuild import engines as rebuild
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.instances import blank
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, with_changes

builtin = Family(Holds.VIEW)

_IN_MEMORY = "its database is in this process's memory; keep it in a file"


@builtin("sqlalchemy.engine.base.Engine")
def reduce_engine(engine: Any, context: Context) -> Reduction:
    expect(engine, "_compiled_cache")
    changes = {}
    if (cache := engine._compiled_cache) is not None:
        empty = Call(type(cache), cache.capacity, cache.threshold, cache.size_alert)
        changes["_compiled_cache"] = context.shared(("cache", id(cache)), cache, lambda: empty)
    state = *_state(engine, context, changes), list(_records(engine, context))
    if "_proxied" in vars(engine):  # from execution_options()
        arguments = type(engine), engine._proxied
        return two_phase(rebuild.joined_engine, arguments, rebuild.fill_with_listeners, state)
    return two_phase(blank, (type(engine),), rebuild.fill_with_listeners, state)


@builtin("sqlalchemy.engine.default.DefaultDialect")
def reduce_dialect(dialect: Any, context: Context) -> Reduction:
    changes = {}
    if "_decoder" in vars(dialect):  # 1.4 has a compiled one
        factory = sys.modules["sqlalchemy.processors"].to_unicode_processor_factory
        changes["_decoder"] = Call(factory, dialect.encoding)
    state: tuple[Any, ...] = *_state(dialect, context, changes), []
    return two_phase(blank, (type(dialect),), rebuild.fill_with_listeners, state)


@builtin("sqlalchemy.pool.base.Pool")
def reduce_pool(pool: Any, context: Context) -> Reduction:
    expect(pool, "_creator", "_invoke_creator", "_dialect", "_invalidate_time")
    changes, connections = _emptied(pool)
    if getattr(pool._dialect, "name", None) == "sqlite":
        _check_is_on_disk(pool, connections)
        if rebuild.is_sqlalchemys(pool._creator):
            creator = _sendable(pool._creator, context, _anchored(pool._creator))
            changes.update({k: creator for k, v in vars(pool).items() if v is pool._creator})
    state: tuple[Any, ...] = *_state(pool, context, {"_invalidate_time": 0, **changes}), []
    return two_phase(blank, (type(pool),), rebuild.fill_with_listeners, state)


def _emptied(pool: Any) -> tuple[dict[str, Any], list[Any]]:
    """What a new pool has in place of connections, and their records: None for one that is lent."""
    if isinstance(pool, sqlalchemy.pool.QueuePool):
        expect(pool, "_pool", "_overflow")
        queue = pool._pool
        empty = Call(type(queue), queue.maxsize, queue.use_lifo)
        idle = list(getattr(queue, "queue", ()))  # an async pool does not show them
        unseen = [None] * (pool._overflow + queue.maxsize - len(idle))
        return {"_pool": empty, "_overflow": -queue.maxsize}, [*idle, *unseen]
    if isinstance(pool, sqlalchemy.pool.SingletonThreadPool):
        expect(pool, "_conn", "_fairy", "_all_conns")
        per_thread = {name: Call(threading.local) for name in ("_conn", "_fairy")}
        return {**per_thread, "_all_conns": set()}, list(pool._all_conns)
    if isinstance(pool, sqlalchemy.pool.AssertionPool):
        expect(pool, "_conn", "_checked_out", "_checkout_traceback")
        unused = {"_conn": None, "_checked_out": False, "_checkout_traceback": None}
        return unused, [pool._conn] if pool._conn else []
    is_static = isinstance(pool, sqlalchemy.pool.StaticPool) and "connection" in vars(pool)
    return {}, [pool.connection] if is_static else []


def _check_is_on_disk(pool: Any, connections: list[Any]) -> None:
    """Refuse an SQLite database that may have data in memory."""
    if not rebuild.is_sqlalchemys(pool._creator):
        if not all(_has_a_file(record, pool._dialect) for record in connections):
            raise UnpicklableError(
                "its creator's database may be in this process's memory; "
                "keep it in a file, and call dispose() first"
            )
        return
    path, query = _database(pool._creator)
    # Any connection in the process may have filled a shared one.
    is_shared = query.get("vfs") == "memdb" or query.get("cache") == "shared"
    if path is None and (connections or is_shared):
        raise UnpicklableError(_IN_MEMORY)


def _database(creator: Any) -> tuple[str | None, dict[str, str]]:
    """The path that SQLite is given, or None for memory, and the options of a URI."""
    path, query = _first_argument(creator)[1], {}
    if path.startswith("file:"):
        uri = urllib.parse.urlsplit(path)
        path, query = urllib.parse.unquote(uri.path), dict(urllib.parse.parse_qsl(uri.query))
    in_memory = query.get("mode") == "memory" or query.get("vfs") == "memdb"
    return None if in_memory or path in ("", ":memory:") else path, query


def _first_argument(creator: Any) -> tuple[str, str]:
    """The variable in which `create_engine` keeps the driver's arguments, and the first of them."""
    variables = closure_variables(creator)
    name = "cargs_tup" if "cargs_tup" in variables else "cargs"
    return name, next(iter(variables[name]), None) or ""


def _anchored(creator: Any) -> dict[str, Any]:
    """The creator's arguments with an absolute path. SQLAlchemy leaves that of a URI relative."""
    path, _ = _database(creator)
    if path is None or os.path.isabs(path) or path.startswith("/"):
        return {}
    name, given = _first_argument(creator)
    if given.startswith("file:"):
        return {name: [f"{pathlib.Path.cwd().as_uri()}/{given.removeprefix('file:')}"]}
    return {name: [os.path.abspath(given)]}


def _has_a_file(record: Any, dialect: Any) -> bool:
    """Whether an open connection says that its database is a file."""
    if record is None or dialect.is_async:
        return False
    if record.dbapi_connection is None:  # closed, and its data with it
        return True
    try:
        return bool(record.dbapi_connection.execute("pragma database_list").fetchall()[0][2])
    except dialect.dbapi.Error:  # as it is another thread's
        return False


def _state(obj: Any, context: Context, changes: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The attributes and the events of an engine, pool or dialect."""
    variables = vars(obj).copy()
    remade = [name for name in variables if _is_worked_out(type(obj), name)]
    closures = {k: _sendable(v, context) for k, v in variables.items() if rebuild.is_sqlalchemys(v)}
    if isinstance(logger := variables.get("logger"), sqlalchemy.log.InstanceLogger):
        # Its constructor adds the handler that `echo` prints through.
        changes = {"logger": Call(type(logger), logger.echo, logger.logger.name), **changes}
    events = [
        (
            name,
            _sendable(list(collection.parent_listeners), context),
            _sendable(list(collection.listeners), context),
            getattr(collection, "_is_asyncio", False),
        )
        for name, collection in _collections(obj)
    ]
    return with_changes(obj, ("dispatch", *remade), **{**closures, **changes}), events


def _is_worked_out(cls: type, name: str) -> bool:
    """Whether SQLAlchemy makes an attribute on first use, as a cache or a static connection."""
    kind = inspect.getattr_static(cls, name, None)
    return isinstance(kind, sqlalchemy.util.memoized_property)


def _collections(obj: Any) -> Iterator[tuple[str, Any]]:
    """The events that have listeners, less those of the engine that this one was derived from."""
    for name in type(obj).dispatch._event_names:
        collection = getattr(obj.dispatch, name)
        if own := getattr(collection, "local", collection):
            yield name, own


def _records(engine: Any, context: Context) -> Iterator[tuple[Any, ...]]:
    """What each listener was added to. The engine takes events for its pool and dialect too."""
    for owner in engine, engine.pool, engine.dialect:
        for name, collection in _collections(owner):
            for listener in list(collection.listeners):
                function = rebuild.unwrapped(listener)
                for target in () if rebuild.is_sqlalchemys(function) else (engine, owner):
                    if sqlalchemy.event.contains(target, name, function):
                        yield target, name, function, owner, _sendable(listener, context)


def _sendable(value: Any, context: Context, changes: dict[str, Any] | None = None) -> Any:
    """`value`, with SQLAlchemy's closures named: their bytecode would tie it to one Python."""
    if type(value) is list and any(map(rebuild.is_sqlalchemys, value)):
        return [_sendable(item, context) for item in value]
    if not rebuild.is_sqlalchemys(value):
        return value

    def by_name() -> Any:
        outer = value.__qualname__.partition(".<locals>")[0]
        place = value.__globals__["__name__"], outer, value.__code__.co_name
        codes = rebuild.inner_codes(*place)
        if value.__code__ not in codes or value.__kwdefaults__:
            return value
        variables = {k: _sendable(v, context) for k, v in closure_variables(value).items()}
        parts = codes.index(value.__code__), {**variables, **(changes or {})}, value.__defaults__
        return Call(rebuild.inner_function, *place, *parts)

    return context.shared(("closure", id(value)), value, by_name)


@builtin("sqlalchemy.orm.session.Session")
def reduce_session(orm_session: Any, context: Context) -> Reduction:
    raise UnpicklableError("a session's work cannot move; send the engine, or the rows")


@builtin("sqlalchemy.orm.mapper.Mapper")
def reduce_mapper(mapper: Any, context: Context) -> Reduction:
    if not context.by_name(mapper.class_):
        raise UnpicklableError(
            "a mapped class cannot go by value; define it in an importable module"
        )
    return sqlalchemy.inspect, (mapper.class_,)
