"""The shapes and columns of pandas' frames and series, read from a sketch."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from safepickle.diagnose.contents.arrays import Array, Dtype, array_of, dtype_of
from safepickle.diagnose.contents.sketch import (
    KEPT_ITEMS,
    argument,
    bytes_of,
    entry,
    is_made_by,
    item,
    items_of,
    maker_of,
    search,
    state_of,
)
from safepickle.loading.opcodes import Name

_MOST_PLACED = 10_000


class Frame(NamedTuple):
    """A DataFrame, or a Series, which has one axis."""

    shape: tuple[int, ...]
    labels: Any  # the index of its columns
    blocks: list[tuple[Any, Any]]  # the values of each, and the positions of its columns


def frame_of(value: Any) -> Frame | None:
    manager = entry(state_of(value), "_mgr") or entry(state_of(value), "_data")
    if not is_made_by(manager, "pandas", "BlockManager", "SingleBlockManager"):
        return None
    if stated := entry(item(manager.state, 3), "0.14.1"):  # a Series, or from before pandas 1.3
        axes, parts = entry(stated, "axes"), items_of(entry(stated, "blocks"))
        blocks = [(entry(part, "values"), entry(part, "mgr_locs")) for part in parts]
    else:
        axes, parts = argument(manager, 1), items_of(argument(manager, 0))
        blocks = [(argument(part, 0), argument(part, 1)) for part in parts]
    shape = tuple(search(axis, _length) for axis in items_of(axes)[:2])[::-1]
    return Frame(shape, item(axes, 0), blocks) if shape and None not in shape else None


def columns_of(frame: Frame, count: int) -> list[tuple[Any, Any]]:
    """The label and the block of a frame's first columns. An unread label gives its position."""
    count = min(count, frame.shape[-1])
    is_flat = entry(argument(frame.labels, 1), "levels") is None
    labels = (search(frame.labels, _labels) if is_flat else None) or []
    placed = ((at, values) for values, where in frame.blocks for at in _positions(where)[:count])
    blocks = {
        at: values for at, values in itertools.islice(placed, _MOST_PLACED) if type(at) is int
    }
    return [
        (labels[at] if at < len(labels) else Name(f"column {at}"), blocks.get(at))
        for at in range(count)
    ]


def dtype_name(block: Any) -> str:
    """The dtype of a block's values, or the class of the extension array that holds them."""
    if array := array_of(block):
        return array.dtype.name
    if is_made_by(dtype := item(state_of(block), 0), "numpy", "dtype"):  # of times with no zone
        return dtype_of(dtype).name
    cls = argument(block, 0) if maker_of(block).qualname.startswith("__pyx") else maker_of(block)
    return cls.qualname if type(cls) is Name and cls.qualname else "unknown dtype"


def _range(*bounds: Any) -> range | None:
    is_sound = all(type(bound) is int and abs(bound) < 1 << 62 for bound in bounds)
    return range(*bounds) if is_sound and bounds[2] else None


def _range_index(value: Any) -> range | None:
    return _range(*(entry(value, key) for key in ("start", "stop", "step")))


def _positions(placement: Any) -> Any:
    if array := array_of(placement):
        return array.values()
    start, stop, step = (argument(placement, index) for index in range(3))
    return _range(start, -1 if stop is None else stop, step) or []


def _length(value: Any) -> int | None:
    if (numbers := _range_index(value)) is not None:
        return len(numbers)
    if is_made_by(value, "pyarrow", "_restore_array"):
        length = item(argument(value, 0), 1)
        return length if type(length) is int and length >= 0 else None
    # A MultiIndex's levels have only its distinct labels, and a categorical's dtype likewise.
    codes = item(entry(value, "codes"), 0)
    array = array_of(codes or value)
    return array.shape[0] if array and array.shape else None


def _labels(value: Any) -> list[Any] | None:
    if (numbers := _range_index(value)) is not None:
        return list(numbers[:KEPT_ITEMS])
    if is_made_by(value, "pandas", "Categorical", "__pyx_unpickle_NDArrayBacked"):
        is_text = "String" in dtype_name(value)
        return None if is_text else []  # other arrays of this kind hold codes, not labels
    if is_made_by(value, "pyarrow", "_restore_array"):
        return _arrow_strings(argument(value, 0))
    array = array_of(value)
    return array.values() if array else None


def _arrow_strings(fields: Any) -> list[str]:
    """The first strings of an Arrow array, which is how pandas 3 holds labels."""
    if argument(item(fields, 0), 0) != "large_string" or item(fields, 3) != 0:
        return []
    offsets, text = (bytes_of(argument(item(item(fields, 4), at), 0)) for at in (1, 2))
    ends = Array("", (), Dtype("int64"), offsets).values()
    spans = itertools.takewhile(lambda span: span[1] <= len(text), itertools.pairwise(ends))
    return [text[start:end].decode("utf-8", "replace") for start, end in spans]
