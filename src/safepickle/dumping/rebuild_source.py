"""The statements of `rebuild/` that one of its names needs, found by reading the source."""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from safepickle.introspect.origins import package_of
from safepickle.rebuild.standalone import Part

_EVERYTHING = "*"
_Need = tuple[str, str]  # a module below the package, and a name in it


class _Statement(NamedTuple):
    """A statement at the top of a module."""

    part: Part
    binds: frozenset[str] | None
    """None for one that may do more than bind names, and so goes wherever its module goes."""
    needs: frozenset[_Need]


def can_carry(module: str, qualname: str) -> bool:
    return module in _sources() and any(qualname in (s.binds or ()) for s in _statements(module))


@functools.cache
def package_name() -> str:
    """Under which the carried parts live at the load. It differs whenever their source does."""
    text = ascii(sorted(_sources().items())).encode()
    return f"_safepickle_{hashlib.blake2b(text, digest_size=6).hexdigest()}"


@functools.cache
def parts_for(module: str, name: str) -> tuple[Part, ...]:
    """What defines a name and all that it uses, in an order in which it can run."""
    chosen: set[Part] = set()
    imports: dict[str, set[str]] = {}
    waiting, seen = [(module, name)], set()
    while waiting:
        owner, wanted = need = waiting.pop()
        if need in seen:
            continue
        seen.add(need)
        for statement in _statements(owner):
            if statement.binds is None or wanted == _EVERYTHING or wanted in statement.binds:
                chosen.add(statement.part)
                waiting += statement.needs
                imports.setdefault(owner, set()).update(other for other, _ in statement.needs)
    order = _imported_first(module, imports, set())
    return tuple(s.part for owner in order for s in _statements(owner) if s.part in chosen)


def _imported_first(module: str, imports: dict[str, set[str]], seen: set[str]) -> Iterator[str]:
    if module not in seen:
        seen.add(module)
        for other in sorted(imports.get(module, ())):
            yield from _imported_first(other, imports, seen)
        yield module


@functools.cache
def _sources() -> dict[str, str]:
    root = resources.files("safepickle")
    files = {f"rebuild.{file.name}": file for file in (root / "rebuild").iterdir()}
    files["errors.py"] = root / "errors.py"
    return {
        name.removesuffix(".py"): file.read_text(encoding="utf-8")
        for name, file in files.items()
        if name.endswith(".py")
    }


@functools.cache
def _statements(module: str) -> list[_Statement]:
    tree = _Stripper().visit(ast.parse(_sources()[module]))
    nodes = [single for node in tree.body for single in _split(node)]
    # The names by which this module knows others of ours, as after `from ..rebuild import names`.
    aliases = {
        alias.asname or alias.name: other
        for node in ast.walk(tree)
        for alias, (other, name) in _our_imports(node)
        if name == _EVERYTHING
    }
    return [
        _Statement((module, number, _text(node)), _binds(node), _needs(node, module, aliases))
        for number, node in enumerate(nodes)
    ]


def _split(node: ast.stmt) -> list[ast.stmt]:
    """One import for each name, and nothing for what only a type checker reads."""
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return node.orelse
    return [] if isinstance(node, ast.Pass) else [node]


def _binds(node: ast.stmt) -> frozenset[str] | None:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return frozenset({node.name})
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return frozenset(package_of(alias.asname or alias.name) for alias in node.names)
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        inner = [part for target in targets for part in ast.walk(target)]
        if not any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in inner):
            return frozenset(part.id for part in inner if isinstance(part, ast.Name))
    return None


def _needs(statement: ast.stmt, module: str, aliases: dict[str, str]) -> frozenset[_Need]:
    needs: set[_Need] = set()
    narrowed = set()  # the uses of a module that read only one of its names
    for node in ast.walk(statement):
        needs.update(need for _, need in _our_imports(node) if need[1] != _EVERYTHING)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            needs.add((aliases[node.value.id], node.attr))  # type: ignore[attr-defined]
            narrowed.add(node.value)
        elif isinstance(node, ast.Name):
            needs.add((module, node.id))
            if node.id in aliases and node not in narrowed:
                needs.add((aliases[node.id], _EVERYTHING))
    return frozenset(needs)


def _our_imports(node: ast.AST) -> Iterator[tuple[ast.alias, _Need]]:
    if isinstance(node, ast.ImportFrom) and str(node.module).startswith("safepickle."):
        module = str(node.module).removeprefix("safepickle.")
        for alias in node.names:
            is_module = f"{module}.{alias.name}" in _sources()
            need = (f"{module}.{alias.name}", _EVERYTHING) if is_module else (module, alias.name)
            yield alias, need


def _text(statement: ast.stmt) -> str:
    statement = copy.deepcopy(statement)
    for node in ast.walk(statement):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("safepickle."):
            node.module = package_name() + str(node.module).removeprefix("safepickle")
    return ast.unparse(ast.fix_missing_locations(statement))


class _Stripper(ast.NodeTransformer):
    """Removes docstrings and annotations, but for those that make the fields of a class."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Assign([node.target], node.value) if node.value else ast.Pass()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        self.generic_visit(node)
        node.body = [part for part in node.body if not isinstance(part, ast.Pass)] or [ast.Pass()]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [p if isinstance(p, ast.AnnAssign) else self.visit(p) for p in node.body]
        return node
