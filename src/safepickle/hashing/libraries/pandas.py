"""pandas: a frame counts column by column, however its blocks are laid out."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from safepickle.dumping.culprits import key_text
from safepickle.hashing.libraries.numpy import values
from safepickle.hashing.nodes import Node, record
from safepickle.hashing.objects import describe_reduced, own_attributes
from safepickle.hashing.reader import Reader

_INTERNAL = (
    *("_mgr", "_flags", "_attrs", "_name", "_item_cache", "_is_copy", "_cacher", "_cache"),
    *("_typ", "_metadata"),  # loading a pickle copies these from the class
)
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def describe_frame(frame: Any, graph: Reader) -> Node:
    parts = {".columns": describe_index(frame.columns, graph)}
    plain = pd.DataFrame(frame, copy=False)  # a subclass would make the columns with its own code
    for position, (name, column) in enumerate(plain.items()):
        label = f"[{key_text(name)}]"
        label = f".iloc[:, {position}]" if label in parts else label
        parts[label] = describe_array(column.array, graph)
    return _labelled(frame, parts, graph)


def describe_series(series: Any, graph: Reader) -> Node:
    return _labelled(series, {".name": series.name, "": describe_array(series.array, graph)}, graph)


def _labelled(obj: Any, parts: dict[str, Any], graph: Reader) -> Node:
    common = {
        ".__class__": type(obj),
        ".index": describe_index(obj.index, graph),
        ".attrs": obj.attrs,
        ".flags": obj.flags.allows_duplicate_labels,
    }
    # An accessor such as `.str` may be kept on the instance once it has been used.
    own = own_attributes(obj, (*_INTERNAL, *obj._accessors, "plot"))
    return record(type(obj).__name__, {**common, **parts, **own}, has_identity=True)


def describe_index(index: Any, graph: Reader) -> Node:
    parts = {".__class__": type(index), ".names": tuple(index.names)}
    if isinstance(index, pd.MultiIndex):
        parts[".levels"] = Node("levels", [describe_index(level, graph) for level in index.levels])
        parts[".codes"] = Node("codes", [values(codes.astype(np.int64)) for codes in index.codes])
    elif isinstance(index, pd.RangeIndex):
        parts[""] = range(index.start, index.stop, index.step)
    else:
        parts.update(
            {"": describe_array(index.array, graph), ".freq": getattr(index, "freq", None)}
        )
    return record("Index", parts)


def describe_array(array: Any, graph: Reader) -> Node:
    parts: dict[str, Any]
    if isinstance(array, _MASKED):  # what lies under the mask is arbitrary
        filled = array.to_numpy(array.dtype.numpy_dtype, na_value=array.dtype.numpy_dtype.type(0))
        parts = {"": values(filled), ".isna()": values(array.isna())}
    elif isinstance(array, pd.arrays.ArrowExtensionArray):
        parts = {"": array.__arrow_array__()}
    elif isinstance(array, pd.Categorical):
        parts = {"": values(array.codes)}
    elif isinstance(array, pd.arrays.IntervalArray):
        parts = {f".{s}": describe_index(getattr(array, s), graph) for s in ("left", "right")}
    elif hasattr(array, "_ndarray"):
        parts = {"": values(array._ndarray)}
    else:
        return describe_reduced(array, graph, without=("_cache", "_readonly"))
    dtype = array.dtype.numpy_dtype if type(array) is pd.arrays.NumpyExtensionArray else array.dtype
    return record("column", {".__class__": type(array), ".dtype": dtype, **parts})
