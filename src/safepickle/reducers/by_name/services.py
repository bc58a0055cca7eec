"""Shared services: what a library keeps at module level so that everyone uses the same one.

A copy of a registry, of `rcParams` or of a signal would take writes that nobody reads, so a service
goes by name. Every such reduction calls a function of `rebuild.names`, by which a wrapper knows it.
"""

from __future__ import annotations

import _thread
import contextvars
import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

from safepickle.introspect import origins
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers import instances
from safepickle.reducers.builtin import Family, Holds, marked
from safepickle.reducers.by_name import nested_services, places
from safepickle.reducers.by_name.module_index import imported
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.stdlib import weak

builtin = Family(Holds.SETTINGS)

_MARKS_OF_DATA = (
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__dataclass_fields__",
    "__attrs_attrs__",
)
_BASIC_MODULES = ("builtins", "collections")  # their hooks know nothing of a subclass's purpose
# What ties an object to the running program. State without any of it is plain data.
_WIRING = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    weakref.ref,
    _thread.LockType,
    _thread.RLock,
    _thread._local,
    contextvars.ContextVar,
)
_OBJECT_EQ = object.__eq__


def with_services(cls: Any, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """`inner`, behind a check for services if the class's own library keeps an instance of it."""
    module = getattr(cls, "__module__", None)
    if module == "__main__" or type(module) is not str:
        return inner
    if cls.__flags__ & IMMUTABLE_TYPE:  # its reducer is chosen once, and would miss later imports
        return inner
    if _is_value(cls) or _is_marked_as_data(cls):
        return inner
    kept = imported().instances(cls, "package globals")
    inside = nested_services.in_own_library(cls)
    if not (kept or inside):
        return inner

    def reduce(obj: object, context: Context) -> Reduction:
        # A fingerprint reads a service's state, since settings affect results.
        is_sent = id(obj) in kept and context.is_sending
        if is_sent and (_takes_settings(cls) or _holds_wiring(obj)):
            place = places.first_made_on_import(
                p for p in kept[id(obj)] if p.holds(obj) and not context.module_by_value(p.module)
            )
            if place:
                return places.by_place(obj, place)
        elif id(obj) in inside and context.is_sending:
            place = _first_nested(obj, inside, context)
            if place and (_takes_settings(cls) or _holds_wiring(obj)):
                return places.by_place(obj, place)
        return NotImplemented if inner is None else inner(obj, context)

    return marked(Holds.SETTINGS, reduce)


@builtin(
    "celery.utils.dispatch.signal.Signal",
    "django.utils.connection.ConnectionProxy",
    "networkx.utils.configs.BackendPriorities",
    "networkx.utils.configs.NetworkXConfig",
    "opentelemetry.metrics.Instrument",
    "opentelemetry.metrics.Meter",
    "opentelemetry.metrics._internal.Meter",
    "opentelemetry.metrics._internal.instrument.Instrument",
    "opentelemetry.trace.Tracer",
    "prometheus_client.registry.CollectorRegistry",
    "werkzeug.local.LocalProxy",
)
def reduce_service(obj: object, context: Context) -> Reduction:
    """For types that exist to be shared, such as signals, whichever module makes the instance."""
    if reduction := by_name(obj, context):
        return reduction
    plain = instances.reducer_for_plain(type(obj))
    return NotImplemented if plain is None else plain(obj, context)


def by_name(obj: object, context: Context) -> Reduction:
    """The reduction of an object that some module makes on import, or None."""
    place = places.first_made_on_import(places.likely_places(obj, context, any_library=True))
    if place is None:
        place = _first_nested(obj, context.fact(nested_services.in_any_module, type(obj)), context)
    return place and places.by_place(obj, place)


def _first_nested(
    obj: object, inside: dict[int, list[places.Place]], context: Context
) -> places.Place | None:
    """An object of the user's that travels in the payload takes its own parts along."""
    for place in inside.get(id(obj), ()):
        if context.module_by_value(place.module) or not nested_services.is_made_on_import(
            obj, place
        ):
            continue
        owner = nested_services.objects_on(place)[-2]
        if origins.is_library(origins.package_of(place.module)) or not weak.is_held(owner, context):
            return place
    return None


def _is_value(cls: Any) -> bool:
    """A copy of it is equal to it. Mappings and proxies only pass `==` on to what they hold."""
    # Not through the class, where a mock's descriptor would make a new mock each time.
    equals = next(vars(base)["__eq__"] for base in cls.__mro__ if "__eq__" in vars(base))
    return equals is not _OBJECT_EQ and not (hasattr(cls, "keys") or hasattr(cls, "__getattr__"))


def _own_names(cls: type) -> Iterator[str]:
    """What the library wrote in the class and its bases, as opposed to what Python gave them."""
    for base in cls.__mro__:
        if base.__module__ == cls.__module__ or not origins.is_standard(str(base.__module__)):
            yield from (name for name in vars(base).copy() if type(name) is str)


def _is_marked_as_data(cls: type) -> bool:
    """The hooks of a proxy that lies about its class describe its target, and so do not count."""
    bodies = [vars(base) for base in cls.__mro__ if base.__module__ not in _BASIC_MODULES]
    has_hook = any(name in body for body in bodies for name in _MARKS_OF_DATA)
    return has_hook and not any("__class__" in body for body in bodies)


def _takes_settings(cls: type) -> bool:
    """Whether the class acts on what is written to it. A dict's `__setattr__` is only spelling."""
    hooks = ("__setitem__",) if issubclass(cls, dict) else ("__setitem__", "__setattr__")
    return any(name in hooks or name.startswith("register") for name in _own_names(cls))


def _holds_wiring(obj: object) -> bool:
    seen = {id(obj): obj}
    waiting = [obj]
    while waiting:
        owner = waiting.pop()
        for part in gc.get_referents(owner):
            if part is type(owner) or id(part) in seen:
                continue
            if issubclass(type(part), _WIRING):
                return True
            seen[id(part)] = part
            if not _is_marked_as_data(type(part)):  # the lock in a random generator ties nothing
                waiting.append(part)
    return False
