"""The last resort for an object that cannot be copied: its place in a module that the loader has.

Only what is itself refused goes this way, such as a connection. The object that holds it is copied,
and so keeps its state.
"""

from __future__ import annotations

import collections
import inspect
import itertools
from collections.abc import Iterable
from types import FunctionType, GeneratorType
from typing import Any

from safepickle.introspect import origins, uses
from safepickle.introspect.collector import reachable
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers import code_names
from safepickle.reducers.builtin import builtin_registry
from safepickle.reducers.by_name import places, settings
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import raw_attributes

_CONTAINERS = (dict, list, set, bytearray, collections.deque)
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__", "__setstate__"})
_MOST_STEPS = 16  # a part that is deeper is refused, so that many deep culprits are quickly told


def reduce_global(obj: object, context: Context) -> Reduction:
    """The reduction of a module's global, or of an attribute of one of its classes, or None."""
    place = _place_of(obj, context)
    return place and places.by_place(obj, place)


def reduce_part(part: object, above: Iterable[object], context: Context) -> Reduction:
    """As `reduce_global`, for an attribute of a module's object too.

    `above` is what the dump went through on its way to the part, nearest first.
    """
    if type(part) is GeneratorType and inspect.getgeneratorstate(part) != inspect.GEN_CREATED:
        return None  # the loader's would start again
    above = list(itertools.islice(above, _MOST_STEPS))
    loses_state = _has_own_attributes(part) and not _is_referred_to(part, above, context)
    if not loses_state and (reduction := reduce_global(part, context)):
        return reduction
    held, path, owners = part, "", []
    for owner in above:
        attributes = _attributes(owner)
        name = next((name for name, value in attributes.items() if value is held), None)
        if type(name) is not str or not name.isidentifier():
            continue  # such as the dict that is the next owner's state
        held, path = owner, f".{name}{path}"
        owners.append(owner)
        if place := _place_of(owner, context):
            steps = zip(reversed(path[1:].split(".")), map(type, owners), strict=True)
            if any(_is_replaced_later(*step) for step in steps) or _is_wired_to(part, owners):
                return None
            return places.by_place(part, place._replace(path=place.path + path))
    return None


def _has_own_attributes(obj: object) -> bool:
    """Whether an object that refuses to be copied has more state than a known resource's."""
    cls = type(obj)
    standard = [vars(base) for base in cls.__mro__ if origins.is_standard(base.__module__)]
    if origins.is_standard(cls.__module__) or not set(_attributes(obj)).difference(*standard):
        return False
    # A resource that is written in C keeps nothing in attributes, so these are a subclass's.
    is_native = any(base.__flags__ & IMMUTABLE_TYPE for base in cls.__mro__[:-1])
    return is_native or builtin_registry.lookup(cls) is None or settings.named(obj) is not None


def _is_referred_to(part: object, above: list[object], context: Context) -> bool:
    """Whether code that is being sent has the object, and so means the one where it will run."""
    return context.sends_script_globals or any(
        issubclass(type(owner), (FunctionType, type)) for owner in above if owner is not part
    )


def _place_of(obj: object, context: Context) -> places.Place | None:
    """What the standard library keeps, such as threads, has no counterpart in the loader."""
    place = places.place_of(obj, context)
    return None if place is None or origins.is_standard(place.module) else place


def _attributes(owner: object) -> dict[str, Any]:
    if issubclass(type(owner), (type, FunctionType)):
        return {}
    variables, slots = raw_attributes(owner)
    return {**dict.copy(variables), **slots}


def _is_replaced_later(name: str, cls: type) -> bool:
    """Whether a method sets the attribute, so that it may not be the one that the import made."""
    later = {method for base in cls.__mro__ for method in vars(base)} - _CONSTRUCTORS
    methods = code_names.methods(cls.__mro__, later)
    return any(name in uses.assigned_attributes(method.__code__) for method in methods)


def _is_wired_to(part: object, owners: list[object]) -> bool:
    """Whether a part works on what would be copied, as a thread does on its owner's queue.

    The loader's own would go on serving the loader's queue, and never see the copy.
    """
    copied = {id(owner) for owner in owners}
    for owner in owners:
        copied.update(id(value) for value in _attributes(owner).values() if _has_state(value))
    copied.discard(id(part))
    return any(id(obj) in copied for obj in reachable([part], _captured))


def _has_state(value: object) -> bool:
    return issubclass(type(value), _CONTAINERS) or bool(_attributes(value))


def _captured(definition: Any) -> Iterable[object]:
    return closure_variables(definition).values() if type(definition) is FunctionType else ()
