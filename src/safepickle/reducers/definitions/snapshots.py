"""A snapshot of a class: its code, with the data that the code uses, at one moment.

The dumper describes each class that goes by value. The loader describes its own class of that name,
or an earlier copy, in the same way, and so knows whether that one can stand for the saved one.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import SCRIPT_NAMES, is_constant
from safepickle.rebuild.definition import (
    Digest,
    defaults_of,
    is_behaviour,
    own_parts,
)
from safepickle.reducers.definitions.data_digests import (
    DataDigests,
    Reading,
    definitions_in,
    home_of,
    name_of,
    short_hash,
)

# Among the variables: all data that has no global's name, such as closures and mutable defaults.
UNNAMED = "<unnamed>"
Digests = dict[str, bytes]
# What a definition uses, each with its name if it may be data that the program sets.
Used = list[tuple[str, Any]]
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


class Describer:
    """Describes the classes of one dump or load. Data that several of them use is read once."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[object, Reading]] = {}
        self._data = DataDigests()

    def snapshot_of(
        self, cls: type, counts: Counts, by_value: Callable[[str], bool] | None = None
    ) -> Snapshot:
        """`by_value` tells, by its name, whether another module travels with the class."""
        homes = _homes_of(cls)
        code = Digest(homes)
        # A later run compares only the variables of the class's own module.
        own = self.reach(cls, counts, None, code.parts_of)
        reach = own if by_value is None else self.reach(cls, counts, by_value, code.parts_of)
        definition = code.of_definition(cls)
        texts = [code.text, *map(name_of, reach.imports)]
        for other in reach.definitions:
            if not code.has_seen(other) and not isinstance(other, ModuleType):
                home = home_of(other)
                digest = code if home in homes else Digest((home,))
                texts.append(ascii(digest.of_value(other)))
        whole = short_hash(ascii((texts, sorted(reach.variables.items()))).encode())
        if not reach.is_read:  # nothing is known to be the same
            whole = os.urandom(len(whole))
        is_named = cls.__module__ in SCRIPT_NAMES and "<" not in cls.__qualname__
        return Snapshot(definition if is_named else None, whole, own.variables)

    def reach(
        self,
        cls: type,
        counts: Counts,
        by_value: Callable[[str], bool] | None = None,
        parts_of: Callable[[type], dict[str, Any]] = own_parts,
    ) -> Reach:
        homes, is_local = _homes_of(cls), "<locals>" in cls.__qualname__
        definitions: list[Any] = [cls]
        imports: list[Any] = []
        variables: Digests = {}
        seen, is_read = {id(cls)}, True
        for owner in definitions:
            if type(owner) is FunctionType:
                used = _used_by_function(owner, is_local)
            elif isinstance(owner, ModuleType):
                used = _attributes_of(owner)
            else:
                used = _used_by_class(owner, parts_of(owner))
            for name, value in used:
                inner = definitions_in(value)
                if name and (inner is None or _is_chosen(name, value)) and counts(name, value):
                    digest, inner, is_whole = self.read(value)
                    # Closures of one function, and globals of two modules, share their names.
                    known = variables.get(name, digest)
                    variables[name] = digest if known == digest else short_hash(known + digest)
                    # Libraries keep native validators and tables among a class's attributes.
                    is_read = is_read and (is_whole or isinstance(owner, type))
                for other in inner or ():
                    if id(other) not in seen:
                        seen.add(id(other))
                        home = home_of(other)
                        is_own = home in homes and not isinstance(other, ModuleType)
                        travels = is_own or (by_value is not None and by_value(home))
                        (definitions if travels else imports).append(other)
        return Reach(definitions, imports, variables, is_read)

    def read(self, value: object) -> Reading:
        if id(value) not in self._read:
            self._read[id(value)] = value, self._data.read(value)
        return self._read[id(value)][1]


def _homes_of(cls: type) -> tuple[str, ...]:
    return SCRIPT_NAMES if cls.__module__ in SCRIPT_NAMES else (cls.__module__,)


def _is_chosen(name: str, value: Any) -> bool:
    """Whether a variable holds a class or function of another name, as in `LOSS = huber`."""
    is_code = type(value) is FunctionType or issubclass(type(value), type)
    return is_code and name != UNNAMED and name != value.__name__


def _used_by_function(func: FunctionType, names_closures: bool) -> Used:
    used: Used = []
    variables = func.__globals__
    for name in facts_of(func.__code__).global_names:
        if name in variables and not name.startswith("__"):
            used.append((name, variables[name]))
    unnamed = defaults_of(func)
    for name, value in closure_variables(func).items() if func.__closure__ else ():
        if names_closures and name != "__class__":
            used.append((name, value))
        else:
            unnamed += (value,)
    if unnamed:
        used += [(UNNAMED, value) for value in unnamed if not is_constant(value)]
    return used + _attributes_of(func) if func.__dict__ else used


def _used_by_class(cls: type, parts: dict[str, Any]) -> Used:
    used: Used = [("", base) for base in (*cls.__bases__, type(cls))]
    for name, value in parts.items():
        if type(value) is FunctionType:
            used.append(("", value))
        elif is_behaviour(value):
            is_open = type(value).__module__ in ("functools", cls.__module__)
            used.append((UNNAMED if is_open else "", value))
        elif not is_constant(value):
            used.append((f"{cls.__qualname__}.{name}", value))
    return used


def _attributes_of(owner: Any) -> Used:
    attributes = [item for item in vars(owner).copy().items() if not item[0].startswith("__")]
    return [(UNNAMED, part) for item in attributes for part in item]
