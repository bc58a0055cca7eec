"""The destination of a patched dill: the script's functions use the loader's `__main__`."""

from __future__ import annotations

import os
import sys
from types import FunctionType, ModuleType

from safepickle.dumping.destination import Destination, private_namespace, used_globals
from safepickle.rebuild import functions, names, script
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers import origins
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, Globals
from safepickle.reducers.functions import lacks_module, module_identity, submodules_used
from safepickle.script import class_rules
from safepickle.script.namespace import assignments, main_variables


def home_module(func: FunctionType, context: Context) -> Globals | None:
    """As with dill, a closure from an imported module uses that module's globals at the load."""
    variables = func.__globals__
    name = variables.get("__name__")
    if type(name) is not str or name in SCRIPT_NAMES or context.module_by_value(name):
        return None
    if getattr(sys.modules.get(name), "__dict__", None) is not variables:
        return None
    key = "home", id(variables)
    if lacks_module(name, context):  # then copies serve
        copies = private_namespace(variables, context)
        home = context.shared(key, variables, lambda: Call(functions.home, name, copies))
        used = {k: v for k, v in used_globals(func).items() if context.mark_optional(v)}
        return Globals(home, {}, [Call(functions.supply, home, used)])
    return Globals(context.shared(key, variables, lambda: Call(vars, Call(names.module, name))), {})


def script_name(obj: object) -> str | None:
    """The name by which the script offers a function or class."""
    qualname = getattr(obj, "__qualname__", "<")
    return qualname if origins.resolve("__main__", qualname) is obj else None


class LoadersMain(Destination):
    """`byref` and `recurse` are dill's. With `carries`, copies stand in for missing globals."""

    def __init__(self, byref: bool = False, recurse: bool = False, carries: bool = True) -> None:
        self._byref, self._recurse, self._carries = byref, recurse, carries
        self.modules_in_use: set[int] = set()
        self.root: object = None  # a class that is dumped alone is cloned, as `dill.copy` promises

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            reduction = inner(obj, context)
            is_found = hasattr(obj, "_fields") and script_name(obj)  # as dill finds a named tuple
            if obj is self.root and not is_found and class_rules.is_by_value(reduction):
                key = Call(bytes.hex, Call(os.urandom, 16))
                return class_rules.adapted(reduction, script.fill_if_new, key=key)
            return class_rules.like_dill(obj, reduction, script_name(obj), None)

        return reduce

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if self._byref and isinstance(obj, type) and obj.__module__ == "__main__":
            return script_name(obj) is not None
        return super().by_name(obj, context)

    def class_digest(self, cls: type) -> None:
        return None

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        used = used_globals(func)
        self.modules_in_use.update(id(v) for v in used.values() if isinstance(v, ModuleType))
        if self._recurse or func.__globals__ is not main_variables():
            home = None if self._recurse else home_module(func, context)
            return home or super().globals_of(func, context)
        used = used if self._carries else {}
        copies = {name: value for name, value in used.items() if context.mark_optional(value)}
        needed = tuple(used) if len(copies) == len(used) else ()
        home_or_copies = Call(script.home_or, context.shared("copies", None, _copies), needed)
        steps = [Call(dict.setdefault, home_or_copies, *item) for item in copies.items()]
        return Globals(home_or_copies, {}, [*steps, *submodules_used(func, copies.values())])


def _copies() -> Call:
    assigned = frozenset().union(*assignments(main_variables()).values())
    return Call(script.Copies, module_identity(main_variables()), tuple(sorted(assigned)))
