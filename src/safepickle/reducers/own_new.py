"""Instances of classes whose `__new__` takes arguments that nobody has told pickle about."""

from __future__ import annotations

import weakref
from types import FunctionType
from typing import Any

from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.constants import is_constant
from safepickle.reducers import mentions
from safepickle.reducers.context import Context

_NO_KEY: Any = object()


@mentions.once_per_class
def reads_arguments(cls: type) -> bool:
    """Whether what `__new__` returns may depend on its arguments."""
    return any(map(mentions.reads_arguments, mentions.methods(cls.__mro__, ["__new__"])))


def requires_arguments(cls: Any) -> bool:
    new = cls.__new__
    code, optional = new.__code__, len(new.__defaults__ or ()) + len(new.__kwdefaults__ or ())
    return bool(code.co_argcount + code.co_kwonlyargcount - optional > 1)


def interning_arguments(obj: Any, context: Context) -> tuple[Any, ...] | None:
    """If `__new__` keeps its instances, the arguments for which it gives this one.

    That is none for a singleton, or for one of a plain list. It is not called to find out, since
    a wrong guess would leave a stray instance in its table.
    """
    cls = type(obj)
    keys = context.fact(_kept_by_new, cls)
    if id(obj) not in keys:
        return None
    key = keys[id(obj)][1]
    parts = key if type(key) is tuple else (key,)
    arguments = tuple(part for part in parts if part is not cls and part is not _NO_KEY)
    if not arguments:
        return None if requires_arguments(cls) else ()
    # A key may be a serial number or a digest. It is the arguments if the attributes say so too.
    code = cls.__new__.__code__
    names = code.co_varnames[1 : code.co_argcount]
    fewest = len(names) - len(cls.__new__.__defaults__ or ())
    if not fewest <= len(arguments) <= len(names) or code.co_kwonlyargcount:
        return None
    agree = all(_has_value(obj, *pair) for pair in zip(names, arguments, strict=False))
    # A class sent by value brings its table along, and has no `__new__` until that has loaded.
    return arguments if agree and context.by_name(cls) else None


def _has_value(obj: Any, parameter: str, value: Any) -> bool:
    held = (getattr(obj, name, _NO_KEY) for name in (parameter, f"_{parameter}"))
    return is_constant(value) and any(type(h) is type(value) and h == value for h in held)


def _kept_by_new(cls: type) -> dict[int, tuple[Any, Any]]:
    """Each instance that `__new__` can see, with its key, by address."""
    functions: list[FunctionType] = mentions.methods(cls.__mro__, ["__new__"])
    names = mentions.mentioned(functions)
    scopes = [*map(vars, cls.__mro__), *(func.__globals__ for func in functions)]
    stores = [scope[name] for scope in scopes for name in names if name in scope]
    stores += [value for func in functions for value in closure_variables(func).values()]
    kept: list[tuple[Any, Any]] = []
    for store in stores:
        if issubclass(type(store), (dict, weakref.WeakValueDictionary)):
            kept += [(value, key) for key, value in list(store.items())]
        elif type(store) in (list, set):
            kept += [(value, _NO_KEY) for value in list(store)]
        else:
            kept.append((store, _NO_KEY))
    return {id(pair[0]): pair for pair in kept if type(pair[0]) is cls}
