"""The user's own modules, and how a worker that has not run them finds their files."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from safepickle.import_hooks import add_finder
from safepickle.introspect import origins
from safepickle.rebuild.constants import SCRIPT_NAMES

_is_users_file: dict[str, bool] = {}


def file_of(name: str) -> str | None:
    """The source file of an imported module, if that is the user's own."""
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if type(file) is not str or name in SCRIPT_NAMES or vars(module).get("__name__") != name:
        return None
    if file not in _is_users_file:
        is_source = file.endswith(".py") and not origins.is_installed_path(file)  # the quick test
        _is_users_file[file] = is_source and origins.is_local(name)
    return os.path.abspath(file) if _is_users_file[file] else None


def files() -> dict[str, str]:
    return {name: file for name in sys.modules.copy() if (file := file_of(name))}


def is_namespace_package(module: object) -> bool:
    """Whether a module is a folder of the user's with no `__init__.py`."""
    variables = vars(module) if type(module) is ModuleType else {}
    is_folder = "__path__" in variables and variables.get("__file__") is None
    return is_folder and origins.is_local(variables["__name__"])


def cannot_be_imported(name: str) -> bool:
    """Whether a worker has no way to a module: it was made by hand, or is still being imported.

    A module that uses a pool as it is imported would do so again in the worker.
    """
    module, (parent, _, _) = sys.modules.get(name), name.rpartition(".")
    spec = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False):
        return True
    if parent:
        return parent not in sys.modules or cannot_be_imported(parent)
    return spec is None and type(module) is ModuleType and module is not sys.modules["__main__"]


class Finder:
    """Imports each module from the parent's file, even one that was loaded by its path."""

    def __init__(self, known: dict[str, str]) -> None:
        self.files = known

    def adopt(self) -> None:
        add_finder(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self.files.get(name)
        if file is None or not os.path.isfile(file):  # the usual search may find it elsewhere
            return None
        return importlib.util.spec_from_file_location(name, file)


def import_from(name: str, known: dict[str, str]) -> ModuleType:
    finder = Finder(known)
    finder.adopt()
    try:
        steps = name.split(".")
        for package in (".".join(steps[:count]) for count in range(1, len(steps))):
            if package not in sys.modules and importlib.util.find_spec(package) is None:
                # Whoever loaded the module by its path made this up too, as pytest does.
                folder = ModuleSpec(package, None, is_package=True)
                sys.modules[package] = importlib.util.module_from_spec(folder)
        return importlib.import_module(name)
    finally:
        sys.meta_path.remove(finder)
