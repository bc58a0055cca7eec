"""What the destinations share: what the script is, and which globals its code reaches."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from safepickle.rebuild import script
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES
from safepickle.reducers.context import Variables

FUNCTION_TYPES = (FunctionType, type(functools.lru_cache(len)))
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_CONTAINERS = (tuple, list, set, frozenset, dict)
_VALUE_MODULES = ("datetime", "decimal", "fractions", "pathlib", "pathlib._local")
_MOST_ITEMS, _LONGEST_TEXT = 1000, 4096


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


def always_read(code: CodeType) -> Iterator[str]:
    """The globals that code reads before its first branch, and so on every call."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            return
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval


def closure(names: Iterable[str], visit: Callable[[str], Iterable[str]]) -> list[str]:
    """These globals and those that `visit` says they need, each after all that it needs."""
    seen: set[str] = set()
    order = []
    trail: list[tuple[str, Iterator[str]]] = [("", iter(list(names)))]
    while trail:
        name = next((name for name in trail[-1][1] if name not in seen), None)
        if name is None:
            order.append(trail.pop()[0])
        else:
            seen.add(name)
            trail.append((name, iter(list(visit(name)))))
    return order[:-1]


def assigned_globals(code: CodeType) -> frozenset[str]:
    """The names that code, or code nested in it, sets through a `global` statement."""
    names = _stored_globals(code) if _STORE_GLOBAL in code.co_code[::2] else frozenset()
    return names.union(*(assigned_globals(c) for c in code.co_consts if type(c) is CodeType))


@functools.lru_cache(maxsize=4096)
def _stored_globals(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opcode == _STORE_GLOBAL)


def assignments(variables: Variables) -> dict[FunctionType, frozenset[str]]:
    """The functions of one module that set its globals, each with the names that it sets."""
    definitions = filter(is_definition, list(variables.values()))
    functions = (func for value in definitions for func in script.functions_of(value))
    found = {f: assigned_globals(f.__code__) for f in functions if f.__globals__ is variables}
    return {func: names for func, names in found.items() if names}


def is_small_and_plain(value: object) -> bool:
    """Whether a value is a number, short text, path or date, or a small container of those."""
    parts: list[Any] = [value]
    for part in parts:  # it grows
        kind = type(part)
        if kind in _CONTAINERS:
            if len(parts) + len(part) > _MOST_ITEMS:
                return False
            parts += [*part, *part.values()] if kind is dict else part
        elif (kind not in ATOMS and kind.__module__ not in _VALUE_MODULES) or (
            kind in (str, bytes) and len(part) > _LONGEST_TEXT
        ):
            return False
    return True
