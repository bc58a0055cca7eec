"""Weak references, views, match objects and iterators."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import weakref
from types import MethodType
from typing import Any

__all__ = [
    "Keeper",
    "advanced",
    "dead_proxy",
    "dict_view",
    "environment",
    "fill_random",
    "fill_weak",
    "fill_weak_and_keep",
    "key_wrapper",
    "matches",
    "memory_view",
    "method_reference",
    "reference",
    "weak_method",
    "weak_proxy",
]


class _Gone:
    def __call__(self) -> None: ...


class Keeper:
    """A weak reference's callback that holds its target, which so lives as long as it does."""

    def __init__(self, callback: Any, *kept: object) -> None:
        self.callback, self.kept = callback, kept

    def __call__(self, ref: object) -> None:
        if self.callback is not None:
            self.callback(ref)


def reference(cls: Any, *target_and_callback: Any) -> Any:
    """With no target, the reference is dead."""
    return weakref.ref.__new__(cls, *(target_and_callback or (_Gone(),)))


def weak_method(method: MethodType | None) -> Any:
    return weakref.WeakMethod(MethodType(_Gone.__call__, _Gone()) if method is None else method)


def method_reference(
    cls: Any, method: Any = None, callback: Any = None, keeps_owner: bool = False
) -> Any:
    """With no method, it is dead. It keeps the function, which may be a copy that no class has."""
    if method is None:
        return weakref.WeakMethod.__new__(cls, MethodType(_Gone.__call__, _Gone()))
    keeper = Keeper(callback, method if keeps_owner else method.__func__)
    return weakref.WeakMethod.__new__(cls, method, keeper)


def weak_proxy(target: Any) -> Any:
    return weakref.proxy(target)


def dead_proxy(is_callable: bool) -> Any:
    return weakref.proxy(_Gone() if is_callable else set())


def fill_weak(container: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    base, items, attributes = state
    vars(container).update(attributes)
    for item in items:
        if base is weakref.WeakSet:
            base.add(container, item)
        else:
            base.__setitem__(container, *item)


def fill_weak_and_keep(container: Any, state: tuple[Any, list[object]]) -> None:
    """As `fill_weak`, with the targets that nothing else in the payload holds."""
    fill_weak(container, state[0])
    # Each container has its own callback, where they show among none of its attributes.
    container._remove.kept = state[1]


def dict_view(mapping: dict[Any, Any], part: str, ordered: bool) -> Any:
    base: Any = collections.OrderedDict if ordered else dict
    return {"keys": base.keys, "values": base.values, "items": base.items}[part](mapping)


def memory_view(
    source: Any, span: tuple[int, int] | None, format: Any, shape: tuple[int, ...], readonly: bool
) -> memoryview:
    """A view of the bytes `span` of `source`, or with no span, of `source` as it offers itself."""
    view = memoryview(source)
    if span is not None:
        view = view.cast("B")[slice(*span)] if view.nbytes else view
        view = view.cast(format, shape) if view.nbytes else memoryview(bytearray()).cast(format)
    return view.toreadonly() if readonly else view


def matches(pattern: re.Pattern[Any], string: Any, start: int, end: int) -> list[re.Match[Any]]:
    return list(pattern.finditer(string, start, end))


def advanced(iterator: Any, steps: int) -> Any:
    next(itertools.islice(iterator, steps, steps), None)
    return iterator


def environment(binary: bool) -> Any:
    return os.environb if binary else os.environ


def key_wrapper(compare: Any, *obj: Any) -> Any:
    wrapper = functools.cmp_to_key(compare)
    return wrapper(*obj) if obj else wrapper


def fill_random(generator: Any, state: tuple[Any, dict[str, Any]]) -> None:
    vars(generator).update(state[1])
    generator.setstate(state[0])
