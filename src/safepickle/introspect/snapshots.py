"""A snapshot of a class: its code, with the data that the code uses, at one moment.

The dumper describes each class that goes by value. The loader describes its own class of that name,
or an earlier copy, in the same way, and so knows whether that one can stand for the saved one.
"""

from __future__ import annotations

import copyreg
import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from safepickle.errors import attempt
from safepickle.introspect import origins
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild import tracking
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES, is_constant
from safepickle.rebuild.definition import (
    WRAPPED,
    Digest,
    functions_in,
    is_behaviour,
    own_parts,
)
from safepickle.rebuild.instances import slots_of

_SET_OPCODES = re.compile(b"[%b%b]%b" % (pickle.EMPTY_SET, pickle.FROZENSET, pickle.MEMOIZE))
Digests = dict[str, bytes]
# Takes a variable's name and value, and tells whether it is part of the snapshot.
Counts = Callable[[str, object], bool]


class Snapshot(NamedTuple):
    """Payloads hold this as a plain tuple, in the place of a class's digest."""

    definition: bytes | None  # all that a loader without our options goes by
    whole: bytes
    variables: Digests  # of each global, and each class attribute, that is data
    script: tuple[Any, ...] | None = None  # the script that has the class under its name


class Describer:
    """Describes the classes of one dump or load. Data that several of them use is read once."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, bytes, list[Any]]] = {}

    def snapshot_of(self, cls: type, counts: Counts) -> Snapshot:
        definitions, variables = self.reach(cls, counts)
        code = Digest(_homes_of(cls))
        definition = code.of_definition(cls)
        texts = [code.text]
        texts += (ascii(code.of_value(other)) for other in definitions if not code.has_seen(other))
        whole = _hash(ascii((texts, sorted(variables.items()))).encode())
        is_named = cls.__module__ in SCRIPT_NAMES and "<" not in cls.__qualname__
        return Snapshot(definition if is_named else None, whole, variables)

    def reach(self, cls: type, counts: Counts) -> tuple[list[Any], Digests]:
        """The classes and functions of its own module that a class uses, and the data they use."""
        homes, is_local = _homes_of(cls), "<locals>" in cls.__qualname__
        definitions: list[Any] = [cls]
        seen, variables = {id(cls)}, {}
        for owner in definitions:
            for name, value in _used_by(owner, is_local):
                inner = _definitions_in(value)
                if inner is None and name and counts(name, value):
                    variables[name], inner = self.digest_of(value)
                for other in inner or ():
                    if id(other) not in seen and _home_of(other) in homes:
                        seen.add(id(other))
                        definitions.append(other)
        return definitions, variables

    def digest_of(self, value: object) -> tuple[bytes, list[Any]]:
        """A digest of some data, and the functions and classes that it holds."""
        if type(value) in ATOMS:
            return _hash(pickle.dumps(value, 4)), []
        if id(value) not in self._read:
            reader = _DataReader()
            digest = reader.read(value)
            if reader.has_met_sets():
                digest = _SortingReader().read(value)
            self._read[id(value)] = value, digest, reader.definitions
        return self._read[id(value)][1:]


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _homes_of(cls: type) -> tuple[str, ...]:
    return SCRIPT_NAMES if cls.__module__ in SCRIPT_NAMES else (cls.__module__,)


def _home_of(definition: Any) -> object:
    is_function = type(definition) is FunctionType
    return definition.__globals__.get("__name__") if is_function else definition.__module__


def _definitions_in(value: Any) -> list[Any] | None:
    """The classes and functions that a value is or wraps. None if it is data."""
    kind = type(value)
    if kind is FunctionType or kind in WRAPPED:
        return functions_in(value)
    if issubclass(kind, type):
        return [value]
    return [] if issubclass(kind, ModuleType) else None


def _used_by(definition: Any, has_closures: bool) -> Iterator[tuple[str, Any]]:
    """What a class or function uses, each with its name if it may be data that the program sets."""
    if type(definition) is FunctionType:
        variables = definition.__globals__
        for name in facts_of(definition.__code__).global_names:
            if name in variables and not name.startswith("__"):
                yield name, variables[name]
        for name, value in closure_variables(definition).items():
            yield (name if has_closures else ""), value
        return
    yield from (("", base) for base in definition.__bases__)
    for name, value in own_parts(definition).items():
        is_data = not (is_constant(value) or is_behaviour(value))
        yield (f"{definition.__qualname__}.{name}" if is_data else ""), value


class _DataReader(pickle.Pickler):
    """Pickles data into a digest. What cannot be pickled, such as a lock, counts by its type."""

    def __init__(self) -> None:
        self._sum, self._may_have_sets = hashlib.sha256(), False
        file = SimpleNamespace(write=self._take)
        super().__init__(file, 5, buffer_callback=lambda buffer: self._sum.update(buffer.raw()))
        self.definitions: list[Any] = []
        self._has_users_hooks: dict[type, bool] = {}

    def read(self, value: object) -> bytes:
        if attempt(self.dump, value)[1] is not None:  # too deep to read, so only like itself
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
            return str, (getattr(obj, "__qualname__", None),)
        reduction = attempt(self._reduce, obj)[0]
        if not isinstance(reduction, tuple):
            return str, ((kind, reduction),)
        # The payload is never loaded, and pickle would insist on the real class for `__newobj__`.
        return str, ((kind, *reduction[:2]),), *reduction[2:5]

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind not in self._has_users_hooks:
            self._has_users_hooks[kind] = any(map(origins.is_users, hooks_of(kind)))
        if self._has_users_hooks[kind]:  # they run once, for the payload
            slots = [attempt(slot.__get__, obj)[0] for slot in slots_of(kind).values()]
            items = [base.copy(obj) for base in (dict, list, set) if issubclass(kind, base)]
            return None, (), (attempt(vars, obj)[0], slots, items)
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
