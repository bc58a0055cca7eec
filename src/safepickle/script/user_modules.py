"""The user's own modules, for workers that import them afresh: their files and plain values."""

from __future__ import annotations

import importlib.util
import os
import pickle
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from safepickle.rebuild.script import is_same_plain
from safepickle.reducers import origins
from safepickle.reducers.context import Variables
from safepickle.script.namespace import assignments, is_small_and_plain

_has_users_file: dict[str, bool] = {}


class UserModules:
    """In a worker it is a finder too, so a module that was loaded by its path can be imported."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self._values: dict[str, bytes] = {}
        for name, module in sys.modules.copy().items():
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if type(file) is not str or name in ("__main__", "__mp_main__"):
                continue
            if file not in _has_users_file:
                _has_users_file[file] = file.endswith(".py") and origins.is_local(name)
            if _has_users_file[file] and module.__name__ == name:
                self._files[name] = os.path.abspath(file)
                self._values[name] = pickle.dumps(_settings_in(vars(module)))

    def adopt(self) -> None:
        # Not one whose file has gone since, which the usual search may find elsewhere.
        self._files = {name: file for name, file in self._files.items() if os.path.isfile(file)}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        loader = _Loader(name, self._files[name])
        loader.values = self._values[name]
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)


class _Loader(SourceFileLoader):
    """Runs a module, and then gives it the values that it has in the parent."""

    values: bytes

    def exec_module(self, module: ModuleType) -> None:
        open_before = _open_descriptors()
        super().exec_module(module)
        opened, values = _open_descriptors() - open_before, pickle.loads(self.values)
        # A descriptor or an address that the import obtained means something only here.
        handles = {
            name: own
            for name, own in vars(module).items()
            if type(own) is int
            and (own in opened or own >> 32 > 0)
            and values.get(name, own) != own
        }
        literals = getattr(self.get_code(self.name), "co_consts", ()) if handles else ()
        for name, value in values.items():
            if name not in handles or handles[name] in literals:
                _set_value(vars(module), name, value)


def _open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else ()
    return {fd for fd in listed if os.path.exists(f"/dev/fd/{fd}")}  # not the listing's own


def _settings_in(variables: Variables) -> Variables:
    """Its small plain values, less those that record what the module has done in this process.

    A flag such as `connected` would be a lie without the connection that was set with it.
    """
    items = list(variables.items())
    plain = {k: v for k, v in items if str(k)[:2] != "__" and is_small_and_plain(v)}
    state: set[str] = set()
    for names in assignments(variables).values():
        is_settings = names & variables.keys() <= plain.keys()
        state.update(name for name in names if name.startswith("_") or not is_settings)
    return {name: value for name, value in plain.items() if name not in state}


def _set_value(variables: Variables, name: str, value: Any) -> None:
    own = variables.get(name, ...)
    if type(own) is not type(value) or type(own) not in (dict, list, set):
        if not is_same_plain(own, value):
            variables[name] = value
    elif is_small_and_plain(own):  # the module may hold it elsewhere too
        own.clear()
        (own.extend if type(own) is list else own.update)(value)
