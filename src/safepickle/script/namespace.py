"""What the destinations share: what the script is, and which globals its code reaches."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

from safepickle.rebuild import script
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers.context import Variables

T = TypeVar("T")
LRU_CACHE = type(functools.lru_cache(len))
FUNCTION_TYPES = (FunctionType, LRU_CACHE)
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_CATCH_NAME_ERRORS = frozenset({"NameError", "Exception", "BaseException"})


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


def probed_globals(code: CodeType) -> frozenset[str]:
    """The globals that code reads inside a `try` that may catch a NameError."""
    names = _probed_here(code)
    return names.union(*(probed_globals(c) for c in code.co_consts if type(c) is CodeType))


@functools.lru_cache(maxsize=4096)
def _probed_here(code: CodeType) -> frozenset[str]:
    steps = list(dis.get_instructions(code))
    if sys.version_info >= (3, 11):
        spans = [(e.start, e.end, e.target) for e in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined,unused-ignore]
    else:
        starts = (step for step in steps if step.opname in ("SETUP_FINALLY", "SETUP_WITH"))
        spans = [(step.offset, step.argval, step.argval) for step in starts]
    work = [step for step in steps if step.opname != "PUSH_EXC_INFO"]
    firsts = [next(step for step in work if step.offset >= target) for *_, target in spans]
    has_bare_except = any(step.opname == "POP_TOP" for step in firsts)
    if not has_bare_except and _CATCH_NAME_ERRORS.isdisjoint(code.co_names):
        return frozenset()
    inside = [step for step in steps if any(start <= step.offset < end for start, end, _ in spans)]
    nested = [step.argval for step in inside if type(step.argval) is CodeType]
    names = [step.argval for step in inside if step.opname == "LOAD_GLOBAL"]
    return frozenset(names).union(*(facts_of(inner).global_names for inner in nested))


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


def assigned_globals(code: CodeType) -> frozenset[str]:
    """The names that code, or code nested in it, sets through a `global` statement."""
    names = _stored_globals(code) if _STORE_GLOBAL in code.co_code[::2] else frozenset()
    return names.union(*(assigned_globals(c) for c in code.co_consts if type(c) is CodeType))


@functools.lru_cache(maxsize=4096)
def _stored_globals(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opcode == _STORE_GLOBAL)


def read_first(code: CodeType) -> frozenset[str]:
    """The globals that code sets, and reads before that, as in `COUNT += 1`."""
    first: dict[str, str] = {}
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            first.setdefault(step.argval, step.opname)
    return frozenset(name for name in assigned_globals(code) if first.get(name) == "LOAD_GLOBAL")


def assignments(variables: Variables) -> dict[FunctionType, frozenset[str]]:
    """The functions of one module that set its globals, each with the names that it sets."""
    definitions = filter(is_definition, list(variables.values()))
    functions = (func for value in definitions for func in script.functions_of(value))
    found = {f: assigned_globals(f.__code__) for f in functions if f.__globals__ is variables}
    return {func: names for func, names in found.items() if names}
