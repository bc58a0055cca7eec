"""Weak references and containers. A target lives at the loader only if the payload holds it too."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.reducers.calls import Reduction, filled
from safepickle.reducers.instances import attributes_of

if TYPE_CHECKING:
    from safepickle.reducers.session import Session


def reduce_reference(ref: weakref.ref[Any], session: Session) -> Reduction:
    target = weakref.ref.__call__(ref)
    arguments = () if target is None else (target, ref.__callback__)
    return filled(rebuild.reference, (type(ref), *arguments), instances.fill, attributes_of(ref))


def reduce_weak_method(ref: weakref.WeakMethod[Any], session: Session) -> Reduction:
    return rebuild.weak_method, (ref(),)


def reduce_proxy(proxy: Any, session: Session) -> Reduction:
    try:  # a proxy shows its target only through what is bound to it
        target = proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__
    except ReferenceError:
        return rebuild.dead_proxy, (callable(proxy),)
    return rebuild.weak_proxy, (target,)


def reduce_container(container: Any, session: Session) -> Reduction:
    bases = weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary
    base: Any = next(base for base in bases if isinstance(container, base))
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    machinery = vars(base())
    attributes = {name: value for name, value in vars(container).items() if name not in machinery}
    state = base, items, attributes
    return filled(instances.derived, (type(container), base, ()), rebuild.fill_weak, state)
