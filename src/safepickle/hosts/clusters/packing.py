"""safepickle and what it imports, as a zip file for workers that lack them."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from collections.abc import Iterator
from importlib import resources
from typing import Any

_PACKAGES = ("safepickle", "cloudpickle")


@functools.cache
def archive() -> tuple[str, bytes]:
    """A file name that changes with the contents, and the contents."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as packed:
        for package in _PACKAGES:
            # Each has a folder of its own, so that a worker can take only those that it lacks.
            for path, source in _sources(resources.files(package), f"{package}/{package}"):
                packed.writestr(zipfile.ZipInfo(path), source, zipfile.ZIP_DEFLATED, 1)
    contents = file.getvalue()
    return f"safepickle-{hashlib.sha256(contents).hexdigest()[:16]}.zip", contents


def _sources(folder: Any, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _sources(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{path}/{entry.name}", entry.read_bytes()
