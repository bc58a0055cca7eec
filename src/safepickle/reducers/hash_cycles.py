"""Telling when pickle might hash an object, or show it to a hook, before it has its attributes."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from safepickle.introspect import collector
from safepickle.introspect.hooks import hashes_by_identity
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.calls import Reduction

ANY_NAME = "*"  # among the names that a method reads: it works them out as it runs

_BY_NAME = (enum.Enum, type)  # these are whole as soon as they are made
_KEYED = (dict, set, frozenset)
_DEEPEST_KEYS = 8  # sets within keys within sets; more levels are taken for a cycle
_MOST_OPENED = 4  # tuples and dicts among one object's arguments; the full search takes more
_READ_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "attrgetter", "astuple", "asdict"})
_METHOD_BY_BUILTIN = {"repr": "__repr__", "str": "__str__", "len": "__len__", "tuple": "__iter__"}


class Payload(NamedTuple):
    """What a dump knows of its payload, beyond what the collector shows."""

    references: Mapping[int, object]  # of the code that went by value
    answers: Mapping[int, tuple[object, Reduction]]
    types: Collection[type]


def hash_reads_state(cls: type) -> bool:
    # A mock keeps a descriptor here, which would add to the mock if it were run.
    hook = cls.__dict__.get("__hash__") or cls.__hash__
    if type(hook) is not FunctionType or issubclass(cls, _BY_NAME):
        return False
    return not hashes_by_identity(hook)


def keys_that_read_state(keys: Iterable[Any]) -> list[Any]:
    """The keys whose hash reads an instance's attributes: their own, or those of their parts."""
    keys = list(keys)
    kinds = set(map(type, keys)) - ATOMS
    direct = set(filter(hash_reads_state, kinds))
    composite = {cls for cls in kinds if issubclass(cls, (tuple, frozenset, weakref.ref))}
    if not direct and not composite:
        return []
    return [
        key
        for key in keys
        if type(key) in direct or (type(key) in composite and _parts_read_state(key))
    ]


def _parts_read_state(key: Any) -> bool:
    parts, seen = [key], set()
    for part in parts:  # it grows, since a tuple may be nested deeper than the stack allows
        cls = type(part)
        if hash_reads_state(cls):
            return True
        if issubclass(cls, weakref.ref):
            if hash_reads_state(type(weakref.ref.__call__(part))):
                return True
        elif issubclass(cls, (tuple, frozenset)) and id(part) not in seen:
            seen.add(id(part))
            base: Any = tuple if issubclass(cls, tuple) else frozenset
            if not ATOMS.issuperset(map(type, base.__iter__(part))):
                parts += base.__iter__(part)
    return False


def may_hash_in_a_cycle(
    hashed: list[Any],
    payload: Payload,
    cleared: dict[int, object] | None = None,
) -> bool:
    """Whether a key that hashes its state leads back to the set or dict that has it.

    Each round keeps the keys of the containers that the last round's keys lead to. Only a cycle
    keeps that going. `cleared` has what earlier calls found harmless, and gains what this one does.
    """
    keys, first, count = hashed, None, None
    parts_of = _parts_finder(payload, as_reduced=False)
    for _ in range(_DEEPEST_KEYS):
        found = _reached(keys, parts_of, cleared or {})
        first = first or found
        keyed = {cls for cls in set(map(type, found.values())) if issubclass(cls, _KEYED)}
        keys = keys_that_read_state(_keys(o for o in found.values() if type(o) in keyed))
        if not keys:
            if cleared is not None:
                cleared.update(first)
            return False
        if len(keys) == count:
            break
        count = len(keys)
    return True


def leading_elsewhere(hashed: list[Any], kinds: set[type], payload: Payload) -> list[Any]:
    """Those of a payload's hashed objects from which a search may find more than the others.

    The rest are made in one call, from constants, imported names and each other, as the terms of a
    formula are. `kinds` has the types of them all.
    """
    references, answers, _ = payload
    ends = ATOMS | kinds
    keyed = {cls for cls in kinds if issubclass(cls, _KEYED)}
    leading = []
    for obj in hashed:
        answer = answers[id(obj)][1] if id(obj) in answers else None
        if answer is None or type(obj) in keyed or not _is_made_whole(answer):
            leading.append(obj)
            continue
        parts: list[Any] = [answer[0], *answer[1]]
        opened = 0
        for part in parts:
            cls = type(part)
            if cls in ends or (issubclass(cls, collector.OPAQUE) and id(part) not in references):
                continue
            opened += 1
            if opened > _MOST_OPENED or not (
                cls is tuple or (cls is dict and ATOMS.issuperset(map(type, part)))
            ):
                leading.append(obj)
                break
            parts += part if cls is tuple else part.values()
    return leading


