"""A class's methods as its statement had them, before the hooks of its bases wrapped them.

The hooks run again at the load, and would otherwise keep each method wrapped twice.
"""

from __future__ import annotations

import collections
from types import CodeType, FunctionType
from typing import Any

from safepickle.rebuild.bytecode import closure_variables, nested_codes
from safepickle.rebuild.definition import functions_in
from safepickle.reducers import code_names
from safepickle.reducers.context import Context
from safepickle.reducers.definitions.functions import made_by_hooks


def as_stated(cls: type, name: str, hooks: list[FunctionType], context: Context) -> Any:
    """The attribute, less the wrappers that the hooks gave it. Its own decorators stay."""
    value = vars(cls)[name]
    kind = type(value) if type(value) in (classmethod, staticmethod) else None
    outer = func = value.__func__ if kind else value
    if type(func) is not FunctionType:
        return value
    # A layer is a hook's if its code lies in that hook or its helpers, and each hook adds one.
    left = collections.Counter(code for hook in hooks for code in _codes_in([hook], cls))
    while left[func.__code__] and (inner := _wrapped_by(func, cls)):
        left[func.__code__] -= 1
        made_by_hooks(context).add(func)
        func = inner
    if func is outer:
        return value
    return kind(func) if kind else func


def note_added(cls: type, hooks: list[FunctionType], context: Context) -> None:
    """Note the methods that the hooks made by themselves, as around an inherited one."""
    functions = (func for value in vars(cls).copy().values() for func in functions_in(value))
    foreign = [func for func in functions if func.__globals__.get("__name__") != cls.__module__]
    if foreign:
        codes = _codes_in(hooks, cls)
        made_by_hooks(context).update(func for func in foreign if func.__code__ in codes)


def _wrapped_by(wrapper: FunctionType, cls: type) -> FunctionType | None:
    """The function in `__wrapped__`, or the only one that the wrapper holds, if not inherited."""
    if "__wrapped__" in vars(wrapper):
        parts = [vars(wrapper)["__wrapped__"]]
    else:
        parts = [*closure_variables(wrapper).values(), *(wrapper.__defaults__ or ())]
        parts += (wrapper.__kwdefaults__ or {}).values()
    held = [part for part in parts if type(part) is FunctionType and part is not wrapper]
    inherited = (value for base in cls.__mro__[1:] for value in vars(base).copy().values())
    return held[0] if len(held) == 1 and all(held[0] is not v for v in inherited) else None


def _codes_in(hooks: list[FunctionType], cls: type) -> set[CodeType]:
    """The code of the inner functions that the hooks and their helpers can make."""
    outer = {func.__code__ for func in code_names.with_helpers(hooks, cls)}
    return {inner for code in outer for inner in nested_codes(code) if inner is not code}
