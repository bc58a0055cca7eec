"""Writing an archive: a zip of a manifest, a pickle and each of its large buffers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import pickle
import pickletools
import struct
import sys
import zipfile
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import IO, Any

from safepickle.dumping.buffers import KeptBuffers
from safepickle.files import compression, replacing, streams, tensors, versions
from safepickle.files.archive import layout
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import BuiltinReducer, Context

LARGE_BUFFER = 1 << 14  # a smaller one costs less inside the pickle than as a member
_PIECE = 1 << 20  # summed, then written while it is still in the processor's cache
_SYNCED_MEANWHILE = 1 << 25  # a smaller file is written before a thread could help
_PADDING_FIELD = 0xD935  # the extra field with which Android's zipalign pads
_ZIP64_FIELD_SIZE = 20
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
        streams.opened(file, "wb", storage_options) as target,
        _syncing(target) if target is not file and is_large else contextlib.nullcontext(),
    ):
        sink = _Sink(target, key)
        library = _zip_library(codec)
        archive = library.ZipFile(sink, "w", codec.zip_method if codec else 0, compresslevel=level)
        try:
            archive.writestr(library.ZipInfo(layout.MANIFEST), text)
            for (name, pieces), size in zip(members.items(), sizes, strict=True):
                is_huge = size > 1 << 30
                entry = name if codec else _aligned(name, sink.tell(), is_huge)
                with archive.open(entry, "w", force_zip64=is_huge) as member:
                    for piece in _in_pieces(pieces):
                        member.write(piece)
                        advance(len(piece))
                archive.getinfo(name).extra = b""  # the directory needs no padding
        except BaseException:
            sink.hold_back()  # with no directory, what was written cannot pass for an archive
            archive.close()
            raise
        sink.finish(archive)


def _syncing(file: IO[bytes]) -> contextlib.AbstractContextManager[None]:
    """Sync a file that we opened while it is written, unless it is a pipe or a device."""
    if type(file.name) is str and os.path.isfile(file.name):
        return replacing.syncing_meanwhile(file.fileno())
    return contextlib.nullcontext()


def _zip_library(codec: compression.Codec | None) -> Any:
    needs_backport = codec is compression.ZSTD and sys.version_info < (3, 14)
    return importlib.import_module("backports.zstd.zipfile") if needs_backport else zipfile


def _aligned(name: str, offset: int, is_huge: bool) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    header = layout.HEADER_SIZE + len(name) + 6 + (_ZIP64_FIELD_SIZE if is_huge else 0)
    padding = -(offset + header) % layout.ALIGNMENT
    entry.extra = struct.pack(f"<3H{padding}x", _PADDING_FIELD, 2 + padding, layout.ALIGNMENT)
    return entry


def _in_pieces(views: Sequence[memoryview]) -> Iterable[bytes]:
    """Copy the views piece by piece.

    The sum of a copy matches what is written, even if another thread changes the array.
    """
    return (bytes(view[at : at + _PIECE]) for view in views for at in range(0, len(view), _PIECE))


class _Sink:
    """What zipfile writes to. It cannot seek, so each byte is final, and is signed as it passes."""

    def __init__(self, file: IO[bytes], key: layout.Key | None) -> None:
        self._file = file
        self._hmac = None if key is None else layout.new_hmac(key)
        self._size = 0
        self._held: bytearray | None = None

    def write(self, data: Any) -> int:
        if self._held is not None:
            self._held += data
        else:
            if self._hmac:
                self._hmac.update(data)
            streams.write_all(self._file, memoryview(data))
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Do nothing: the file's owner flushes it."""

    def hold_back(self) -> bytearray:
        self._held = bytearray()
        return self._held

    def finish(self, archive: zipfile.ZipFile) -> None:
        """Write the directory. The signature is the zip's comment, which is its last bytes."""
        tail = self.hold_back()
        archive.comment = bytes(layout.SIGNATURE_SIZE if self._hmac else 0)
        archive.close()
        if self._hmac:
            self._hmac.update(tail[: -layout.SIGNATURE_SIZE])
            tail[-layout.SIGNATURE_SIZE :] = layout.signature(self._hmac)
        streams.write_all(self._file, memoryview(tail))
