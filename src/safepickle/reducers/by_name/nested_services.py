"""Places inside a module's objects, such as `app.hooks`, where a shared service may be kept."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable
from types import GetSetDescriptorType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.introspect.origins import package_defining
from safepickle.rebuild.bytecode import nested_codes
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.rebuild.instances import native_base
from safepickle.reducers import mentions
from safepickle.reducers.by_name.module_index import (
    Imported,
    Module,
    Place,
    imported,
    names_made,
)
from safepickle.reducers.class_cache import cached_for_libraries
from safepickle.reducers.instances import raw_attributes

if TYPE_CHECKING:
    from safepickle.introspect import uses
else:
    uses = lazy_module("introspect.uses")

_DEPTH = 3
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# By the address of a type, where instances of it were when the modules were read.
Table = dict[int, list[Place]]
_OF_MODULE: weakref.WeakKeyDictionary[Module, Table] = weakref.WeakKeyDictionary()
_OF_GROUP: weakref.WeakKeyDictionary[Imported, dict[str | None, Table]]
_OF_GROUP = weakref.WeakKeyDictionary()


def in_own_library(cls: type) -> dict[int, list[Place]]:
    """Where the objects of a class's library hold instances of it, by their addresses."""
    return _instances(cls, package_defining(cls))


def in_any_module(cls: type) -> dict[int, list[Place]]:
    return _instances(cls, None)


def _instances(cls: type, package: str | None) -> dict[int, list[Place]]:
    modules = imported()
    groups = _OF_GROUP.setdefault(modules, {})
    if package not in groups:
        group = (
            modules.libraries() + modules.users() if package is None else modules.library(package)
        )
        groups[package] = _merged(group)
    # The bodies of classes are many, so they are read in the class's own module alone.
    at_home = itertools.chain.from_iterable(modules.instances(cls, "home").values())
    found: dict[int, list[Place]] = {}
    for place in (*groups[package].get(id(cls), ()), *(p for p in at_home if "." in p.path)):
        found.setdefault(id(objects_on(place)[-1]), []).append(place)
    return found


def _merged(modules: Iterable[Module]) -> Table:
    merged: Table = {}
    for module in modules:
        if module not in _OF_MODULE:
            _OF_MODULE[module] = _read(module)
        for kind, places in _OF_MODULE[module].items():
            merged.setdefault(kind, []).extend(places)
    return merged


def _read(module: Module) -> Table:
    variables = module.variables.copy()
    samples = dict(zip(map(id, map(type, variables.values())), variables.values(), strict=True))
    kinds = {kind for kind, sample in samples.items() if _is_open(sample)}
    if not kinds:
        return {}
    level = [(k, v) for k, v in variables.items() if id(type(v)) in kinds and type(k) is str]
    seen = {id(value) for _, value in level}
    table: Table = {}
    for _ in range(_DEPTH):
        owners, level = level, []
        for start, owner in owners:
            for name, part in _attributes(owner).items():
                cls = type(part)
                is_built_in = cls.__flags__ & IMMUTABLE_TYPE and cls is not SimpleNamespace
                if is_built_in or id(part) in seen:
                    continue
                seen.add(id(part))
                path = f"{start}.{name}"
                table.setdefault(id(cls), []).append(Place(module.name, path))
                level += [(path, part)] if _is_open(part) else []
    return table


def _is_open(value: object) -> bool:
    cls = type(value)
    if cls.__flags__ & IMMUTABLE_TYPE or issubclass(cls, (type, ModuleType)):
        return cls is SimpleNamespace
    return _has_plain_attributes(cls)


def _has_plain_attributes(cls: type) -> bool:
    """A proxy is not looked into, since that could wake what it stands for."""
    if origins.is_standard(str(cls.__module__)) or native_base(cls) not in (object, dict, list):
        return False
    tables = [vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)]
    return all(type(table) is GetSetDescriptorType for table in tables)


def _attributes(owner: object) -> dict[str, Any]:
    if issubclass(type(owner), type):
        return dict(vars(owner))
    variables, slots = raw_attributes(owner) if _is_open(owner) else ({}, {})
    return {**dict.copy(variables), **slots}


def objects_on(place: Place) -> list[Any]:
    """The module's global, and each object on the way from there. One that is gone is None."""
    first, *rest = place.path.split(".")
    found = [module.variables.get(first) for module in imported().named([place.module])] or [None]
    for name in rest:
        found.append(_attributes(found[-1]).get(name))
    return found


def is_made_on_import(obj: object, place: Place) -> bool:
    """Whether the object is still there, and the loader's import is sure to put one there too."""
    *owners, found = objects_on(place)
    if found is not obj:
        return False
    (module,), (first, *rest) = imported().named([place.module]), place.path.split(".")
    steps = zip(owners, rest, strict=True)
    return module.makes(first) and all(_is_built_with(*step, module) for step in steps)


def _is_built_with(owner: Any, name: str, module: Module) -> bool:
    """Whether a class's constructor or the module makes an attribute, and no method replaces it."""
    is_class = issubclass(type(owner), type)
    made, replaced = _assignments(owner if is_class else type(owner))
    if name in replaced or module.code is None:
        return False
    if is_class:
        bodies = (code for code in nested_codes(module.code) if code.co_name == owner.__name__)
        return any(name in names_made(body) for body in bodies)
    keywords = (names for names in module.code.co_consts if type(names) is tuple)
    return (
        name in made
        or name in uses.attributes_set_by_calls(module.code)
        or any(name in k for k in keywords)
    )


@cached_for_libraries
def _assignments(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    bases = [base for base in cls.__mro__ if not base.__flags__ & IMMUTABLE_TYPE]
    body = {name: value for base in reversed(bases) for name, value in vars(base).copy().items()}
    made = {name for name, value in body.items() if type(value) is functools.cached_property}
    fields = body.get("__dataclass_fields__", {})
    made.update(name for name, field in fields.items() if field.default is dataclasses.MISSING)
    for constructor in mentions.methods(bases, _CONSTRUCTORS):
        made |= uses.attributes_set_by_calls(constructor.__code__)
    others = mentions.methods(bases, body.keys() - {*_CONSTRUCTORS, "__setstate__"})
    replaced = (name for method in others for name in uses.assigned_attributes(method.__code__))
    return frozenset(made), frozenset(replaced)
