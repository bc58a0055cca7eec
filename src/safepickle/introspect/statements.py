"""The statements at the top of a script or of a notebook's cell, read from its source."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterable
from types import CodeType

from safepickle.imports import importing
from safepickle.introspect.origins import package_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def parsed(source: str | bytes) -> ast.Module:
    with importing:  # in 3.11, two threads in ast.parse at once raise SystemError
        return ast.parse(source)


def cell_statement(code: CodeType) -> dict[int, str]:
    """The numbered lines of the statement that defined a function in a notebook, if one did."""
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) != 4 or entry[1] is not None:  # a file on disk has a time of modification
        return {}
    lines = entry[2]
    span = next((span for span in _spans("".join(lines)) if code.co_firstlineno in span), ())
    return {number: lines[number - 1] for number in span}


@functools.lru_cache(maxsize=64)
def _spans(source: str) -> list[range]:
    """The line numbers of each statement at the top level, with its decorators."""
    try:
        body = parsed(source).body
    except SyntaxError:  # a cell magic compiled it, in a language of its own
        return []
    starts = ([node, *getattr(node, "decorator_list", ())] for node in body)
    return [range(min(n.lineno for n in nodes), (nodes[0].end_lineno or 0) + 1) for nodes in starts]


@functools.cache
def names_bound(path: str) -> frozenset[str]:
    """The names that a run of a script binds for certain, so not in only one branch of an `if`."""
    try:
        with open(path, "rb") as file:
            return frozenset(_bound_by([parsed(file.read())]))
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
