"""What the payload of a saved module calls, to put its variables into the loader's module."""

from __future__ import annotations

import contextlib
import contextvars
import linecache
import os
from collections.abc import Iterator
from types import ModuleType

from safepickle.rebuild import tracking

__all__ = ["bind", "cell_source", "class_key", "target"]

_loading: contextvars.ContextVar[tuple[ModuleType, list[str]]] = contextvars.ContextVar("loading")


@contextlib.contextmanager
def loading_into(module: ModuleType) -> Iterator[None]:
    """Surrounds a load. Afterwards the module's classes are as if this process had defined them."""
    keys: list[str] = []
    token = _loading.set((module, keys))
    try:
        yield
    finally:
        _loading.reset(token)
    for key in keys:
        # A copy would take on the changes that come back with a worker's result.
        if record := tracking.copy_record(tracking.find(key)):
            record.is_copy = False


def target(name: str) -> ModuleType:
    """The module that is being restored. Any loader but `load_module` gets a new one."""
    loading = _loading.get(None)
    return loading[0] if loading else ModuleType(name)


def bind(module: ModuleType, name: str, value: object) -> None:
    """Each variable is bound as it loads, since the next one's `__setstate__` may use it."""
    vars(module)[name] = value


def class_key() -> str:
    """Each load makes its own classes, so that it gives their saved data and changes no other."""
    key = os.urandom(16).hex()
    if loading := _loading.get(None):
        loading[1].append(key)
    return key


def cell_source(filename: str, lines_by_number: dict[int, str]) -> None:
    """Add some lines of a notebook's cell, for tracebacks, `inspect` and `portable=True`."""
    lines = list(linecache.getlines(filename)) if filename in linecache.cache else []
    lines += ["\n"] * (max(lines_by_number) - len(lines))
    for number, line in lines_by_number.items():
        lines[number - 1] = line
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
