"""What the file of an imported module says of its globals."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import hashlib
import sys
from typing import Any

from safepickle.rebuild.constants import ATOMS


class ModuleSource:
    """A module's text, which is empty if it cannot be had."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def has_literal(self, name: str, value: object) -> bool:
        """Whether the one statement that binds this global gives it a literal that is `value`."""
        try:
            return name in self._statements and _is_same(
                ast.literal_eval(self._statements[name]), value
            )
        except (ValueError, TypeError):  # it is computed
            return False

    @functools.cached_property
    def _statements(self) -> dict[str, ast.expr]:
        try:
            tree = ast.parse(self._text)
        except SyntaxError:  # it is being edited
            return {}
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        counts = collections.Counter(n.id for n in names if isinstance(n.ctx, ast.Store))
        return {
            target.id: node.value
            for node in tree.body
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
            if isinstance(target, ast.Name) and counts[target.id] == 1
        }


def read(module: str) -> ModuleSource:
    text = None
    with contextlib.suppress(AttributeError, ImportError, SyntaxError, UnicodeError):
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
