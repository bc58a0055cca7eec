"""Digests of classes and their data, which the dumper and the loader must compute alike.

None is random. Where a value cannot be read, the answer is None, for unknown.
"""

from __future__ import annotations

import _thread
import functools
import hashlib
import inspect
import operator
import pickle
import re
import sys
from dataclasses import MISSING
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from safepickle.errors import attempt
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import CLASS_MACHINERY, FIELD_FLAGS, SCRIPT_NAMES, is_constant

__all__: list[str] = []

LOCKS = (_thread.LockType, _thread.RLock)  # type: ignore[attr-defined,unused-ignore]
_CACHE = type(functools.lru_cache(len))
WRAPPED = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    _CACHE: ("__wrapped__",),
}
_WRAPPERS = tuple(WRAPPED)
_LAYOUT = (GetSetDescriptorType, MemberDescriptorType)
_BOOKKEEPING = CLASS_MACHINERY.union(
    {"__module__", "__dict__", "__weakref__", "__annotations__", "__match_args__"},
    {"__dataclass_fields__", "__dataclass_params__"},
    {"__doc__"},  # since 3.15 a dataclass has a descriptor there, until it is first read
)
_name_and_flags = operator.attrgetter("name", *FIELD_FLAGS)
_DATACLASS_OPTIONS = operator.attrgetter("init", "repr", "eq", "order", "unsafe_hash", "frozen")


def is_dunder(name: Any) -> bool:
    return type(name) is str and name[:2] == "__" == name[-2:]


def is_behaviour(value: Any) -> bool:
    """Methods, descriptors and inner classes, as opposed to a class's data."""
    return isinstance(value, type) or hasattr(type(value), "__get__")


def functions_in(value: Any) -> list[FunctionType]:
    """The Python functions behind a function or descriptor, and those that they wrap."""
    if type(value) is FunctionType and "__wrapped__" not in value.__dict__:  # as most are
        return [value]
    found: list[FunctionType] = []
    parts = [value]
    for part in parts:
        kind = type(part)
        if kind is FunctionType:
            found.append(part)
            inner = [vars(part).get("__wrapped__")]
        elif issubclass(kind, _WRAPPERS):
            names = next(WRAPPED[base] for base in _WRAPPERS if issubclass(kind, base))
            inner = [getattr(part, name, None) for name in names]
        else:
            continue
        parts += [new for new in inner if new is not None and all(new is not p for p in parts)]
    return found


def defaults_of(func: FunctionType) -> tuple[Any, ...]:
    """The default values of a function's parameters, with those of the keyword-only ones."""
    positional = func.__defaults__ or ()
    return (*positional, *func.__kwdefaults__.values()) if func.__kwdefaults__ else positional


def definition(cls: type) -> bytes | None:
    """Equal for classes with the same methods and data, wherever they stand in their scripts."""
    return Digest().of_definition(cls)


def body_digest(cls: type) -> bytes | None:
    """As `definition`, but for methods that will use the loader's globals, whatever those are."""
    return Digest((*SCRIPT_NAMES, cls.__module__), False).of_definition(cls)


def is_same_body(one: type, other: type) -> bool:
    digest = body_digest(one)
    return digest is not None and digest == body_digest(other)


def own_parts(cls: type) -> dict[str, Any]:
    """A class's attributes, but for an enum's members and what Python or a library keeps there."""
    attributes = vars(cls).copy()
    members = attributes.get("_member_map_")
    return {
        name: value
        for name, value in attributes.items()
        if name not in _BOOKKEEPING and _defines(name, value, members)
    }


def attribute_digests(cls: type) -> dict[str, Any]:
    """The parts of a class's own definition by name, to say in which of them two classes differ."""
    attributes, parts = vars(cls), own_parts(cls)
    members = attributes.get("_member_map_")
    parts |= {name: member._value_ for name, member in (members or {}).items()}
    digests = {name: ascii(Digest().of_value(value)) for name, value in parts.items()}
    if "__dataclass_fields__" in attributes:
        digests["its fields"] = ascii(Digest()._of_dataclass(cls))
    return digests


