"""Built-in reducers are registered as users' are, and users' may take the context as they do."""

import functools
import io
import logging
import pickle
import socket
import threading
import types

import pytest
from support import ROOT, run_python

import safepickle
from safepickle import builtin_registry
from safepickle.reducers.packages import FILES_BY_PACKAGE
from safepickle.registry import takes_context


class Job:
    def __init__(self, *parts):
        self.parts = parts


def name_of(target):
    return target if isinstance(target, str) else f"{target.__module__}.{target.__qualname__}"


@pytest.mark.parametrize(
    "cls", [types.CellType, types.FunctionType, types.CodeType, types.MethodType, type]
)
def test_code_has_entries_too(cls):
    assert cls in builtin_registry and builtin_registry.lookup(cls) is not None


def test_the_table_of_packages_leads_to_every_entry():
    for entry in builtin_registry:
        steps = name_of(entry.target).split(".")
        keys = [".".join(steps[: count + 1]) for count in range(len(steps))]
        files = [f"safepickle.reducers.{f}" for key in keys for f in FILES_BY_PACKAGE.get(key, ())]
        assert entry.reducer.__module__ in files, entry
        assert takes_context(entry.reducer), entry


def test_every_file_that_registers_reducers_is_listed():
    folder = ROOT / "src" / "safepickle" / "reducers"
    files = (f for f in folder.rglob("*.py") if "\nbuiltin = Family(" in f.read_text("utf-8"))
    names = {".".join(f.relative_to(folder).with_suffix("").parts) for f in files}
    listed = {file for files in FILES_BY_PACKAGE.values() for file in files}
    assert {name.removesuffix(".__init__") for name in names} == listed


def test_a_file_is_imported_when_its_package_is_met(tmp_path):
    script = """
import logging, sys, safepickle
safepickle.dumps(lambda: 1)
print("safepickle.reducers.stdlib.loggers" in sys.modules)
safepickle.dumps(logging.Logger("own"))
print("safepickle.reducers.stdlib.loggers" in sys.modules, "numpy" in sys.modules)
"""
    assert run_python("-c", script, cwd=tmp_path).stdout == "False\nTrue False\n"


def test_it_is_read_only():
    lock = type(threading.Lock())
    with pytest.raises(TypeError, match="read-only"):
        builtin_registry.register(lock, lambda _: (int, ()))
    with pytest.raises(TypeError, match="read-only"):
        builtin_registry.unregister(lock)
    assert type(safepickle.copy(threading.Lock())) is lock
    assert len(builtin_registry.copy()) == len(builtin_registry)
    assert pickle.loads(pickle.dumps(builtin_registry)) is builtin_registry


def test_a_built_in_reducer_serves_another_type():
    class Hooked(logging.Logger):
        def __reduce__(self):
            raise TypeError("cannot pickle it")

    registry = safepickle.Registry()
    registry.register(Hooked, builtin_registry.lookup(logging.Logger))
    copy = safepickle.copy(Hooked("own", logging.ERROR), registry=registry)
    assert (type(copy), copy.level) == (Hooked, logging.ERROR)


def keep_what_can_move(job, context):
    return Job, tuple(part for part in job.parts if context.mark_optional(part))


@functools.wraps(keep_what_can_move)
def decorated(*arguments, **keywords):
    return keep_what_can_move(*arguments, **keywords)


class Keeper:
    def __call__(self, job, *, context):
        return keep_what_can_move(job, context)


@pytest.mark.parametrize(
    "reducer",
    [
        keep_what_can_move,
        Keeper(),
        Keeper().__call__,
        functools.partial(keep_what_can_move),
        decorated,
    ],
)
def test_a_users_reducer_may_take_the_context(reducer):
    registry = safepickle.Registry()
    registry.register(Job, reducer)
    with socket.socket() as culprit:
        assert safepickle.copy(Job([1], culprit), registry=registry).parts == ([1],)


def test_a_parameter_that_is_only_called_context_gets_none():
    class Owner:
        def reduce(self, context):
            return Job, context.parts

    class OwnPickler(safepickle.Pickler):
        dispatch_table = {Job: lambda job, context="own": (Job, (context,))}  # noqa: RUF012

    registry = safepickle.Registry()
    registry.register(Job, Owner().reduce)
    assert safepickle.copy(Job(1), registry=registry).parts == (1,)
    OwnPickler(file := io.BytesIO()).dump(Job())
    assert pickle.loads(file.getvalue()).parts == ("own",)
    with pytest.raises(TypeError, match="takes only the object"):
        registry.register(Job, lambda job, context, /: NotImplemented)
