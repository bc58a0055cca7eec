"""Telling whether some names in a class's body, or in a module, still mean what they did.

Data counts only by its type. It is not held, since that would keep it alive once it is replaced.
A function counts by its code and what it wraps. Only `__new__` counts by its defaults too, so no
note may rest on those of another.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, KeysView
from types import FunctionType, ModuleType
from typing import Any

_ABSENT: Any = object()
_LISTS = (tuple, list, set, frozenset)
body_of = vars(type)["__dict__"].__get__  # a metaclass may have its own idea of `vars`

Owner = type | dict[str, Any]  # a class, or a module's globals


def functions_in(value: object) -> list[FunctionType]:
    """The Python functions behind an attribute of a class, and those that they wrap."""
    if issubclass(type(value), (classmethod, staticmethod)):
        return functions_in(value.__func__)  # type: ignore[attr-defined]
    if issubclass(type(value), property):
        return [*functions_in(value.fget), *functions_in(value.fset)]  # type: ignore[attr-defined]
    if type(value) is functools.cached_property:
        return functions_in(value.func)
    found: list[FunctionType] = []
    while type(value) is FunctionType and value not in found:
        found.append(value)
        value = vars(value).get("__wrapped__")
    return found


def strings_in(values: Iterable[Any]) -> Iterator[str]:
    """The strings among the values, and in those that are lists or sets."""
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in _LISTS:
            # From a copy, since another thread may be adding to a set.
            yield from (item for item in tuple(value) if type(item) is str)


class Watch:
    """What some names in one namespace were bound to, each when it was added."""

    __slots__ = (
        "_absent",
        "_functions",
        "_keys",
        "_objects",
        "_present",
        "_read",
        "_signatures",
        "_types",
        "namespace",
        "owner",
    )

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        namespace: Any = body_of(owner) if issubclass(type(owner), type) else owner
        self.namespace: dict[str, Any] = namespace
        self._keys: KeysView[str] = namespace.keys()
        self._absent: set[str] = set()
        self._present: set[str] = set()
        self._read: set[str] = set()
        self._objects: list[tuple[str, object]] = []
        self._types: list[tuple[str, type]] = []
        self._functions: list[tuple[FunctionType, object, object]] = []
        self._signatures: list[tuple[FunctionType, object, object]] = []

    def add_bindings(self, names: Iterable[str]) -> None:
        """Watch what the names stand for, but not the insides of those that are functions."""
        for name in {*names} - self._absent - self._present:
            value = self.namespace.get(name, _ABSENT)
            if value is _ABSENT:
                self._absent.add(name)
                continue
            if functions_in(value) or type(value) in (str, ModuleType):
                self._objects.append((name, value))
            else:
                self._types.append((name, type(value)))
            self._present.add(name)

    def add(self, names: Iterable[str]) -> None:
        """Watch the insides too, which autoreload replaces in place."""
        unread = {*names} - self._read
        self.add_bindings(unread)
        for name in unread & self._present:
            functions = functions_in(self.namespace.get(name))
            self._functions += [(f, f.__code__, f.__dict__) for f in functions]
            if name == "__new__":
                self._signatures += [(f, f.__defaults__, f.__kwdefaults__) for f in functions]
            self._read.add(name)

    def holds(self) -> bool:
        namespace = self.namespace
        try:
            for name, value in self._objects:
                if namespace[name] is not value:
                    return False
            for name, kind in self._types:
                if type(namespace[name]) is not kind:
                    return False
            for func, code, attributes in self._functions:
                if func.__code__ is not code or func.__dict__ is not attributes:
                    return False
            for func, defaults, keywords in self._signatures:
                if func.__defaults__ is not defaults or func.__kwdefaults__ is not keywords:
                    return False
            return self._keys.isdisjoint(self._absent)
        except (KeyError, RuntimeError):  # a name was deleted, or another thread is adding one
            return False


class WholeWatch(Watch):
    """Every name in a class's body, and the strings in its lists and its annotations' keys."""

    __slots__ = ("_lists", "_size", "_strings")

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner)
        body = self.namespace.copy()
        self.add(body)
        self._size = len(body)
        self._lists = [name for name, value in body.items() if type(value) in _LISTS]
        self._strings = self._read_strings()

    def _read_strings(self) -> list[str]:
        declared = self.namespace.get("__annotations__")
        names = declared if type(declared) is dict else ()
        return [*strings_in(map(self.namespace.get, self._lists)), *names]

    def holds(self) -> bool:
        same_names = len(self.namespace) == self._size and super().holds()
        return same_names and self._read_strings() == self._strings
