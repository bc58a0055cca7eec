"""Locks, queues, thread-locals and context variables."""

from __future__ import annotations

import contextvars
import threading
from typing import Any

__all__ = [
    "context",
    "fill_context",
    "fill_local",
    "fill_queue",
    "local",
    "lock",
    "set_variable",
    "variable",
]


def lock() -> Any:
    return threading.Lock()


def fill_queue(queue: Any, items: list[Any]) -> None:
    for item in items:
        queue.put(item)


def local(cls: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], complete: bool) -> Any:
    """If some values could not travel, `__init__` makes them, as it does for any new thread."""
    new = threading.local.__new__(cls, *arguments, **keywords)
    if not complete:
        cls.__init__(new, *arguments, **keywords)
    return new


def fill_local(new: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    values, slots = state
    vars(new).update(values)
    for name, value in slots.items():
        setattr(new, name, value)


def variable(name: str, *default: Any) -> contextvars.ContextVar[Any]:
    if default:
        return contextvars.ContextVar(name, default=default[0])
    return contextvars.ContextVar(name)


def set_variable(new: contextvars.ContextVar[Any], state: tuple[Any]) -> None:
    new.set(*state)


def context() -> contextvars.Context:
    return contextvars.Context()


def fill_context(new: contextvars.Context, values: list[tuple[Any, Any]]) -> None:
    for name, value in values:
        new.run(name.set, value)
