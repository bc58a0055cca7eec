"""Where the graph of a copy differs from the graph of its original."""

from __future__ import annotations

import collections
import enum
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from safepickle.diagnose import library_state
from safepickle.diagnose.set_matching import SetMatcher
from safepickle.diagnose.state import ANYTHING, REBUILT, UNREADABLE
from safepickle.errors import type_name
from safepickle.hashing.differences import Difference
from safepickle.hashing.digests import encode
from safepickle.hashing.nodes import Form, Node, Route
from safepickle.introspect.origins import resolve
from safepickle.rebuild.constants import is_constant

_CODE = (FunctionType, type, ModuleType, enum.Enum)
Place = tuple[str, str]  # a module, and a name in it


class _Care(enum.Enum):
    """How closely a part of the graph is compared."""

    FULL = enum.auto()
    # What lies under a class's `__dunder__` names is partly made anew along with the class,
    # and equal items of a set cannot be told apart.
    NO_IDENTITY = enum.auto()
    # A library's hook answers for its private attributes. They are only searched for users' data.
    NONE = enum.auto()


class _Step(Route):
    """A route that knows how closely what it leads to is compared."""

    __slots__ = ("care",)

    def __init__(self, parent: _Step | None, owner: Node | None, index: int) -> None:
        super().__init__(None, parent, owner, index)
        self.care: _Care = parent.care if parent else _Care.FULL
        if owner is None or self.care is _Care.NONE:
            return
        if owner.form is Form.SET:
            self.care = _Care.NO_IDENTITY
        elif owner.form is Form.RECORD:
            label = owner.labels[index]
            if owner.kind == "class" and label.startswith(".__"):
                self.care = _Care.NO_IDENTITY
            elif label.startswith("._") and label != ".__class__":
                is_trusted = library_state.answers_for_itself(type(owner.obj))
                self.care = _Care.NONE if is_trusted else self.care


Finding = tuple[_Step, str]


class Comparison:
    """Walks both graphs in step. The original's nodes have their objects, and the copy's do not."""

    def __init__(self, root: str, addresses: Collection[int], places: Mapping[Node, Place]) -> None:
        """`addresses` are the original's ids. `places` has the loader's own objects in the copy."""
        self.unread: list[str] = []
        self._root, self._addresses, self._places = root, addresses, places
        self._waiting: collections.deque[tuple[Any, Any, _Step]] = collections.deque()
        self._compared: set[tuple[Node, Node, bool]] = set()
        self._sets = SetMatcher()
        self._first_met: dict[Node, _Step] = {}

    def run(self, original: Node, copy: Node) -> Iterator[Difference]:
        """The differences, nearest to the root first."""
        for route, reason in self._walk(original, copy):
            if route.care is not _Care.NONE:
                yield Difference(self._path(route), reason)

    def _path(self, route: _Step) -> str:
        return self._root + route.path()

    def _walk(self, original: Node, copy: Node) -> Iterator[Finding]:
        self._waiting.append((original, copy, _Step(None, None, 0)))
        while self._waiting:
            ours, theirs, route = self._waiting.popleft()
            if type(ours) is Node and (not _counts(ours) or self._is_shared(ours, theirs)):
                continue
            if (
                type(ours) is not Node
                or type(theirs) is not Node
                or not _is_same_kind(ours, theirs)
            ):
                if not _is_stand_in(ours, theirs):
                    yield route, _change(_text(ours), _text(theirs))
                continue
            if route.care is _Care.NONE and library_state.is_users_data(ours.obj):
                route.care = _Care.FULL
            if (pair := (ours, theirs, route.care is _Care.NONE)) not in self._compared:
                self._compared.add(pair)
                yield from self._identity(ours, theirs, route) or self._parts(ours, theirs, route)

    def _is_shared(self, ours: Node, theirs: Any) -> bool:
        """Whether each process has its own of a module's object, as the dump intended."""
        place = self._places.get(theirs) if type(theirs) is Node else None
        return (
            place is not None
            and resolve(*place) is ours.obj
            and library_state.is_librarys(type(ours.obj))
        )

    def _identity(self, ours: Node, theirs: Node, route: _Step) -> list[Finding]:
        if not ours.has_identity or route.care is not _Care.FULL:
            return []
        for node, news in (ours, "two objects in the copy"), (theirs, "one only in the copy"):
            if node in self._first_met:
                return [(route, f"this and {self._path(self._first_met[node])} are {news}")]
        self._first_met[ours] = self._first_met[theirs] = route
        return []

    def _parts(self, ours: Node, theirs: Node, route: _Step) -> Iterator[Finding]:
        if ours.kind.startswith(UNREADABLE):
            self.unread += [] if route.care is _Care.NONE else [self._path(route)]
        elif ours.content != theirs.content:
            yield route, "its contents differ in the copy"
        elif ours.form is Form.SEQUENCE:
            if len(ours.parts) != len(theirs.parts):
                counts = len(ours.parts), len(theirs.parts)
                yield route, "had {:,} item(s), and has {:,} in the copy".format(*counts)
            else:
                for index in range(len(ours.parts)):
                    self._pair(ours, index, theirs.parts[index], route)
        else:
            yield from self._keyed_parts(ours, theirs, route)

    def _keyed_parts(self, ours: Node, theirs: Node, route: _Step) -> Iterator[Finding]:
        if ours.form is Form.SET:
            self._sets.align(ours, theirs)
        our_keys, their_keys = _keys(ours), _keys(theirs)
        cls = type(ours.obj) if ours.form is Form.RECORD and ours.obj is not None else object
        for key, index in our_keys.items():
            name = key[1:] if cls is not object else ""
            if name and _is_incidental(cls, name, ours.parts[index]):
                continue
            if key in their_keys:
                if ours.form is Form.MAPPING:
                    self._pair(ours, index - 1, theirs.parts[their_keys[key] - 1], route)
                self._pair(ours, index, theirs.parts[their_keys[key]], route)
            elif not (name and library_state.is_lazy(cls, name)) and _counts(ours.parts[index]):
                reason = f"was {_text(ours.parts[index])}, and is missing in the copy"
                yield _Step(route, ours, index), reason
        for key in (key for key in their_keys if key not in our_keys):
            if cls is object or not _may_appear(cls, key[1:]):
                index = their_keys[key]
                yield _Step(route, theirs, index), f"only the copy has {_text(theirs.parts[index])}"
        is_reordered = our_keys.keys() == their_keys.keys() and [*our_keys] != [*their_keys]
        if ours.form is Form.MAPPING and is_reordered:
            yield route, "its keys have another order in the copy"

    def _pair(self, owner: Node, index: int, theirs: Any, route: _Step) -> None:
        ours = owner.parts[index]
        if type(ours) is not Node and type(theirs) is not Node:
            is_address = type(ours) is type(theirs) is int and ours in self._addresses
            if is_address or encode(ours) == encode(theirs):
                return
        self._waiting.append((ours, theirs, _Step(route, owner, index)))


