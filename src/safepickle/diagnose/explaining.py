"""`explain`: a rehearsal of the dump, which notes what happens and raises nothing."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from safepickle.diagnose import sizes
from safepickle.diagnose.explanation import Branch, Explanation, Part
from safepickle.dumping.context import ByValue, DumpContext
from safepickle.dumping.culprits import culprits_of, root_name
from safepickle.errors import type_name
from safepickle.hashing.objects import default_reduction
from safepickle.hashing.packages import release_of
from safepickle.imports import public
from safepickle.loading.opcodes import IMPORTERS
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.functions import absolute_name
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.registry import Registry

_NOTABLE_SHARE, _NOTABLE_BYTES = 0.005, 32
_MANY: dict[type, int] = {list: 3, tuple: 3, set: 3, frozenset: 3, dict: 16}


@public
def explain(
    obj: Any,
    *,
    registry: Registry | None = None,
    by_value: ByValue = None,
    portable: bool = False,
) -> Explanation:
    """Report what stops `obj` from being dumped, what takes its space, and what its loader needs.

    The options are those of `dumps`. No fault of the object's is raised.
    """
    root = root_name(obj)
    witness = _Witness()
    options = pickle.HIGHEST_PROTOCOL, registry, by_value, portable
    chunks, failures = sizes.rehearse(obj, DumpContext(*options, wrappers=[witness.wrap]))
    problems = culprits_of(failures, root)
    total = None if problems else sum(memoryview(chunk).nbytes for chunk in chunks)
    del chunks
    context = DumpContext(*options)
    tree = _tree(sizes.measure(obj, context, total), root)
    return Explanation(
        problems=problems,
        largest=sorted(_largest(tree), key=lambda part: -part.size),
        size=tree.size,
        by_value=sorted(witness.by_value),
        modules=sorted(witness.modules - {"builtins"}),
        tree=tree,
    )


class _Witness:
    """Notes how each function, class and module travels."""

    def __init__(self) -> None:
        self.by_value: set[str] = set()
        self.modules: set[str] = set()

    def wrap(self, cls: Any, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        is_code = issubclass(cls, (FunctionType, BuiltinFunctionType, type, ModuleType))
        has_hook = (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
        if inner is None and not is_code and not has_hook:
            return None

        def reduce(obj: Any, context: Context) -> Reduction:
            reduction = NotImplemented if inner is None else inner(obj, context)
            if reduction is NotImplemented and has_hook and not issubclass(cls, type):
                reduction = default_reduction(obj, context.protocol)
            self._note(obj, reduction, context)
            return reduction

        return reduce

    def _note(self, obj: Any, reduction: Reduction, context: Context) -> None:
        is_code = type(obj) is FunctionType or issubclass(type(obj), type)
        if isinstance(reduction, str) or (is_code and reduction is NotImplemented):
            module = getattr(obj, "__module__", None)
            self.modules.add(module if type(module) is str else _home_of(obj, reduction))
        elif type(reduction) is not tuple or len(reduction) < 2:
            return
        elif type(reduction[0]) is FunctionType and _name(reduction[0]) in IMPORTERS:
            self.modules.update(map(str, reduction[1][:1]))
        elif issubclass(type(obj), ModuleType):
            self.by_value.add(str(vars(obj).get("__name__")))
        elif is_code and len(reduction) > 2:
            self.by_value.add(_name(obj))
            if type(obj) is FunctionType:
                self.modules.update(self._imported_by(obj, context))

    def _imported_by(self, func: FunctionType, context: Context) -> Iterator[str]:
        for statement in facts_of(func.__code__).imports:
            name = absolute_name(statement.name, statement.level, func.__globals__)
            if not context.module_by_value(name):
                yield name


def _name(obj: Any) -> str:
    return f"{obj.__module__}.{obj.__qualname__}"


def _home_of(obj: Any, reduction: Reduction) -> str:
    name = reduction if isinstance(reduction, str) else obj.__qualname__
    try:
        return pickle.whichmodule(obj, name)  # type: ignore[attr-defined,no-any-return]
    except pickle.PicklingError:  # the pickler meets the same, and reports it
        return "builtins"


def _tree(top: sizes.Piece, root: str) -> Branch:
    least = max(top.size * _NOTABLE_SHARE, _NOTABLE_BYTES)
    tree = Branch(root, type_name(type(top.obj)), top.size, [])
    stack = [(top, top, tree)]  # each with the nearest piece that has a name, and its branch
    links = []
    while stack:
        piece, named, branch = stack.pop()
        for item in _notable(piece, least, piece is named):
            path = root + item.path()
            if path == branch.path:  # a reducer made it, and the user has no name for it
                stack.append((item, named, branch))
                continue
            child = Branch(path, type_name(type(item.obj)), item.size, [])
            links.append((branch, child, _is_internal(named.obj, path[len(branch.path) :])))
            stack.append((item, item, child))
    for branch, child, is_internal in reversed(links):
        if child.children or not is_internal:
            branch.children.append(child)
            branch.children.sort(key=lambda sibling: -sibling.size)
    return tree


def _is_internal(owner: Any, step: str) -> bool:
    """A package's private attribute, such as a frame's `_mgr`, says no more than its owner."""
    return step.startswith("._") and release_of(str(type(owner).__module__)) not in (None, "Python")


def _notable(piece: sizes.Piece, least: float, is_named: bool) -> list[sizes.Piece]:
    """Where a container has many items that are alike, it is the container that matters."""
    items = [item for item in piece.items() if item.size >= least]
    many = _MANY.get(type(piece.obj))
    if not is_named or many is None or len(piece.obj) < many:
        return items
    return [item for item in items if item.size * len(piece.obj) >= 2 * piece.size] and items


def _largest(tree: Branch) -> Iterator[Part]:
    """The deepest parts, and those whose own parts account for less than half of them."""
    stack = [tree]
    while stack:
        branch = stack.pop()
        stack += branch.children
        if 2 * sum(child.size for child in branch.children) < branch.size:
            yield Part(branch.path, branch.type, branch.size)