class Digest:
    """One digest in the making. Classes count by name, unless they are from one of `modules`."""

    def __init__(self, modules: tuple[str, ...] = ("__main__",), has_globals: bool = True) -> None:
        self.text = ""  # what the last definition's digest was made of
        self._is_unknown = False
        self._modules, self._has_globals = modules, has_globals
        self._seen: set[int] = set()
        self._parts: dict[int, dict[str, Any]] = {}

    def parts_of(self, cls: type) -> dict[str, Any]:
        """`own_parts`, read once for all who describe the class along with this digest."""
        parts = self._parts.get(id(cls))
        if parts is None:
            parts = self._parts[id(cls)] = own_parts(cls)
        return parts

    def of_definition(self, cls: type) -> bytes | None:
        self.text = ascii(self.of_class(cls))
        digest = hashlib.blake2b(self.text.encode(), digest_size=16).digest()
        return None if self._is_unknown else digest

    def has_seen(self, definition: object) -> bool:
        return id(definition) in self._seen

    def of_class(self, cls: type) -> Any:
        if cls.__module__ not in self._modules or id(cls) in self._seen:
            is_scripts = cls.__module__ in SCRIPT_NAMES and not self._has_globals
            return "__main__" if is_scripts else cls.__module__, cls.__qualname__
        self._seen.add(id(cls))
        attributes = vars(cls)
        members = attributes.get("_member_map_")
        body = [(name, self.of_value(value)) for name, value in self.parts_of(cls).items()]
        if members:
            body += [(name, self.of_value(member._value_)) for name, member in members.items()]
        if "__dataclass_fields__" in attributes:
            body += self._of_dataclass(cls)
        bases = [self.of_class(base) for base in cls.__bases__]
        return cls.__qualname__, bases, body

    def _of_dataclass(self, cls: Any) -> list[Any]:
        """What its generated methods were written from."""
        fields = [
            (
                _name_and_flags(field),
                field._field_type.name,
                field.default is MISSING or [self.of_value(field.default)],
                field.default_factory is MISSING or [self.of_value(field.default_factory)],
            )
            for field in cls.__dataclass_fields__.values()
        ]
        return [_DATACLASS_OPTIONS(cls.__dataclass_params__), fields]

    def of_value(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._of_function(value)
        if is_constant(value):
            return hex(value) if kind is int else value  # a huge int has no decimal form
        if kind in WRAPPED:
            return kind.__name__, [self.of_value(getattr(value, part)) for part in WRAPPED[kind]]
        if isinstance(value, type):
            return self.of_class(value)
        return self.of_data(value)

    def _of_function(self, func: FunctionType) -> Any:
        if id(func) in self._seen:
            return func.__qualname__
        self._seen.add(id(func))
        facts = facts_of(func.__code__)
        used = [*closure_variables(func).values()] if func.__closure__ else []
        if facts.global_names and self._has_globals:
            variables = func.__globals__
            if variables.get("__name__") == "__main__":
                used[:0] = [variables.get(name, Digest) for name in facts.global_names]
        # Of the world outside the class, only constants and functions are part of its definition.
        outside = []
        for value in used:
            is_part = type(value) is FunctionType or is_constant(value)
            outside.append(self.of_value(value) if is_part else type(value).__name__)
        return facts.behaviour, outside, [*map(self.of_value, defaults_of(func))]

    def of_data(self, value: Any) -> bytes:
        if type(value) in (set, frozenset) and all(map(is_constant, value)):
            value = type(value).__name__, sorted(map(ascii, value))
        digest = hashlib.blake2b(digest_size=16)
        pickler = _DataPickler(
            SimpleNamespace(write=digest.update),
            5,
            buffer_callback=lambda buffer: digest.update(buffer.raw()),
        )
        pickler.digest = self
        if attempt(pickler.dump, value)[1] is not None:  # the real dump reports what is a fault
            self._is_unknown = True
        return digest.digest()


class _DataPickler(pickle.Pickler):
    """Writes data for a digest, with code as text."""

    digest: Digest

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if obj is str:
            return NotImplemented
        if isinstance(obj, type):
            return str, (obj.__qualname__,)
        if kind is FunctionType or kind in WRAPPED:
            return str, (ascii(self.digest.of_value(obj)),)
        if kind is CodeType:
            return str, (facts_of(obj).behaviour,)
        if isinstance(obj, ModuleType):
            return str, (obj.__name__,)
        if kind is re.Pattern:
            return str, ((obj.pattern, obj.flags),)
        if kind in LOCKS:
            return str, ("lock",)
        if kind.__reduce_ex__ is object.__reduce_ex__:
            # pickle insists that __newobj__ gets the object's own class, which is a string here.
            reduction = obj.__reduce_ex__(5)
            if isinstance(reduction, tuple):
                return str, ((kind, *reduction[1]),), *reduction[2:5]
        return NotImplemented


def _defines(name: Any, value: Any, members: Any) -> bool:
    if members is not None and (name in members or str(name)[:1] == "_" == str(name)[-1:]):
        return type(value) in (FunctionType, classmethod) and name not in members
    if type(value) is FunctionType:
        return not _was_generated(value)
    if is_dunder(name):  # the rest is the bookkeeping of Python and of libraries
        return name == "__slots__" or is_behaviour(value)
    return type(value) not in _LAYOUT


def _was_generated(method: FunctionType) -> bool:
    """Whether `dataclasses` wrote this method. `python -c` gives code the same file name."""
    code = getattr(method.__dict__.get("__wrapped__", method), "__code__", None)
    if code is None or code.co_filename != "<string>":
        return False
    if sys.version_info >= (3, 11):
        return bool(code.co_qualname.startswith("__create_fn__."))
    return bool(code.co_firstlineno == 2 and code.co_flags & inspect.CO_NESTED)
