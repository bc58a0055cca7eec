"""Files, layer by layer: text on a buffer on a raw file. Only the raw file meets the disk."""

from __future__ import annotations

import codecs
import io
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect import collector
from safepickle.rebuild import files as rebuild
from safepickle.rebuild.instances import fill_raw
from safepickle.reducers import code_names
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.instances import (
    from_state,
    inherited,
    raw_attributes,
    with_attributes,
    with_changes,
)

builtin = Family(Holds.RESOURCE)

LARGEST_CONTENT = 64 * 2**20
_BLOCK = 2**20
_STREAM = "a pipe, socket or terminal cannot move; send what was read from it, or its address"


@builtin("_io._IOBase")
def reduce_stream(file: Any, context: Context) -> Reduction:
    cls = type(file)
    if cls in (io.StringIO, io.BytesIO):
        return LEFT_TO_PICKLE
    standard = _reduce_standard(file)
    if standard is not NotImplemented or not issubclass(cls, (io.StringIO, io.BytesIO)):
        return standard
    mended = context.once_per_dump(_with_inherited_hooks, cls)
    return LEFT_TO_PICKLE if mended is None else mended(file, context)


def _with_inherited_hooks(cls: type) -> BuiltinReducer | None:
    return inherited.wrap(cls, None)


def _reduce_standard(file: Any) -> Reduction:
    """Standard output and error are the loader's own, whatever has been put in their place."""
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        stream = getattr(sys, name)
        if file is stream or file is getattr(stream, "buffer", None):
            return rebuild.standard_stream, (name, file is not stream)
    if file is sys.stdin or file is sys.__stdin__:
        raise UnpicklableError("standard input cannot move; read it first, and send the text")
    return LEFT_TO_PICKLE


def _file_reducer(reduce_open: Callable[[Any], Reduction]) -> Callable[[Any, Context], Reduction]:
    def reduce(file: Any, context: Context) -> Reduction:
        standard = _reduce_standard(file)
        if standard is not NotImplemented:
            return standard
        if file.closed:
            return _reduce_closed(file)
        if not file.seekable() or file.isatty():
            raise UnpicklableError(_STREAM)
        return reduce_open(file)

    reduce.__name__ = reduce.__qualname__ = reduce_open.__name__  # by which it is pickled
    return reduce


def _reduce_closed(file: Any) -> Reduction:
    name = getattr(file, "name", None)
    if isinstance(name, (str, bytes, os.PathLike)):
        name = os.path.abspath(name)
    layer = "text" if hasattr(file, "encoding") else "buffered" if hasattr(file, "raw") else "raw"
    mode = str(getattr(file, "mode", "r"))
    return rebuild.closed, (name, mode, layer, getattr(file, "encoding", None))


@builtin(io.TextIOWrapper, "fsspec.core.PickleableTextIOWrapper")
@_file_reducer
def reduce_text(file: Any) -> Reduction:
    _check_text_layout()
    cookie = _text_position(file)
    # A writer's raw file knows its position, and whether that is the end.
    position = None if file.writable() and cookie == file.buffer.tell() else cookie
    settings = {
        name: getattr(file, name)
        for name in ("encoding", "errors", "line_buffering", "write_through")
    }
    settings["newline"] = _newline(file, cookie)
    return _with_state(file, rebuild.text, (type(file), file.buffer, settings, position))


def _with_state(file: Any, make: Any, arguments: tuple[Any, ...]) -> Reduction:
    if raw_attributes(file)[1]:
        return with_attributes(file, make, arguments)
    return make, arguments, vars(file) or None


def _newline(file: Any, position: int) -> str | None:
    """The `newline` argument has no attribute. The collector sees it, then any text read ahead."""

    def strings() -> list[str]:
        return [part for part in collector.referents(file) if type(part) is str][1:-1]

    if not any(type(part) is io.IncrementalNewlineDecoder for part in collector.referents(file)):
        return next(iter(strings()), None)
    if strings() == [""]:  # either of the two; a seek drops the text
        file.seek(position)
    return "" if strings()[:1] == [""] else None


@collector.layout_check("send its path, or its binary .buffer")
def _check_text_layout() -> bool:
    def read_back(newline: str | None) -> str | None:
        file = io.TextIOWrapper(io.BytesIO(b"a\r\nb\r\n"), "ascii", newline=newline)
        file.readline()
        return _newline(file, file.tell())

    return all(read_back(newline) == newline for newline in (None, "", "\n", "\r\n"))


