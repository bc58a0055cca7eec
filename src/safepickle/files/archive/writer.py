"""Writing an archive: a zip of a manifest, a pickle and each of its large buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import pickle
import pickletools
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import IO, Any

from safepickle.dumping.buffers import KeptBuffers
from safepickle.files import compression, replacing, streams, tensors, versions
from safepickle.files.archive import layout, zipping
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import BuiltinReducer, Context

LARGE_BUFFER = 1 << 14  # a smaller one costs less inside the pickle than as a member
_SYNCED_MEANWHILE = 1 << 25  # a smaller file is written before a thread could help
_BYTES_FOR_EACH_PARSED = 300  # about as many are written while Python parses one byte of a pickle


@dataclasses.dataclass
class Contents:
    """What goes into an archive. For a dump context of your own, start with an empty one:

    contents = Contents()
    context = DumpContext(wrappers=[contents.wrap])
    contents.chunks += driver.dump_chunks(obj, context, contents.buffer_callback)
    """

    chunks: list[Any] = dataclasses.field(default_factory=list)
    """The pieces of one pickle, or of several in a row."""
    buffers: list[pickle.PickleBuffer] = dataclasses.field(default_factory=list)
    modules: set[str] = dataclasses.field(default_factory=set)
    """The modules that the pickle names, whose versions the manifest records."""

    @property
    def buffer_callback(self) -> KeptBuffers:
        return KeptBuffers(self.buffers, LARGE_BUFFER)

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        """A context's wrapper, which notes the modules and makes buffers of large tensors."""
        if not issubclass(cls, (type, FunctionType, BuiltinFunctionType, ModuleType)):
            self._note(cls.__module__)
            if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
                return functools.partial(_reduce_array, inner)
            return tensors.for_large_storages(cls, inner, _reduce_storage)

        def reduce(obj: Any, context: Context) -> Reduction:
            is_module = isinstance(obj, ModuleType)
            self._note(vars(obj).get("__name__") if is_module else getattr(obj, "__module__", None))
            return NotImplemented if inner is None else inner(obj, context)

        return reduce

    def forget_unused(self) -> None:
        """Take out of the one pickle's memo what it never reads again, if that costs little.

        The memo would keep each buffer until the load's end, beside the copy that an object such
        as a fitted tree makes of it.
        """
        pickled = sum(len(streams.bytes_of(chunk)) for chunk in self.chunks)
        if pickled * _BYTES_FOR_EACH_PARSED < sum(len(buffer.raw()) for buffer in self.buffers):
            self.chunks = [pickletools.optimize(b"".join(map(streams.bytes_of, self.chunks)))]

    def _note(self, module: object) -> None:
        if type(module) is str:
            self.modules.add(module)


def _reduce_array(inner: BuiltinReducer | None, array: Any, context: Context) -> Reduction:
    """Reduce a large array of dates, or one with gaps, to a buffer of its own.

    numpy would keep it inside the pickle, where it cannot be mapped.
    """
    reduction = NotImplemented if inner is None else inner(array, context)
    dtype, flags = array.dtype, array.flags
    if reduction is not NotImplemented or context.protocol < 5 or array.nbytes < LARGE_BUFFER:
        return reduction
    if not (dtype.kind in "mM" or (dtype.kind in "biufcSU" and not flags.forc)):
        return LEFT_TO_PICKLE
    order = "F" if flags.fnc else "C"
    from_buffer = sys.modules["numpy"].zeros(1).__reduce_ex__(5)[0]
    data = pickle.PickleBuffer(array.ravel(order).view("u1"))
    return from_buffer, (data, dtype, array.shape, order)


def _reduce_storage(storage: Any, context: Context) -> Reduction:
    return tensors.reduce_to_buffer(storage, context) if context.protocol >= 5 else NotImplemented


def write_archive(
    contents: Contents,
    file: streams.File,
    *,
    compress: compression.Compress = False,
    key: layout.Key | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    extra: layout.Manifest | None = None,
    permissions: int = 0o666,
) -> None:
    """Write `contents` as an archive. `extra` has more manifest fields, in JSON's types."""
    codec, level = compression.chosen(compress)
    members = {layout.PICKLE: list(map(streams.bytes_of, contents.chunks))}
    members |= {layout.buffer_name(i): [b.raw()] for i, b in enumerate(contents.buffers)}
    sizes = [sum(map(len, pieces)) for pieces in members.values()]
    manifest = {
        "format": layout.FORMAT,
        "version": layout.VERSION,
        **versions.describe(contents.modules),
        **(extra or {}),
        "pickle": sizes[0],
        "buffers": sizes[1:],
        "tensors": [i for i, b in enumerate(contents.buffers) if tensors.is_tensor_memory(b)],
    }
    is_large = sum(sizes) >= _SYNCED_MEANWHILE
    text = json.dumps(manifest, indent=1) + "\n"
    with (
        streams.progress_bar(progress, "save", sum(sizes)) as advance,
        streams.opened(file, "wb", storage_options, permissions) as target,
        _syncing(target) if target is not file and is_large else contextlib.nullcontext(),
        zipping.Zip(target, key, codec, level, is_ours=target is not file) as archive,
    ):
        archive.add_manifest(text.encode())
        for name, views in members.items():
            archive.add(name, views, advance)


def _syncing(file: IO[bytes]) -> contextlib.AbstractContextManager[None]:
    """Sync a file that we opened while it is written, unless it is a pipe or a device."""
    if type(file.name) is str and os.path.isfile(file.name):
        return replacing.syncing_meanwhile(file.fileno())
    return contextlib.nullcontext()
