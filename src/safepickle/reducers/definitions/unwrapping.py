"""A class's methods as its statement had them, before the hooks of its bases wrapped them.

The hooks run again at the load, and would otherwise keep each method wrapped twice.
"""

from __future__ import annotations

import collections
import linecache
from types import CodeType, FunctionType
from typing import Any

from safepickle.rebuild.bytecode import closure_variables, nested_codes
from safepickle.reducers import mentions
from safepickle.reducers.context import Context
from safepickle.reducers.definitions.functions import made_by_hooks

_MOST_LAYERS = 8


def as_stated(cls: type, name: str, hooks: list[FunctionType], context: Context) -> Any:
    """The attribute, less the wrappers that the hooks gave it. Its own decorators stay."""
    layers = _layers(vars(cls)[name], f"{cls.__qualname__}.{name}", _MOST_LAYERS)
    if len(layers) < 2:
        return vars(cls)[name]
    count = len(layers) - 1 if _is_undecorated(layers[-1]) else _count_from(hooks, layers, cls)
    made_by_hooks(context).update(layer for layer in layers[:count] if type(layer) is FunctionType)
    outer, inner = layers[0], layers[count]
    if count and type(outer) in (classmethod, staticmethod) and not _is_undecorated(layers[-1]):
        return type(outer)(inner) if type(inner) is FunctionType else inner
    return inner


def note_added(cls: type, hooks: list[FunctionType], context: Context) -> None:
    """Note the methods that the hooks made by themselves, as around an inherited one."""
    functions = (
        func for value in vars(cls).copy().values() for func in mentions.functions_in(value)
    )
    foreign = [func for func in functions if func.__globals__.get("__name__") != cls.__module__]
    if foreign:
        codes = _codes_in(hooks, cls)
        made_by_hooks(context).update(func for func in foreign if func.__code__ in codes)


def _layers(value: Any, qualname: str, depth: int) -> list[Any]:
    """From a wrapper inwards to the function that the class's body defined, if it leads there."""
    if type(value) is FunctionType and _was_defined_as(value, qualname):
        return [value]
    for inner in _wrapped_by(value) if depth else ():
        if found := _layers(inner, qualname, depth - 1):
            return [value, *found]
    return []


def _was_defined_as(func: FunctionType, qualname: str) -> bool:
    """`functools.wraps` gives a wrapper the method's names, but leaves those in its code."""
    code = func.__code__
    is_named = code.co_name == qualname.rpartition(".")[2]
    return is_named and getattr(code, "co_qualname", func.__qualname__) == qualname


def _wrapped_by(value: Any) -> list[Any]:
    if type(value) in (classmethod, staticmethod):
        return [value.__func__]
    if isinstance(value, type) or not callable(value):
        return []
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    if type(value) is not FunctionType:
        return [part for part in attributes.values() if type(part) is FunctionType]
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    parts = *closure_variables(value).values(), *defaults
    return [part for part in parts if type(part) is FunctionType and part is not value]


def _is_undecorated(func: FunctionType) -> bool:
    code = func.__code__
    line = linecache.getline(code.co_filename, code.co_firstlineno).lstrip()
    return line.removeprefix("async ").startswith(f"def {code.co_name}")


def _count_from(hooks: list[FunctionType], layers: list[Any], cls: type) -> int:
    """How many outer layers have code that lies in a hook or its helpers, once for each hook."""
    left = collections.Counter(code for hook in hooks for code in _codes_in([hook], cls))
    count = 0
    for at, layer in enumerate(layers[:-1]):
        if type(layer) in (classmethod, staticmethod):
            continue
        if type(layer) is not FunctionType or not left[layer.__code__]:
            break
        left[layer.__code__] -= 1
        count = at + 1
    return count


def _codes_in(hooks: list[FunctionType], cls: type) -> set[CodeType]:
    functions = mentions.with_helpers(hooks, cls)
    return {code for func in functions for code in nested_codes(func.__code__)}
