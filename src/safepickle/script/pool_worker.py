"""The destinations of `safepickle.Pool`: a worker that never ran the script, and the way back."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Container
from types import FunctionType, ModuleType
from typing import Any

from safepickle.dumping.destination import Destination, used_globals
from safepickle.rebuild import names, script, tracking
from safepickle.rebuild.bytecode import facts_of
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, Globals, Variables
from safepickle.reducers.functions import submodules_used
from safepickle.reducers.places import NEW_OBJECT
from safepickle.script import class_rules
from safepickle.script.namespace import FUNCTION_TYPES, is_main, main_variables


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
    return spec is None and type(module) is ModuleType and vars(module) is not main_variables()


def are_kept_in_step(variables: Variables) -> bool:
    """Whether these globals are the script's. A function with any others carries copies."""
    # Profilers and runpy give a script a namespace of its own. A loaded copy has no __cached__.
    is_run = "__cached__" in variables and variables.get("__name__") == "__main__"
    return is_run or is_main(variables)


class ToWorker(Destination):
    """The script's functions use the worker's `__main__`. Their globals are listed, not carried."""

    sends_modules = shares_module_globals = True

    def __init__(self) -> None:
        self.needs: dict[str, Variables] = {}
        self.functions: list[FunctionType] = []
        self.classes: dict[str, type] = {}

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not (cls is object or issubclass(cls, type)):
            return inner

        def reduce_class(obj: type, context: Context) -> Reduction:
            reduction = inner(obj, context)
            if obj.__module__ != "__main__" or not class_rules.is_by_value(reduction):
                return reduction
            if "<" not in obj.__qualname__:
                self.classes[tracking.key_of(obj)] = obj
            if main_variables().get(obj.__name__) is obj:  # where a task's own pickle looks for it
                self.needs[obj.__name__] = main_variables()
            return class_rules.adapted(reduction, script.fill_bound)

        def reduce_sentinel(obj: object, context: Context) -> Reduction:
            """A bare `object()` is only its identity, which must last from payload to payload."""
            reduction = inner(obj, context)
            if reduction is not NotImplemented and reduction is not NEW_OBJECT:
                return reduction
            key = names.KEY_BY_SENTINEL.setdefault(obj, os.urandom(16).hex())
            names.SENTINEL_BY_KEY[key] = obj
            return names.script_sentinel, (key,)

        return reduce_sentinel if cls is object else reduce_class

    def module_by_value(self, name: str) -> bool:
        return cannot_be_imported(name)

    def class_digest(self, cls: type) -> None:
        return None

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        variables = func.__globals__
        if not are_kept_in_step(variables):
            return super().globals_of(func, context)
        self.functions.append(func)
        self.needs.update(dict.fromkeys(facts_of(func.__code__).global_names, variables))
        steps = submodules_used(func, used_globals(func).values())
        return Globals(Call(script.namespace), {}, steps)

    def reference(self, func: Any) -> object:
        """A function that is a global goes as one, so that a worker keeps it between calls."""
        name = getattr(func, "__name__", None) if type(func) in FUNCTION_TYPES else None
        if name is None or func.__module__ != "__main__" or main_variables().get(name) is not func:
            return func
        self.needs[name] = main_variables()
        return Call(operator.getitem, Call(script.namespace), name)


class FromWorker(Destination):
    """A class that the parent sent goes home as its key, without the worker's globals."""

    shares_module_globals = True

    def __init__(self, parents_classes: Container[str]) -> None:
        self._parents_classes = parents_classes

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            record = tracking.copy_record(obj)
            if record is not None and record.key in self._parents_classes:
                return tracking.find, (record.key,)
            return inner(obj, context)

        return reduce
