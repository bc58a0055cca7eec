"""SQLAlchemy. An engine is made again from its settings, and connects when it is first used."""

from __future__ import annotations

from typing import Any

import sqlalchemy

from safepickle.errors import UnpicklableError
from safepickle.rebuild import libraries as rebuild
from safepickle.rebuild.bytecode import closure_variables
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)

_FACTORY = "sqlalchemy.engine.create"
_POOL_OPTIONS = {
    "_recycle": "pool_recycle",
    "_pre_ping": "pool_pre_ping",
    "_orig_logging_name": "pool_logging_name",
    "_max_overflow": "max_overflow",
    "_timeout": "pool_timeout",
    "size": "pool_size",
}


@builtin("sqlalchemy.engine.base.Engine")
def reduce_engine(engine: Any, context: Context) -> Reduction:
    if "_proxied" in vars(engine):  # from execution_options()
        return rebuild.engine_with_options, (engine._proxied, dict(engine.get_execution_options()))
    pool = engine.pool
    expect(pool, "_creator", "_recycle", "_pre_ping", "_reset_on_return")
    in_memory = (
        engine.url.database in (None, "", ":memory:") or "memory" in engine.url.query.values()
    )
    if (
        engine.name == "sqlite"
        and in_memory
        and (vars(pool).get("_all_conns") or "connection" in vars(pool))
    ):
        raise UnpicklableError("its database is in this process's memory; keep it in a file")
    options = {
        "echo": engine.echo,
        "logging_name": engine.logging_name,
        "hide_parameters": engine.hide_parameters,
        "execution_options": dict(engine.get_execution_options()),
        **_pool_options(pool),
        **_dialect_options(engine.dialect),
    }
    if type(engine).__module__.startswith("sqlalchemy.future"):  # 1.4's engine with 2.0's ways
        options["future"] = True
    listeners = [_listeners(target) for target in (engine, pool, engine.dialect)]
    return two_phase(rebuild.engine, (engine.url, options), rebuild.fill_engine, listeners)


def _pool_options(pool: Any) -> dict[str, Any]:
    options = {
        option: vars(pool)[name] for name, option in _POOL_OPTIONS.items() if name in vars(pool)
    }
    options["pool_reset_on_return"] = {"reset_commit": "commit", "reset_none": None}.get(
        pool._reset_on_return.name, "rollback"
    )
    if isinstance(pool, sqlalchemy.pool.QueuePool):
        options.update(pool_size=pool.size(), pool_use_lifo=pool._pool.use_lifo)
    if getattr(pool._creator, "__module__", None) == _FACTORY:
        options["connect_args"] = dict(closure_variables(pool._creator)["cparams"])
    else:
        options["creator"] = pool._creator
    return {"poolclass": type(pool), **options}


def _dialect_options(dialect: Any) -> dict[str, Any]:
    """The constructor's arguments, as far as they left the dialect unlike a default one."""
    ours, default = vars(dialect), vars(type(dialect)(dbapi=dialect.dbapi))
    options = {}
    if hasattr(dialect, "_on_connect_isolation_level"):  # in 1.4 it has the argument's name
        options["isolation_level"] = dialect._on_connect_isolation_level
    for option in sqlalchemy.util.get_cls_kwargs(type(dialect)) - {"compiler_linting"}:
        for name in (option, f"_{option}"):
            if name in ours and ours[name] != default.get(name):
                options[option] = ours[name]
    return options


def _listeners(target: Any) -> dict[str, list[Any]]:
    """The event listeners that the user added. create_engine adds its own again."""
    events = target.dispatch._event_descriptors
    added = {event.name: [f for f in event.listeners if not _is_built_in(f)] for event in events}
    return {name: functions for name, functions in added.items() if functions}


def _is_built_in(listener: Any) -> bool:
    if getattr(listener, "__module__", None) == "sqlalchemy.util.langhelpers":  # runs it once
        listener = closure_variables(listener)["fn"]
    return getattr(listener, "__module__", None) in (_FACTORY, "sqlalchemy.engine.default")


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
