"""Telling that something has not changed from the identities of its parts, without pickling it.

That serves for code, and for plain containers and instances that hold only code and constants.
"""

from __future__ import annotations

import abc
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from cloudpickle import list_registry_pickle_by_value

from safepickle.dumping.destination import used_globals
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import ATOMS
from safepickle.rebuild.definition import WRAPPED
from safepickle.rebuild.instances import native_base, slots_of
from safepickle.reducers.context import Context
from safepickle.reducers.definitions.functions import (
    has_no_name,
    lacks_module,
    lazy_annotations,
    modules_imported,
)
from safepickle.script.in_step.batches import by_type, unseen
from safepickle.script.in_step.owners import CLASS_FIELDS, MISSING, Owner, Owners
from safepickle.script.namespace import FUNCTION_TYPES, is_definition

_FUNCTION_PARTS = operator.attrgetter(
    *("__code__", "__defaults__", "__kwdefaults__", "__dict__"),
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *(["__annotate__"] if sys.version_info >= (3, 14) else []),
)
_ANNOTATIONS = operator.attrgetter("__annotations__")
_CLASS_PARTS = [vars(type)[name].__get__ for name in CLASS_FIELDS]
_VALUES = operator.methodcaller("values")
_flat = itertools.chain.from_iterable


class Data(enum.Enum):
    """What a watch does about the data that it meets."""

    WATCHED = enum.auto()  # if it is plain. For any other there is no watch
    IGNORED = enum.auto()
    REFUSED = enum.auto()  # there is no watch


