"""Weak references and containers.

Each keeps its targets alive, unless the payload or a module is sure to.
"""

from __future__ import annotations

import operator
import weakref
from types import MethodType
from typing import Any

from safepickle.introspect.collector import OPAQUE
from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.rebuild.bytecode import closure_variables
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, with_changes

builtin = Family(Holds.VIEW)

_CALLBACK = vars(weakref.ref)["__callback__"]


@builtin("weakref.ReferenceType", "builtins.weakref")
def reduce_reference(ref: weakref.ref[Any], context: Context) -> Reduction:
    target = weakref.ref.__call__(ref)
    arguments: tuple[object, ...] = ()
    if target is not None:
        sent, callback = weak_target(target, context), _unwrapped(_CALLBACK.__get__(ref))
        if sent is target and not context.holds(target):
            callback = Call(rebuild.Keeper, callback, target)
        arguments = sent, callback
    return two_phase(rebuild.reference, (type(ref), *arguments), instances.fill, attributes_of(ref))


@builtin("weakref.WeakMethod")
def reduce_weak_method(ref: weakref.WeakMethod[Any], context: Context) -> Reduction:
    method: Any = weakref.WeakMethod.__call__(ref)
    arguments: tuple[object, ...] = ()
    if method is not None:
        owner = weak_target(method.__self__, context)
        keeps_owner = owner is method.__self__ and not context.holds(owner)
        if owner is not method.__self__:
            method = Call(MethodType, method.__func__, owner)
        # The caller's callback is known only to the function that WeakMethod wraps it in.
        callback = closure_variables(_CALLBACK.__get__(ref))["callback"]
        arguments = method, _unwrapped(callback), keeps_owner
    state = with_changes(ref, ("_func_ref", "_meth_type", "_alive"))
    return two_phase(rebuild.method_reference, (type(ref), *arguments), instances.fill_raw, state)


def _unwrapped(callback: object) -> object:
    """The user's callback, where the reference is itself a copy."""
    return callback.callback if type(callback) is rebuild.Keeper else callback


def weak_target(target: Any, context: Context) -> Any:
    """The loader's own object if a module keeps the target, and the payload has no copy of it."""
    if issubclass(type(target), OPAQUE):
        return target
    place = places.first_made_on_import(places.likely_places(target, context))
    if place is None or context.holds(target, surely=False):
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
    if kept is target and not context.holds(target):
        return operator.getitem, ((target,), 0)  # as in pickle; a proxy would arrive dead
    return rebuild.weak_proxy, (kept,)


@builtin("weakref.WeakValueDictionary", "weakref.WeakKeyDictionary", "_weakrefset.WeakSet")
def reduce_container(container: Any, context: Context) -> Reduction:
    bases = weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary
    base: Any = next(base for base in bases if isinstance(container, base))
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    kept: list[object] = []

    def send(target: object) -> object:
        sent = weak_target(target, context)
        if sent is target and not context.holds(target):
            kept.append(target)
        return sent

    if base is weakref.WeakSet:
        items = [send(item) for item in items]
    elif base is weakref.WeakKeyDictionary:
        items = [(send(key), value) for key, value in items]
    else:
        items = [(key, send(value)) for key, value in items]
    machinery = vars(base())
    attributes = {name: value for name, value in vars(container).items() if name not in machinery}
    state = base, items, attributes
    filling = (rebuild.fill_weak_and_keep, (state, kept)) if kept else (rebuild.fill_weak, state)
    return two_phase(instances.derived, (type(container), base, ()), *filling)
