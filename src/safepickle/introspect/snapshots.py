"""A snapshot of a class: its code, with the data that the code uses, at one moment.

The dumper describes each class that goes by value. The loader describes its own class of that name,
or an earlier copy, in the same way, and so knows whether that one can stand for the saved one.
"""

from __future__ import annotations

import copyreg
import hashlib
import io
import os
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from safepickle.errors import attempt
from safepickle.introspect import origins
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild import tracking
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES, is_constant
from safepickle.rebuild.definition import (
    LOCKS,
    WRAPPED,
    Digest,
    functions_in,
    is_behaviour,
    own_parts,
)
from safepickle.rebuild.instances import native_base, slots_of

_SET_OPCODES = re.compile(b"[%b%b]%b" % (pickle.EMPTY_SET, pickle.FROZENSET, pickle.MEMOIZE))
# Among the variables: all data that has no global's name, such as closures and mutable defaults.
UNNAMED = "<unnamed>"
# How to read what pickle refuses, but a payload can hold.
_CONTENTS: dict[type, Callable[[Any], object]] = {
    MappingProxyType: dict,
    memoryview: bytes,
    weakref.ref: weakref.ref.__call__,
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), list),
}
Digests = dict[str, bytes]
# Takes a variable's name and value, and tells whether it is part of the snapshot.
Counts = Callable[[str, object], bool]


class Snapshot(NamedTuple):
    """Payloads hold this as a plain tuple, in the place of a class's digest."""

    definition: bytes | None  # all that a loader without our options goes by
    whole: bytes
    variables: Digests  # of each global, and each class attribute, that is data
    script: tuple[Any, ...] | None = None  # the script that has the class under its name


class Reach(NamedTuple):
    """The classes, functions and data that a class uses."""

    definitions: list[Any]  # of its own module
    imports: list[Any]  # the rest, and modules
    variables: Digests
    is_read: bool  # false if a part of the data could be told only by its type


class Reading(NamedTuple):
    """A digest of some data, and the functions, classes and modules that it holds."""

    digest: bytes
    definitions: list[Any]
    is_read: bool


class Describer:
    """Describes the classes of one dump or load. Data that several of them use is read once."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, Reading]] = {}

    def snapshot_of(
        self, cls: type, counts: Counts, by_value: Callable[[str], bool] | None = None
    ) -> Snapshot:
        """`by_value` tells, by its name, whether another module travels with the class."""
        # A later run compares only the variables of the class's own module.
        own = self.reach(cls, counts)
        reach = own if by_value is None else self.reach(cls, counts, by_value)
        code = Digest(_homes_of(cls))
        definition = code.of_definition(cls)
        texts = [code.text, *map(_name_of, reach.imports)]
        for other in reach.definitions:
            home = _home_of(other)
            if not code.has_seen(other) and not isinstance(other, ModuleType):
                digest = code if home in _homes_of(cls) else Digest((home,))
                texts.append(ascii(digest.of_value(other)))
        whole = _hash(ascii((texts, sorted(reach.variables.items()))).encode())
        if not reach.is_read:  # nothing is known to be the same
            whole = os.urandom(len(whole))
        is_named = cls.__module__ in SCRIPT_NAMES and "<" not in cls.__qualname__
        return Snapshot(definition if is_named else None, whole, own.variables)

    def reach(
        self, cls: type, counts: Counts, by_value: Callable[[str], bool] | None = None
    ) -> Reach:
        homes, is_local = _homes_of(cls), "<locals>" in cls.__qualname__
        definitions: list[Any] = [cls]
        imports: list[Any] = []
        variables: Digests = {}
        seen, is_read = {id(cls)}, True
        for owner in definitions:
            for name, value in _used_by(owner, is_local):
                inner = _definitions_in(value)
                if name and (inner is None or _is_chosen(name, value)) and counts(name, value):
                    digest, inner, is_whole = self.read(value)
                    # Closures of one function, and globals of two modules, share their names.
                    known = variables.get(name, digest)
                    variables[name] = digest if known == digest else _hash(known + digest)
                    # Libraries keep native validators and tables among a class's attributes.
                    is_read = is_read and (is_whole or isinstance(owner, type))
                for other in inner or ():
                    if id(other) not in seen:
                        seen.add(id(other))
                        home = _home_of(other)
                        is_own = home in homes and not isinstance(other, ModuleType)
                        travels = is_own or (by_value is not None and by_value(home))
                        (definitions if travels else imports).append(other)
        return Reach(definitions, imports, variables, is_read)

    def read(self, value: object) -> Reading:
        if type(value) in ATOMS:
            return Reading(_hash(pickle.dumps(value, 4)), [], True)
        if id(value) not in self._read:
            reader = _DataReader()
            digest = reader.read(value)
            if reader.has_met_sets():
                digest = _SortingReader().read(value)
            self._read[id(value)] = value, Reading(digest, reader.definitions, reader.is_read)
        return self._read[id(value)][1]


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _homes_of(cls: type) -> tuple[str, ...]:
    return SCRIPT_NAMES if cls.__module__ in SCRIPT_NAMES else (cls.__module__,)


def _home_of(definition: Any) -> str:
    if issubclass(type(definition), ModuleType):
        return str(object.__getattribute__(definition, "__dict__").get("__name__"))
    is_function = type(definition) is FunctionType
    return str(definition.__globals__.get("__name__") if is_function else definition.__module__)


def _name_of(definition: Any) -> str:
    home = _home_of(definition)
    if issubclass(type(definition), ModuleType):
        return home
    return f"{'__main__' if home in SCRIPT_NAMES else home}.{definition.__qualname__}"


def _definitions_in(value: Any) -> list[Any] | None:
    """The classes, functions and modules that a value is or wraps. None if it is data."""
    kind = type(value)
    if kind is FunctionType and type(cases := vars(value).get("registry")) is MappingProxyType:
        # `singledispatch` keeps its cases there.
        return [f for case in (value, *cases.values()) for f in functions_in(case)]
    if kind is FunctionType or kind in WRAPPED:
        return functions_in(value)
    return [value] if issubclass(kind, (type, ModuleType)) else None


def _is_chosen(name: str, value: Any) -> bool:
    """Whether a variable holds a class or function of another name, as in `LOSS = huber`."""
    is_code = type(value) is FunctionType or issubclass(type(value), type)
    return is_code and name != UNNAMED and name != value.__name__


def _used_by(definition: Any, has_closures: bool) -> Iterator[tuple[str, Any]]:
    """What a definition uses, each with its name if it may be data that the program sets."""
    if type(definition) is FunctionType:
        variables = definition.__globals__
        for name in facts_of(definition.__code__).global_names:
            if name in variables and not name.startswith("__"):
                yield name, variables[name]
        unnamed = [*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values()]
        for name, value in closure_variables(definition).items():
            if has_closures and name != "__class__":
                yield name, value
            else:
                unnamed.append(value)
        yield from ((UNNAMED, value) for value in unnamed if not is_constant(value))
        yield from _attributes_of(definition)
    elif isinstance(definition, ModuleType):
        yield from _attributes_of(definition)
    else:
        yield from (("", base) for base in (*definition.__bases__, type(definition)))
        for name, value in own_parts(definition).items():
            if is_behaviour(value):
                is_open = type(value).__module__ in ("functools", definition.__module__)
                yield (UNNAMED if is_open else ""), value
            elif not is_constant(value):
                yield f"{definition.__qualname__}.{name}", value


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(owner).copy().items():
        if not name.startswith("__"):
            yield from ((UNNAMED, name), (UNNAMED, value))


def _has_users_hooks(kind: type) -> bool:
    """Whether pickling an instance runs the user's code, which is to run only for the payload."""
    hooks = [*hooks_of(kind), copyreg.dispatch_table.get(kind)]
    if issubclass(kind, (list, set)):
        hooks.append(kind.__iter__)
    elif issubclass(kind, dict):
        hooks.append(kind.items)
    return any(map(origins.is_users, hooks))


