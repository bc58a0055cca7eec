"""`save` and `dump`, which take an open file, a path or a URL."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from safepickle.dumping import driver
from safepickle.dumping.context import DumpContext, Wrapper
from safepickle.dumping.pickler import pickler_class
from safepickle.files import archive_format, compression, streams
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import standalone
    from safepickle.files import archive_writer, tensors
else:
    standalone = lazy_module("dumping.standalone")
    archive_writer, tensors = lazy_module("files.archive_writer"), lazy_module("files.tensors")

_CONTEXT_OPTIONS = {"registry", "by_value", "portable"}
_WITHOUT_EFFECT = {"byref", "fmode", "recurse"}
_DEFAULTS = [("backend", "cloudpickle"), ("fix_imports", True)]


def save(
    obj: object,
    file: streams.File,
    *,
    compress: compression.Compress = False,
    key: archive_format.Key | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    protocol: int | None = None,
    **options: Any,
) -> None:
    """Write `obj` as an archive, which `load` checks before it runs any of it.

    `compress` is True, a level, a codec's name, or a name and a level. With `key`, the file is
    signed for `load(..., key=)`. It takes the options of `dumps`, and fsspec's `storage_options`
    for a URL. A failed save keeps the old file.
    """
    compression.chosen(compress)  # a bad argument is reported before the work
    if key is not None:
        archive_format.new_hmac(key)
    if options.pop("buffer_callback", None) is not None:
        raise TypeError("save takes no buffer_callback: it keeps the buffers in the archive")
    contents = archive_writer.Contents()
    callback = contents.buffer_callback if _protocol(protocol) >= 5 else None
    contents.chunks = _chunks(obj, protocol, callback, options, [contents.wrap])
    if not _suits_a_context(options):
        contents.find_modules()
    contents.forget_unused()
    archive_writer.write_archive(
        contents,
        file,
        compress=compress,
        key=key,
        progress=progress,
        storage_options=storage_options,
    )


def dump(
    obj: Any,
    file: streams.File,
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    storage_options: streams.StorageOptions = None,
    **options: Any,
) -> None:
    """Write the pickle of `obj` to a file, a path or a URL. A failed dump writes nothing.

    A path that ends in .gz, .bz2, .xz or .zst is compressed. It takes the options of `dumps`, and
    fsspec's `storage_options` for a URL.
    """
    is_path = streams.is_path(file, "write")
    if not (is_path or hasattr(file, "write")):
        raise TypeError("file must have a 'write' attribute")
    chunks, write = _plain_chunks(obj, protocol, buffer_callback, options)
    if not is_path:
        for chunk in chunks:
            write(file, chunk)
        return
    with contextlib.ExitStack() as stack:
        target: Any = stack.enter_context(streams.opened(file, "wb", storage_options))
        if codec := compression.by_suffix(streams.name_of(file)):
            target = streams.InPieces(stack.enter_context(compression.compressing(target, codec)))
        for chunk in chunks:
            write(target, chunk)


def _plain_chunks(
    obj: object, protocol: int | None, callback: Any, options: dict[str, Any]
) -> tuple[list[Any], Callable[[Any, Any], object]]:
    """The pieces of a plain pickle, and how to write one of them to a file."""
    # Below protocol 3 bytes are written as text, so there is no chunk to stream a tensor into.
    if "torch" in sys.modules and callback is None and _protocol(protocol) >= 3:
        storages = tensors.StreamedStorages()
        chunks = _chunks(obj, protocol, None, options, [storages.wrap])
        if storages.can_replace_all(chunks):
            return chunks, storages.write
    return _chunks(obj, protocol, callback, options, ()), lambda file, chunk: file.write(chunk)


def _chunks(
    obj: object,
    protocol: int | None,
    callback: Callable[[Any], object] | None,
    options: dict[str, Any],
    wrappers: Sequence[Wrapper],
) -> list[Any]:
    """The pieces of the pickle. Options that only a pickler has leave `wrappers` unused."""
    if wrappers and _suits_a_context(options):
        chosen = {name: options[name] for name in options.keys() & _CONTEXT_OPTIONS}
        if options.get("standalone"):
            chosen["destination"] = standalone.STANDALONE
        context = DumpContext(_protocol(protocol), **chosen, wrappers=wrappers)
        return driver.dump_chunks(obj, context, callback)
    chunks, options = driver.Chunks(), dict(options)
    make = pickler_class(options.pop("backend", "cloudpickle"))
    make(chunks, protocol, buffer_callback=callback, **options).dump(obj)
    return chunks


def _suits_a_context(options: dict[str, Any]) -> bool:
    return all(
        name in _CONTEXT_OPTIONS | _WITHOUT_EFFECT | {"standalone"} or (name, value) in _DEFAULTS
        for name, value in options.items()
    )


def _protocol(protocol: int | None) -> int:
    return driver.checked_protocol(driver.DEFAULT_PROTOCOL if protocol is None else protocol)
