"""Arrays and tensors on memory that other processes write to: a copy would lose the writes."""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any

from safepickle.reducers.calls import Reduction


def shared_owner(array: Any) -> Any:
    """The memmap or shared memory behind a writable array, or None if its memory is private."""
    numpy = sys.modules["numpy"]
    owner = array if array.flags.writeable and array.size else None
    while isinstance(owner, (numpy.ndarray, memoryview)):
        if isinstance(owner, numpy.memmap) and type(owner.base) is mmap.mmap:
            return None if owner.mode == "c" else owner
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    is_shared = type(owner) is mmap.mmap or hasattr(owner, "_wrapper")  # the mark of a RawArray
    return owner if is_shared else None


def is_for_ctypes(reducer: object) -> bool:
    """Whether a ForkingPickler's reducer is that of a `RawValue` or `RawArray`."""
    return str(getattr(reducer, "__module__", "")).endswith(".sharedctypes")


def is_private(obj: Any, reducer: object) -> bool:
    """Given what is not shared, torch's reducers would share it, and that for ctypes refuse it."""
    if is_for_ctypes(reducer):
        return not hasattr(obj, "_wrapper")
    module = str(getattr(reducer, "__module__", ""))
    if not module.startswith("torch.") or not hasattr(obj, "is_shared"):
        return False
    if hasattr(obj, "layout") and str(obj.layout) != "torch.strided":
        return True
    memory = getattr(obj, "_untyped_storage", obj)
    return memory.device.type != "cpu" or not memory.is_shared()


def reduce_mapped(array: Any, owner: Any) -> Reduction:
    """Reduce an array to the same view of its file. None if no name leads to that."""
    numpy = sys.modules["numpy"]
    path = getattr(owner, "filename", None)
    if path is None or not os.path.exists(path) or type(array) not in (numpy.ndarray, numpy.memmap):
        return None
    start = array.ctypes.data - owner.ctypes.data
    layout = array.shape, array.dtype, start, array.strides
    return _map_again, (type(array), os.fspath(path), owner.offset, owner.nbytes, layout)


def _map_again(cls: Any, path: str, offset: int, size: int, layout: tuple[Any, ...]) -> object:
    import numpy as np

    shape, dtype, start, strides = layout
    whole = np.memmap(path, np.uint8, "r+", offset, size)
    array = np.ndarray.__new__(cls, shape, dtype, whole, start, strides)
    if cls is np.memmap:
        vars(array).update(vars(whole))  # `flush` needs them
    return array
