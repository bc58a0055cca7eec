"""Instances of classes whose `__new__` takes arguments that nobody has told pickle about."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from types import BuiltinFunctionType, FunctionType
from typing import Any

from safepickle.introspect import collector
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.constants import IMMUTABLE_TYPE, is_constant
from safepickle.reducers import code_names
from safepickle.reducers.context import Context

_NO_KEY: Any = object()
_CACHE = type(functools.lru_cache(len))


def is_in_python(new: Any) -> bool:
    """Whether a `__new__` is a Python function, or an object that wraps one, as a cache does."""
    kind = type(new)
    return kind is FunctionType or (kind is not BuiltinFunctionType and _is_wrapper(new))


def _is_wrapper(new: Any) -> bool:
    return type(new) is _CACHE or not type(new).__flags__ & IMMUTABLE_TYPE


def _wrappers(cls: type) -> list[Any]:
    """The objects that stand in place of a `__new__` function, in the class or its bases."""
    found = [base.__new__ for base in cls.__mro__[:-1] if "__new__" in vars(base)]
    return [new for new in found if _is_wrapper(new)]


def _function(new: Any) -> Any:
    """The function behind `new`, or None if its wrapper does not say."""
    if type(new) is not FunctionType:
        new = getattr(new, "__wrapped__", None)
    return new if type(new) is FunctionType else None


def reads_arguments(cls: type) -> bool:
    """Whether what `__new__` returns may depend on its arguments."""
    if any(map(code_names.reads_arguments, code_names.methods(cls.__mro__, ["__new__"]))):
        return True
    # A cache tells calls apart by every argument, even one that the function ignores.
    return not all(func and _parameter_count(func) == 1 for func in map(_function, _wrappers(cls)))


def _parameter_count(func: FunctionType) -> int | None:
    """How many parameters a function has, or None if it takes any number."""
    code = func.__code__
    starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return None if starred else code.co_argcount + code.co_kwonlyargcount


def requires_arguments(cls: Any) -> bool:
    new = _function(cls.__new__)
    if new is None:
        return False
    code, optional = new.__code__, len(new.__defaults__ or ()) + len(new.__kwdefaults__ or ())
    return bool(code.co_argcount + code.co_kwonlyargcount - optional > 1)


def is_kept(obj: Any, context: Context) -> bool:
    """Whether the class's `__new__` has this instance in a table, and may give it again."""
    return id(obj) in context.once_per_dump(_kept_by_new, type(obj)) or bool(
        cached_call(obj, context)
    )


def is_whole_call(obj: Any, arguments: tuple[Any, ...], context: Context) -> bool:
    """Whether these arguments are all by which a cache in `__new__` can have told this instance."""
    cls: Any = type(obj)
    new = _function(cls.__new__)
    if new is not None and _parameter_count(new) == 1 + len(arguments):
        return True
    return _key_of(obj, context) == arguments or cached_call(obj, context) == (arguments, {})


def _key_of(obj: Any, context: Context) -> tuple[Any, ...] | None:
    """The parts of the key under which `__new__` keeps an instance. A singleton's has none."""
    cls = type(obj)
    keys = context.once_per_dump(_kept_by_new, cls)
    if id(obj) not in keys:
        return None
    key = keys[id(obj)][1]
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(part for part in parts if part is not cls and part is not _NO_KEY)


def interning_attributes(obj: Any, context: Context) -> dict[str, Any] | None:
    """If `__new__` keeps its instances, the attributes that hold its arguments for this one.

    The load checks that `__new__` stores them unchanged.
    """
    cls = type(obj)
    arguments = _key_of(obj, context)
    if not arguments:
        return None if arguments is None or requires_arguments(cls) else {}
    # A key may be a serial number or a digest. It is the arguments if the attributes say so too.
    if type(cls.__new__) is not FunctionType:
        return None
    code = cls.__new__.__code__
    names = code.co_varnames[1 : code.co_argcount]
    fewest = len(names) - len(cls.__new__.__defaults__ or ())
    if not fewest <= len(arguments) <= len(names) or code.co_kwonlyargcount:
        return None
    holders = [_holder(obj, *pair) for pair in zip(names, arguments, strict=False)]
    # A class sent by value brings its table along, and has no `__new__` until that has loaded.
    if not all(holders) or not context.by_name(cls):
        return None
    return dict(zip(holders, arguments, strict=True))


def cached_call(obj: Any, context: Context) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments and keywords under which an `lru_cache` on `__new__` keeps this instance."""
    cls: Any = type(obj)
    if type(cls.__new__) is not _CACHE:
        return None
    keys = context.once_per_dump(_keys_in_cache, cls)
    if id(obj) not in keys:
        return None
    # A key has the arguments, then a mark and the keywords, and in a typed cache their types.
    parts = keys[id(obj)][1][1:]
    mark = next((at for at, part in enumerate(parts) if type(part) is object), None)
    if cls.__new__.cache_parameters()["typed"]:
        # There is one type for the class, for each argument, and for each keyword.
        keywords = 0 if mark is None else (len(parts) - 2 * mark - 2) // 3
        parts = parts[: len(parts) // 2 if mark is None else mark + 1 + 2 * keywords]
    arguments, named = (parts, ()) if mark is None else (parts[:mark], parts[mark + 1 :])
    if not all(map(is_constant, (*arguments, *named))):
        return None
    return arguments, dict(zip(named[::2], named[1::2], strict=True))


def _keys_in_cache(cls: Any) -> dict[int, tuple[Any, tuple[Any, ...]]]:
    """The collector shows a cache's dict, or with a size limit, each key before its result."""
    parts = collector.referents(cls.__new__)
    entries = [entry for part in parts if type(part) is dict for entry in list(part.items())]
    return {
        id(result): (result, key)  # held, since the cache may evict it and free its address
        for key, result in (*entries, *itertools.pairwise(parts))
        if type(result) is cls and type(key) is tuple and key and key[0] is cls
    }


def _holder(obj: Any, parameter: str, value: Any) -> str:
    """The name of the attribute that is called as a parameter and has its value, or else ""."""
    for name in (parameter, f"_{parameter}") if is_constant(value) else ():
        held = getattr(obj, name, _NO_KEY)
        if type(held) is type(value) and held == value:
            return name
    return ""


def _kept_by_new(cls: type) -> dict[int, tuple[Any, Any]]:
    """Each instance that `__new__` can see, with its key, by address."""
    functions: list[FunctionType] = code_names.methods(cls.__mro__, ["__new__"])
    names = code_names.mentioned(functions)
    scopes = [*map(vars, cls.__mro__), *(func.__globals__ for func in functions)]
    stores = [scope[name] for scope in scopes for name in names if name in scope]
    stores += [value for func in functions for value in closure_variables(func).values()]
    stores += [value for new in _wrappers(cls) for value in getattr(new, "__dict__", {}).values()]
    kept: list[tuple[Any, Any]] = []
    for store in stores:
        if issubclass(type(store), (dict, weakref.WeakValueDictionary)):
            kept += [(value, key) for key, value in list(store.items())]
        elif type(store) in (list, set):
            # A `__new__` that searches its list would answer with the entry for its defaults.
            if not any(map(code_names.has_loop, functions)):
                kept += [(value, _NO_KEY) for value in list(store)]
        else:
            kept.append((store, _NO_KEY))
    return {id(pair[0]): pair for pair in kept if type(pair[0]) is cls}
