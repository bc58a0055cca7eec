"""`load`, which opens an archive, a pickle, a compressed one or a file of joblib's."""

from __future__ import annotations

import io
import pickle
import sys
import traceback
from typing import IO, TYPE_CHECKING, Any

from safepickle.errors import LoadError, add_note, attempt
from safepickle.files import compression, detection, streams
from safepickle.files.archive import layout
from safepickle.imports import lazy_module, public
from safepickle.loading import error_messages, old_pandas, other_formats
from safepickle.loading.other_formats import OtherFormatError
from safepickle.loading.unpickler import LoadOptions, Unpickler

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from safepickle.files import containers, joblib_codecs, joblib_files, versions
    from safepickle.files.archive import reader
else:
    containers = lazy_module("files.containers")
    joblib_codecs = lazy_module("files.joblib_codecs")
    joblib_files = lazy_module("files.joblib_files")
    reader, versions = lazy_module("files.archive.reader"), lazy_module("files.versions")


class _EmptyFileError(LoadError, EOFError):
    """A file that was cut to nothing, for callers who expect pickle's EOFError too."""


class _IsJoblibs(BaseException):
    """Stops the unpickler at the first of joblib's arrays, whose bytes are no opcodes."""


class _OldCallError(Exception):
    """Stops the unpickler at a name that only pandas' reader is sure to call rightly."""


class _FileUnpickler(Unpickler):
    """An unpickler that notices a file of joblib's, which starts as any pickle does."""

    has_met_pandas = stops_at_old_calls = False

    def find_class(self, module: str, name: str, /) -> Any:
        if module.startswith("pandas."):
            self.has_met_pandas = True
            if self.stops_at_old_calls and old_pandas.is_old_call(module, name):
                raise _OldCallError(name)
        if other_formats.is_joblibs_wrapper(module, name):
            raise _IsJoblibs
        return super().find_class(module, name)


class _OldPandasUnpickler(_FileUnpickler):
    """An unpickler in Python, which leaves the calls that make pandas' objects to pandas."""

    _reads_in_python = True


@public
def load(
    file: streams.File,
    ignore: bool | None = None,
    *,
    key: layout.Key | None = None,
    mmap_mode: str | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    **options: Unpack[LoadOptions],
) -> Any:
    """Return the next object in a file, or the first at a path or URL.

    Loading runs whatever code the payload asks for, so load only what you trust. With `key`, only
    an archive that was saved with that key is loaded. `mmap_mode` is "r" or "c", and maps large
    arrays and tensors. It takes the options of `loads`, and fsspec's `storage_options` for a URL.
    The end of a file is an EOFError; an end in the middle of a payload is an UnpicklingError.
    """
    # A loop over many small records would spend most of its time on the general way.
    is_simple = type(file) is io.BufferedReader and key is mmap_mode is None and not options
    if is_simple and (frame := detection.buffered_plain_pickle(file)):
        loaded, error = attempt(pickle.loads, frame)
        # An error means more frames, or damage that the general way explains.
        if error is None and loaded != detection.TORCH_NUMBER:
            file.read(len(frame))  # type: ignore[union-attr]
            return loaded
    if mmap_mode is not None:
        reader.check_mmap_mode(mmap_mode)
    loader = _Loader(key, mmap_mode, progress, {**options})
    if not streams.is_path(file, "read"):
        if not (hasattr(file, "read") and hasattr(file, "readline")):
            raise TypeError("file must have 'read' and 'readline' attributes")
        return loader.load(file, is_whole_file=False)  # type: ignore[arg-type]
    with streams.opened(file, "rb", storage_options) as local:
        return loader.load(local, is_whole_file=True)


def _is_container(head: bytes) -> bool:
    is_tar = detection.may_be_tar(head) and containers.starts_like_tar(head)
    return is_tar or layout.starts_like_zip(head)


def _is_torchs_start(loaded: object, file: IO[bytes]) -> bool:
    """Whether a load got only the number that a file in torch's older format starts with."""
    if type(loaded) is not int or loaded != detection.TORCH_NUMBER:
        return False
    # torch.load(pickle_module=safepickle) reads such a file through `load`, pickle by pickle.
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return "torch.serialization" not in callers and bool(file.read(1))


