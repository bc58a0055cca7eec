"""`dump` and `load`, which take an open file, a path or a URL."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any

from safepickle.dumping.pickler import pickler_class
from safepickle.imports import lazy_module
from safepickle.loading.unpickler import Unpickler

if TYPE_CHECKING:
    from safepickle.files import local_paths
else:
    local_paths = lazy_module("files.local_paths")


def dump(
    obj: Any,
    file: IO[bytes] | str | os.PathLike[str],
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    backend: str = "cloudpickle",
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write the pickle of `obj` to a file, a path or a URL. A failed dump writes nothing.

    It takes the options of `dumps`, and fsspec's `storage_options` for a URL.
    """
    if hasattr(file, "write") or not isinstance(file, (str, os.PathLike)):
        pickler_class(backend)(file, protocol, buffer_callback=buffer_callback, **options).dump(obj)
        return
    with (
        local_paths.local_path(file, "w", **storage_options or {}) as path,
        open(path, "wb") as local,
    ):
        dump(obj, local, protocol, buffer_callback, backend=backend, **options)


def load(
    file: IO[bytes] | str | os.PathLike[str],
    ignore: bool | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return the next object in a file, or the first at a path or URL.

    Loading runs whatever code the payload asks for, so load only what you trust. It takes the
    options of `loads`, and fsspec's `storage_options` for a URL. The end of a file is an EOFError;
    an end in the middle of a payload is an UnpicklingError.
    """
    if hasattr(file, "read") or not isinstance(file, (str, os.PathLike)):
        return Unpickler(file, **options).load()  # type: ignore[arg-type]
    with (
        local_paths.local_path(file, "r", **storage_options or {}) as path,
        open(path, "rb") as local,
    ):
        return Unpickler(local, **options).load()
