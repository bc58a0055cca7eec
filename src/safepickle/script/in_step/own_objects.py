"""Giving the parent's state to an object that a worker's import has made, in place.

A library or a thread may hold that object, and would not see a copy that took its name.
"""

from __future__ import annotations

import threading
from typing import Any

from safepickle.introspect import collector
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild.instances import native_base, slots_of
from safepickle.script.in_step.looks import Looker
from safepickle.script.in_step.worker_slots import Address


def merged(
    copies: dict[Address, object], own: dict[Address, object], looker: Looker
) -> dict[Address, object]:
    """An edition's values, each merged into the worker's own object unless another holds it."""
    distinct = list({id(copy): copy for copy in copies.values()}.values())
    inner = looker.survey(collector.referents(*distinct)).parts
    replaced: dict[int, object] = {}
    for address, copy in copies.items():
        is_free = id(copy) not in inner and id(copy) not in replaced
        if is_free and _take_state(own[address], copy, looker):
            replaced[id(copy)] = own[address]
    return {address: replaced.get(id(copy), copy) for address, copy in copies.items()}


def _take_state(own: Any, copy: Any, looker: Looker) -> bool:
    cls = type(copy)
    if type(own) is not cls or own is copy:
        return False
    if cls in (dict, list, set):
        own.clear()
        own.extend(copy) if cls is list else own.update(copy)
        return True
    if not looker.owners.is_users(cls) or native_base(cls) is not object or slots_of(cls):
        return False
    state, in_use = vars(own), _held_by_threads(own, looker)
    has_hooks = bool(hooks_of(cls))  # which may leave out what the import has made
    for name in [] if has_hooks else state.keys() - vars(copy).keys():
        del state[name]
    for name, value in vars(copy).items():
        is_left_out = has_hooks and value is None and name in state
        if not is_left_out and id(state.get(name)) not in in_use:
            state[name] = value
    return True


def _held_by_threads(own: object, looker: Looker) -> set[int]:
    """The ids of the object's parts, if a thread works on it. It may be waiting on one of them."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    parts = looker.survey(others).parts
    if id(own) not in parts:
        return set()
    return {at for at, part in parts.items() if type(part) not in (dict, list, set)}