class _Loader:
    """The options of one call of `load`, and a way to load each kind of file with them."""

    def __init__(
        self,
        key: layout.Key | None,
        mmap_mode: str | None,
        progress: bool,
        options: dict[str, Any],
    ) -> None:
        self.key, self.mmap_mode, self.progress, self.options = key, mmap_mode, progress, options
        self.is_unpacked = False  # only one zip or tar is opened, since one may hold itself

    def load(self, file: IO[bytes], is_whole_file: bool) -> Any:
        start = file.tell() if streams.can_seek(file) else None
        try:
            return self._by_kind(file, is_whole_file)
        except Exception as error:
            if start is not None and error_messages.is_from_sklearn(error):  # in joblib's reader
                place = file.tell()
                # If the rest cannot be read, the load's own error is still the one to report.
                pieces = joblib_codecs.content_from(file, start)
                attempt(error_messages.name_sklearn, error, pieces)
                file.seek(place)
            raise

    def _by_kind(self, file: IO[bytes], is_whole_file: bool) -> Any:
        if self.key is not None:
            return self._archive(file)
        head, file = detection.head_of(file)
        if other_formats.is_safetensors(head):
            raise OtherFormatError(other_formats.described(head))
        if _is_container(head):
            return self._container(head, file)
        if is_whole_file and layout.ZIP_MAGIC.startswith(head):
            raise _EmptyFileError("Ran out of input: the file is empty or truncated")
        if head.startswith(detection.JOBLIB_MAGICS):
            return self._joblib(file, is_whole_file)
        start = file.tell() if streams.can_seek(file) else None
        codec = compression.by_content(head)
        try:
            return (
                self._compressed(file, codec, is_whole_file) if codec else self._pickle(head, file)
            )
        except _IsJoblibs:
            pass
        if start is None:
            raise LoadError(
                "this stream was written by joblib.dump, and cannot be read again: "
                "open it anew, and load io.BytesIO(stream.read())"
            )
        file.seek(start)
        is_mappable = is_whole_file and not (codec or self.is_unpacked)
        return self._joblib(file, is_whole_file, is_mappable)

    def _container(self, head: bytes, file: IO[bytes]) -> Any:
        is_tar = not layout.starts_like_zip(head)
        if not is_tar and (self.is_unpacked or layout.MANIFEST.encode() in head[:64]):
            return self._archive(file)
        if self.is_unpacked:
            raise LoadError("this file holds a tar: unpack it first")
        with containers.unpacked(file, is_tar) as (inner, self.is_unpacked):
            if not self.is_unpacked:
                return self._archive(inner)
            try:
                return self.load(inner, is_whole_file=True)
            except OtherFormatError as error:
                kind = "tar" if is_tar else "zip"
                raise OtherFormatError(f"{error}. It is in a {kind}: unpack it first") from None

    def _archive(self, file: IO[bytes]) -> Any:
        with (
            reader.open_archive(
                file, key=self.key, mmap_mode=self.mmap_mode, progress=self.progress
            ) as archive,
            versions.compared(archive.manifest),
        ):
            waiting = archive.buffers
            waiting.reverse()  # each is let go as it is used, since its owner may copy it
            buffers = (waiting.pop() for _ in range(len(waiting)))
            return Unpickler(archive.pickle, buffers=buffers, **self.options).load()

    def _pickle(self, head: bytes, file: IO[bytes]) -> Any:
        other_formats.refuse(head)
        start = file.tell() if streams.can_seek(file) else None
        unpickler = _FileUnpickler(file, **self.options)
        is_guarded = self.options.get("allow") is not None
        may_repeat = start is not None and self.options.get("buffers") is None
        is_in_c = not is_guarded and unpickler._python_loader is None
        unpickler.stops_at_old_calls = may_repeat and is_in_c
        try:
            loaded = unpickler.load()
        except Exception as error:
            is_rejected = unpickler.has_met_pandas and old_pandas.may_mend(error)
            if is_guarded or not (is_rejected or isinstance(error, _OldCallError)):
                raise
            if start is None:
                add_note(error, "An older pandas may have written this: save it, and load the file")
                raise
            file.seek(start)
            try:
                loaded = _OldPandasUnpickler(file, **self.options).load()
            except (TypeError, ValueError) as second:
                if old_pandas.may_mend(second) and not isinstance(error, _OldCallError):
                    raise error from None  # the first is the clearer
                raise
        if _is_torchs_start(loaded, file):
            raise OtherFormatError(other_formats.TORCH)
        if self.mmap_mode:
            reader.warn_not_mapped()
        return loaded

    def _compressed(self, file: IO[bytes], codec: compression.Codec, is_whole_file: bool) -> Any:
        head, inner = detection.expanded_head_of(file, codec)
        try:
            with compression.one_load(inner, is_whole_file, f"open it with {codec.module}.open"):
                if _is_container(head):
                    return self._container(head, inner)
                if other_formats.is_safetensors(head):
                    raise OtherFormatError(other_formats.described(head))
                if compression.by_content(head):
                    raise OtherFormatError("this file was compressed twice")
                return self._pickle(head, inner)
        except OtherFormatError as error:
            advice = f"It is compressed: expand it first, as {codec.module}.open does"
            raise OtherFormatError(f"{error}. {advice}") from None

    def _joblib(self, file: IO[bytes], is_whole_file: bool, is_mappable: bool = False) -> Any:
        if self.mmap_mode and not is_mappable:
            reader.warn_not_mapped()
        mmap_mode = self.mmap_mode if is_mappable else None
        return joblib_files.load(file, is_whole_file, mmap_mode, self.options)
