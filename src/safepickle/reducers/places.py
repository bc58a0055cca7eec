"""Sending an object by its place in an importable module."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from safepickle.rebuild import names
from safepickle.reducers import origins
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

_SCRIPTS = ("__main__", "__mp_main__")
_namespace_of = vars(ModuleType)["__dict__"].__get__  # vars() would wake a lazy module


def _class_body(cls: Any) -> Any:
    return vars(type)["__dict__"].__get__(cls) or {}  # None for a C type that was never used


class Place(NamedTuple):
    module: str
    path: str

    def holds(self, obj: Any) -> bool:
        first, _, second = self.path.partition(".")
        module = sys.modules.get(self.module)
        found = _namespace_of(module).get(first) if _is_module(module) else None
        if second:
            found = _class_body(found).get(second) if issubclass(type(found), type) else None
        return found is obj


class _Index:
    """Where modules, and the classes they define, keep objects. It holds addresses only."""

    def __init__(self) -> None:
        self.places: dict[int, list[Place]] = {}
        self._sizes: dict[str, tuple[int, int, int]] = {}
        self._module_count = 0

    def refresh(self, thorough: bool) -> None:
        """Read new modules. If `thorough`, also those that have grown or were reloaded."""
        if not thorough and self._module_count == len(sys.modules):
            return
        modules = sys.modules.copy()
        importing = False
        for name, module in modules.items():
            if name in _SCRIPTS or not _is_module(module):
                continue
            variables = _namespace_of(module)
            spec = variables.get("__spec__")
            size = id(variables), id(spec), len(variables)
            if self._sizes.get(name) != size:
                importing = importing or getattr(spec, "_initializing", False) is True
                for path, value in _contents(name, variables):
                    known = self.places.setdefault(id(value), [])
                    if (name, path) not in known:
                        known.append(Place(name, path))
                self._sizes[name] = size
        self._module_count = 0 if importing else len(modules)


def _is_module(obj: Any) -> bool:
    return issubclass(type(obj), ModuleType)


def _contents(module: str, variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in variables.copy().items():
        if type(value) in _NEVER_PLACED or type(name) is not str or name.startswith("__"):
            continue
        yield name, value
        if issubclass(type(value), type) and _class_body(value).get("__module__") == module:
            for attribute, member in _class_body(value).copy().items():
                if type(member) not in _NEVER_PLACED and str(attribute)[:2] != "__":
                    yield f"{name}.{attribute}", member


_NEVER_PLACED = frozenset(
    {type(None), bool, int, float, str, bytes, ModuleType, type(len), type(_contents)}
    | {property, classmethod, staticmethod, type(str.join)}
)
_index = _Index()


def place_of(obj: Any, context: Context, thorough: bool = True) -> Place | None:
    """Where the loader has this object too. The module that defines its class is preferred."""
    place = _known_place(obj, context)
    if place is None and not context.places_are_fresh:
        _index.refresh(thorough)
        context.places_are_fresh = thorough
        place = _known_place(obj, context)
    return place


def _known_place(obj: Any, context: Context) -> Place | None:
    home = getattr(type(obj), "__module__", None)
    places = sorted(_index.places.get(id(obj), ()), key=lambda place: place.module != home)
    usable = (p for p in places if p.holds(obj) and not context.module_by_value(p.module))
    return next(usable, None)


def by_place(obj: Any, place: Place) -> Reduction:
    return names.placed, (*place, type(obj).__qualname__)


def reduce_placed(obj: Any, context: Context) -> Reduction:
    """For types whose module-level instances are shared on purpose, such as context variables."""
    place = place_of(obj, context)
    return by_place(obj, place) if place else NotImplemented


def reduce_uncopyable(obj: Any, context: Context) -> Reduction:
    """The last resort. What the standard library keeps, such as threads, has no counterpart."""
    place = place_of(obj, context)
    return by_place(obj, place) if place and not origins.is_standard(place.module) else None


def reduce_stateless(obj: Any, context: Context) -> Reduction:
    """An instance with no state has only its identity, which a module may be relying on."""
    cls = type(obj)
    if not context.by_name(cls):
        return NotImplemented
    is_scripts = cls is object and obj in names.KEY_BY_SENTINEL
    place = None if is_scripts else place_of(obj, context, thorough=cls is object)
    if place:
        return names.sentinel, (*place, cls)
    if cls is object:
        key = names.KEY_BY_SENTINEL.get(obj) or _script_key(obj, context)
        if key:
            return names.script_sentinel, (key,)
    return NotImplemented


def _script_key(obj: object, context: Context) -> str | None:
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    addresses = context.shared("script", None, lambda: set(map(id, list(variables.values()))))
    if id(obj) not in addresses:
        return None
    key = names.KEY_BY_SENTINEL.setdefault(obj, os.urandom(16).hex())
    names.SENTINEL_BY_KEY[key] = obj
    return key
