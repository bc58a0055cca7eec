"""Loading the files of `joblib.dump`: a pickle that has each array after a wrapper, or beside it.

`joblib.load` cannot be told how to find a name. So the pickle is read here, and joblib's wrappers
read their arrays. This file alone uses joblib's private names for that.
"""

from __future__ import annotations

import copy
import inspect
import os
import pickle
import types
import zlib
from typing import IO, Any

from safepickle.errors import LoadError, add_note, reraise_if_signalled
from safepickle.files import compression, detection, joblib_codecs
from safepickle.loading import other_formats
from safepickle.loading.unpickler import Unpickler

try:
    from joblib import numpy_pickle, numpy_pickle_compat
except ModuleNotFoundError as error:
    add_note(error, "this file was written by joblib.dump: pip install joblib")
    raise

_WRAPPERS = (numpy_pickle.NumpyArrayWrapper, numpy_pickle_compat.NDArrayWrapper)
# joblib 1.5 added an argument, which says whether an array gets this machine's byte order.
_ASKS_BYTE_ORDER = len(inspect.signature(numpy_pickle.NumpyArrayWrapper.read).parameters) > 2


def load(
    file: IO[bytes], is_whole_file: bool, mmap_mode: str | None, options: dict[str, Any]
) -> Any:
    """The next object in a file of joblib's. Only an uncompressed file may have a `mmap_mode`."""
    if options.get("allow") is not None:
        raise LoadError(other_formats.JOBLIB)
    name = getattr(file, "name", None)
    path = os.fsdecode(name) if isinstance(name, (str, bytes, os.PathLike)) else None
    head, file = detection.head_of(file)
    _, content = joblib_codecs.expanded(head, file)
    unpickler = _JoblibUnpickler(content, path, mmap_mode, options)
    if content is file:
        return unpickler.load()
    with compression.one_load(content, is_whole_file, "expand it first"):
        return unpickler.load()


class _JoblibUnpickler(Unpickler):
    """An unpickler that puts each array in its wrapper's place."""

    _reads_in_python = True

    def __init__(
        self, file: IO[bytes], path: str | None, mmap_mode: str | None, options: dict[str, Any]
    ) -> None:
        super().__init__(file, **options)
        self._file, self._path, self._mmap_mode = file, path, mmap_mode

    def find_class(self, module: str, name: str, /) -> Any:
        if other_formats.is_joblibs_wrapper(module, name):
            return getattr(numpy_pickle, name)
        return super().find_class(module, name)

    def _before_reading(self, unpickler: Any) -> None:
        build = unpickler.dispatch[pickle.BUILD[0]]

        def build_array(running: Any) -> None:
            build(running)
            if isinstance(running.stack[-1], _WRAPPERS):
                running.stack[-1] = self._array(running.stack[-1], running)

        unpickler.dispatch = {**unpickler.dispatch, pickle.BUILD[0]: build_array}

    def _array(self, wrapper: Any, running: Any) -> Any:
        import numpy

        is_inline = isinstance(wrapper, numpy_pickle.NumpyArrayWrapper)
        if is_inline and wrapper.dtype.hasobject:
            return self._nested_pickle(running)
        if not is_inline and self._path is None:
            raise LoadError("joblib saved this file's arrays beside it, so load it by its path")
        source = types.SimpleNamespace(read=running._file_read)
        reader = types.SimpleNamespace(
            np=numpy,
            file_handle=self._file if self._mmap_mode else source,
            filename=self._path,
            _dirname=os.path.dirname(self._path or ""),
            mmap_mode=self._mmap_mode,
        )
        try:
            if is_inline and _ASKS_BYTE_ORDER:
                return wrapper.read(reader, self._mmap_mode is None)
            return wrapper.read(reader)
        except (ValueError, OSError, zlib.error) as error:
            reraise_if_signalled(error)
            raise LoadError(f"an array of this joblib file cannot be read: {error}") from error

    def _nested_pickle(self, outer: Any) -> Any:
        """An array of objects is a pickle of its own, with its own memo and protocol."""
        loader, inner = self._python_loader, copy.copy(outer)
        assert loader is not None
        loader.attach(inner, self, {})
        try:
            return inner.load()
        finally:
            loader.running = outer
