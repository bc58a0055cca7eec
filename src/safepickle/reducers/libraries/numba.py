"""numba's typed containers, whose items live in native memory."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)


@builtin("numba.typed.typedlist.List")
def reduce_list(items: Any, context: Context) -> Reduction:
    if not items._typed:
        return type(items), ()
    return type(items).empty_list, (items._dtype,), None, iter(items)


@builtin("numba.typed.typeddict.Dict")
def reduce_dict(table: Any, context: Context) -> Reduction:
    if not table._typed:
        return type(table), ()
    kinds = table._dict_type.key_type, table._dict_type.value_type
    return type(table).empty, kinds, None, None, iter(table.items())
