"""`save` and `dump`, which take an open file, a path or a URL."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.dumping import driver, leaks
from safepickle.dumping.buffers import KeptBuffers
from safepickle.dumping.context import ByValue, Wrapper
from safepickle.dumping.file_pickler import context_for
from safepickle.dumping.pickler import default_context, pickler_class, quick_chunks
from safepickle.files import compression, streams
from safepickle.files.archive import layout
from safepickle.imports import lazy_module, public

if TYPE_CHECKING:
    from safepickle.files import tensors
    from safepickle.files.archive import writer
    from safepickle.registry import Registry
else:
    writer, tensors = lazy_module("files.archive.writer"), lazy_module("files.tensors")


class _Options(NamedTuple):
    """The options of `dumps` that have an effect on a file."""

    fix_imports: bool
    registry: Registry | None
    by_value: ByValue
    portable: bool
    standalone: bool
    byref: bool | None
    backend: str


_NO_OPTIONS = True, None, None, False, False, None, "cloudpickle"
_FOR_FILE = (leaks.for_file,)
_idle: dict[int, list[driver.DefaultPickler]] = {n: [] for n in range(driver.DEFAULT_PROTOCOL + 1)}


@public
def save(
    obj: object,
    file: streams.File,
    *,
    compress: compression.Compress = False,
    key: layout.Key | None = None,
    progress: bool = False,
    secrets: bool = False,
    storage_options: streams.StorageOptions = None,
    protocol: int | None = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    fix_imports: bool = True,
    byref: bool | None = None,
    registry: Registry | None = None,
    by_value: ByValue = None,
    portable: bool = False,
    standalone: bool = False,
    backend: str = "cloudpickle",
) -> None:
    """Write `obj` as an archive, which `load` checks before it runs any of it.

    `compress` is True, a level, a codec's name, or a name and a level. With `key`, the file is
    signed for `load(..., key=)`. fsspec's `storage_options` are for a URL, and the options from
    `protocol` on are those of `dumps`, but `standalone` needs `dump`. A failed save keeps the old
    file. A credential that pickle would not have written is refused, unless `secrets` is true.
    """
    if standalone:
        raise ValueError(
            "save writes an archive, which pickle.load cannot read. For a file that loads "
            "without safepickle, call safepickle.dump(obj, file, standalone=True)"
        )
    compression.chosen(compress)  # a bad argument is reported before the work
    if key is not None:
        layout.new_hmac(key)
    options = _Options(
        fix_imports, registry, _reusable(by_value), portable, standalone, byref, backend
    )
    contents = writer.Contents()
    callback = contents.buffer_callback if driver.checked_protocol(protocol) >= 5 else None
    contents.chunks = _chunks(obj, protocol, callback, options, [contents.wrap], secrets)
    contents.forget_unused()
    writer.write_archive(
        contents,
        file,
        compress=compress,
        key=key,
        progress=progress,
        storage_options=storage_options,
    )


@public
def dump(
    obj: Any,
    file: streams.File,
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    secrets: bool = False,
    storage_options: streams.StorageOptions = None,
    fix_imports: bool = True,
    byref: bool | None = None,
    registry: Registry | None = None,
    by_value: ByValue = None,
    portable: bool = False,
    standalone: bool = False,
    backend: str = "cloudpickle",
) -> None:
    """Write the pickle of `obj` to a file, a path or a URL. A failed dump writes nothing.

    A path that ends in .gz, .bz2, .xz or .zst is compressed. fsspec's `storage_options` are for a
    URL, `secrets` is that of `save`, and the other options are those of `dumps`.
    """
    byref = True if byref or buffer_callback is True else None  # dill has it in that place
    given = fix_imports, registry, by_value, portable, standalone, byref, backend
    is_open = hasattr(file, "write")
    if is_open and given == _NO_OPTIONS and buffer_callback is None and "torch" not in sys.modules:
        # A loop of small dumps feels each step below.
        for chunk in quick_chunks(
            obj, protocol, _idle, _FOR_FILE, None if secrets else leaks.refuse
        ):
            file.write(chunk)  # type: ignore[union-attr]
        return
    is_path = streams.is_path(file, "write")
    if not (is_path or is_open):
        raise TypeError("file must have a 'write' attribute")
    options = _Options(
        fix_imports, registry, _reusable(by_value), portable, standalone, byref, backend
    )
    chunks, write = _plain_chunks(obj, protocol, buffer_callback, options, secrets)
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
    obj: object, protocol: int | None, callback: Any, options: _Options, secrets: bool
) -> tuple[list[Any], Callable[[Any, Any], object]]:
    """The pieces of a plain pickle, and how to write one of them to a file."""
    # Below protocol 3 bytes are written as text, so there is no chunk to stream a tensor into.
    if "torch" in sys.modules and callback is None and driver.checked_protocol(protocol) >= 3:
        storages = tensors.StreamedStorages()
        chunks = _chunks(
            obj, protocol, None, options, [storages.wrap], secrets, storages.by_placeholder
        )
        if storages.can_replace_all(chunks):
            return chunks, storages.write
    chunks = _chunks(obj, protocol, callback, options, (), secrets)
    return chunks, lambda file, chunk: file.write(chunk)


def _chunks(
    obj: object,
    protocol: int | None,
    callback: Callable[[Any], object] | None,
    options: _Options,
    wrappers: Sequence[Wrapper],
    secrets: bool,
    blank: Container[int] = (),  # the ids of placeholders, which need no search for secrets
) -> list[Any]:
    wrappers = *wrappers, *_FOR_FILE
    chunks: list[Any]
    if callback is None and options == _NO_OPTIONS:
        context = default_context(protocol, wrappers)
        chunks = driver.dump_chunks(obj, context)
    else:
        chunks, make = driver.Chunks(), pickler_class(options.backend)
        context = context_for(
            protocol,
            options.registry,
            options.by_value,
            options.portable,
            options.standalone,
            options.byref,
            wrappers,
        )
        pickler = make(
            chunks,
            protocol,
            buffer_callback=callback,
            fix_imports=options.fix_imports,
            context=context,
        )
        pickler.dump(obj)
    if not secrets:
        kept = callback.buffers if isinstance(callback, KeptBuffers) else []
        leaks.refuse(obj, [c for c in (*chunks, *kept) if id(c) not in blank], context)
    return chunks


def _reusable(by_value: ByValue) -> ByValue:
    """`by_value`, with an iterator made into a list, so that several contexts can read it."""
    return list(by_value) if isinstance(by_value, Iterator) else by_value
