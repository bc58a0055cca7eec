"""Opening an archive. Everything is checked before anything of the payload is handed out."""

from __future__ import annotations

import contextlib
import hmac
import io
import json
import mmap
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from safepickle.errors import LoadError, printable, reraise_if_signalled, warn_of_load
from safepickle.files import streams
from safepickle.files.archive import layout, members
from safepickle.loading.other_formats import TORCH, OtherFormatError, torch_pickle_among

_LARGEST_MANIFEST = 1 << 27
_STREAMED_PICKLE = 1 << 22  # a larger one is summed, then read again, so that it is not held twice
_FIELDS = {"python": str, "distributions": dict, "pickle": int, "buffers": list, "tensors": list}
_END_MAGIC, _END_SIZE = b"PK\x05\x06", 22  # the last record of a zip, up to its comment


class Archive(NamedTuple):
    """An archive whose sums, and signature if a key was given, are right."""

    manifest: layout.Manifest
    pickle: IO[bytes]
    """At the start of the pickle, which has `manifest["pickle"]` bytes. Other bytes may follow."""
    buffers: list[memoryview]
    """For the unpickler's `buffers`. They outlive the block, which `pickle` does not."""
    is_signed: bool


@contextlib.contextmanager
def open_archive(
    file: streams.File,
    *,
    key: layout.Key | None = None,
    mmap_mode: str | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    keep_buffers: bool = True,
    skip_buffers: bool = False,
) -> Iterator[Archive]:
    """The archive that fills the rest of a file. Load it inside `versions.compared(manifest)`.

    With `skip_buffers` only the pickle is read, so the buffers' sums are not checked.
    """
    check_mmap_mode(mmap_mode)
    with contextlib.ExitStack() as stack:
        outer = stack.enter_context(streams.opened(file, "rb", storage_options))
        if not (streams.can_seek(outer) and hasattr(outer, "readinto")):
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(outer, spool)
            spool.seek(0)
            outer = spool
        reader = _Reader(outer, key)
        total = reader.manifest["pickle"] + sum(reader.manifest["buffers"])
        with streams.progress_bar(progress, "load", total) as advance:
            archive = reader.read(mmap_mode, keep_buffers, skip_buffers, advance)
        yield archive
        outer.seek(0, os.SEEK_END)


def check_mmap_mode(mode: str | None) -> None:
    if mode not in (None, "r", "c"):
        raise ValueError(f"mmap_mode must be 'r', 'c' or None, not {mode!r}")


class _Reader:
    """An archive's directory and manifest, and the choice of how each member is read."""

    def __init__(self, file: IO[bytes], key: layout.Key | None) -> None:
        self._outer = self._file = file
        self._start = start = file.tell()
        self._signed_copy: memoryview | None = None
        if key is not None:
            self._signed_copy = _authenticated(file, key)
            self._file, start = io.BufferedReader(streams.MemoryFile(self._signed_copy)), 0
        self._entries, self._directory_start, comment = directory(self._file)
        self._is_signed = comment.startswith(layout.SIGNATURE_LABEL)
        self.manifest = self._read_manifest()
        if min(entry.header_offset for entry in self._entries.values()) != start:
            raise layout.damaged("other data comes before it. A file can hold only one archive")
        self._file.seek(-_END_SIZE - len(comment), os.SEEK_END)
        if self._file.read(len(_END_MAGIC)) != _END_MAGIC:  # zipfile passes over what follows
            raise layout.damaged("other data comes after it. An archive must end its file")

    def _read_manifest(self) -> layout.Manifest:
        entry = self._entries.get(layout.MANIFEST)
        if entry is None:
            raise self._foreign()
        if entry.file_size > _LARGEST_MANIFEST:
            raise layout.damaged(f"its manifest declares {entry.file_size:,} bytes")
        (text,) = members.Members(self._file, lambda count: None).read([entry])
        try:
            manifest = json.loads(bytes(text))
        except (ValueError, RecursionError) as error:
            raise layout.damaged(f"its manifest is not JSON: {error}") from None
        if type(manifest) is not dict or manifest.get("format") != layout.FORMAT:
            raise self._foreign()
        _check_manifest(manifest)
        return manifest

    def _foreign(self) -> LoadError:
        names = list(self._entries)
        if torch_pickle_among(names):
            return OtherFormatError(TORCH)
        if names and all(name.endswith(".npy") for name in names):
            return OtherFormatError("this file was written by numpy.savez: read it with numpy.load")
        return LoadError(
            "this zip was not written by safepickle.save, or its manifest is damaged. It holds "
            f"{len(names):,} files ({printable(', '.join(names[:5]))}): load a pickle among them "
            "with safepickle.load(zipfile.ZipFile(path).open(name))"
        )

    def _entry(self, name: str, size: int) -> zipfile.ZipInfo:
        entry = self._entries.get(name)
        if entry is None:
            raise layout.damaged(f"it lacks {name}")
        if entry.file_size != size:
            raise layout.damaged(f"{name} has {entry.file_size:,} bytes, and should have {size:,}")
        return entry

    def read(
        self, mmap_mode: str | None, keep: bool, skip: bool, advance: streams.Advance
    ) -> Archive:
        source = members.Members(self._file, advance)
        sizes = enumerate(self.manifest["buffers"])
        entries = [self._entry(layout.buffer_name(index), size) for index, size in sizes]
        pickle_entry = self._entry(layout.PICKLE, self.manifest["pickle"])
        ready = self._mapped(entries, source, mmap_mode) if mmap_mode and entries else {}
        if self._signed_copy is not None:
            for index, entry in enumerate(entries):
                if index not in ready and entry.compress_type == zipfile.ZIP_STORED:
                    ready[index] = self._signed_copy[source.offset_of(entry) :][: entry.file_size]
        advance(sum(map(len, ready.values())))
        unread = [] if skip else [index for index in range(len(entries)) if index not in ready]
        ready.update(zip(unread, source.read([entries[i] for i in unread], keep), strict=False))
        buffers = [ready[index] for index in sorted(ready)]
        return Archive(self.manifest, self._pickle(pickle_entry, source), buffers, self._is_signed)

    def _pickle(self, entry: zipfile.ZipInfo, source: members.Members) -> IO[bytes]:
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size < _STREAMED_PICKLE:
            return io.BufferedReader(streams.MemoryFile(*source.read([entry])))
        source.read([entry], keep=False)
        self._file.seek(source.offset_of(entry))
        return self._file

    def _mapped(
        self, entries: list[zipfile.ZipInfo], source: members.Members, mode: str
    ) -> dict[int, memoryview]:
        """Map the buffers that can be mapped, by index. The caller reads and checks the rest."""
        found = {}
        if isinstance(getattr(self._outer, "raw", self._outer), io.FileIO):
            maps: dict[int, memoryview] = {}
            tensors = set(self.manifest["tensors"])
            shift = 0 if self._signed_copy is None else self._start
            starts = sorted(entry.header_offset for entry in self._entries.values())
            ends = dict(zip(starts, [*starts[1:], self._directory_start], strict=True))
            for index, entry in enumerate(entries):
                # torch has no read-only tensors, so a write to read-only pages would crash.
                access = mmap.ACCESS_COPY if mode == "c" or index in tensors else mmap.ACCESS_READ
                if access not in maps:
                    maps[access] = memoryview(mmap.mmap(self._outer.fileno(), 0, access=access))
                offset = source.offset_of(entry) + shift
                if _is_mappable(entry, maps[access], offset, ends[entry.header_offset] + shift):
                    found[index] = maps[access][offset : offset + entry.file_size]
        if len(found) < len(entries):
            warn_not_mapped()
        return found


