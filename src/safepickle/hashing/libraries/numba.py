"""A numba function counts by its Python code and options, not by what it has compiled so far."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.hashing.nodes import Node, record

if TYPE_CHECKING:
    from safepickle.hashing.graph import Graph


def describe_dispatcher(dispatcher: Any, graph: Graph) -> Node:
    parts = {
        ".__class__": type(dispatcher),
        ".py_func": dispatcher.py_func,
        ".targetoptions": tuple(sorted(dispatcher.targetoptions.items())),
        ".locals": tuple((name, str(kind)) for name, kind in dispatcher.locals.items()),
        # Signatures that were given up front are the only ones that it takes.
        ".signatures": None if dispatcher._can_compile else str(dispatcher.nopython_signatures),
    }
    return record("numba function", parts, has_identity=True)