def _text_position(file: Any) -> int:
    try:
        return file.tell()  # type: ignore[no-any-return]
    except OSError:  # `next(file)` switches tell() off
        _check_decodes(file)
    # Count what is left, then read up to the same place, in the way that leaves tell() on.
    left = _count_characters(file)
    file.seek(0)
    remaining = _count_characters(file) - left
    file.seek(0)
    while remaining:
        remaining -= len(file.read(min(remaining, _BLOCK)))
    return file.tell()  # type: ignore[no-any-return]


def _count_characters(file: Any) -> int:
    return sum(map(len, iter(lambda: file.read(_BLOCK), "")))


def _check_decodes(file: Any) -> None:
    """A decoding error halfway through counting would leave the file at another place."""
    buffer, position = file.buffer, file.buffer.tell()
    buffer.seek(0)
    try:
        blocks = iter(lambda: buffer.read(_BLOCK), b"")
        for _ in codecs.iterdecode(blocks, file.encoding, file.errors):
            pass
    except UnicodeError as error:
        raise UnpicklableError(
            f"its position is hidden by a for loop or next(), and {error}; use readline()"
        ) from error
    finally:
        buffer.seek(position)


@builtin(io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
@_file_reducer
def reduce_buffered(file: Any) -> Reduction:
    if file.writable():
        file.flush()  # which also moves the raw file to the same position
    position = None if file.writable() else file.tell()
    make = rebuild.buffered if type(file).__module__ == "_io" else rebuild.subclass_file
    return _with_state(file, make, (type(file), file.raw, position))


@builtin(io.FileIO)
@_file_reducer
def reduce_raw(file: Any) -> Reduction:
    if type(file) not in (io.FileIO, rebuild.Appender):
        raise UnpicklableError("a subclass of FileIO cannot be opened again; send its path")
    status, position = os.fstat(file.fileno()), file.tell()
    if not stat.S_ISREG(status.st_mode):
        if os.path.samestat(status, os.stat(os.devnull)):
            return rebuild.writer, (os.devnull, file.mode, 0)
        raise UnpicklableError("a device cannot move; send its path")
    path = path_of(file.name, file.fileno())
    if path and file.writable():
        at_end = position == status.st_size or getattr(file, "follows_end", False)
        return rebuild.writer, (path, file.mode, None if at_end else position)
    if path and status.st_size > LARGEST_CONTENT:
        return rebuild.large_reader, (path, status.st_size, status.st_mtime_ns, position)
    if not file.readable():
        raise UnpicklableError("it has no path and cannot be read; open it with '+', or by name")
    file.seek(0)
    try:
        return rebuild.content, (file.readall(), path or file.name, file.mode, position)
    finally:
        file.seek(position)


def path_of(name: str | bytes | int, descriptor: int) -> str | None:
    """Where a file is now: the process may have changed folder, or the file been renamed."""
    paths = [] if isinstance(name, int) else [os.path.abspath(os.fsdecode(name))]
    if sys.platform == "linux":
        paths.append(os.path.realpath(f"/proc/self/fd/{descriptor}"))
    status = os.fstat(descriptor)
    for path in paths:
        if os.path.exists(path) and os.path.samestat(os.stat(path), status):
            return path
    return None


@builtin("safepickle.rebuild.files.Content")
@_file_reducer
def reduce_content(file: rebuild.Content) -> Reduction:
    return rebuild.content, (file.getvalue(), file.name, file.mode, file.tell())


@builtin("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
def reduce_compressed(file: Any, context: Context) -> Reduction:
    if file.closed:
        return rebuild.closed, (vars(file).get("name"), "rb", "buffered", None)
    if file.writable():
        raise UnpicklableError("a compressor's state cannot be read; close it, and send its path")
    source = file.fileobj if hasattr(file, "myfileobj") else file._fp
    cls = type(file)
    arguments = cls, source, file.tell()
    base = rebuild.standard_base(cls)
    if cls is base:
        return rebuild.compressed, arguments
    variables, slots = raw_attributes(file)
    own = code_names.attributes_set_by(base)
    added = {name: value for name, value in variables.items() if name not in own}
    return two_phase(rebuild.subclass_file, arguments, fill_raw, (added, slots))


@builtin("tempfile._TemporaryFileWrapper")
def reduce_temporary(wrapper: Any, context: Context) -> Reduction:
    """The original alone deletes the file."""
    closer = wrapper._closer
    keeper = object.__new__(type(closer))
    vars(keeper).update(vars(closer), delete=False)
    cached = tuple(name for name, value in vars(wrapper).items() if callable(value))
    return from_state(wrapper, with_changes(wrapper, cached, _closer=keeper, delete=False))
