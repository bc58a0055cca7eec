"""The copy of a SQLAlchemy engine has all but the original's connections."""

import json
import sqlite3
import types
from pathlib import Path

import pytest
from support import run_python

import safepickle

sa = pytest.importorskip("sqlalchemy")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
POOLS = ["QueuePool", "SingletonThreadPool", "StaticPool", "AssertionPool"]
FILE = "sqlite:///data.db"
heard = []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    heard.clear()


def run(engine, statement):
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def plain(obj):
    kinds = (bool, int, float, str, tuple, type(None))
    return {name: value for name, value in vars(obj).items() if isinstance(value, kinds)}


@pytest.mark.parametrize(
    "options",
    [
        {"echo_pool": "debug", "pool_logging_name": "p", "logging_name": "e"},
        {"enable_from_linting": False, "hide_parameters": True, "query_cache_size": 0},
        {"isolation_level": "AUTOCOMMIT", "label_length": 9, "max_identifier_length": 20},
        {"paramstyle": "named", "json_serializer": json.dumps, "native_datetime": True},
        {"poolclass": sa.pool.QueuePool, "pool_size": 2, "max_overflow": 1, "pool_timeout": 3},
        {"pool_recycle": 5, "pool_pre_ping": True, "pool_reset_on_return": None},
        *({"poolclass": getattr(sa.pool, name)} for name in [*POOLS, "NullPool"]),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("is_used", [False, True])
def test_a_copy_is_the_engine_after_dispose(options, is_used):
    engine = sa.create_engine(FILE, **options)
    if is_used:
        run(engine, "create table t (a)")
    engine.label = engine.dialect.label = "added"
    payload = safepickle.dumps(engine)
    copy = safepickle.loads(payload)
    engine.dispose()
    assert "safepickle.rebuild.functions.code" not in safepickle.scan(payload).names
    assert plain(copy) == plain(engine) and plain(copy.pool) == plain(engine.pool)
    assert plain(copy.dialect) == plain(engine.dialect)
    assert copy.pool._dialect is copy.dialect
    assert run(copy, "select count(*) from sqlite_master where 'a' regexp 'a'") == is_used


def test_the_driver_is_kept():
    def connect(*arguments, **options):
        connection = sqlite3.connect(*arguments, **options)
        connection.create_function("driver", 0, lambda: "other")
        return connection

    driver = types.SimpleNamespace(connect=connect, paramstyle="qmark", Error=sqlite3.Error)
    driver.sqlite_version_info = sqlite3.sqlite_version_info
    assert run(safepickle.copy(sa.create_engine(FILE, module=driver)), "select driver()") == "other"


@pytest.mark.parametrize("url", [FILE, "sqlite:///file:data.db?uri=true"])
def test_a_relative_path_names_the_same_file_elsewhere(url, monkeypatch):
    engine = sa.create_engine(url)
    run(engine, "create table t as select 7")
    payload = safepickle.dumps(engine)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert run(safepickle.copy(safepickle.loads(payload)), "select * from t") == 7


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(
    "name", ["", ":memory:", "file::memory:?uri=true", "file:a?mode=memory&uri=true", "creator"]
)
def test_a_database_in_memory_is_refused_once_it_is_used(name, pool):
    options = {"creator": lambda: sqlite3.connect(":memory:")} if name == "creator" else {}
    engine = sa.create_engine(f"sqlite:///{name}", poolclass=getattr(sa.pool, pool), **options)
    assert run(safepickle.copy(engine), "select 1") == 1
    run(engine, "create table t (a)")
    with pytest.raises(safepickle.UnpicklableError, match="memory"):
        safepickle.dumps(engine)


@pytest.mark.parametrize("name", ["file::memory:?cache=shared", "file:/a?vfs=memdb"])
def test_a_shared_database_in_memory_is_always_refused(name):
    engine = sa.create_engine(f"sqlite:///{name}&uri=true", poolclass=sa.pool.NullPool)
    with pytest.raises(safepickle.UnpicklableError, match="memory"):
        safepickle.dumps(engine)


def test_a_creator_and_a_shared_pool_are_kept():
    pool = sa.pool.QueuePool(lambda: sqlite3.connect("data.db"))
    engines = [sa.create_engine("sqlite://", pool=pool) for _ in range(2)]
    run(engines[0], "create table t as select 7")
    first, second = safepickle.copy(engines)
    assert first.pool is second.pool and run(second, "select * from t") == 7


def early(connection, record):
    try:
        connection.execute("select 'a' regexp 'a'")
    except sqlite3.OperationalError:
        heard.append("before SQLAlchemy's own")


def late(*arguments):
    heard.append("late")


def test_listeners_keep_their_order_and_can_be_removed():
    engine = sa.create_engine(FILE, poolclass=sa.pool.NullPool)
    sa.event.listen(engine, "connect", late)
    sa.event.listen(engine, "connect", early, insert=True)
    sa.event.listen(engine, "before_cursor_execute", late)
    copy = safepickle.copy(engine)
    run(copy, "select 1")
    assert heard == ["before SQLAlchemy's own", "late", "late"]
    for name in "connect", "before_cursor_execute":
        sa.event.remove(copy, name, late)
    run(copy, "select 1")
    assert heard[3:] == ["before SQLAlchemy's own"]


def test_a_derived_engine_keeps_its_own_listeners_and_options():
    parent = sa.create_engine(FILE)
    derived = parent.execution_options(isolation_level="READ UNCOMMITTED")
    sa.event.listen(derived, "begin", late)
    parent.derived = derived
    derived, parent = safepickle.copy((derived, parent))
    assert (run(parent, "pragma read_uncommitted"), heard) == (0, [])
    assert (run(derived, "pragma read_uncommitted"), heard) == (1, ["late"])
    assert derived.pool is parent.pool


CLASS_LISTENER = """
import sqlalchemy as sa, safepickle

@sa.event.listens_for(sa.engine.Engine, "connect")
def count(connection, record):
    (count,) = connection.execute("pragma user_version").fetchone()
    connection.execute(f"pragma user_version = {count + 1}")

engine = sa.create_engine("sqlite://")
assert safepickle.copy(engine).connect().exec_driver_sql("pragma user_version").scalar() == 1
safepickle.save(engine, "engine.pkl")
"""


def test_a_listener_of_the_class_runs_once_here_and_elsewhere(tmp_path):
    run_python("-c", CLASS_LISTENER, cwd=tmp_path)
    assert run(safepickle.load("engine.pkl"), "pragma user_version") == 1
