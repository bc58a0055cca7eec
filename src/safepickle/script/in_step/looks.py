"""What the parent finds in one slot: a digest, the objects that it holds, and what those need."""

from __future__ import annotations

import enum
import gc
import hashlib
import itertools
import logging
import operator
import pickle
import re
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.pickler import Pickler
from safepickle.errors import attempt
from safepickle.introspect import collector
from safepickle.introspect.origins import package_of
from safepickle.rebuild import names
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.calls import Call
from safepickle.script import own_parts
from safepickle.script.in_step import needs
from safepickle.script.in_step.destinations import ContextFactory, ToDigest
from safepickle.script.in_step.owners import MISSING, Need, Owners
from safepickle.script.in_step.uncopyable import Uncopyable, mark_of
from safepickle.script.in_step.watch import Watch
from safepickle.script.own_parts import Steps

# Nothing is lost if two holders of one of these get a copy each.
_WITHOUT_IDENTITY = (
    *(object, range, slice, Call, re.Pattern, pickle.PickleBuffer, types.CodeType),
    *(types.FrameType, types.MethodDescriptorType, types.WrapperDescriptorType, type(MISSING)),
)
_VALUE_MODULES = frozenset(
    {"datetime", "decimal", "fractions", "pathlib", "pathlib._local", "typing", "zoneinfo"}
)
# These have none either, but what they hold may.
_HOLDERS = (tuple, frozenset, types.MethodType, types.BuiltinFunctionType)
_PLAIN_CONTAINERS = (dict, list, tuple, set, frozenset)


