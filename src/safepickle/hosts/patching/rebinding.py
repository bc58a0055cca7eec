"""Putting one object in another's place, for a function in C, which cannot be changed."""

from __future__ import annotations

import functools
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

from safepickle.introspect import collector
from safepickle.introspect.origins import package_of


def rebind(pairs: list[tuple[object, object]]) -> None:
    """Replace the first of each pair with the second, under the names that code calls it by.

    Those are a module's globals, a class's attributes, a function's defaults and closure, and the
    function of a `partial` or `staticmethod`. Our own modules keep what they have.
    """
    new = {id(old): replacement for old, replacement in pairs}

    def has_any(values: Any) -> bool:
        return not new.keys().isdisjoint(map(id, values))

    def found_in(variables: Any) -> dict[str, Any]:
        if not has_any(list(variables.values())):
            return {}
        return {name: new[id(value)] for name, value in list(variables.items()) if id(value) in new}

    # The collector does not list what `gc.freeze` has put aside.
    holders: list[Any] = [*sys.modules.values(), *collector.all_objects()]
    for holder in holders:
        kind = type(holder)
        if kind is FunctionType:
            if holder.__defaults__ and has_any(holder.__defaults__):
                holder.__defaults__ = tuple(new.get(id(v), v) for v in holder.__defaults__)
            if holder.__kwdefaults__ and (found := found_in(holder.__kwdefaults__)):
                holder.__kwdefaults__ = {**holder.__kwdefaults__, **found}
        elif kind is CellType:
            if has_any(collector.referents(holder)):
                holder.cell_contents = new[id(holder.cell_contents)]
        elif kind is staticmethod:
            if id(holder.__func__) in new:
                holder.__init__(new[id(holder.__func__)])
        elif kind is functools.partial:
            if id(holder.func) in new:
                state = new[id(holder.func)], holder.args, holder.keywords, vars(holder) or None
                holder.__setstate__(state)
        elif issubclass(kind, ModuleType):
            variables = object.__getattribute__(holder, "__dict__")  # a lazy module stays unloaded
            if package_of(variables.get("__name__")) != "safepickle":
                variables.update(found_in(variables))
        elif issubclass(kind, type):
            for name, value in found_in(type.__getattribute__(holder, "__dict__")).items():
                setattr(holder, name, value)
