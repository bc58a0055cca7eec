"""Weak references and containers. A target lives at the loader only if the payload holds it too."""

from __future__ import annotations

import operator
import weakref
from types import FunctionType, ModuleType
from typing import Any

from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.rebuild.bytecode import facts_of
from safepickle.reducers.calls import Reduction, filled
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of
from safepickle.reducers.reachable import reachable


def reduce_reference(ref: weakref.ref[Any], context: Context) -> Reduction:
    target = weakref.ref.__call__(ref)
    arguments = () if target is None else (target, ref.__callback__)
    return filled(rebuild.reference, (type(ref), *arguments), instances.fill, attributes_of(ref))


def reduce_weak_method(ref: weakref.WeakMethod[Any], context: Context) -> Reduction:
    return rebuild.weak_method, (ref(),)


def reduce_proxy(proxy: Any, context: Context) -> Reduction:
    try:  # a proxy shows its target only through what is bound to it
        target = proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__
    except ReferenceError:
        return rebuild.dead_proxy, (callable(proxy),)
    if context.root is None:
        context.wants_root = True
    elif id(target) not in context.shared(
        ("held", id(context.root)), context.root, lambda: _held(context)
    ):
        return operator.getitem, ((target,), 0)  # as in pickle; a proxy would arrive dead
    return rebuild.weak_proxy, (target,)


def _held(context: Context) -> set[int]:
    """The addresses of all that the dumped object refers to strongly, as far as it travels."""

    def inside(code: Any) -> list[object]:
        if issubclass(type(code), ModuleType) or context.by_name(code):
            return []
        if type(code) is not FunctionType:
            return list(vars(code).values())
        used = map(code.__globals__.get, facts_of(code.__code__).global_names)
        return [*used, code.__closure__, code.__defaults__, code.__kwdefaults__, vars(code)]

    return set(map(id, reachable(context.root or (), inside)))


def reduce_container(container: Any, context: Context) -> Reduction:
    bases = weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary
    base: Any = next(base for base in bases if isinstance(container, base))
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    machinery = vars(base())
    attributes = {name: value for name, value in vars(container).items() if name not in machinery}
    state = base, items, attributes
    return filled(instances.derived, (type(container), base, ()), rebuild.fill_weak, state)
