"""Telling that code has not changed, from the identities of its parts, without pickling it."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from cloudpickle import list_registry_pickle_by_value

from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.definition import WRAPPED
from safepickle.reducers.context import Context, Variables
from safepickle.reducers.functions import (
    has_no_name,
    lacks_module,
    lazy_annotations,
    modules_imported,
)
from safepickle.script.namespace import FUNCTION_TYPES, is_definition
from safepickle.script.pool_worker import are_kept_in_step

_FUNCTION_PARTS = operator.attrgetter(
    *("__code__", "__defaults__", "__kwdefaults__", "__dict__"),
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *(["__annotate__"] if sys.version_info >= (3, 14) else []),
)
_ANNOTATIONS = operator.attrgetter("__annotations__")
_UNBOUND = ("unbound",)
# Python and dataclasses keep these in a class. What they hold is no data of the script's.
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__annotations__", "__annotations_cache__", "__slotnames__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}
    | {"__slots__", "_abc_impl"}
)
_flat = itertools.chain.from_iterable


class CodeWatch:
    """Holds every part of some functions and classes that can be replaced."""

    def __init__(self) -> None:
        self._functions: list[FunctionType] = []
        self._annotated: list[FunctionType] = []  # those whose annotations can be read
        self._tables: list[Mapping[Any, object]] = []
        self._cells: list[CellType] = []
        self._carried: list[tuple[Variables, str, object]] = []  # arguments for `dict.get`
        self._sizes: list[int] = []
        self._parts: list[object] = []
        self._by_value_modules = list_registry_pickle_by_value()
        self._abc_token = abc.get_cache_token()  # changes when any class is registered
        self._module_count = len(sys.modules)  # code may reach a submodule that is imported later

    @classmethod
    def of(cls, value: object, context: Context, ignores_data: bool) -> CodeWatch | None:
        """None if the value holds data that could change in place, unless it `ignores_data`."""
        watch, seen, waiting = cls(), set(), [value]
        for part in waiting:  # it grows
            if id(part) not in seen and not _is_fixed(part, context):
                seen.add(id(part))
                inner = watch._add(part, context)
                if inner is None and not ignores_data:
                    return None
                waiting += inner or ()
        watch._start()
        return watch

    @classmethod
    def of_all(cls, watches: Iterable[CodeWatch]) -> CodeWatch:
        whole = cls()
        for watch in watches:
            whole._functions += watch._functions
            whole._annotated += watch._annotated
            whole._tables += watch._tables
            whole._cells += watch._cells
            whole._carried += watch._carried
        whole._start()
        return whole

    def is_unchanged(self) -> bool:
        if list_registry_pickle_by_value() != self._by_value_modules:
            return False
        if self._functions and len(sys.modules) != self._module_count:
            return False
        if self._tables and abc.get_cache_token() != self._abc_token:
            return False
        same_sizes = list(map(len, self._tables)) == self._sizes
        return same_sizes and all(map(operator.is_, self._read(), self._parts))

    def _start(self) -> None:
        self._sizes, self._parts = list(map(len, self._tables)), list(self._read())

    def _add(self, code: Any, context: Context) -> list[object] | None:
        """Watch one function or class, and return what it holds. None if it is neither."""
        kind = type(code)
        if kind in WRAPPED and kind not in FUNCTION_TYPES:
            if kind is functools.cached_property:  # the only one whose function can be replaced
                self._tables.append(vars(code))
            return [getattr(code, name) for name in WRAPPED[kind]]
        if not is_definition(code):
            return None
        self._tables.append(vars(code))
        inner = [v for k, v in vars(code).copy().items() if k not in _BOOKKEEPING]
        self._add_annotations(code)
        if kind is FunctionType:
            self._functions.append(code)
            self._tables += [code.__kwdefaults__] if code.__kwdefaults__ else []
            self._cells += code.__closure__ or ()
            inner += [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
            inner += map(_contents, code.__closure__ or ())
            inner += self._add_carried(code, context)
        elif kind not in FUNCTION_TYPES:
            inner += [kind, *code.__bases__]
        return inner

    def _add_carried(self, func: FunctionType, context: Context) -> list[object]:
        """Watch the globals that travel with a function. Returns them, and the modules that do."""
        facts, variables = facts_of(func.__code__), func.__globals__
        names = () if are_kept_in_step(variables) else facts.global_names
        self._carried += [(variables, name, _UNBOUND) for name in names]
        modules = modules_imported(func, facts, context) if facts.imports else {}
        return [*map(variables.get, names), *modules.values()]

    def _add_annotations(self, code: Any) -> None:
        if type(code) is not FunctionType:  # asking a class for them would add to it
            kept = map(vars(code).get, ("__annotations__", "__annotations_cache__"))
            self._tables += [table for table in kept if type(table) is dict]
        elif "__annotate__" not in lazy_annotations(code, portable=False):
            self._annotated.append(code)
            self._tables.append(code.__annotations__)

    def _read(self) -> Iterator[object]:
        """Lazily, since annotations may raise once the `__annotate__` before them is another."""
        tables = list(filter(None, self._tables))
        return itertools.chain(
            _flat(map(_FUNCTION_PARTS, self._functions)),
            map(_ANNOTATIONS, self._annotated),
            _flat(tables),
            _flat(map(operator.methodcaller("values"), tables)),
            map(_contents, self._cells),
            itertools.starmap(dict.get, self._carried),
        )


def _is_fixed(value: Any, context: Context) -> bool:
    """Whether a value's pickle depends on nothing but which object it is."""
    kind = type(value)
    if kind is ModuleType:
        return not (has_no_name(value, context) or lacks_module(value.__name__, context))
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    if is_definition(value):
        is_named = hasattr(value, "__qualname__") and context.by_name(value)
        return is_named and not lacks_module(value.__module__, context)
    return is_constant(value) or kind is MemberDescriptorType


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
