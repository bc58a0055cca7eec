"""Where a module comes from: the standard library, an installed package, or the user."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

from safepickle.rebuild.constants import SCRIPT_NAMES

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_LIBRARY_FOLDER = os.path.dirname(os.__file__) + os.sep


def resolve(module_name: str, qualname: str) -> Any:
    """What an imported module has under a dotted name, or None."""
    found: Any = sys.modules.get(module_name)
    if found is None or "<" in qualname:
        return None
    if "." not in qualname:
        return getattr(found, qualname, None)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def package_of(module: object) -> str:
    """The top-level package in a module's name. A `__module__` may be anything, or missing."""
    return str(module).partition(".")[0]


def package_defining(definition: object) -> str:
    """The top-level package that a class or function says that it comes from."""
    return package_of(getattr(definition, "__module__", ""))


def is_within(name: str, packages: Collection[str]) -> bool:
    while name and name not in packages:
        name = name.rpartition(".")[0]
    return bool(name)


def has_standard_name(name: str) -> bool:
    """Whether a module is named as one of the standard library's. It need not be imported."""
    return package_of(name) in sys.stdlib_module_names


def is_standard_location(location: str | None) -> bool:
    """Whether a top-level module's file or folder is Python's. A built-in module has none."""
    if location is None:
        return True
    folder = os.path.dirname(location)
    return folder + os.sep == _LIBRARY_FOLDER or os.path.basename(folder) in ("lib-dynload", "DLLs")


def is_installed_path(path: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.split(os.sep))


def is_standard(name: str) -> bool:
    """Whether a module is the standard library's, and no file of the user's by the same name."""
    if not has_standard_name(name):
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return not isinstance(file, str) or not file.endswith(".py") or file.startswith(_LIBRARY_FOLDER)


def is_local(name: str) -> bool:
    """Whether a module is Python source of the user's own, as an editable install's is too."""
    package = package_of(name)
    if package in ("safepickle", *SCRIPT_NAMES):
        return False
    module = sys.modules.get(name)
    if module is not None:
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        locations = [file] if file else list(getattr(module, "__path__", None) or ())
    elif package != name:
        return is_local(package)
    else:
        import importlib.util

        spec = importlib.util.find_spec(name) if name else None
        found = spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)
        locations = list(found or ())
    return bool(locations) and all(map(_is_users_path, locations))


def is_users(definition: object) -> bool:
    """Whether a class or function is from the script, or from an imported module of the user's."""
    module = str(getattr(definition, "__module__", ""))
    return module in SCRIPT_NAMES or (module in sys.modules and is_local(module))


def is_library(package: str) -> bool:
    """Whether an imported package is installed or standard: not the user's, nor made on the fly."""
    module = sys.modules.get(package)
    has_spec = isinstance(module, ModuleType) and object.__getattribute__(module, "__dict__").get(
        "__spec__"
    )
    return is_standard(package) or (bool(has_spec) and not is_local(package))


@functools.lru_cache(maxsize=4096)
def _is_users_path(path: str) -> bool:
    return (
        not path.endswith((".so", ".pyd"))
        and not path.startswith(_LIBRARY_FOLDER)
        and not is_installed_path(path)
    )


class Choice:
    """The modules that `by_value=` names."""

    def __init__(self, by_value: Any) -> None:
        self._local = isinstance(by_value, str) and by_value == "local"
        self._names: set[str] = set()
        self._answers: dict[str, bool] = {}
        if not self._local:
            single = isinstance(by_value, (str, ModuleType)) or not hasattr(by_value, "__iter__")
            self._names = set(map(_module_name, [by_value] if single else by_value))

    def __contains__(self, name: str) -> bool:
        if name not in self._answers:
            self._answers[name] = is_local(name) if self._local else is_within(name, self._names)
        return self._answers[name]


def _module_name(module: Any) -> str:
    if isinstance(module, ModuleType):
        return module.__name__
    if not isinstance(module, str):
        raise TypeError(f"by_value takes 'local', modules or their names, not {module!r}")
    if module not in sys.modules:
        import importlib.util

        if importlib.util.find_spec(module) is None:
            raise ValueError(f"by_value names {module!r}, and there is no such module")
    return module
