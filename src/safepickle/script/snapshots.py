"""What another process has of this one's `__main__`: by fork, or by running the script again."""

from __future__ import annotations

import ast
import contextlib
import dis
import enum
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from safepickle.imports import importing
from safepickle.rebuild import script
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.tracking import constant_stamp
from safepickle.script.namespace import is_definition

START_METHODS = ("fork", "spawn", "forkserver")
_SMALL = 4096  # characters or items
_SAMPLED = 16


class Has(enum.Enum):
    """What a process has under one of the script's names."""

    SAME = enum.auto()
    OLDER = enum.auto()
    NOTHING = enum.auto()
    UNKNOWN = enum.auto()


class MainSnapshot:
    """The script as a child that starts now will have it. It keeps no large object alive.

    A child keeps one for its parent too, and only that one has a `pid`.
    """

    def __init__(self, start_method: str, pid: int | None = None) -> None:
        self.start_method = start_method
        self.pid = pid
        self.token = os.urandom(8)
        self._sender = script.family, os.getpid()
        self._marks = {name: _mark(value) for name, value in _variables().items()}
        self._rerun = None if start_method == "fork" else _rerun(_script_path())

    def __getstate__(self) -> dict[str, object]:
        return {"token": self.token, "_sender": self._sender}  # all that `arrive` needs

    def arrive(self) -> None:
        """Called in the child, once it has its `__main__`."""
        global _parent
        script.family, parent = self._sender
        script.tokens[self.token] = os.getpid()
        _parent = MainSnapshot("fork", parent)

    def has(self, name: str, value: object) -> Has:
        is_known = name in self._marks
        is_same = is_known and _matches(self._marks[name], value)
        rerun = self._rerun
        if self.pid and name in script.delivered and not is_definition(value):
            return Has.SAME  # it came from there
        if rerun is None:
            return Has.SAME if is_same else Has.OLDER if is_known else Has.NOTHING
        if name not in rerun.unguarded and not name.startswith("__"):
            may_have_it = rerun.unguarded and is_known and name not in rerun.guarded
            return Has.UNKNOWN if may_have_it else Has.NOTHING
        if name in rerun.guarded or (is_known and not is_same):
            return Has.OLDER
        return Has.SAME if name in rerun.certain or name.startswith("__") else Has.UNKNOWN

    def is_current(self, start_method: str) -> bool:
        variables = _variables()
        return (
            start_method == self.start_method
            and variables.keys() == self._marks.keys()
            and all(_matches(self._marks[name], value) for name, value in variables.items())
        )


def _variables() -> dict[str, Any]:
    return {**vars(sys.modules["__main__"]), **script.namespace()}


def _is_small_constant(value: Any) -> bool:
    return is_constant(value) and (not hasattr(value, "__len__") or len(value) <= _SMALL)


def _mark(value: Any) -> Any:
    """Tells later whether a name still has this value, which must not be kept alive for that."""
    kind = type(value)
    if kind.__weakrefoffset__:
        return weakref.ref(value)
    if _is_small_constant(value):
        return constant_stamp(value)
    if kind not in (list, tuple, dict, str, bytes):
        return kind, id(value)
    # A new container may get a freed one's address, so a sample of its items goes with that.
    items = list(itertools.islice(value, _SAMPLED))
    items += list(itertools.islice(value.values(), _SAMPLED)) if kind is dict else ()
    sample = [item if _is_small_constant(item) else id(item) for item in items]
    return kind, id(value), len(value), sample


def _matches(mark: Any, value: Any) -> bool:
    if type(mark) is weakref.ref:
        return value is not None and mark() is value
    return not type(value).__weakrefoffset__ and bool(mark == _mark(value))


class _Rerun(NamedTuple):
    """The names that a script binds outside and inside `if __name__ == "__main__":`."""

    unguarded: frozenset[str]
    guarded: frozenset[str] = frozenset()
    certain: frozenset[str] = frozenset()  # those that it binds under no condition at all


def _script_path() -> str | None:
    """The file that a spawned child runs again, by the rules of `multiprocessing.spawn`."""
    variables = vars(sys.modules["__main__"])
    name = getattr(variables.get("__spec__"), "name", None)
    path = variables.get("__file__")
    if not isinstance(path, str) or (name and name.rpartition(".")[2] == "__main__"):
        return None
    return None if not name and os.path.basename(path).partition(".")[0] == "ipython" else path


@functools.cache
def _rerun(path: str | None) -> _Rerun:
    class Unguard(ast.NodeTransformer):
        def visit_If(self, node: ast.If) -> ast.AST:
            tests = [node.test]
            if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And):
                tests = node.test.values
            guards = ("__name__ == '__main__'", "'__main__' == __name__")
            if any(ast.unparse(test) in guards for test in tests):
                guarded.extend(node.body)
                childs_own.extend(node.orelse)
                node.body = [ast.Pass()]
            return self.generic_visit(node)

        def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
            return node

    def bound_by(statements: list[ast.stmt]) -> frozenset[str]:
        module = ast.fix_missing_locations(ast.Module(statements, []))
        code = compile(module, "<script>", "exec", dont_inherit=True)
        stores = ("STORE_NAME", "STORE_GLOBAL")
        return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in stores)

    if path is None:
        return _Rerun(frozenset())
    guarded: list[ast.stmt] = []
    childs_own: list[ast.stmt] = []  # what the guard's `else` defines is meant to differ
    try:
        # In 3.11, two threads in ast.parse at once raise SystemError.
        with open(path, "rb") as file, importing:
            tree = Unguard().visit(ast.parse(file.read()))
    except (OSError, SyntaxError, ValueError):  # frozen, compiled or moved: any name may be there
        return _Rerun(frozenset({"__name__"}))
    branching = (ast.If, ast.Try, ast.For, ast.While, ast.Match, ast.With)
    certain = bound_by([node for node in tree.body if not isinstance(node, branching)])
    return _Rerun(
        bound_by(tree.body) | {"__name__"}, bound_by(guarded) - bound_by(childs_own), certain
    )


_parent: MainSnapshot | None = None
_latest: MainSnapshot | None = None
_children: list[tuple[weakref.ref[Any], MainSnapshot]] = []
_lock = threading.Lock()
_starting = threading.local()


@contextlib.contextmanager
def starting(process: Any, start_method: str) -> Iterator[MainSnapshot]:
    """Note what a `Process` that is started within the block inherits."""
    global _latest, _children
    if _latest is None or not _latest.is_current(start_method):
        _latest = MainSnapshot(start_method)
    snapshot = _starting.snapshot = _latest
    with _lock:
        living = [child for child in _children if _is_running(child[0]())]
        _children = [*living, (weakref.ref(process), snapshot)]
    try:
        yield snapshot
    finally:
        _starting.snapshot = None


def relatives() -> list[MainSnapshot]:
    """The processes that a pipe or queue may lead to: running children, and the parent."""
    snapshot = getattr(_starting, "snapshot", None)
    if snapshot is not None:  # this dump is of the Process itself
        return [snapshot]
    found = dict.fromkeys(snapshot for process, snapshot in _children if _is_running(process()))
    return [*found, _parent] if _parent else [*found]


def _is_running(process: Any) -> bool:
    """As far as is known. To poll here would race with the thread that waits for the process."""
    if process is None or process._closed:
        return False
    return getattr(process._popen, "returncode", None) is None


def _in_forked_child() -> None:
    global _children, _latest, _lock
    _children, _latest, _lock = [], None, threading.Lock()
    snapshot, _starting.snapshot = getattr(_starting, "snapshot", None), None
    if snapshot is not None:
        snapshot.arrive()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
