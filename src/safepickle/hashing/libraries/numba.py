"""A numba function counts by its Python code and options, not by what it has compiled so far."""

from __future__ import annotations

from typing import Any

from safepickle.hashing.nodes import Node, record
from safepickle.hashing.reader import Reader


def describe_dispatcher(dispatcher: Any, graph: Reader) -> Node:
    parts = {
        ".__class__": type(dispatcher),
        ".py_func": dispatcher.py_func,
        ".targetoptions": tuple(sorted(dispatcher.targetoptions.items())),
        ".locals": tuple((name, str(kind)) for name, kind in dispatcher.locals.items()),
        # Signatures that were given up front are the only ones that it takes.
        ".signatures": None if dispatcher._can_compile else str(dispatcher.nopython_signatures),
    }
    return record("numba function", parts, has_identity=True)


def describe_ufunc(ufunc: Any, graph: Reader) -> Node:
    state = ufunc._reduce_states()
    inner = state.get("dispatcher")
    parts = {
        ".__class__": type(ufunc),
        ".py_func": inner.py_func if inner else state["py_func"],
        ".targetoptions": tuple(
            sorted((inner.targetoptions if inner else state["targetoptions"]).items())
        ),
        ".identity": state["identity"],
        ".signature": state.get("signature"),
        ".writable_args": state.get("writable_args"),
        ".types": tuple(ufunc.types) if state["frozen"] else None,
    }
    return record("numba ufunc", parts, has_identity=True)
