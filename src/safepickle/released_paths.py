"""The modules by which stored payloads know public objects. Today each is just `safepickle`'s."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Only those that are gone. tests/stored/test_released_paths.py lists all that a release has had.
_NAMES_BY_MODULE = {
    "copying": ("copy", "pickles"),
    "dill_pickler": ("DillPickler",),
    "pickler": ("Pickler", "dump", "dumps"),
    "storage": ("local_path",),
    "unpickler": ("Unpickler", "load", "loads"),
}


class _ReleasedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        package, _, module = self.__name__.partition(".")
        if name not in _NAMES_BY_MODULE[module]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(sys.modules[package], name)


def install() -> None:
    """An import finds these in `sys.modules`, as soon as it has imported the package."""
    for module in _NAMES_BY_MODULE:
        name = f"{__package__}.{module}"
        released = sys.modules[name] = _ReleasedModule(name)
        released.__spec__ = ModuleSpec(name, None)
        setattr(sys.modules[str(__package__)], module, released)  # for a stored function's code