def warn_not_mapped() -> None:
    warn_of_load(
        "mmap_mode has no effect here, so the data is read into memory. "
        "Only a file on disk that save wrote without compression can be mapped"
    )


def _is_mappable(entry: zipfile.ZipInfo, whole: memoryview, offset: int, next_start: int) -> bool:
    """Whether a member is uncompressed, aligned, and really at `offset`.

    A mapped member is not summed, so what follows its data must confirm the offset: the zip's
    next part, or the member's own descriptor.
    """
    end, record = offset + entry.file_size, layout.DESCRIPTOR_MAGIC + struct.pack("<L", entry.CRC)
    return (
        entry.compress_type == zipfile.ZIP_STORED
        and offset % layout.ALIGNMENT == 0
        and (end == next_start or whole[end:][: len(record)] == record)
    )


def _authenticated(file: IO[bytes], key: layout.Key) -> memoryview:
    """The whole file in memory, so that what is loaded is the very bytes that were checked."""
    digest, start = layout.new_hmac(key), file.tell()
    size = (file.seek(0, os.SEEK_END) or file.tell()) - start
    file.seek(start + max(0, size - layout.SIGNATURE_SIZE))
    found = file.read(layout.SIGNATURE_SIZE)
    if len(found) != layout.SIGNATURE_SIZE or not found.startswith(layout.SIGNATURE_LABEL):
        raise LoadError(
            "this file was not loaded, since it has no signature: "
            "it was not written by save(..., key=), or it is damaged"
        )
    file.seek(start)
    copy = members.allocate(size)
    members.read_exactly(file, copy)
    digest.update(copy[: -layout.SIGNATURE_SIZE])
    if not hmac.compare_digest(found, layout.signature(digest)):
        raise LoadError(
            "this file was not loaded, since its signature is wrong: "
            "it was saved with another key, or it has been changed or damaged"
        )
    return copy


def directory(file: IO[bytes]) -> tuple[dict[str, zipfile.ZipInfo], int, bytes]:
    """A zip's entries, where its directory starts, and its comment."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
            return entries, archive.start_dir, archive.comment
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        reraise_if_signalled(error)
        if isinstance(error.__context__, OSError):  # zipfile rewords a TimeoutError
            reraise_if_signalled(error.__context__)
        raise layout.damaged(f"it is truncated, or its directory is unreadable ({error})") from None


def _check_manifest(manifest: dict[str, Any]) -> None:
    version = manifest.get("version")
    if type(version) is int and version > layout.VERSION:
        raise LoadError(
            f"this archive has format version {version}, and this safepickle reads up to version "
            f"{layout.VERSION}. Upgrade to safepickle {printable(str(manifest.get('safepickle')))}"
        )
    if not (
        version == layout.VERSION
        and all(type(manifest.get(field)) is kind for field, kind in _FIELDS.items())
        and all(type(number) is int for number in manifest["buffers"] + manifest["tensors"])
    ):
        raise layout.damaged("its manifest lacks a field, or has one of the wrong type")
