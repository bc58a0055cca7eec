"""The names that only dill's own streams use."""

from __future__ import annotations

import io
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from safepickle.errors import LoadError, reraise_if_signalled
from safepickle.imports import import_quietly

_HANDLE_ONLY, _WITH_POSITION, _WITH_CONTENT = range(3)  # dill's `fmode`
_STREAMS = {"<stdin>": "__stdin__", "<stdout>": "__stdout__", "<stderr>": "__stderr__"}


def find(module: str, name: str) -> Any:
    if module == "__builtin__":
        return vars(sys.modules["__main__"]) if name == "__main__" else type(None)
    if name == "_create_filehandle":  # dill's own empties the file
        return reopen
    dill_module = import_quietly(module.replace("dill.dill", "dill._dill"))
    return operator.attrgetter(name)(dill_module)


def reopen(
    name: Any,
    mode: str,
    position: int,
    closed: bool,
    open: Callable[..., Any],
    strictio: bool,
    fmode: int,
    content: str | bytes,
) -> Any:
    """A file as dill describes it. The file on disk is never created, emptied or rewritten."""
    if name in _STREAMS:
        return getattr(sys, _STREAMS[name])
    if closed:
        with open(name, mode, opener=lambda *_: os.open(os.devnull, os.O_RDWR)) as file:
            return file
    if fmode == _WITH_CONTENT and "r" in mode and "+" not in mode:
        file = io.BufferedReader(io.BytesIO(_encoded(content)))
        file = file if "b" in mode else io.TextIOWrapper(file, encoding="utf-8")
        file.seek(max(position, 0))
        return file
    if isinstance(name, int):
        raise LoadError(f"dill saved only the descriptor ({name}) of a file, which is now unknown")
    try:
        file = open(name, mode, opener=_open_existing)
    except OSError as error:
        reraise_if_signalled(error)
        raise LoadError(
            f"dill saved a file by its path, and it cannot be opened: {error}"
        ) from None
    if fmode != _HANDLE_ONLY and position >= 0:
        file.seek(min(position, os.path.getsize(name)))
    elif "r" not in mode and file.seekable():
        file.seek(0, os.SEEK_END)
    return file


def _encoded(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _open_existing(path: str, flags: int) -> int:
    return os.open(path, flags & ~(os.O_CREAT | os.O_TRUNC | os.O_EXCL))
