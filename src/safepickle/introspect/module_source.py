"""What the file of an imported module says of its globals."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from safepickle.rebuild.constants import ATOMS


class ModuleSource:
    """A module's text, which is empty if it cannot be had."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def is_literal(self, name: str) -> bool:
        """Whether one statement alone binds this name at the import, and gives it a literal."""
        return name in self._literals

    def has_literal(self, name: str, value: object) -> bool:
        """Whether that literal is `value`."""
        return name in self._literals and _is_same(self._literals[name], value)

    @functools.cached_property
    def assigned(self) -> dict[str, list[ast.expr | None]]:
        """What each global, or `Class.attribute`, is given. None stands for any other binding."""
        found: dict[str, list[ast.expr | None]] = {}
        values: dict[ast.AST, ast.expr | None] = {}
        for prefix, node in self._nodes:
            if isinstance(node, ast.Assign):
                values.update(dict.fromkeys(node.targets, node.value))
            elif isinstance(node, ast.AnnAssign):
                values[node.target] = node.value
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                found.setdefault(prefix + node.id, []).append(values.get(node))
        return found

    @functools.cached_property
    def imported(self) -> set[str]:
        """The names that `from` statements ask for."""
        return {alias.name for node in self._imports for alias in node.names}

    def origins_of(self, name: str, package: str | None) -> Iterator[tuple[str, str]]:
        """Each module from which a global may have been imported, with its name there."""
        for node in self._imports:
            for alias in node.names:
                if (alias.asname or alias.name) in (name, "*") and (package or not node.level):
                    home = "." * node.level + (node.module or "")
                    original = name if alias.name == "*" else alias.name
                    yield importlib.util.resolve_name(home, package), original

    @functools.cached_property
    def _imports(self) -> list[ast.ImportFrom]:
        return [node for _, node in self._nodes if isinstance(node, ast.ImportFrom)]

    @functools.cached_property
    def _literals(self) -> dict[str, Any]:
        found = {}
        for name, (value, *others) in self.assigned.items():
            if value and not others and name not in self.imported:
                with contextlib.suppress(ValueError, TypeError):  # it is computed
                    found[name] = ast.literal_eval(value)
        return found

    @functools.cached_property
    def _nodes(self) -> list[tuple[str, ast.AST]]:
        """What an import runs, parents first, each with the prefix of the class that it is in."""
        try:
            nodes: list[tuple[str, ast.AST]] = [("", ast.parse(self._text))]
        except SyntaxError:  # it is being edited
            return []
        for prefix, node in nodes:
            inner = f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.comprehension)):
                nodes += [(inner, child) for child in ast.iter_child_nodes(node)]
        return nodes


def read(module: str) -> ModuleSource:
    text = None
    with contextlib.suppress(AttributeError, ImportError, KeyError, SyntaxError, UnicodeError):
        spec: Any = sys.modules[module].__spec__
        text = spec.loader.get_source(module)
    return ModuleSource(text or "")


def _is_same(literal: Any, value: Any) -> bool:
    """Equal in type and order at each level. No `__eq__` of the user's is asked."""
    if type(literal) is not type(value):
        return False
    if type(literal) is dict:
        return len(literal) == len(value) and _is_same([*literal.items()], [*value.items()])
    if type(literal) is set:
        return all(type(item) in ATOMS for item in value) and literal == value
    if type(literal) in (list, tuple):
        return len(literal) == len(value) and all(map(_is_same, literal, value))
    return repr(literal) == repr(value)
