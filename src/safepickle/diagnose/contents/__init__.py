"""Reading all the pickles of a file for `scan` and `show`, whichever library wrote it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import sys
from typing import IO, Any

from safepickle.diagnose.contents import arrays
from safepickle.diagnose.contents.sketch import Node, Sketcher, entry, maker_of, state_of
from safepickle.errors import LoadError
from safepickle.files import containers, detection, joblib_codecs, streams
from safepickle.files.archive import layout, members, reader
from safepickle.loading import opcodes, other_formats
from safepickle.loading.cautious import limits
from safepickle.loading.readers import BufferReader

_TORCH_NUMBER_SIZE = 32  # a legacy file's first pickle is no longer, at any protocol


@dataclasses.dataclass
class Contents:
    """What was found in a file."""

    format: str = "pickle"
    survey: opcodes.Survey = dataclasses.field(default_factory=opcodes.Survey)
    value: Any = None  # a sketch
    versions: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unread: list[str] = dataclasses.field(default_factory=list)  # a note on each such part
    trailing: int = 0
    manifest: layout.Manifest | None = None
    is_signed: bool = False


def read(data: Any, for_values: bool) -> Contents:
    """Read bytes, a file, a path or a URL, for its values or else for its names and checksums."""
    if not (isinstance(data, (str, os.PathLike)) or hasattr(data, "read")):
        data = BufferReader(data).as_file()
    with streams.opened(data, "rb", None) as file:
        if not for_values and streams.can_seek(file):
            # A sketch takes time and memory, and only joblib's and torch's files need one.
            start = file.tell()
            with contextlib.suppress(LoadError):  # real damage is met again below
                found = _Reader(sketches=False, checks_buffers=True).read(file)
                may_be_torch = found.trailing and found.survey.size <= _TORCH_NUMBER_SIZE
                if not (may_be_torch or any(map(arrays.is_joblib_wrapper, found.survey.names))):
                    return found
            file.seek(start)
        return _Reader(sketches=True, checks_buffers=not for_values).read(file)


class _Reader:
    """One pass over a file."""

    def __init__(self, sketches: bool, checks_buffers: bool) -> None:
        self._sketches, self._checks_buffers = sketches, checks_buffers
        self._found = Contents()

    def read(self, source: IO[bytes]) -> Contents:
        head, file = joblib_codecs.expanded(*detection.head_of(source))
        is_tar = detection.may_be_tar(head) and containers.starts_like_tar(head)
        if is_tar or layout.starts_like_zip(head):
            with containers.unpacked(file, is_tar) as (inner, is_only_member):
                if is_only_member:
                    self._stream(*joblib_codecs.expanded(*detection.head_of(inner)))
                else:
                    self._zip(inner)
        else:
            self._stream(head, file)
        survey = self._found.survey
        limits.check_depth(survey.depth)
        if any(name.qualname.endswith("NDArrayWrapper") for name in survey.names):
            self._found.format = "joblib file"
            self._found.unread.append("joblib put its arrays in other files, which were not read")
        survey.unknown.update(self._found.unread)
        return self._found

    def _pickle(self, file: IO[bytes], is_inner: bool = False) -> Any:
        """Read one pickle, and return its sketch. Only an outer one can have joblib's arrays."""
        found = self._found
        sizes = iter(found.manifest["buffers"] if found.manifest else ())
        on_build = None if is_inner else functools.partial(self._joblib_array, file)
        sketcher = Sketcher(found.versions, sizes, on_build)
        survey = opcodes.survey(file, follower=sketcher.follow if self._sketches else None)
        found.survey.include(survey)
        found.survey.protocol = survey.protocol  # the outer pickle ends last
        return sketcher.result

    def _stream(self, head: bytes, file: IO[bytes]) -> None:
        other_formats.refuse(head)
        found = self._found
        found.value = self._pickle(file)
        if (
            type(found.value) is int
            and found.value == detection.TORCH_NUMBER
            and (first := file.read(1))
        ):
            rest: Any = streams.Rejoined(first, file)
            self._pickle(rest, is_inner=True)  # the format's version
            self._pickle(file, is_inner=True)  # the machine's byte order and sizes
            found.value = self._pickle(file, is_inner=True)
            keys = self._pickle(file, is_inner=True)
            found.format = "legacy torch file"
            if type(keys) is Node and keys.count:  # each storage's raw bytes follow
                size = opcodes.pass_over(file, sys.maxsize)
                found.unread.append(f"its last {size:,} bytes, for tensors' data, were not read")
        found.trailing = opcodes.pass_over(file, sys.maxsize)

    def _joblib_array(self, file: IO[bytes], wrapper: Node) -> None:
        """Pass over the array that joblib writes after a wrapper's state, outside any frame."""
        if not arrays.is_joblib_wrapper(maker_of(wrapper)):
            return
        found, state = self._found, state_of(wrapper)
        found.format = "joblib file"
        # A forged size could hide opcodes there, and plain pickle would take the bytes for some.
        found.survey.unknown.add("joblib's arrays were passed over, by the sizes that it declares")
        is_sound = type(state) is Node and state.count <= 32 and not wrapper.items
        array = arrays.array_of(wrapper) if is_sound else None
        if array and array.dtype.has_objects:
            wrapper.add([self._pickle(file, is_inner=True)])
            return
        if array is None or (size := array.size) is None:
            raise LoadError("this file of joblib's has an array whose size cannot be told")
        if entry(state, "numpy_array_alignment_bytes") is not None:  # from joblib 1.2
            padding = file.read(1)
            found.survey.size += len(padding)
            size += padding[0] if padding else 1
        if opcodes.pass_over(file, size) < size:
            raise LoadError("this file of joblib's is truncated: it ends inside an array")
        found.survey.size += size

    def _zip(self, file: IO[bytes]) -> None:
        found, start = self._found, file.tell()
        entries = reader.directory(file)[0]
        name = other_formats.torch_pickle_among(entries)
        if layout.MANIFEST in entries or name is None:
            file.seek(start)
            return self._archive(file)
        found.format = "torch file"
        if any(other.lower().endswith((".pkl", ".py")) for other in entries if other != name):
            found.unread.append("it has code or more pickles, which were not read")
        (data,) = members.Members(file, lambda count: None).read([entries[name]])
        found.value = self._pickle(io.BufferedReader(streams.MemoryFile(data)), is_inner=True)
        found.trailing = len(data) - found.survey.size

    def _archive(self, file: IO[bytes]) -> None:
        found, skip = self._found, not self._checks_buffers
        with reader.open_archive(file, keep_buffers=False, skip_buffers=skip) as archive:
            found.format = "archive"
            found.manifest, found.is_signed = archive.manifest, archive.is_signed
            found.value = self._pickle(archive.pickle, is_inner=True)
            found.trailing = archive.manifest["pickle"] - found.survey.size
