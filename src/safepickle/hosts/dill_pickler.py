"""The pickler behind a patched `dill.Pickler`. It keeps what programs rely on dill for."""

from __future__ import annotations

import io
import sys
from types import ModuleType
from typing import Any

import dill

from safepickle.dumping.dill_pickler import DillPickler
from safepickle.hosts.takeover import host_context
from safepickle.reducers import origins
from safepickle.script.loader import LoadersMain


class _Stock(dill.Pickler):  # type: ignore[misc]
    """The patch leaves subclasses alone."""


class PatchedDillPickler(DillPickler):
    """Ours, with the settings of the `dill.Pickler` that it writes for."""

    def __init__(self, host: Any, file: Any, **options: Any) -> None:
        super().__init__(file, host.proto, **options)
        carries = options.get("recurse") is None  # `recurse=False` asks for no globals
        self._destination = LoadersMain(host._byref, host._recurse, carries)
        self.dump_context = host_context(
            host.proto, self._destination, lambda obj: _Stock(io.BytesIO()).dump(obj), is_dills=True
        )
        self._chose_file_mode = options.get("fmode") is not None or host._fmode != dill.HANDLE_FMODE
        if hasattr(host, "dispatch_table"):
            self.dispatch_table = host.dispatch_table

    def dump(self, obj: Any) -> None:
        self._destination.root = obj
        super().dump(obj)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if id(obj) not in self.memo and self._is_dills(obj):
            dill.Pickler.dispatch[type(obj)](self, obj)
        else:
            DillPickler.save(self, obj, save_persistent_id)

    def _is_dills(self, obj: Any) -> bool:
        """A module's `__dict__` by reference, a user's module with its state, a file by `fmode`."""
        cls = type(obj)
        if cls is dict:
            name = obj.get("__name__")
            return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is obj
        if cls is ModuleType:
            is_users = obj.__name__ == "__main__" or origins.is_local(obj.__name__)
            return is_users and id(obj) not in self._destination.modules_in_use
        return self._chose_file_mode and issubclass(cls, io.IOBase) and cls in dill.Pickler.dispatch
