"""What earlier dumps worked out about a class, for as long as it holds.

Notes refer to their class, so a plain table would keep it alive. This table refers to itself, and
between dumps is held only weakly: the collector frees it in the same pass as any dead class, and
the next dump starts another. Keep only what is cheap enough to work out again.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers.namespaces import imported

Notes = dict[object, Any]

# Every attribute that `catalog.reducer_for` or `reductions` reads of a class must be here.
_WATCHED = frozenset(
    {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__module__"}
    | {"__new__", "__getnewargs__", "__getnewargs_ex__", "__eq__", "__hash__", "__class__"}
    | {"__getattr__", "__getattribute__", "__setattr__", "__get__", "__set_name__", "keys"}
    | {"__dataclass_fields__", "__attrs_attrs__"}
)
_WATCHED_CODE = ("__new__", "__hash__")  # autoreload gives a function new code in place
_MOST_CLASSES = 1024  # the collector may be off

_code_of = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_lacks_all = type(vars(object).keys()).isdisjoint
_body_of = vars(type)["__dict__"].__get__


class _Snapshot:
    """The watched attributes of a class, its bases and its metaclass, with the notes on them."""

    def __init__(self, cls: type) -> None:
        self.notes: Notes = {}
        self._cls, self._body = cls, _body_of(cls)
        self._size, self._name = len(self._body), cls.__qualname__
        self._bases, self._metaclasses = cls.__mro__, type(cls).__mro__
        self._modules = imported()  # an import may add a shared instance of the class
        # Parallel lists, so that the check is made in C.
        self._keys: list[Any] = []
        self._absent: list[tuple[str, ...]] = []
        self._bodies: list[Any] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._functions: list[FunctionType] = []
        for owner in (*self._bases, *self._metaclasses):
            if not owner.__flags__ & IMMUTABLE_TYPE:
                self._watch(_body_of(owner))
        self._codes = list(_code_parts(self._functions))

    def _watch(self, body: Any) -> None:
        present = body.keys() & _WATCHED
        self._keys.append(body.keys())
        self._absent.append(tuple(_WATCHED - present))
        for name in present:
            value = body.get(name)
            self._bodies.append(body)
            self._names.append(name)
            self._values.append(value)
            function = value.__func__ if type(value) is staticmethod else value
            if name in _WATCHED_CODE and type(function) is FunctionType:
                self._functions.append(function)

    def holds(self) -> bool:
        cls, functions = self._cls, self._functions
        values = map(operator.getitem, self._bodies, self._names)
        try:
            return (
                cls.__mro__ is self._bases
                and type(cls).__mro__ is self._metaclasses
                and len(self._body) == self._size
                and cls.__qualname__ == self._name
                and imported() is self._modules
                and all(map(_lacks_all, self._keys, self._absent))
                and all(map(operator.is_, values, self._values))
                and (not functions or all(map(operator.is_, _code_parts(functions), self._codes)))
            )
        except KeyError:  # an attribute was deleted
            return False


def _code_parts(functions: list[FunctionType]) -> Iterable[object]:
    return itertools.chain.from_iterable(map(_code_of, functions))


class ClassNotes:
    """The notes on each class that recent dumps met."""

    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}  # each holds its class, so the id stays valid
        self._itself = self

    def on(self, cls: type) -> Notes:
        """A place for notes, which is empty again once the class has changed."""
        snapshot = self._snapshots.get(id(cls))
        if snapshot is None or not snapshot.holds():
            if len(self._snapshots) >= _MOST_CLASSES:
                self._snapshots.clear()
            snapshot = self._snapshots[id(cls)] = _Snapshot(cls)
        return snapshot.notes


_latest = weakref.ref(ClassNotes())


def current() -> ClassNotes:
    global _latest
    table = _latest()
    if table is None:
        table = ClassNotes()
        _latest = weakref.ref(table)
    return table
