"""Which script or notebook this process runs, so that a later run of it can be told from others."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from typing import NamedTuple

from safepickle.imports import IMPORTED_AT
from safepickle.rebuild import tracking

# Where Jupyter and VS Code leave a notebook's path among its variables.
_NOTEBOOK_PATHS = ("__session__", "__vsc_ipynb_file__")


class Script(NamedTuple):
    """A script, by digests, so that a payload holds no path."""

    path: bytes
    name: bytes  # the path's last part
    written: int  # when its file was, or 0


def running_script() -> Script:
    """Code with no file and no notebook, as from `python -c`, is the same only in this process."""
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    # Python has deleted `__file__` by the time that exit handlers run.
    file = variables.get("__file__") or getattr(variables.get("__loader__"), "path", None)
    if type(file) is str and not file.startswith("<"):
        return _in_file(file)
    if "get_ipython" in variables:
        paths = (*map(variables.get, _NOTEBOOK_PATHS), os.environ.get("JPY_SESSION_NAME"))
        path = next((path for path in paths if path and type(path) is str), None)
        return _at(path or os.getcwd(), 0)  # a shell, or a kernel that is not told its notebook
    return Script(tracking.process_token, tracking.process_token, 0)


def is_later_run(saved: Script) -> bool:
    """Whether this is the script that a payload came from, and no mere worker of that very run.

    A worker has the script's classes, but not what the script went on to do to their globals.
    """
    own = running_script()
    return own.path == saved.path and not (own.written == saved.written and _is_worker())


def _is_worker() -> bool:
    modules = map(sys.modules.get, ("multiprocessing.process", "multiprocess.process"))
    return any(module and module.parent_process() for module in modules)


@functools.lru_cache(maxsize=8)
def _in_file(file: str) -> Script:
    written = os.stat(file).st_mtime_ns if os.path.isfile(file) else 0
    return _at(os.path.realpath(file), written if written / 1e9 < IMPORTED_AT else 0)


def _at(path: str, written: int) -> Script:
    texts = (os.fsencode(text) for text in (path, os.path.basename(path)))
    whole, last = (hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return Script(whole, last, written)
