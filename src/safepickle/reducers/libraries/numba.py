"""numba's typed containers, whose items live in native memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safepickle.rebuild.instances import made_by
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import with_changes

builtin = Family(Holds.VIEW)


@builtin("numba.typed.typedlist.List")
def reduce_list(items: Any, context: Context) -> Reduction:
    state = with_changes(items, without=("_list_type", "_opaque")) or None
    if not items._typed:
        return _empty(items, "List"), (), state
    return _empty(items, "List", lsttype=items._list_type), (), state, iter(items)


@builtin("numba.typed.typeddict.Dict")
def reduce_dict(table: Any, context: Context) -> Reduction:
    state = with_changes(table, without=("_dict_type", "_opaque")) or None
    if not table._typed:
        return _empty(table, "Dict"), (), state
    return _empty(table, "Dict", dcttype=table._dict_type), (), state, None, iter(table.items())


def _empty(container: Any, name: str, **kind: Any) -> Callable[[], Any]:
    """What makes an empty container, without the constructor of a subclass."""
    cls, base = type(container), getattr(sys.modules["numba.typed"], name)
    if cls is base:
        return functools.partial(cls, **kind)
    return functools.partial(made_by, cls, base, (), kind, True)
