"""Objects whose own hook says only where they are kept, in a place that the loader may lack."""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any

from safepickle.rebuild import instances as rebuild
from safepickle.rebuild import names
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.instances import raw_attributes


def wrap(cls: Any, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """For descriptors and the script's classes, if they have a `__reduce__` written in Python."""
    if type(cls.__reduce__) is not FunctionType and type(cls.__reduce_ex__) is not FunctionType:
        return inner
    in_script = cls.__module__ == "__main__" or "<" in cls.__qualname__
    if not (in_script or hasattr(cls, "__get__") or hasattr(cls, "__set_name__")):
        return inner
    if rebuild.native_base(cls) is not object:
        return inner

    def reduce(obj: Any, context: Context) -> Reduction:
        reduction = NotImplemented if inner is None else inner(obj, context)
        if reduction is NotImplemented:
            reduction = cls.__reduce_ex__(obj, context.protocol)
        if type(reduction) is str:
            return _reduce_named(obj, reduction, context)
        if type(reduction) is tuple and len(reduction) == 2 and reduction[0] is not cls:
            return _reduce_attribute(obj, reduction, context)
        return reduction

    return reduce


def _reduce_named(obj: Any, name: str, context: Context) -> Reduction:
    """A global of the script, such as a sentinel."""
    if getattr(obj, "__module__", None) != "__main__" or context.by_name(type(obj)):
        return name
    return _found_or_copied(obj, (operator.attrgetter(name), Call(names.module, "__main__")))


def _reduce_attribute(obj: Any, reduction: tuple[Any, Any], context: Context) -> Reduction:
    """An attribute of a class that is sent by value, and so is empty until this has loaded."""
    make, arguments = reduction
    if type(arguments) is not tuple or not any(type(part) is str for part in arguments):
        return reduction
    candidates: list[Any] = [getattr(make, "__self__", None), *arguments]
    for owner in candidates:
        if issubclass(type(owner), type) and not context.by_name(owner):
            for name in arguments:
                if type(name) is str and vars(owner).get(name) is obj:
                    return _found_or_copied(obj, (operator.getitem, Call(vars, owner), name))
    return reduction


def _found_or_copied(obj: Any, find: tuple[Any, ...]) -> Reduction:
    cls = type(obj)
    variables, slots = raw_attributes(obj)
    shared: list[bool] = []
    arguments = cls, [find, (rebuild.blank, cls)], shared
    state = None, None, {**variables, **slots}, shared
    return two_phase(rebuild.remade, arguments, rebuild.fill_remade, state)
