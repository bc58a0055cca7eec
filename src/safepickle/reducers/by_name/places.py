"""Sending an object by its place in an importable module.

The user's modules are few and change as the program runs, so each dump that asks reads them afresh.
Libraries are many, so they are searched by the object's type, starting with its own package.
"""

from __future__ import annotations

import copyreg
import itertools
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from safepickle.introspect.origins import package_defining
from safepickle.rebuild import names
from safepickle.reducers.by_name.module_index import (
    Module,
    Scope,
    addresses,
    global_addresses,
    imported,
    places_in,
)
from safepickle.reducers.by_name.module_index import Place as Place
from safepickle.reducers.calls import LEFT_TO_PICKLE, Recipe, Reduction
from safepickle.reducers.context import Context

_OWN_LIBRARY: tuple[Scope, ...] = ("home", "package")
_ANY_LIBRARY: tuple[Scope, ...] = ("all",)
# pickle's own answer, for which it would search `object` for slots each time.
NEW_OBJECT = copyreg.__newobj__, (object,), None, None, None  # type: ignore[attr-defined]


def likely_places(obj: object, context: Context, any_library: bool = False) -> Iterator[Place]:
    """What the library of the object's class, or any, made on import; then the user's modules."""
    modules = imported()
    for within in _ANY_LIBRARY if any_library else _OWN_LIBRARY:
        for place in modules.instances(type(obj), within).get(id(obj), ()):
            if place.holds(obj) and not context.module_by_value(place.module):
                yield place
    yield from _places_now(obj, context, modules.users())


def _places_now(
    obj: object, context: Context, modules: list[Module], in_classes: bool = True
) -> Iterable[Place]:
    """A group of modules is read once in a dump, however many objects are looked for in it."""
    if modules and id(obj) in context.once_per_dump(
        addresses if in_classes else global_addresses, modules
    ):
        return _importable(places_in(modules, obj), context)
    return ()


def _importable(places: Iterable[Place], context: Context) -> Iterator[Place]:
    return (place for place in places if not context.module_by_value(place.module))


def place_of(obj: Any, context: Context) -> Place | None:
    """Where the loader has this object too. The module that defines its class is preferred."""
    return next((p for p in _all_places(obj, context) if context.has_places_in(p.module)), None)


def _all_places(obj: object, context: Context) -> Iterator[Place]:
    if type(obj) is object:
        yield from likely_places(obj, context, any_library=True)
        return
    modules = imported()
    cls = obj if issubclass(type(obj), type) else type(obj)
    home = modules.named([str(getattr(cls, "__module__", ""))])
    yield from _importable(places_in(home, obj), context)
    package = package_defining(cls)
    yield from _places_now(obj, context, modules.library(package))
    yield from _places_now(obj, context, modules.users())
    yield from _places_now(obj, context, modules.libraries(), in_classes=False)
    yield from likely_places(obj, context, any_library=True)


def first_made_on_import(places: Iterable[Place]) -> Place | None:
    """The first place that the loader is sure to fill, just by importing its module."""
    for place in places:
        if any(m.makes(place.path.partition(".")[0]) for m in imported().named([place.module])):
            return place
    return None


def by_place(obj: Any, place: Place) -> Recipe:
    return names.placed, (*place, type(obj).__qualname__)


def reduce_placed(obj: Any, context: Context) -> Reduction:
    """For types whose module-level instances are shared on purpose, such as context variables."""
    place = next(likely_places(obj, context, any_library=True), None)
    return by_place(obj, place) if place else NotImplemented


def reduce_stateless(obj: Any, context: Context) -> Reduction:
    """An instance with no state has only its identity, which a module may be relying on."""
    cls = type(obj)
    if cls is object:
        return _reduce_bare_object(obj, context)
    if context.by_name(cls):
        for place in likely_places(obj, context):
            if context.has_places_in(place.module):
                return names.sentinel, (*place, cls)
    return LEFT_TO_PICKLE


def _reduce_bare_object(obj: object, context: Context) -> Reduction:
    if obj not in names.KEY_BY_SENTINEL:
        for place in likely_places(obj, context, any_library=True):
            return names.sentinel, (*place, object)
        if not _is_scripts_global(obj):
            return NEW_OBJECT if context.protocol >= 2 else NotImplemented
        names.SENTINEL_BY_KEY[names.KEY_BY_SENTINEL.setdefault(obj, os.urandom(16).hex())] = obj
    return names.script_sentinel, (names.KEY_BY_SENTINEL[obj],)


def _is_scripts_global(obj: object) -> bool:
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    return any(map(operator.is_, variables.values(), itertools.repeat(obj)))
