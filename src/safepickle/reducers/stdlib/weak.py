"""Weak references and containers. A target lives on if the payload or a module holds it too."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from safepickle.introspect.collector import OPAQUE, reachable
from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.rebuild.bytecode import facts_of
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of

builtin = Family(Holds.VIEW)


@builtin("weakref.ReferenceType", "builtins.weakref")
def reduce_reference(ref: weakref.ref[Any], context: Context) -> Reduction:
    target = weakref.ref.__call__(ref)
    arguments = () if target is None else (weak_target(target, context), ref.__callback__)
    return two_phase(rebuild.reference, (type(ref), *arguments), instances.fill, attributes_of(ref))


@builtin("weakref.WeakMethod")
def reduce_weak_method(ref: weakref.WeakMethod[Any], context: Context) -> Reduction:
    method: Any = ref()
    if (
        method is not None
        and (owner := weak_target(method.__self__, context)) is not method.__self__
    ):
        method = Call(MethodType, method.__func__, owner)
    return rebuild.weak_method, (method,)


def weak_target(target: Any, context: Context) -> Any:
    """The loader's own object if a module keeps the target, since a copy would die on arrival."""
    if issubclass(type(target), OPAQUE):
        return target
    place = places.first_made_on_import(places.likely_places(target, context))
    if place is None or is_held(target, context):
        return target
    make, arguments = places.by_place(target, place)
    return Call(make, *arguments)


@builtin(
    "weakref.ProxyType",
    "weakref.CallableProxyType",
    "builtins.weakproxy",
    "builtins.weakcallableproxy",
)
def reduce_proxy(proxy: Any, context: Context) -> Reduction:
    try:  # a proxy shows its target only through what is bound to it
        target = proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__
    except ReferenceError:
        return rebuild.dead_proxy, (callable(proxy),)
    kept = weak_target(target, context)
    if kept is target and not is_held(target, context):
        return operator.getitem, ((target,), 0)  # as in pickle; a proxy would arrive dead
    return rebuild.weak_proxy, (kept,)


def is_held(target: object, context: Context) -> bool:
    """The search stops at the target, and the dump's next proxy takes it up from there."""
    if context.root is None:
        return True
    key = "held", id(context.root)
    found, paused = context.shared(
        key, context.root, lambda: (set[int](), list[Iterator[object]]())
    )
    if id(target) in found:
        return True
    search = paused.pop() if paused else _held(context)  # one that an error ends is not kept
    for obj in search:
        found.add(id(obj))
        if obj is target:
            break
    paused.append(search)
    return id(target) in found


def _held(context: Context) -> Iterator[object]:
    """All that the dumped object refers to strongly, as far as it travels, nearest first."""

    def inside(code: Any) -> list[object]:
        if issubclass(type(code), ModuleType) or context.by_name(code):
            return []
        if type(code) is not FunctionType:
            return list(vars(code).values())
        used = map(code.__globals__.get, facts_of(code.__code__).global_names)
        return [*used, code.__closure__, code.__defaults__, code.__kwdefaults__, vars(code)]

    return reachable(context.root or (), inside)


@builtin("weakref.WeakValueDictionary", "weakref.WeakKeyDictionary", "_weakrefset.WeakSet")
def reduce_container(container: Any, context: Context) -> Reduction:
    bases = weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary
    base: Any = next(base for base in bases if isinstance(container, base))
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    if base is weakref.WeakSet:
        items = [weak_target(item, context) for item in items]
    elif base is weakref.WeakKeyDictionary:
        items = [(weak_target(key, context), value) for key, value in items]
    else:
        items = [(key, weak_target(value, context)) for key, value in items]
    machinery = vars(base())
    attributes = {name: value for name, value in vars(container).items() if name not in machinery}
    state = base, items, attributes
    return two_phase(instances.derived, (type(container), base, ()), rebuild.fill_weak, state)
