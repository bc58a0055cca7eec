"""The pickler behind a patched `dill.Pickler`. It keeps what programs rely on dill for."""

from __future__ import annotations

import io
import sys
from types import FunctionType, ModuleType
from typing import Any

import dill

from safepickle.dumping.dill_pickler import DillPickler
from safepickle.pool.inherited import ModuleSession, SplitContext
from safepickle.rebuild import script
from safepickle.reducers import origins
from safepickle.reducers.calls import Call


class DillSession(ModuleSession):
    """Without `recurse`, dill gives a script's function the loader's own `__main__` for globals.

    So does this, if the loader's has every name that the function uses. If not, they travel.
    """

    def __init__(self, protocol: int, byref: bool, recurse: bool, carries: bool) -> None:
        super().__init__(protocol)
        self.byref, self.recurse, self.carries = byref, recurse, carries
        self.modules_in_use: set[int] = set()
        self._home: Any = None

    def by_name(self, obj: FunctionType | type) -> bool:
        if self.byref and isinstance(obj, type) and obj.__module__ == "__main__":
            return origins.resolve("__main__", obj.__qualname__) is obj
        return super().by_name(obj)

    def is_imported(self, variables: dict[str, Any]) -> bool:
        return not self.recurse and super().is_imported(variables)

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
        if not self.carries and self._shares_globals(func.__globals__):
            names = ()
        carried = super().carried_globals(func, names)
        self.modules_in_use.update(id(v) for v in carried.values() if isinstance(v, ModuleType))
        if not self._shares_globals(func.__globals__):
            return carried
        copyable = {name: value for name, value in carried.items() if self.mark_optional(value)}
        needed = tuple(carried) if len(copyable) == len(carried) else ()
        private = SplitContext.namespace(self, func.__globals__)
        home = self._home = Call(script.home_or, private, needed)
        return {
            name: value
            if isinstance(value, ModuleType)
            else Call(dict.setdefault, home, name, value)
            for name, value in copyable.items()
        }

    def namespace(self, variables: dict[str, Any]) -> Any:
        """Asked for right after the same function's `carried_globals`."""
        return self._home if self._shares_globals(variables) else super().namespace(variables)

    def _shares_globals(self, variables: dict[str, Any]) -> bool:
        return not self.recurse and variables is vars(sys.modules["__main__"])


class DillEngine(DillPickler):
    def __init__(self, host: Any, file: Any, **options: Any) -> None:
        super().__init__(file, host.proto, **options)
        carries = options.get("recurse") is None  # `recurse=False` asks for no globals
        self.dump_context: DillSession = DillSession(
            host.proto, host._byref, host._recurse, carries
        )
        self._chose_file_mode = options.get("fmode") is not None or host._fmode != dill.HANDLE_FMODE
        if hasattr(host, "dispatch_table"):
            self.dispatch_table = host.dispatch_table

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
            return is_users and id(obj) not in self.dump_context.modules_in_use
        return self._chose_file_mode and issubclass(cls, io.IOBase) and cls in dill.Pickler.dispatch
