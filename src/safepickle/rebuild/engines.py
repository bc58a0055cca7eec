"""SQLAlchemy's engines, pools and dialects, and their event listeners."""

from __future__ import annotations

import importlib
import inspect
import operator
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from safepickle.errors import LoadError
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.instances import blank, fill_raw

__all__ = ["fill_with_listeners", "inner_function", "joined_engine"]


def joined_engine(cls: type, parent: Any) -> Any:
    """An empty engine that fires its parent's events too, as from `execution_options`."""
    new = blank(cls)
    new.dispatch = new.dispatch._join(parent.dispatch)
    return new


def fill_with_listeners(new: Any, state: tuple[Any, list[Any], list[Any]]) -> None:
    """Fill an engine, pool or dialect.

    An event has its name, the listeners of the class and of the instance, and whether it is async.
    A record is an entry of SQLAlchemy's own index, by which `event.remove` finds a listener.
    """
    from sqlalchemy.event import registry

    attributes, events, records = state
    fill_raw(new, attributes)
    for name, of_class, of_instance, is_async in events:
        collection = _collection(new, name)
        lacking = _without(of_class, list(collection.parent_listeners))
        collection.listeners.clear()  # in a cycle, pickle may fill an object twice
        collection.listeners.extend([*lacking, *of_instance])
        if is_async:
            collection._set_asyncio()
        if lacking:
            new._has_events = True
    for target, name, function, owner, listener in records:
        key = registry._EventKey(target, name, function, owner, listener)
        registry._stored_in_collection(key, _collection(owner, name))


def _collection(owner: Any, name: str) -> Any:
    collection = getattr(owner.dispatch, name).for_modify(owner.dispatch)
    return getattr(collection, "local", collection)


def _without(saved: list[Any], present: list[Any]) -> list[Any]:
    """The saved listeners that the class lacks here. One sent by value is known by its name."""
    names = [_name_of(listener) for listener in present]
    lacking = []
    for listener in saved:
        if (name := _name_of(listener)) in names:
            names.remove(name)
        else:
            lacking.append(listener)
    return lacking


def _name_of(listener: Any) -> tuple[str, str]:
    function = unwrapped(listener)
    named = function if hasattr(function, "__qualname__") else type(function)
    module = "__main__" if named.__module__ == "__mp_main__" else named.__module__
    return module, named.__qualname__


def is_sqlalchemys(function: object) -> bool:
    module = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return bool(module.startswith("sqlalchemy."))


def unwrapped(listener: Any) -> Any:
    """The function that was given to `event.listen`, which may have wrapped it several times."""
    variables = closure_variables(listener) if is_sqlalchemys(listener) else {}
    inner = variables.get("orig_fn", variables.get("fn"))
    return listener if inner is None else unwrapped(inner)


def inner_function(
    module: str, outer: str, name: str, index: int, variables: dict[str, Any], defaults: Any
) -> FunctionType:
    """A closure that a function of SQLAlchemy's makes, with the code that is installed here."""
    codes = inner_codes(module, outer, name)
    if index >= len(codes) or not variables.keys() >= set(codes[index].co_freevars):
        raise LoadError(
            f"{module}.{outer} is not as it was at the dump; install the writer's SQLAlchemy"
        )
    cells = tuple(CellType(variables[variable]) for variable in codes[index].co_freevars)
    return FunctionType(codes[index], vars(importlib.import_module(module)), name, defaults, cells)


def inner_codes(module: str, outer: str, name: str) -> list[CodeType]:
    """The code of each function called `name` inside the function `outer`."""
    try:
        code = inspect.unwrap(operator.attrgetter(outer)(importlib.import_module(module))).__code__
    except AttributeError:  # it is gone, or is no plain function
        return []
    return [inner for inner in _nested(code) if inner.co_name == name]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
