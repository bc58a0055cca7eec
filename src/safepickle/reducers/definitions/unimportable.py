"""Modules that this process has, and that an `import` in another would not find."""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType

from safepickle.introspect import origins
from safepickle.rebuild.constants import SCRIPT_NAMES

_ORDINARY: dict[str, object] = {}  # the spec of each module of a library, which nearly all are


def is_known_library(name: str) -> bool:
    """Whether `is_unimportable` has found this very module in a library. It is the quick test."""
    module = sys.modules.get(name)
    return type(module) is ModuleType and _ORDINARY.get(name, name) is module.__spec__


def is_unimportable(name: object) -> bool:
    """Whether a module was loaded from a path, or made by hand and put into `sys.modules`."""
    module = sys.modules.get(name) if type(name) is str else None
    if type(name) is not str or type(module) is not ModuleType:
        return False
    spec = module.__spec__
    if _ORDINARY.get(name, name) is spec or name in SCRIPT_NAMES:
        return False
    parent = name.rpartition(".")[0]
    if parent and (parent not in sys.modules or is_unimportable(parent)):
        return True
    file = spec.origin if spec and spec.has_location else vars(module).get("__file__")
    if file is None and (parent or hasattr(module, "__path__") or origins.is_standard(name)):
        return False  # its package makes it, or it is a folder, or built in
    if file is not None and not origins.is_local(name):
        _ORDINARY[name] = spec
        return False
    found = _found(name, spec)
    return found is None or (not parent and _is_another_file(found, file))


def real_name(name: object) -> str | None:
    """The name that imports a module which has entered itself in `sys.modules` under another.

    A compiled module often knows only the last part of its name, and gives that to its classes.
    """
    module = sys.modules.get(name) if type(name) is str else None
    if type(name) is not str or type(module) is not ModuleType:
        return None
    spec = module.__spec__
    if spec is None or spec.name == name or sys.modules.get(spec.name) is not module:
        return None
    if origins.is_standard(name) or name in SCRIPT_NAMES:
        return None
    if isinstance(spec.loader, ExtensionFileLoader):
        return spec.name
    package = origins.package_of(name)
    is_found = package in sys.modules and _found(package, sys.modules[package].__spec__)
    return None if is_found or origins.is_local(spec.name) else spec.name


def shadowing_file(name: str) -> str | None:
    """The file of an unimportable module's package, if `import` would find another by its name."""
    package = origins.package_of(name)
    variables = getattr(sys.modules.get(package), "__dict__", {})
    file = variables.get("__file__")
    found = _found(package, variables.get("__spec__")) if type(file) is str else None
    return file if found is not None and _is_another_file(found, file) else None


def _found(name: str, spec: object) -> ModuleSpec | None:
    parent = name.rpartition(".")[0]
    path = getattr(sys.modules[parent], "__path__", ()) if parent else sys.path
    return _find(name, tuple(path), _working_folder() if "" in path else "", id(spec))


def _is_another_file(found: ModuleSpec, file: str | None) -> bool:
    if file is None or found.origin == file:
        return False
    # A finder that names no file may stand for any. Folders and built-in modules stand for none.
    if not found.has_location:
        return found.origin in ("built-in", "frozen") or found.loader is None
    return os.path.realpath(str(found.origin)) != os.path.realpath(file)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed, and `import` then passes over it
        return ""


@functools.lru_cache(maxsize=1024)
def _find(name: str, path: tuple[str, ...], folder: str, edition: int) -> ModuleSpec | None:
    """Ask the finders, as `import` does. The last two arguments only date the answer."""
    search = list(path) if "." in name else None
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, search) for finder in finders)), None)
