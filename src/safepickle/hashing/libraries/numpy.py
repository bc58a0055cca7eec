"""numpy: an array counts by its type, shape and values, whatever its strides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from safepickle.hashing.nodes import BLOCK, Node, contents, record
from safepickle.hashing.objects import describe_reduced, own_attributes
from safepickle.hashing.reader import Reader

_MAPPING = ("_mmap", "filename", "offset", "mode")
_MASKING = ("_mask", "_fill_value", "_sharedmask", "_isfield", "_basedict", "_optinfo")
_X87_BYTES = 10  # of a long double that has 63 bits of mantissa; the rest is padding


def describe_array(array: Any, graph: Reader) -> Node:
    if type(array).__reduce__ is np.ndarray.__reduce__:
        extra = own_attributes(array, _MAPPING if isinstance(array, np.memmap) else ())
    else:  # the subclass says which of its attributes are its state
        extra = {".<reduction>": describe_reduced(array, graph)}
    return _record(array, np.ndarray.view(array, np.ndarray), extra)


def describe_scalar(value: Any, graph: Reader) -> Node:
    extra = own_attributes(value)
    if isinstance(value, (str, bytes)):  # an array would drop trailing NULs
        extra[".<length>"] = len(value)
    node = _record(value, np.asarray(value), extra)
    node.has_identity = False
    return node


def describe_masked(array: Any, graph: Reader) -> Node:
    # A view of the same class would run a subclass's `__array_finalize__`.
    plain = np.ndarray.view(array, np.ma.MaskedArray)
    extra = {
        ".mask": values(np.ma.getmaskarray(array)),
        # Reading the fill value stores the default, which `masked` itself forbids.
        ".fill_value": None if array is np.ma.masked else plain.fill_value,
        **own_attributes(array, _MASKING),
    }
    return _record(array, np.ndarray.view(array, np.ndarray), extra)


def _record(obj: Any, plain: Any, extra: dict[str, Any]) -> Node:
    parts = {".__class__": type(obj), ".dtype": plain.dtype, ".shape": plain.shape}
    return record("array", {**parts, "": values(plain), **extra}, has_identity=True)


def values(array: Any) -> Node:
    """A node for the items of a plain array, row by row."""
    dtype = array.dtype
    if dtype.names is not None:  # field by field, which leaves out the padding
        return record("fields", {f"[{name!r}]": values(array[name]) for name in dtype.names})
    if dtype.hasobject:
        return Node("items", array.ravel().tolist())
    if not array.nbytes:
        return contents([])
    if dtype.char in "gG" and np.finfo(dtype).nmant == 63 and dtype.isnative:
        padded = array.ravel().view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)
        array = padded[:, :_X87_BYTES]
    return contents(_pieces(array))


def _pieces(array: Any) -> Iterator[Any]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8)
        return
    pending = bytearray()
    for part in _slabs(array):
        pending += np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        whole = len(pending) - len(pending) % BLOCK
        yield pending[:whole]
        del pending[:whole]
    yield pending


def _slabs(array: Any) -> Iterator[Any]:
    """Consecutive parts of about a block each, so that no copy is large."""
    row_size = array.nbytes // len(array)
    if row_size > BLOCK and array.ndim > 1:
        for row in array:
            yield from _slabs(row)
    else:
        rows = max(BLOCK // row_size, 1)
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
