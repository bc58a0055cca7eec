"""Weak references and containers. A target lives at the loader only if the payload holds it too."""

from __future__ import annotations

import gc
import operator
import weakref
from types import FunctionType
from typing import TYPE_CHECKING, Any

from safepickle.rebuild import instances
from safepickle.rebuild import standard as rebuild
from safepickle.rebuild.bytecode import facts_of
from safepickle.reducers.calls import Reduction, filled
from safepickle.reducers.hash_cycles import OPAQUE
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
    if session.root is None:
        session.wants_root = True
    elif id(target) not in session.shared(
        ("held", id(session.root)), session.root, lambda: _held(session)
    ):
        return operator.getitem, ((target,), 0)  # as in pickle; a proxy would arrive dead
    return rebuild.weak_proxy, (target,)


def _held(session: Session) -> set[int]:
    """The addresses of all that the dumped object refers to strongly, as far as it travels."""
    held: set[int] = set()
    waiting = list(session.root or ())
    while waiting:
        obj = waiting.pop()
        if id(obj) in held:
            continue
        held.add(id(obj))
        if type(obj) is FunctionType and not session.by_name(obj):
            used = map(obj.__globals__.get, facts_of(obj.__code__).global_names)
            waiting += [*used, obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        elif issubclass(type(obj), type) and not session.by_name(obj):
            waiting += vars(obj).values()
        elif not issubclass(type(obj), OPAQUE):
            waiting += gc.get_referents(obj)
    return held


def reduce_container(container: Any, session: Session) -> Reduction:
    bases = weakref.WeakSet, weakref.WeakValueDictionary, weakref.WeakKeyDictionary
    base: Any = next(base for base in bases if isinstance(container, base))
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    machinery = vars(base())
    attributes = {name: value for name, value in vars(container).items() if name not in machinery}
    state = base, items, attributes
    return filled(instances.derived, (type(container), base, ()), rebuild.fill_weak, state)
