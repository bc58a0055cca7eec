"""What the destinations share: what the script is, and which globals its code reaches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from safepickle.introspect.uses import assigned_globals
from safepickle.rebuild import script
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers.context import Variables

T = TypeVar("T")
LRU_CACHE = type(functools.lru_cache(len))
FUNCTION_TYPES = (FunctionType, LRU_CACHE)


def main_variables() -> Variables:
    return vars(sys.modules["__main__"])


def is_main(variables: Variables) -> bool:
    """Whether these are the globals of this process's `__main__`."""
    return variables is main_variables() or variables is script.namespace()


def is_definition(value: object) -> bool:
    """Whether a value is a function or a class."""
    return type(value) in FUNCTION_TYPES or issubclass(type(value), type)


def is_from_script(value: object) -> bool:
    return is_definition(value) and getattr(value, "__module__", None) in SCRIPT_NAMES


def script_functions(value: object) -> list[FunctionType]:
    """The script's functions behind a function, a class or an instance."""
    owner = value if is_definition(value) else type(value)
    lineage = owner.__mro__ if isinstance(owner, type) else (owner,)
    found = (f for part in filter(is_from_script, lineage) for f in script.functions_of(part))
    return [func for func in found if is_main(func.__globals__)]


def global_names(functions: Iterable[FunctionType]) -> list[str]:
    return [name for func in functions for name in facts_of(func.__code__).global_names]


def closure(names: Iterable[T], visit: Callable[[T], Iterable[T]]) -> list[T]:
    """The given names and those that `visit` says they need, each after all that it needs."""
    seen: set[T] = set()
    order: list[T] = []
    trail: list[tuple[Any, Iterator[T]]] = [(None, iter(list(names)))]
    while trail:
        name = next((name for name in trail[-1][1] if name not in seen), None)
        if name is None:
            order.append(trail.pop()[0])
        else:
            seen.add(name)
            trail.append((name, iter(list(visit(name)))))
    return order[:-1]


def assignments(variables: Variables) -> dict[FunctionType, frozenset[str]]:
    """The functions of one module that set its globals, each with the names that it sets."""
    definitions = filter(is_definition, list(variables.values()))
    functions = (func for value in definitions for func in script.functions_of(value))
    found = {f: assigned_globals(f.__code__) for f in functions if f.__globals__ is variables}
    return {func: names for func, names in found.items() if names}
