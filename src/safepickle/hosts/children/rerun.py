"""The names that a spawned child has for certain, once it has run the script again.

A name that only one branch of an `if` binds may be missing. It is offered, and the child decides.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable

from safepickle.imports import importing
from safepickle.introspect.origins import package_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.cache
def names_bound(path: str) -> frozenset[str]:
    try:
        # In 3.11, two threads in ast.parse at once raise SystemError.
        with open(path, "rb") as file, importing:
            return frozenset(_bound_by([ast.parse(file.read())]))
    except (OSError, SyntaxError, ValueError):  # frozen, compiled or moved, so nothing is certain
        return frozenset()


def _bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.If):
            names |= _bound_by(node.body) & _bound_by(node.orelse)
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(package_of(node.asname or node.name))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AnnAssign) and node.value is None:
            continue
        elif not isinstance(node, _OWN_SCOPES):
            names |= _bound_by(ast.iter_child_nodes(node))
    return names
