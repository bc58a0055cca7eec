"""Which libraries the fork server imports, so that its workers need not.

Importing torch takes seconds, which tasks that never use it should not wait for. So the server
imports a library once one of its workers has done so.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import mmap
import sys

from safepickle.import_hooks import after_import

# Slow to import, and known to survive a fork.
_LIBRARIES = ("numpy", "numpy.random", "pyarrow", "pandas", "scipy", "sklearn", "torch")


def imported_here() -> list[str]:
    return [name for name in _LIBRARIES if name in sys.modules]


class Preloader:
    """Made in the server, whose workers inherit it."""

    def __init__(self) -> None:
        self._is_used = mmap.mmap(-1, len(_LIBRARIES))  # shared with every fork

    def load(self, names: list[str], even_unused: bool) -> None:
        for name in names:
            if even_unused or self._is_used[_LIBRARIES.index(name)]:
                with contextlib.suppress(Exception):  # a task that needs it meets the same error
                    importlib.import_module(name)

    def report_imports(self) -> None:
        """In a worker: tell the server of each library that is imported from now on."""
        for at, name in enumerate(_LIBRARIES):
            after_import(name, functools.partial(self._note, at))

    def _note(self, at: int, module: object) -> None:
        self._is_used[at] = True
