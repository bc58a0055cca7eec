"""Which attribute names a piece of code mentions. It tells what a hook can know about."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module
from safepickle.rebuild.bytecode import nested_codes
from safepickle.rebuild.definition import functions_in, is_dunder
from safepickle.reducers.class_cache import cached_for_libraries

if TYPE_CHECKING:
    from safepickle.introspect import uses
else:
    uses = lazy_module("introspect.uses")

_DEPTH = 2  # a hook's helpers and theirs count; beyond them lies the whole library
_SET_BY_NAME = frozenset({"setattr", "__setattr__", "__dict__", "vars"})
_LISTS = (tuple, list, set, frozenset)


def strings_in(values: Iterable[Any]) -> Iterator[str]:
    """The strings among the values, and in those that are lists or sets."""
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in _LISTS:
            # From a copy, since another thread may be adding to a set.
            yield from (item for item in tuple(value) if type(item) is str)


def methods(classes: Sequence[type], names: Collection[str]) -> list[FunctionType]:
    return _functions_named(names, list(map(vars, classes)))


def _functions_named(names: Collection[str], scopes: list[Mapping[str, Any]]) -> list[FunctionType]:
    values = [scope.get(name) for name in names for scope in scopes if name in scope]
    return [func for value in values for func in functions_in(value)]


def with_helpers(functions: Iterable[FunctionType], cls: type) -> list[FunctionType]:
    """The functions, and the methods of `cls` and the global functions that they name."""
    found = dict.fromkeys(functions)
    level = list(found)
    bodies: list[Mapping[str, Any]] = list(map(vars, cls.__mro__))
    attributes = set[str]().union(*bodies)
    for _ in range(_DEPTH):
        named = [helper for func in level for helper in _named_by(func, bodies, attributes)]
        level = [helper for helper in dict.fromkeys(named) if helper not in found]
        found.update(dict.fromkeys(level))
    return list(found)


def _named_by(
    func: FunctionType, bodies: list[Mapping[str, Any]], attributes: set[str]
) -> list[FunctionType]:
    """`bodies` are those of a class and its bases, and `attributes` all the names in them."""
    names = dict.fromkeys([n for code in nested_codes(func.__code__) for n in code.co_names])
    variables = func.__globals__
    found = _functions_named([n for n in names if n in attributes and not is_dunder(n)], bodies)
    for value in [variables.get(n) for n in names if n in variables and not is_dunder(n)]:
        if type(value) is ModuleType:
            offered = [n for n in names if n in vars(value) and not is_dunder(n)]
            found += _functions_named(offered, [vars(value)])
        else:
            found += functions_in(value)
    return found


def mentioned(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The names of attributes and globals, and the strings, in the functions' code."""
    names: set[str] = set()
    for code in _codes(functions):
        names.update(code.co_names, strings_in(code.co_consts))
    return frozenset(filter(str.isidentifier, names))


def assigned(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The attributes that the functions assign, by a statement or by a name in a string."""
    names: set[str] = set()
    for code in _codes(functions):
        names |= uses.assigned_attributes(code)
        if not _SET_BY_NAME.isdisjoint(code.co_names):
            names.update(strings_in(code.co_consts))
    return frozenset(names)


def assigned_globals(func: FunctionType) -> frozenset[str]:
    return uses.assigned_globals(func.__code__)


def quoted(functions: Iterable[FunctionType]) -> frozenset[str]:
    return frozenset(text for code in _codes(functions) for text in strings_in(code.co_consts))


def reads_arguments(func: FunctionType) -> bool:
    """Whether a method's code reads any parameter but its first."""
    return uses.reads_arguments(func.__code__)


def has_loop(func: FunctionType) -> bool:
    return any(map(uses.has_loop, _codes([func])))


@cached_for_libraries
def attributes_set_by(cls: type) -> frozenset[str]:
    """The attributes that the class's own body declares, lists or assigns."""
    body = vars(cls).copy()
    functions = [func for value in body.values() for func in functions_in(value)]
    listed = [v for v in body.values() if type(v) in _LISTS]
    declared = body.get("__annotations__")
    # A plain value in the body is a default, which a subclass's instances may well replace.
    described = [name for name, value in body.items() if hasattr(type(value), "__get__")]
    declared = declared if type(declared) is dict else ()
    return assigned(functions).union(described, declared, strings_in(listed))


def _codes(functions: Iterable[FunctionType]) -> list[CodeType]:
    return [code for func in functions for code in nested_codes(func.__code__)]
