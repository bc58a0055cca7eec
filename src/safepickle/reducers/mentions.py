"""Which attribute names a piece of code mentions. It tells what a hook can know about.

Each function that looks in a class or a module tells `class_notes`, so no note outlasts a change.
"""

from __future__ import annotations

import dis
from collections.abc import Collection, Iterable, Iterator, Sequence
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType, ModuleType

from safepickle.rebuild.definition import is_dunder
from safepickle.reducers import class_notes
from safepickle.reducers.class_notes import once_per_class as once_per_class
from safepickle.reducers.watching import functions_in as functions_in
from safepickle.reducers.watching import strings_in

_STORE_ATTR = dis.opmap["STORE_ATTR"]
_DEPTH = 2  # a hook's helpers and theirs count; beyond them lies the whole library


def methods(classes: Sequence[type], names: Collection[str]) -> list[FunctionType]:
    class_notes.rest_on_attributes(classes, names)
    bodies = [vars(cls) for cls in classes]
    return [f for name in names for body in bodies for f in functions_in(body.get(name))]


def with_helpers(functions: Iterable[FunctionType], cls: type) -> list[FunctionType]:
    """The functions, and the methods of `cls` and the global functions that they name."""
    found = dict.fromkeys(functions)
    level = list(found)
    for _ in range(_DEPTH):
        named = [helper for func in level for helper in _named_by(func, cls)]
        level = [helper for helper in dict.fromkeys(named) if helper not in found]
        found.update(dict.fromkeys(level))
    return list(found)


def _named_by(func: FunctionType, cls: type) -> Iterator[FunctionType]:
    names = [n for code in _codes([func]) for n in code.co_names if not is_dunder(n)]
    yield from methods(cls.__mro__, names)
    class_notes.rest_on_names(func.__globals__, names)
    for value in map(func.__globals__.get, names):
        yield from functions_in(value)
        if type(value) is ModuleType:
            class_notes.rest_on_names(vars(value), names)
            yield from (f for name in names for f in functions_in(vars(value).get(name)))


def mentioned(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The names of attributes and globals, and the strings, in the functions' code."""
    return frozenset(
        name
        for code in _codes(functions)
        for name in (*code.co_names, *strings_in(code.co_consts))
        if name.isidentifier()
    )


def assigned(functions: Iterable[FunctionType]) -> frozenset[str]:
    """The attributes that the functions assign, by a statement or by a name in a string."""
    names: set[str] = set()
    for code in _codes(functions):
        # Read from the bytes, since `dis` takes too long over a class as large as a DataFrame.
        high = 0
        for opcode, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
            if opcode == _STORE_ATTR:
                names.add(code.co_names[high | low])
            high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
        if not {"setattr", "__setattr__"}.isdisjoint(code.co_names):
            names.update(strings_in(code.co_consts))
    return frozenset(names)


def quoted(functions: Iterable[FunctionType]) -> frozenset[str]:
    return frozenset(text for code in _codes(functions) for text in strings_in(code.co_consts))


def reads_arguments(func: FunctionType) -> bool:
    """Whether a method's code reads any parameter but its first."""
    code = func.__code__
    starred = bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred])
    parameters -= set(code.co_varnames[: min(code.co_argcount, 1)])
    if not parameters.isdisjoint(code.co_cellvars):
        return True
    return any(
        not parameters.isdisjoint(strings_in((instruction.argval,)))
        for instruction in dis.get_instructions(code)
        if "LOAD_FAST" in instruction.opname
    )


@once_per_class
def known_to(cls: type) -> frozenset[str]:
    """The attributes that the class's own body declares, assigns or names in a string."""
    class_notes.rest_on_bodies([cls])
    body = vars(cls).copy()
    functions = [func for value in body.values() for func in functions_in(value)]
    listed = [v for v in body.values() if type(v) in (tuple, list, set, frozenset)]
    declared = body.get("__annotations__")
    # A plain value in the body is a default, which a subclass's instances may well replace.
    described = [name for name, value in body.items() if hasattr(type(value), "__get__")]
    declared = declared if type(declared) is dict else ()
    return assigned(functions).union(described, declared, quoted(functions), strings_in(listed))


def _codes(functions: Iterable[FunctionType]) -> Iterator[CodeType]:
    pending = [func.__code__ for func in functions]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if type(constant) is CodeType]
        yield code
