"""cloudpickle's load, which harms a class that comes back to the process that has it."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.introspect.comparing import exact_outline
from safepickle.rebuild import script

_menders: dict[Any, tuple[list[Changes], Changes]] = {}
# The classes that this process has by a fork or a load. A payload's methods are wanted on these.
_not_at_home: weakref.WeakSet[type] = weakref.WeakSet()


def mend_loads(peer: Any, changes: Changes) -> None:
    """Keep a cloudpickle's load from harming a class that comes home, while any host needs that."""
    if peer not in _menders:
        own = Changes()
        own.redirect(peer._make_skeleton_class, functools.partial(_known_or_new, peer))
        # cloudpickle 2, which joblib 1.3 embeds, has this in a module of its own.
        fast = peer if hasattr(peer, "_class_setstate") else sys.modules[f"{peer.__name__}_fast"]
        own.redirect(fast._class_setstate, _set_class_state)
        _menders[peer] = [], own
    users, own = _menders[peer]

    def leave() -> None:
        users.remove(changes)
        if not users:
            _menders.pop(peer)[1].undo()

    users.append(changes)
    changes.on_undo(leave)


def _known_or_new(peer: Any, stock: Callable[..., type], *arguments: Any) -> Any:
    """cloudpickle makes a class to throw it away, and `__init_subclass__` registers that one."""
    known = peer._DYNAMIC_CLASS_TRACKER_BY_ID.get(arguments[4])
    if known is None:
        _not_at_home.add(known := stock(*arguments))
    return known


def _set_class_state(stock: Callable[..., type], cls: type, state: Any) -> type:
    """cloudpickle would replace the methods by copies, which keep the globals of the dump."""
    attributes, slots = state
    own = vars(cls)
    attributes = {k: v for k, v in attributes.items() if not _are_for_threads(own.get(k), v)}
    if cls not in _not_at_home:
        attributes = {k: v for k, v in attributes.items() if not _is_copy_of(own.get(k), v)}
    return stock(cls, (attributes, slots))


def _are_for_threads(*values: object) -> bool:
    """A class's lock or queue may be in use here. Unpatched, no payload could replace it."""
    return all(type(v).__module__ in ("_thread", "threading", "_queue", "queue") for v in values)


def _is_copy_of(own: object, arrived: object) -> bool:
    """Whether what arrived is the class's own text, or its method cut off from its globals."""
    if type(own) is str and type(arrived) is str:
        return own == arrived  # a new string would change the next dump, and so dask's token
    originals, copies = map(_functions_in, (own, arrived))
    codes = [[exact_outline(func.__code__) for func in group] for group in (originals, copies)]
    return codes[0] == codes[1] and any(map(_is_live, originals)) and not all(map(_is_live, copies))


def _functions_in(member: Any) -> list[FunctionType]:
    if isinstance(member, type):
        return []
    is_wrapper = type(member) in (functools.cached_property, functools.partialmethod)
    return script.functions_of(member.func if is_wrapper else member)


def _is_live(func: FunctionType) -> bool:
    module = sys.modules.get(func.__globals__.get("__name__"))  # type: ignore[arg-type]
    return (
        func.__globals__ is getattr(module, "__dict__", None)
        or func.__globals__ is script.namespace()
    )


def _in_forked_child() -> None:
    """Here the payload's globals are newer than the inherited ones, so its methods are wanted."""
    for peer in _menders:
        _not_at_home.update(list(peer._DYNAMIC_CLASS_TRACKER_BY_ID.values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
