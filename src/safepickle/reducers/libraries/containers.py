"""Compiled containers that pickle refuses, and whose whole state can be read."""

from __future__ import annotations

import operator
import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect.collector import parts_of
from safepickle.rebuild import instances
from safepickle.rebuild import libraries as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of

builtin = Family(Holds.VALUE)


@builtin("sqlite3.Row")
def reduce_row(row: Any, context: Context) -> Reduction:
    """A row takes its names from a cursor, which the rows of one query share."""
    base = sys.modules["sqlite3"].Row
    names = tuple(base.keys(row))
    cursor = context.shared(("columns", names), None, lambda: Call(rebuild.named_cursor, names))
    arguments = type(row), cursor, tuple(base.__iter__(row))
    return two_phase(instances.blank, arguments, instances.fill, attributes_of(row))


@builtin("frozenlist._frozenlist.FrozenList")
def reduce_frozen_list(items: Any, context: Context) -> Reduction:
    base = sys.modules["frozenlist._frozenlist"].FrozenList
    state = base, list(base.__iter__(items)), base.frozen.__get__(items), attributes_of(items)
    return two_phase(instances.derived, (type(items), base, ()), rebuild.fill_frozen_list, state)


@builtin("rpds.Queue", subclasses=False)
def reduce_persistent_queue(queue: Any, context: Context) -> Reduction:
    return type(queue), (list(queue),)


@builtin(
    "multidict._multidict.MultiDictProxy", "multidict._multidict.CIMultiDictProxy", subclasses=False
)
def reduce_multidict_proxy(proxy: Any, context: Context) -> Reduction:
    return type(proxy), (_viewed(proxy),)


@builtin(*(f"multidict._multidict._{part}View" for part in ("Keys", "Values", "Items")))
def reduce_multidict_view(view: Any, context: Context) -> Reduction:
    method = type(view).__name__.removeprefix("_").removesuffix("View").lower()
    return operator.methodcaller(method), (_viewed(view),)


def _viewed(view: object) -> object:
    """The multidict that a view follows."""
    parts = parts_of(view)
    if len(parts) != 1 or not isinstance(parts[0], sys.modules["multidict"].MultiDict):
        raise UnpicklableError("this version of multidict hides what it shows; send a copy of that")
    return parts[0]