class Watch:
    """Holds every part of some objects that can be replaced."""

    def __init__(self) -> None:
        self.has_data = False  # which may be large
        self._functions: list[FunctionType] = []
        self._annotated: list[FunctionType] = []  # those whose annotations can be read
        self._classes: list[type] = []
        self._tables: list[Mapping[Any, object]] = []
        self._collections: list[Any] = []
        self._instances: list[object] = []
        self._cells: list[CellType] = []
        self._names: list[tuple[Any, str, object]] = []  # arguments for `dict.get`
        self._sizes: list[int] = []
        self._parts: list[object] = []
        self._by_value_modules = list_registry_pickle_by_value()
        self._abc_token = abc.get_cache_token()  # changes when any class is registered
        self._module_count = len(sys.modules)  # code may reach a module that is imported later

    @classmethod
    def of(cls, value: object, owners: Owners, context: Context, data: Data) -> Watch | None:
        """None if the value could change unseen."""
        watch, level = cls(), [value]
        seen: set[int] = set()
        while level:
            following: list[object] = []
            for kind, group in by_type(
                level, lambda kind: type(kind) is not type or kind not in ATOMS
            ):
                parts = unseen(group, seen)
                inner = watch._add_data(kind, parts, owners) if data is Data.WATCHED else None
                for part in parts if inner is None else ():
                    held = (
                        []
                        if is_fixed(part, owners, context)
                        else watch._add_code(part, owners, context)
                    )
                    if held is None and data is not Data.IGNORED:
                        return None
                    following += held or ()
                following += inner or ()
            level = following
        return watch.start()

    def add_watch(self, other: Watch) -> None:
        self._functions += other._functions
        self._annotated += other._annotated
        self._tables += other._tables
        self._collections += other._collections
        self._instances += other._instances
        self._cells += other._cells
        self._names += other._names

    def add_owner(self, owner: Owner) -> None:
        self._tables += [owner.table] if type(owner.obj) is not FunctionType else []
        self._classes += [owner.obj] if owner.is_class else []

    def add_name(self, variables: object, name: str) -> None:
        self._names.append((variables, name, MISSING))

    def start(self) -> Watch:
        self._sizes, self._parts = self._read_sizes(), list(self._read())
        return self

    def is_unchanged(self) -> bool:
        return (
            list_registry_pickle_by_value() == self._by_value_modules
            and (len(sys.modules) == self._module_count or (self.has_data and not self._functions))
            and (not self._classes or abc.get_cache_token() == self._abc_token)
            and self.has_same_parts()
        )

    def has_same_parts(self) -> bool:
        same_sizes = self._read_sizes() == self._sizes
        return same_sizes and all(map(operator.is_, self._read(), self._parts))

    def _add_data(self, kind: type, parts: list[Any], owners: Owners) -> Iterable[object] | None:
        """Watch some objects of one type, and return what they hold. None if they are not plain."""
        if kind is tuple or kind is frozenset:
            return _flat(parts)
        if kind is SimpleNamespace or (owners.is_users(kind) and _is_only_its_dict(kind)):
            self._instances += parts
            return [kind, *map(vars, parts)]
        if kind is not dict and kind is not list and kind is not set:
            return None
        self.has_data = self.has_data or any(parts)
        (self._tables if kind is dict else self._collections).extend(parts)
        return [*_flat(parts), *(_flat(map(_VALUES, parts)) if kind is dict else ())]

    def _add_code(self, code: Any, owners: Owners, context: Context) -> list[object] | None:
        """Watch one function or its wrapper, and return what it holds. None if it is neither."""
        kind = type(code)
        if kind in WRAPPED and kind not in FUNCTION_TYPES:
            if kind is functools.cached_property:  # the only one whose function can be replaced
                self._tables.append(vars(code))
            return [getattr(code, name) for name in WRAPPED[kind]]
        if kind not in FUNCTION_TYPES:
            return None
        self._tables.append(vars(code))
        inner = [v for k, v in vars(code).copy().items() if k not in _KEPT_BY_CACHES]
        if kind is not FunctionType:
            return inner
        self._functions.append(code)
        if "__annotate__" not in lazy_annotations(code, portable=False):
            self._annotated.append(code)
            self._tables.append(code.__annotations__)
        self._tables += [code.__kwdefaults__] if code.__kwdefaults__ else []
        self._cells += code.__closure__ or ()
        inner += [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
        inner += map(_contents, code.__closure__ or ())
        return inner + self._add_globals(code, owners, context)

    def _add_globals(self, func: FunctionType, owners: Owners, context: Context) -> list[object]:
        """Watch the globals that a function's pickle rests on. Returns what travels with it."""
        facts, variables = facts_of(func.__code__), func.__globals__
        modules = modules_imported(func, facts, context) if facts.imports else {}
        if owners.of_namespace(variables) is None:
            self._names += [(variables, name, MISSING) for name in facts.global_names]
            return [*used_globals(func).values(), *modules.values()]
        for name, value in used_globals(func).items():
            if issubclass(type(value), (ModuleType, str)):  # they decide the submodules it imports
                self.add_name(variables, name)
        return [*modules.values()]

    def _read_sizes(self) -> list[int]:
        return [*map(len, self._tables), *map(len, self._collections)]

    def _read(self) -> Iterator[object]:
        """Lazily, since annotations may raise once the `__annotate__` before them is another."""
        tables = list(filter(None, self._tables))
        return itertools.chain(
            _flat(map(_FUNCTION_PARTS, self._functions)),
            map(_ANNOTATIONS, self._annotated),
            _flat(map(read, self._classes) for read in _CLASS_PARTS) if self._classes else (),
            _flat(tables),
            _flat(map(_VALUES, tables)),
            _flat(self._collections),
            map(type, self._instances),
            map(vars, self._instances),
            map(_contents, self._cells),
            itertools.starmap(dict.get, self._names),
        )


_KEPT_BY_CACHES = ("__annotations__", "__annotate__", "cache_parameters")


def _is_only_its_dict(cls: type) -> bool:
    is_plain = (
        not issubclass(cls, enum.Enum)
        and native_base(cls) is object
        and not (hooks_of(cls) or slots_of(cls))
    )
    return is_plain and cls.__dictoffset__ != 0 and type(cls.__getattribute__) is not FunctionType


def is_fixed(value: Any, owners: Owners, context: Context) -> bool:
    """Whether a value's pickle depends on nothing but which object it is."""
    kind = type(value)
    if kind in ATOMS or value is MISSING or kind is object or issubclass(kind, enum.Enum):
        return True
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    if kind is not ModuleType and not is_definition(value):
        return kind.__module__ in ("typing", "types") and hasattr(value, "__args__")
    if owners.of(value) is not None:
        return True
    if kind is ModuleType:
        return not (has_no_name(value, context) or lacks_module(value.__name__, context))
    is_named = hasattr(value, "__qualname__") and context.by_name(value)
    return is_named and not lacks_module(value.__module__, context)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
