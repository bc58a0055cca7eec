"""What earlier dumps worked out about a class, for as long as all that was read for it holds.

Each note rests on which hooks the class, its bases and its metaclass have, and on the code of their
`__new__` and `__hash__`. Code that reads more says so as it runs, with `rest_on` and its siblings,
as every function of `mentions` does.

Notes refer to their class, so a plain table would keep it alive. Only a library's classes, which
live as long as it does, are in such a table. The other table refers to itself, and between dumps is
held only weakly: the collector frees it in the same pass as any dead class.
"""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from safepickle.introspect import origins
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers.watching import Owner, Watch, WholeWatch, body_of

T = TypeVar("T")

_HOOKS = frozenset(
    {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__module__"}
    | {"__new__", "__init__", "__getnewargs__", "__getnewargs_ex__", "__hash__", "__class__"}
    | {"__getattr__", "__getattribute__", "__setattr__"}
)
_HOOKS_READ = ("__new__", "__hash__")
_MOST_NOTES = 4096  # the collector may be off


class Ground(Protocol):
    """Something that a note rests on."""

    def holds(self) -> bool: ...


class _Table:
    """Notes by class and topic, and the watches that they share. Each holds what its key names."""

    def __init__(self) -> None:
        self.notes: dict[object, Notes] = {}
        self.watches: dict[tuple[int, type], Watch] = {}
        self._itself = self


class Notes(dict[object, Any]):
    """Results about one class, which are discarded together."""

    __slots__ = ("bases", "cls", "grounds", "metaclasses", "name", "table")

    def __init__(self, cls: type, table: _Table) -> None:
        self.cls, self.table, self.name = cls, table, cls.__qualname__
        self.bases, self.metaclasses = cls.__mro__, type(cls).__mro__
        self.grounds: set[Ground] = set()
        for owner in _mutable((*self.bases, *self.metaclasses)):
            watch = self.watch(owner)
            watch.add_bindings(_HOOKS)
            watch.add(_HOOKS_READ)

    def work_out(self, key: object, compute: Callable[[Any], T]) -> T:
        """Note `compute(cls)`, and what it rests on."""
        token = _being_written.set(self)
        try:
            result = self[key] = compute(self.cls)
        finally:
            _being_written.reset(token)
        return result

    def watch(self, owner: Owner, kind: type[Watch] = Watch) -> Watch:
        key = id(owner), kind
        watch = self.table.watches.get(key)
        if watch is None or not (watch in self.grounds or watch.holds()):
            watch = self.table.watches[key] = kind(owner)
        self.grounds.add(watch)
        return watch


class Reader:
    """One dump's view of the notes. It checks what several classes share, such as a base, once."""

    __slots__ = ("_checked", "_passing")

    def __init__(self) -> None:
        global _latest
        self._checked: set[Ground] = set()
        passing = _latest()
        if passing is None:
            passing = _Table()
            _latest = weakref.ref(passing)
        self._passing = passing

    def on(self, cls: type, topic: object = None) -> Notes:
        """A place for notes, which is empty again once anything that they rest on has changed."""
        key = id(cls) if topic is None else (id(cls), topic)
        notes = _lasting.notes.get(key) or self._passing.notes.get(key)
        if (
            notes is not None
            and cls.__mro__ is notes.bases
            and type(cls).__mro__ is notes.metaclasses
            and cls.__qualname__ == notes.name
        ):
            unchecked = notes.grounds - self._checked
            for ground in unchecked:
                if not ground.holds():
                    break
            else:
                self._checked |= unchecked
                return notes
        _lasting.notes.pop(key, None)
        table = _lasting if _is_a_librarys(cls) else self._passing
        if len(table.notes) >= _MOST_NOTES:
            table.notes.clear()
            table.watches.clear()
        notes = table.notes[key] = Notes(cls, table)
        return notes


_lasting = _Table()
_latest = weakref.ref(_Table())
_being_written: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)


def _is_a_librarys(cls: type) -> bool:
    name = body_of(cls).get("__module__")
    if type(name) is not str:
        return bool(cls.__flags__ & IMMUTABLE_TYPE)
    is_library = name != "__main__" and origins.is_library(name.partition(".")[0])
    return is_library and origins.resolve(name, cls.__qualname__) is cls


def _mutable(classes: Iterable[type]) -> list[type]:
    return [cls for cls in classes if not cls.__flags__ & IMMUTABLE_TYPE]


def once_per_class(compute: Callable[[Any], T]) -> Callable[[type], T]:
    """Remember a result until anything that was read for it changes. Each call checks that."""

    @functools.wraps(compute)
    def remembered(cls: type) -> T:
        notes = Reader().on(cls, compute)
        result: T = notes[compute] if notes else notes.work_out(compute, compute)
        rest_on(*notes.grounds)
        return result

    return remembered


def rest_on(*grounds: Ground) -> None:
    """Make the note that is being worked out, if any, last only while these hold."""
    if (notes := _being_written.get()) is not None:
        notes.grounds.update(grounds)


def rest_on_names(namespace: dict[str, Any], names: Iterable[str]) -> None:
    if (notes := _being_written.get()) is not None:
        notes.watch(namespace).add(names)


def rest_on_attributes(classes: Iterable[type], names: Iterable[str]) -> None:
    if (notes := _being_written.get()) is not None:
        for cls in _mutable(classes):
            notes.watch(cls).add(names)


def rest_on_bodies(classes: Iterable[type]) -> None:
    if (notes := _being_written.get()) is not None:
        for cls in _mutable(classes):
            notes.watch(cls, WholeWatch)
