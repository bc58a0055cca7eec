"""The user's own modules, for workers that import them afresh: their files and plain values."""

from __future__ import annotations

import importlib.util
import os
import pickle
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from safepickle.errors import type_name
from safepickle.introspect import origins
from safepickle.rebuild.definition import is_behaviour, is_dunder
from safepickle.rebuild.script import is_same_plain
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Variables
from safepickle.script.namespace import assignments, is_small_and_plain

_MUTABLE = (dict, list, set)
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace")
_has_users_file: dict[str, bool] = {}


class UserModules:
    """In a worker it is a finder too, so a module that was loaded by its path can be imported."""

    def __init__(self) -> None:
        self._files: dict[str, str] = {}
        self._values: dict[str, bytes] = {}
        self._places: dict[int, tuple[ModuleType, str, object, bytes]] = {}
        for name, module in sys.modules.copy().items():
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if type(file) is not str or name in ("__main__", "__mp_main__"):
                continue
            if file not in _has_users_file:
                _has_users_file[file] = file.endswith(".py") and origins.is_local(name)
            if _has_users_file[file] and module.__name__ == name:
                self._files[name] = os.path.abspath(file)
                self._note(module)

    def _note(self, module: ModuleType) -> None:
        values, attributes = _settings_in(vars(module)), {}
        for name, value in list(vars(module).items()):
            if (own := _plain_attributes(value, module)) is not None:
                attributes[name] = own
            is_mutable = type(value) in _MUTABLE and name in values
            if is_mutable or (own is not None and not isinstance(value, type)):
                self._places[id(value)] = (
                    module,
                    name,
                    value,
                    pickle.dumps(value if is_mutable else own),
                )
        self._values[module.__name__] = pickle.dumps((values, attributes))

    def __getstate__(self) -> dict[str, object]:
        return {"_files": self._files, "_values": self._values}

    def stand_in(self, value: object) -> object:
        """What to send for a global: the module's own object, if the worker's will be the same."""
        if id(value) in self._places:
            module, name, _, state = self._places[id(value)]
            now = value if type(value) in _MUTABLE else _plain_attributes(value, module)
            if is_small_and_plain(now) and pickle.dumps(now) == state:
                return Call(getattr, module, name)
        return value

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
        opened, (values, attributes) = _open_descriptors() - open_before, pickle.loads(self.values)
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
        for name, settings in attributes.items():
            owner = vars(module).get(name)
            own = _plain_attributes(owner, module)
            if own is None or any(type(v) is int and v in opened for v in own.values()):
                continue
            for key, value in settings.items():
                if not isinstance(owner, type):
                    _set_value(vars(owner), key, value)
                elif not is_same_plain(own.get(key, ...), value):
                    type.__setattr__(owner, key, value)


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


def _plain_attributes(value: Any, module: ModuleType) -> Variables | None:
    """Those of a class or object that only holds settings, such as `Config` or a `Namespace`."""
    kind = type(value)
    is_simple = kind.__base__ is object and kind.__dictoffset__ and not hasattr(kind, "__slots__")
    if kind is type and value.__module__ == module.__name__:
        body = vars(value).items()
        data = {k: v for k, v in body if not (is_dunder(k) or is_behaviour(v))}
    elif type_name(kind) in _NAMESPACES or (is_simple and origins.is_local(str(kind.__module__))):
        data = dict(vars(value))
    else:
        return None
    return data if is_small_and_plain(data) else None


def _set_value(variables: Variables, name: str, value: Any) -> None:
    own = variables.get(name, ...)
    if type(own) is not type(value) or type(own) not in _MUTABLE:
        if not is_same_plain(own, value):
            variables[name] = value
    elif is_small_and_plain(own):  # the module may hold it elsewhere too
        own.clear()
        (own.extend if type(own) is list else own.update)(value)
