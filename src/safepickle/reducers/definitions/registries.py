"""The tables of importable modules in which a decorator has entered a class that goes by value.

The loader's import makes those tables without the entry, and the decorator does not run there.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from safepickle.introspect import collector, decorators, origins
from safepickle.introspect.instance_dict import variables_of
from safepickle.rebuild import registrations as rebuild
from safepickle.rebuild.bytecode import nested_codes
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.rebuild.definition import functions_in, is_dunder
from safepickle.reducers import code_names
from safepickle.reducers.by_name import places
from safepickle.reducers.by_name.module_index import imported, places_in
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Context
from safepickle.reducers.definitions.functions import lacks_module

Step = tuple[Any, ...]  # a function, and what it takes after the class

_TABLES = (dict, list, set)
_DEPTH = 2  # a registry object, its table, and a table for each group in that
_MADE_ON_IMPORT: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def may_be_added_later(cls: type) -> bool:
    """Whether nothing shows that importing a class's module makes it, though the module has it.

    A factory may have put it there on a call from the script, as it may on one from the import.
    """
    if id(cls) in _MADE_ON_IMPORT:
        return False
    if _has_no_statement(cls):
        return True
    _MADE_ON_IMPORT[id(cls)] = cls
    return False


def _has_no_statement(cls: type) -> bool:
    name, home = cls.__qualname__.partition(".")[0], str(cls.__module__)
    if origins.is_standard(home) or any(decorators.own_methods(cls)):
        return False
    modules = imported()
    code = next((module.code for module in modules.named([home])), None)
    if code is None or any(name in inner.co_names for inner in nested_codes(code)):
        return False
    package = origins.package_of(home)
    relatives = modules.named(n for n in list(sys.modules) if origins.package_of(n) == package)
    return all(place.module == home for place in places_in(relatives, cls))  # else `import *`


def entries(cls: type, context: Context) -> list[Step]:
    """The calls that enter a copy of `cls` wherever its decorators entered the original."""
    home = str(cls.__module__)
    is_planted = home in sys.modules and decorators.is_planted(cls)
    steps: dict[object, Step] = {}
    holders: list[Any] = [sys.modules[home]] if is_planted else []
    maker = decorators.maker_of(cls) if is_planted else home
    for dotted in decorators.decorators_of(cls, maker):
        holders += _used_by(dotted, sys.modules.get(maker))
    if not holders:
        return []
    for holder in {id(holder): holder for holder in holders}.values():
        if issubclass(type(holder), ModuleType):
            if _is_loaders(holder.__name__, context):
                for name in (k for k, value in vars(holder).copy().items() if value is cls):
                    steps[id(holder), name] = rebuild.in_table, Call(vars, holder), name, cls
            continue
        found = list(_entries_in(holder, cls, ()))
        place = places.place_of(holder, context) if found else None
        if place and _is_loaders(place.module, context):
            find, arguments = places.by_place(holder, place)
            for table, route, key, value in found:
                there = Call(rebuild.table, Call(find, *arguments), route)
                steps[id(table), id(key), id(value)] = rebuild.in_table, there, key, value
    return list(steps.values())


def _is_loaders(module: str, context: Context) -> bool:
    """Whether the loader imports a module of its own. The standard ones have only caches."""
    if module in SCRIPT_NAMES or module not in sys.modules or origins.is_standard(module):
        return False
    return context.has_places_in(module) and not lacks_module(module, context)


def _used_by(dotted: tuple[str, ...], module: object) -> list[Any]:
    """The objects that a decorator belongs to, and the globals that its code names."""
    path: list[Any] = [module]
    for name in dotted:
        # A module's dict gives the same answer, in a tenth of the time.
        found_in = vars(path[-1]) if type(path[-1]) is ModuleType else {}
        is_there = name in found_in
        path.append(found_in[name] if is_there else inspect.getattr_static(path[-1], name, None))
    owner, decorator = path[-2:]
    if origins.is_standard(origins.package_defining(decorator)):  # most are `dataclass`
        return []
    functions = functions_in(getattr(decorator, "__func__", decorator))
    if not functions:  # a class or an instance that is called
        owner = decorator
        kind = decorator if isinstance(decorator, type) else type(decorator)
        functions = code_names.methods(kind.__mro__, ["__init__", "__call__"])
    owner = getattr(decorator, "__self__", owner)
    kind = owner if isinstance(owner, type) else type(owner)
    found = [owner]
    for func in code_names.with_helpers(functions, kind):
        names = sorted(code_names.mentioned([func]))
        named = [func.__globals__.get(name) for name in names]
        scopes = [value for value in (*named, kind) if isinstance(value, (ModuleType, type))]
        found += [*named, *(vars(scope).get(name) for scope in scopes for name in names)]
        found.append(sys.modules.get(func.__globals__.get("__name__", "")))
    return [obj for obj in found if not issubclass(type(obj), (type, FunctionType))]


def _entries_in(holder: Any, cls: type, route: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Each table in `holder` that has the class, with its route from there, the key and the value.

    A route has pairs: a key and the type of the table under it, or an attribute and None.
    """
    kind = type(holder)
    if issubclass(kind, collector.OPAQUE):
        return
    if issubclass(kind, (list, set)):
        items = list(holder)
        yield from ((holder, route, None, item) for item in items if _is_record_of(item, cls))
    elif issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if type(value) in _TABLES and key is not cls and len(route) < _DEPTH:
                yield from _entries_in(value, cls, (*route, (key, type(value))))
            elif key is cls or _is_record_of(value, cls):
                yield holder, route, key, value
    elif not route:
        for name, value in variables_of(holder).copy().items():
            if not is_dunder(name):
                yield from _entries_in(value, cls, ((name, None),))


def _is_record_of(value: object, cls: type) -> bool:
    """Whether a value is the class, or has it as an item or an attribute."""
    if issubclass(type(value), collector.OPAQUE):
        return value is cls
    parts = [*collector.parts_of(value), *variables_of(value).values()]
    return any(part is cls for part in parts)
