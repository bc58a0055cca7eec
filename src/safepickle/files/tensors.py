"""Writing a tensor's memory without the copy that torch's own pickle makes of it."""

from __future__ import annotations

import ctypes
import pickle
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from safepickle.rebuild import libraries
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context

# Smaller ones stay torch's own, which can be resized, as the buffers of some layers must be.
LARGE = 1 << 16


def for_large_storages(
    cls: type, inner: BuiltinReducer | None, reducer: BuiltinReducer
) -> BuiltinReducer | None:
    """Wrap `inner`, so that `reducer` takes the large storages that it would leave to torch."""
    if cls is not getattr(sys.modules.get("torch"), "TypedStorage", None):
        return inner

    def reduce(storage: Any, context: Context) -> Reduction:
        reduction = NotImplemented if inner is None else inner(storage, context)
        memory = storage._untyped_storage
        if reduction is NotImplemented and memory.device.type == "cpu" and memory.nbytes() >= LARGE:
            # A second pass must get the very objects that the first one got.
            return context.shared(
                ("large storage", memory._cdata), storage, lambda: reducer(storage, context)
            )
        return reduction

    return reduce


def reduce_to_buffer(storage: Any, context: Context) -> Reduction:
    """Reduce a storage to a buffer on its own memory, for an archive.

    `Tensor.numpy` would leave the user's tensor unable to resize.
    """
    memory = storage._untyped_storage
    exporter: Any = (ctypes.c_ubyte * memory.nbytes()).from_address(memory.data_ptr())
    exporter.tensor_memory = memory
    dtype = str(storage.dtype).removeprefix("torch.")
    return libraries.tensor_storage, (pickle.PickleBuffer(exporter), dtype)


def is_tensor_memory(buffer: pickle.PickleBuffer) -> bool:
    return hasattr(memoryview(buffer).obj, "tensor_memory")


class StreamedStorages:
    """For a plain pickle: exactly the bytes of torch's own, streamed when the file is written.

    The pickler is given zeros of the right length, which take no memory until they are touched.
    It passes so large a string on as a chunk of its own, and `write` puts the storage in its place.
    """

    def __init__(self) -> None:
        self.by_placeholder: dict[int, tuple[bytes, Any]] = {}

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        return for_large_storages(cls, inner, self._reduce)

    def _reduce(self, storage: Any, context: Context) -> Reduction:
        sizes: list[int] = []
        _write_storage(storage, lambda data: sizes.append(len(data)))
        placeholder = bytes(sum(sizes))
        self.by_placeholder[id(placeholder)] = placeholder, storage
        return sys.modules["torch"].storage._load_from_bytes, (placeholder,)

    def can_replace_all(self, chunks: list[Any]) -> bool:
        return not self.by_placeholder or self.by_placeholder.keys() <= set(map(id, chunks))

    def write(self, file: Any, chunk: Any) -> None:
        if id(chunk) in self.by_placeholder:
            _write_storage(self.by_placeholder[id(chunk)][1], file.write)
        else:
            file.write(chunk)


def _write_storage(storage: Any, write: Callable[[Any], object]) -> None:
    def write_and_count(data: Any) -> int:
        write(data)
        return len(data)

    file = SimpleNamespace(write=write_and_count, flush=lambda: None)
    sys.modules["torch"].save(storage, file, _use_new_zipfile_serialization=False)