class Look:
    """A slot's value at one time."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.digest: bytes | None = None  # None if it was not pickled
        self.parts: dict[int, Any] = {}  # the objects in it that another slot could share
        self.needs: dict[Need, None] = {}
        self.uncopyable: dict[int, Uncopyable] = {}
        self.unentered: list[object] = []  # containers that a survey has passed over
        self.watch: Watch | None = None
        self.may_be_watched = True

    def has_the_value_of(self, later: Look) -> bool:
        """Whether a worker that has this look's value has that one's, but for what it shares."""
        if self.value is not later.value or self.digest is None:
            return self.value is later.value
        return self.digest == later.digest and self.marks() == later.marks()

    def marks(self) -> dict[int, object]:
        return {at: part.mark for at, part in self.uncopyable.items()}

    def is_known_to_hold(self) -> bool:
        """Whether the same value needs no new look: it is watched, or only its identity counts."""
        return self.digest is None or (self.watch is not None and self.watch.is_unchanged())


class Looker:
    """Takes looks, with one table of owners."""

    def __init__(self, owners: Owners, new_context: ContextFactory) -> None:
        self.owners, self._new_context = owners, new_context

    def context(self) -> DumpContext:
        return self._new_context(ToDigest(self.owners))

    def survey(self, value: object) -> Look:
        """A look through the collector's eyes. It runs no hook, and reads no block of memory."""
        look = Look(value)
        self._survey([value], look, enters_all=False)
        return look

    def deepen(self, look: Look) -> None:
        """Enter the containers that the collector does not track. They may hold arrays."""
        unentered, look.unentered = look.unentered, []
        self._survey(collector.referents(*unentered), look, enters_all=True)

    def _survey(self, level: list[Any], look: Look, enters_all: bool) -> None:
        seen: dict[int, object] = {}
        while level:
            entered, inner = [], []
            for obj in _of_types(level, _may_lead_to_parts):
                if id(obj) in seen:
                    continue
                seen[id(obj)], kind = obj, type(obj)
                if kind is FunctionType or issubclass(kind, (type, ModuleType)):
                    inner += self._survey_code(obj, look)
                    continue
                if kind not in _HOLDERS:
                    look.parts[id(obj)] = obj
                if kind not in _PLAIN_CONTAINERS:
                    inner.append(kind)
                if enters_all or collector.is_tracked(obj):
                    entered.append(obj)
                elif kind in _PLAIN_CONTAINERS:  # it holds no code, and may be huge
                    look.unentered.append(obj)
            level = inner + collector.referents(*entered)

    def _survey_code(self, code: Any, look: Look) -> list[object]:
        """Note what a definition or a module needs. Returns the data that a function holds."""
        if (owner := self.owners.of(code)) is not None:
            look.needs[owner, None] = None
        elif type(code) is ModuleType:
            look.needs.update(dict.fromkeys(needs.of_other_module(code, self.owners)))
        elif type(code) is FunctionType and (self.owners.is_users(code) or "<" in _name_of(code)):
            look.parts[id(code)] = code
            look.needs.update(dict.fromkeys(needs.of_function(code, self.owners)))
            return [code.__closure__, code.__defaults__, code.__kwdefaults__, vars(code)]
        return []

    def dump(self, value: object, earlier: Look | None = None) -> Look:
        """A look by pickling. An `earlier` one of the same value tells what could not be copied."""
        look = Look(value)
        if earlier is not None and earlier.uncopyable:
            parts = [p for p in earlier.uncopyable.values() if _is_at(p.obj, value, p.steps)]
            look.uncopyable = {id(p.obj): self._uncopyable(p.steps, p.obj) for p in parts}
        if not _succeeds(self._fill, look):
            look.uncopyable = self._uncopyable_parts(value)
            if not _succeeds(self._fill, look):
                look.uncopyable = {id(value): self._uncopyable((), value)}
                self._fill(look)
        return look

    def _fill(self, look: Look) -> None:
        stand_ins = {at: Call(str, repr(p.steps).encode()) for at, p in look.uncopyable.items()}
        destination, digest = ToDigest(self.owners, stand_ins), hashlib.sha256()
        if id(look.value) in stand_ins:
            met, destination.replaced = [], {id(look.value)}
        else:
            met = _dump_into(digest.update, look.value, self._new_context(destination))
        look.digest, look.needs = digest.digest(), destination.needs
        look.uncopyable = {at: look.uncopyable[at] for at in destination.replaced}
        look.parts = _lasting(met) | destination.by_value
        for func in _of_types(destination.by_value.values(), lambda kind: kind is FunctionType):
            if func.__module__ == "__main__":
                hinted = needs.of_annotations(func, self.owners)
                look.needs.update(dict.fromkeys(hinted))
        for at, part in look.uncopyable.items():
            look.parts.pop(at, None)
            look.needs |= self.survey(part.obj).needs

    def _uncopyable(self, steps: Steps, obj: object) -> Uncopyable:
        holds_data = type(obj) in _PLAIN_CONTAINERS or self.owners.is_users(type(obj))
        return Uncopyable(steps, obj, mark_of(obj, holds_data))

    def _uncopyable_parts(self, value: object) -> dict[int, Uncopyable]:
        """What fails even with the rest of the value left out. A library's object is one part."""
        places = own_parts.paths_in({"": value}, self._is_open)
        nodes = {at: (steps, own_parts.follow(value, steps)) for at, (_, steps) in places.items()}
        found, groups = {}, [list(nodes)]
        for group in groups:  # it grows
            left_out = nodes.keys() - group
            tested = [nodes[at][1] for at in group]
            if _succeeds(_dump_into, id, tested, self.context(), left_out):
                continue
            if len(group) > 1:
                groups += group[: len(group) // 2], group[len(group) // 2 :]
                continue
            steps, obj = nodes[group[0]]
            while steps and type(obj) in _PLAIN_CONTAINERS:  # no reducer can replace it
                steps = steps[:-1]
                obj = own_parts.follow(value, steps)
            found[id(obj)] = self._uncopyable(steps, obj)
        return found

    def _is_open(self, obj: object) -> bool:
        kind = type(obj)
        return kind.__module__ in _OPEN_MODULES or self.owners.is_users(kind)

    def refusal(self, value: object) -> Exception:
        """The error that a value with uncopyable parts gives."""
        _, error = attempt(_dump_into, id, value, self.context())
        return (
            pickle.PicklingError("it could not be pickled a moment ago") if error is None else error
        )

    def ties(self, obj: Any) -> bool:
        """Whether the holders of an object must be sent together: it does not go by a name."""
        if type(obj) in _PLAIN_CONTAINERS or self.owners.is_users(type(obj)):
            return True
        reductions = []

        def reduce() -> None:
            reduction = self.context().reduce(obj)
            reductions.append(obj.__reduce_ex__(5) if reduction is NotImplemented else reduction)

        if issubclass(type(obj), (FunctionType, type)) or not _succeeds(reduce):
            return True
        [found] = reductions
        return type(found) is tuple and getattr(found[0], "__module__", "") not in _FINDERS


_OPEN_MODULES = ("builtins", "collections", "types", "argparse")
_FINDERS = (names.__name__,)


def _name_of(func: FunctionType) -> str:
    """A wrapper has its function's name, but its code has its own."""
    return "<wrapper>" if func.__code__.co_name != func.__name__ else func.__qualname__


def _dump_into(
    write: Callable[[Any], object],
    value: object,
    context: DumpContext,
    left_out: Container[int] = (),
) -> list[Any]:
    """Returns the objects that the pickler met, in order. Arrays are read where they lie."""

    def write_buffer(buffer: pickle.PickleBuffer) -> None:
        write(buffer.raw())

    sink: Any = types.SimpleNamespace(write=lambda chunk: write_buffer(pickle.PickleBuffer(chunk)))
    pickler: Any = (_Partial if left_out else Pickler)(
        sink, 5, buffer_callback=write_buffer, context=context
    )
    pickler.dispatch_table = None
    pickler.left_out = left_out
    pickler.dump(value)
    collects = gc.isenabled()
    try:
        gc.disable()  # the copy makes a tuple for each object, and would start many collections
        entries = list(pickler.memo.copy().values())
    finally:
        if collects:
            gc.enable()
    kinds = list(map(type, map(_SECOND, entries)))
    wanted = {id(kind) for kind in _distinct(kinds) if _can_be_shared(kind)}
    entries = list(itertools.compress(entries, map(wanted.__contains__, map(id, kinds))))
    return list(map(_SECOND, sorted(entries, key=operator.itemgetter(0))))


_SECOND = operator.itemgetter(1)


class _Partial(Pickler):
    left_out: Container[int]

    def persistent_id(self, obj: object) -> int | None:
        return 0 if id(obj) in self.left_out else None


def _lasting(met: list[Any]) -> dict[int, Any]:
    """The objects that something else holds too. The rest were made for the dump."""
    met.reverse()
    met.append([])
    kept, alone = {}, 0
    while met:
        obj = met.pop()
        count = collector.reference_count(obj)
        alone = alone or count  # of the new list, which comes first
        if count > alone:
            kept[id(obj)] = obj
    return kept


def _distinct(kinds: list[type]) -> Iterable[type]:
    return dict(zip(map(id, kinds), kinds, strict=True)).values()  # a metaclass may forbid hashing


def _of_types(objects: Iterable[Any], accepts: Callable[[type], bool]) -> list[Any]:
    """A filter that runs at C's speed, but for one call for each type."""
    objects = list(objects)
    kinds = list(map(type, objects))
    wanted = {id(kind) for kind in _distinct(kinds) if accepts(kind)}
    return list(itertools.compress(objects, map(wanted.__contains__, map(id, kinds))))


def _may_lead_to_parts(kind: type) -> bool:
    if type(kind) is type and (kind in ATOMS or kind in _WITHOUT_IDENTITY):
        return False
    module = str(kind.__module__)
    numpy: Any = sys.modules.get("numpy")
    by_name = (logging.Logger, weakref.ref, enum.Enum, *([numpy.dtype] if numpy else []))
    is_ours = package_of(module) == "safepickle"  # a pool leads to all that it has ever sent
    return not (is_ours or module in _VALUE_MODULES or issubclass(kind, by_name))


def _can_be_shared(kind: type) -> bool:
    """The functions and classes that go by value are noted apart."""
    is_code = issubclass(kind, (FunctionType, type, ModuleType))
    return not is_code and kind not in _HOLDERS and _may_lead_to_parts(kind)


def _is_at(obj: object, root: object, steps: Steps) -> bool:
    try:
        return own_parts.follow(root, steps) is obj
    except (LookupError, TypeError):
        return False


def _succeeds(step: Callable[..., object], *arguments: Any) -> bool:
    return attempt(step, *arguments)[1] is None
