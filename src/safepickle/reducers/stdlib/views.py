"""Views, which go on following what they show."""

from __future__ import annotations

import array
import collections
from types import MappingProxyType
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect import collector
from safepickle.rebuild import standard as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VALUE)


@builtin(MappingProxyType)
def reduce_mapping_proxy(proxy: MappingProxyType[Any, Any], context: Context) -> Reduction:
    (mapping,) = collector.referents(proxy)
    return MappingProxyType, (mapping,)


@builtin("builtins.dict_keys", "builtins.dict_values", "builtins.dict_items")
def reduce_dict_view(view: Any, context: Context) -> Reduction:
    (mapping,) = collector.referents(view)
    kind, _, part = type(view).__name__.partition("_")
    # The half of the dict that the view does not show may have no copy.
    if part != "items" and not context.mark_optional(mapping):
        pairs = ((key, None) for key in view) if part == "keys" else enumerate(view)
        mapping = collections.OrderedDict(pairs) if kind == "odict" else dict(pairs)
    return rebuild.dict_view, (mapping, part, kind == "odict")


@builtin(memoryview)
def reduce_memoryview(view: memoryview, context: Context) -> Reduction:
    source: Any = view.obj
    layout = view.format, view.shape, view.readonly
    whole = memoryview(source) if source is not None else None
    if whole is not None and type(source) in (bytearray, array.array) and view.c_contiguous:
        start = _offset(view, whole)
        if start is not None:  # writes to either must show in the other
            return rebuild.memory_view, (source, (start, start + view.nbytes), *layout)
    if len(view.format.lstrip("@")) == 1 and view.format not in "ewOgu":
        data = view.tobytes()
        copy = data if view.readonly else bytearray(data)
        return rebuild.memory_view, (copy, (0, len(data)), *layout)
    if whole is not None and (whole.shape, whole.strides) == (view.shape, view.strides):
        return rebuild.memory_view, (source, None, *layout)
    raise UnpicklableError(f"a slice of format {view.format!r} cannot be rebuilt; send its .obj")


def _offset(view: memoryview, whole: memoryview) -> int | None:
    if view.nbytes == whole.nbytes:
        return 0
    if view.readonly or not view.nbytes:
        return None
    import ctypes

    inner, outer = (ctypes.addressof(ctypes.c_char.from_buffer(v)) for v in (view, whole))
    return inner - outer
