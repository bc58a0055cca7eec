"""Instances restored without running their class's constructor or item hooks."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict, deque
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

__all__ = [
    "blank",
    "constructed",
    "derived",
    "fill",
    "fill_container",
    "fill_raw",
    "refill_container",
]

# How a constructor fails when it is given arguments that were meant for its base's.
_WRONG_ARGUMENTS = (TypeError, AttributeError, ValueError, LookupError)


def native_base(cls: type) -> Any:
    """The nearest base whose `__new__` is written in C."""
    base: Any = cls
    while type(base.__dict__.get("__new__")) is not BuiltinFunctionType:
        base = base.__base__
    return base


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """The slots that classes written in Python declare."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def blank(cls: type, *arguments: Any) -> Any:
    return native_base(cls).__new__(cls, *arguments)


def derived(cls: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    """An instance of `cls`, made as its base makes its own."""
    obj = base.__new__(cls, *arguments)
    if base.__init__ is not object.__init__:
        base.__init__(obj, *arguments)
    return obj


def constructed(cls: type, arguments: tuple[Any, ...], bare: tuple[Any, ...]) -> Any:
    """Call the class as pickle would. If it takes other arguments, `bare` is a call without it."""
    try:
        return cls(*arguments)
    except _WRONG_ARGUMENTS:
        make, *rest = bare
        return make(*rest)


def fill(obj: Any, state: Any) -> None:
    """What pickle does with a state, but with no attribute looked up on the empty instance."""
    hook = _python_setstate(type(obj))
    if hook is not None:
        if state is not None:
            hook(obj, state)
    else:
        fill_raw(obj, state)


def fill_raw(obj: Any, state: Any) -> None:
    """Set attributes, or a pair of attributes and slots, past any `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes is obj:  # a dict that is its own __dict__
        object.__setattr__(obj, "__dict__", obj)
    elif attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def fill_container(obj: Any, state: tuple[Any, Any, Any]) -> None:
    """Put items straight into a subclass of a container: they have been through its hooks once."""
    base, items, attributes = state
    if base in (dict, OrderedDict, defaultdict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    else:
        (base.update if base is set else base.extend)(obj, items)
    fill(obj, attributes)


def refill_container(obj: Any, state: tuple[Any, Any, Any]) -> None:
    """Fill a container that its constructor made, through its hooks, which may keep an index.

    They may also change or evict items, so the original's items then replace what they stored.
    """
    base, items, _ = state
    # A hook may need attributes that only the state brings.
    with contextlib.suppress(AttributeError):
        if base in (OrderedDict, defaultdict):
            for key, value in items:
                obj[key] = value
        elif base is deque:
            for item in items:
                obj.append(item)
    base.clear(obj)
    fill_container(obj, state)


def _python_setstate(cls: type) -> Any:
    hook = getattr(cls, "__setstate__", None)
    return hook if hasattr(hook, "__code__") else None
