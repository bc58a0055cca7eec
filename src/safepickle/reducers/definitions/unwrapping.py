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


class Unwrapper:
    """Tells the functions that hooks made for one class from those of its statement."""

    def __init__(self, cls: type, hooks: list[FunctionType], context: Context) -> None:
        self._cls, self._hooks, self._context = cls, hooks, context
        self._counts: collections.Counter[CodeType] | None = None

    def as_stated(self, name: str) -> Any:
        """The attribute, less the wrappers that the hooks gave it. Its own decorators stay."""
        value = vars(self._cls)[name]
        kind = type(value) if type(value) in (classmethod, staticmethod) else None
        func = value.__func__ if kind else value
        if type(func) is not FunctionType:
            return value
        # A layer is a hook's if its code lies in that hook or its helpers, and each hook adds one.
        layers: list[CodeType] = []
        while inner := _wrapped_by(func, self._cls):
            if layers.count(func.__code__) == self._makers_of(func):
                break
            layers.append(func.__code__)
            made_by_hooks(self._context).add(func)
            func = inner
        if not layers:
            return value
        return kind(func) if kind else func

    def note_added(self) -> None:
        """Note the methods that the hooks made by themselves, as around an inherited one."""
        for value in vars(self._cls).copy().values():
            for func in functions_in(value):
                is_foreign = func.__globals__.get("__name__") != self._cls.__module__
                if is_foreign and self._makers_of(func):
                    made_by_hooks(self._context).add(func)

    def _makers_of(self, func: FunctionType) -> int:
        """How many of the hooks can make this function. Their helpers are read only if asked."""
        if self._counts is None:
            codes = (code for hook in self._hooks for code in _codes_in(hook, self._cls))
            self._counts = collections.Counter(codes)
        return self._counts[func.__code__]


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


def _codes_in(hook: FunctionType, cls: type) -> set[CodeType]:
    """The code of the inner functions that a hook and its helpers can make."""
    helpers = code_names.with_helpers([hook], cls)
    return {inner for func in helpers for inner in nested_codes(func.__code__)[1:]}