class _DataReader(pickle.Pickler):
    """Pickles data into a digest. What cannot be pickled, such as a lock, counts by its type."""

    def __init__(self) -> None:
        self._sum, self._may_have_sets = hashlib.sha256(), False
        file = SimpleNamespace(write=self._take)
        super().__init__(file, 5, buffer_callback=lambda buffer: self._sum.update(buffer.raw()))
        self.definitions: list[Any] = []
        self.is_read = True
        self._has_users_hooks: dict[type, bool] = {}

    def read(self, value: object) -> bytes:
        if attempt(self.dump, value)[1] is not None:  # too deep to read, so only like itself
            self.is_read = False
            return _hash(tracking.process_token + str(id(value)).encode())
        return self._sum.digest()[:12]

    def has_met_sets(self) -> bool:
        objects = self.memo.copy().values() if self._may_have_sets else ()
        return not {set, frozenset}.isdisjoint(type(obj) for _, obj in objects)

    def _take(self, data: bytes) -> None:
        self._sum.update(data)
        # The search spares most data a pass over the memo, which costs more than the pickling.
        self._may_have_sets = self._may_have_sets or _SET_OPCODES.search(data) is not None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is str:
            return NotImplemented
        if (definitions := _definitions_in(obj)) is not None:
            self.definitions += definitions
            # A function from a factory is what it has captured. As state, that may hold itself.
            made = [
                f for f in definitions if type(f) is FunctionType and "<locals>" in f.__qualname__
            ]
            cells = [closure_variables(f) for f in made if _home_of(f) in SCRIPT_NAMES]
            return str, ([*map(_name_of, definitions)],), cells or None
        reduction = attempt(self._reduce, obj)[0]
        self.is_read = self.is_read and reduction is not None
        if not isinstance(reduction, tuple):
            return str, ((kind, reduction),)
        # The payload is never loaded, and pickle would insist on the real class for `__newobj__`.
        return str, ((kind, *reduction[:2]),), *reduction[2:5]

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind not in self._has_users_hooks:
            self._has_users_hooks[kind] = _has_users_hooks(kind)
        if self._has_users_hooks[kind]:
            if native_base(kind) not in (object, dict, list, set):
                self.is_read = False
            slots = [attempt(slot.__get__, obj)[0] for slot in slots_of(kind).values()]
            items = [base.copy(obj) for base in (list, set) if issubclass(kind, base)]
            pairs = list(dict.items(obj)) if issubclass(kind, dict) else None
            return None, (), (attempt(vars, obj)[0], slots, items, pairs)
        if kind in LOCKS:
            return None, ()
        if kind in _CONTENTS:
            return None, (), [_CONTENTS[kind](obj)]
        if issubclass(kind, io.IOBase) and hasattr(obj, "name"):
            return None, (obj.name,)
        torch = sys.modules.get("torch")
        if torch is not None and issubclass(kind, torch.Tensor):  # its pickle holds an address
            values = obj.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return None, (str(obj.dtype), tuple(obj.shape), values)
        reducer = copyreg.dispatch_table.get(kind)
        return reducer(obj) if reducer else obj.__reduce_ex__(5)


class _SortingReader(_DataReader):
    """The slower reader for data with sets, whose order differs from run to run."""

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in (set, frozenset):
            return None
        return sorted(ascii(x) if is_constant(x) else _SortingReader().read(x).hex() for x in obj)