def may_set_state_in_a_cycle(restored: list[Any], plain: set[type], payload: Payload) -> bool:
    """Whether an object with a `__setstate__` is in a cycle with an instance of a `plain` class.

    Each round keeps those that the last round's lead to through such an instance.
    """
    parts_of = _parts_finder(payload, as_reduced=True)
    for _ in range(_DEEPEST_KEYS):
        found = _reached(parts_of(restored), parts_of, {})
        if found.keys().isdisjoint(map(id, restored)):
            return False
        found = _reached([obj for obj in found.values() if type(obj) in plain], parts_of, {})
        kept = [obj for obj in restored if id(obj) in found]
        if len(kept) in (0, len(restored)):
            return bool(kept)
        restored = kept
    return True


def _keys(containers: Iterable[Any]) -> list[Any]:
    keys: list[Any] = []
    for container in containers:
        cls = type(container)
        base: Any = cls if cls in _KEYED else next(c for c in _KEYED if issubclass(cls, c))
        keys += base.__iter__(container)
    return keys


def _reached(
    level: list[Any], following: Callable[[Collection[Any]], list[Any]], cleared: dict[int, object]
) -> dict[int, object]:
    """These and all that they lead to, by id."""
    found: dict[int, object] = {}
    while level:
        new = dict(zip(map(id, level), level, strict=True))
        for known in found, cleared:
            for address in list(filter(known.__contains__, new)) if known else ():
                del new[address]
        found.update(new)
        level = following(new.values())
    return found


def _parts_finder(payload: Payload, as_reduced: bool) -> Callable[[Collection[Any]], list[Any]]:
    """What gives the parts of some objects. `as_reduced` passes over what a hook has left out."""
    references, answers, types = payload
    # The collector sees no item of an array, and need not track a dict or tuple that has one.
    numpy: Any = sys.modules.get("numpy")
    bases = (numpy.ndarray, numpy.void) if hasattr(numpy, "void") else ()
    arrays: dict[type, Any] = {c: base for base in bases for c in types if issubclass(c, base)}
    may_lead_on = _is_no_atom if arrays else collector.is_tracked

    def parts_of(level: Collection[Any]) -> list[Any]:
        kinds = set(map(type, level))
        special = {
            c for c in kinds if c in arrays or issubclass(c, (*collector.OPAQUE, weakref.ref))
        }
        if not special and answers.keys().isdisjoint(map(id, level)):  # as most levels are
            return list(filter(may_lead_on, collector.referents(*level)))
        parts: list[object] = []
        entered = []
        for obj in level:
            cls = type(obj)
            if cls in special:
                if issubclass(cls, collector.OPAQUE):
                    parts.append(references.get(id(obj)))
                    continue
                if cls not in arrays:
                    parts.append(weakref.ref.__call__(obj))
                elif arrays[cls].dtype.__get__(obj).hasobject:
                    parts.append(arrays[cls].tolist(obj))
            answer = answers[id(obj)][1] if id(obj) in answers else None
            if isinstance(answer, tuple):
                parts += answer
                # An object's own attributes show the sets that its hook has written as lists.
                if as_reduced or (_is_made_whole(answer) and hash_reads_state(cls)):
                    continue
            entered.append(obj)
        return list(filter(may_lead_on, parts + collector.referents(*entered)))

    return parts_of


def _is_no_atom(obj: object) -> bool:
    return type(obj) not in ATOMS


def _is_made_whole(answer: Reduction) -> bool:
    if type(answer) is not tuple:
        return False
    for part in answer[2:]:  # noqa: SIM110  (a generator takes three times as long)
        if part is not None:
            return False
    return True


def names_read(cls: type, method: str) -> set[str]:
    """The attributes that a method may read, also through the methods and functions it calls."""
    names: set[str] = set()
    waiting = list(_functions(cls, method))
    seen = set(waiting)
    for function in waiting:
        for name in facts_of(function.__code__).names:
            names.add(ANY_NAME if name in _READ_ANY_NAME else name)
            called = [*_functions(cls, _METHOD_BY_BUILTIN.get(name, name))]
            if type(helper := function.__globals__.get(name)) is FunctionType:
                called.append(helper)
            waiting += set(called) - seen
            seen.update(called)
    return names


def _functions(cls: type, name: str) -> Iterator[FunctionType]:
    """The functions of a method or property in every base, since `super()` may call any."""
    for base in cls.__mro__:
        member = vars(base).get(name)
        for part in (member, *(collector.referents(member) if type(member) is property else ())):
            if type(part) is FunctionType:
                yield part
