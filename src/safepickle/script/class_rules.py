"""How a class that goes by value meets the loader's class, where a destination has its own rule.

Each function changes what the class's own reducer returned.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle

from safepickle.dumping.destination import Destination
from safepickle.rebuild import script
from safepickle.rebuild.definition import LOCKS, body_digest
from safepickle.reducers.calls import Call, Reduction, filled
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.origins import is_within
from safepickle.reducers.reachable import reachable
from safepickle.script.namespace import is_small_and_plain

_KEY = 4  # its place among the arguments of `bare_class`, and of the functions like it


def is_by_value(reduction: Reduction) -> bool:
    return type(reduction) is tuple and len(reduction) == 6 and len(reduction[1]) > _KEY


def adapted(
    reduction: Reduction, setter: Callable[..., None], *extra: object, key: object = None
) -> Reduction:
    """The same class, under another key perhaps, filled by `setter(cls, (fill, state, *extra))`."""
    make, arguments, state, _, _, fill = reduction
    arguments = (*arguments[:_KEY], key or arguments[_KEY], *arguments[_KEY + 1 :])
    return filled(make, arguments, setter, (fill, state, *extra))


def like_dill(cls: type, reduction: Reduction, name: str | None, parent: int | None) -> Reduction:
    """dill makes a new class at each load. The loader's own serves if that cannot be told from it.

    `name` finds the loader's own in its script. The process `parent` takes its own in any case.
    """
    if not is_by_value(reduction):
        return reduction
    key = Call(script.class_key, reduction[1][_KEY], name, body_digest(cls), parent)
    return adapted(reduction, script.fill_if_new, key=key)


class LikeCloudpickle(Destination):
    """Anywhere, but each load resets a class's data, and the loader's own classes stay apart."""

    key_of = staticmethod(cloudpickle._get_or_create_tracker_id)

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            if context.by_name(obj):
                return inner(obj, context)
            # A forked child knows its own classes by our keys, but not by cloudpickle's.
            key = self.key_of(obj)
            reduction = inner(obj, context)
            if not is_by_value(reduction):
                return reduction
            plain = _plain_data(obj)
            _drop_stamps(context.references.get(id(obj)), plain)
            return adapted(reduction, script.fill_and_reset, plain, key=key)

        return reduce

    def class_digest(self, cls: type) -> None:
        return None


class LikeVendoredCloudpickle(LikeCloudpickle):
    """A host's own copy of cloudpickle has the keys of classes, and a list of modules to send."""

    def __init__(self, peer: Any) -> None:
        self.key_of = peer._get_or_create_tracker_id
        self.peer = peer
        self.sends_modules = bool(peer._PICKLE_BY_VALUE_MODULES)

    def module_by_value(self, name: str) -> bool:
        return is_within(name, self.peer._PICKLE_BY_VALUE_MODULES)


def _plain_data(cls: type) -> dict[str, object]:
    body = {} if isinstance(cls, enum.EnumMeta) else vars(cls)
    own = {k: v for k, v in body.items() if not str(k)[:1] == "_" == str(k)[-1:]}
    return {name: value for name, value in own.items() if is_small_and_plain(value)}


def _drop_stamps(state: Any, plain: dict[str, object]) -> None:
    """Make each load set a copy's other data anew too. With a stamp, it stays as a task left it.

    What holds a lock does stay. cloudpickle cannot send it, and another thread may be using it.
    """
    if state is None:
        return
    attributes, stamps, _ = state
    for name in stamps.keys() - plain.keys():
        if not any(type(part) in LOCKS for part in reachable([attributes[name]])):
            del stamps[name]