def _is_incidental(cls: type, name: str, part: Any) -> bool:
    """The hash of a string differs between processes, so a kept hash is right to be made anew."""
    if "hash" in name and issubclass(type(part.obj if type(part) is Node else part), int):
        return type(library_state.class_attribute(cls, "__hash__")) is FunctionType
    return library_state.is_derived(cls, name)


def _is_same_kind(ours: Node, theirs: Node) -> bool:
    """A class that two libraries both export may be named after whichever was imported last."""
    if ours.kind == theirs.kind:
        return True
    first, second = (resolve(*node.kind.rpartition(".")[::2]) for node in (ours, theirs))
    return isinstance(first, type) and first is second


def _is_stand_in(ours: Any, theirs: Any) -> bool:
    """Whether the dump itself chose to send the object in another form."""
    if type(ours) is not Node or type(theirs) is not Node:
        return False
    if ours.kind == REBUILT:  # a class of ours takes the place of one that cannot be made
        return theirs.kind.startswith("safepickle.rebuild.")
    # Code that has a name here goes by value if no import would find its module.
    is_named_code = not ours.parts and issubclass(type(ours.obj), _CODE)
    is_sent_code = theirs.kind.partition(" ")[0] in ("function", "class", "enum", "module")
    name = dict(zip(theirs.labels, theirs.parts, strict=False)).get(".__name__")
    return is_named_code and is_sent_code and (name is None or name == ours.obj.__name__)


def _counts(part: Any) -> bool:
    return type(part) is not Node or part.kind != ANYTHING


def _may_appear(cls: type, name: str) -> bool:
    """A library's `__setstate__` adds defaults for the sake of old pickles."""
    return library_state.is_pickled_by_a_library(cls) or library_state.is_lazy(cls, name)


def _keys(node: Node) -> dict[Any, int]:
    """The index of each part, under its label or constant key. Other keys are matched in turn."""
    if node.form is Form.RECORD:
        return dict(zip(node.labels, range(len(node.parts)), strict=True))
    width = 2 if node.form is Form.MAPPING else 1
    turns = iter(range(len(node.parts)))
    keys = [key.obj if type(key) is Node else key for key in node.parts[::width]]
    return {
        encode(key) if is_constant(key) else next(turns): width * (number + 1) - 1
        for number, key in enumerate(keys)
    }


def _change(was: str, now: str) -> str:
    if was == now:
        return f"is another {now} in the copy"
    return f"was {was}, and is {now} in the copy"


def _text(part: Any) -> str:
    """A part's type. Its value is never shown: a hook may have left it out as a secret."""
    if type(part) is not Node:
        return "None" if part is None else f"<{type(part).__name__}>"
    if (
        part.kind == REBUILT and type(part.obj) is not object
    ):  # the original's, which has its object
        return f"<{type_name(type(part.obj))}>"
    return f"<{part.kind.removeprefix(UNREADABLE)}>"
