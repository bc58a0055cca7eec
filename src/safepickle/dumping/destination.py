"""Where a payload is going, which decides how code travels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.introspect.decorators import is_planted
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.definition import definition
from safepickle.reducers.by_name import settings
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, Globals, Variables
from safepickle.reducers.definitions.functions import lacks_module, module_identity, submodules_used

if TYPE_CHECKING:
    from safepickle.introspect import script_identity
    from safepickle.reducers.definitions import snapshots
else:
    snapshots = lazy_module("reducers.definitions.snapshots")
    script_identity = lazy_module("introspect.script_identity")


class Destination:
    """Another process: the script's code goes by value, with copies of its globals."""

    _lacks: Callable[[str], bool] | None = None

    def __init__(self, lacks: Callable[[str], bool] | None = None) -> None:
        """`lacks` tells, by a module's name, whether the loader cannot import it."""
        if lacks is not None:
            self._lacks, self.sends_modules = lacks, True

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        """The reducer for a type, given the one that any dump would use."""
        return inner

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        """Whether the loader finds this function or class by its qualified name."""
        module = getattr(obj, "__module__", None)
        if module == "__main__" or type(module) is not str:
            return False
        home, name = sys.modules.get(module), obj.__qualname__
        is_global = type(home) is ModuleType and home.__dict__.get(name) is obj  # as most are
        # pickle splits a name at its dots, even if the module has all of it as one key.
        if not (is_global and name.isidentifier()) and origins.resolve(module, name) is not obj:
            return False
        if is_planted(obj):  # the module's import would not make it
            return False
        return not (context.sends_modules and context.module_by_value(module))

    def module_by_value(self, name: str) -> bool:
        """Whether the loader cannot import this module. Such a destination `sends_modules`."""
        return self._lacks is not None and self._lacks(name)

    def has_places_in(self, module: str) -> bool:
        """Whether an object of no listed type may go by its place in a module."""
        return True

    sends_modules = False
    sends_script_globals = False  # on their own, for the code that a worker has
    # Whether a module's function that a decorator hid uses that module's globals at the load.
    shares_module_globals = False

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        """How a function that goes by value gets its globals."""
        carried = used_globals(func)
        namespace = private_namespace(func.__globals__, context)
        steps = submodules_used(func, carried.values()) if carried else ()
        return Globals(namespace, carried, steps)

    def stand_in_for(self, obj: object) -> Reduction | None:
        """What goes in the place of an object that has failed to dump, if anything can."""
        return None

    def class_digest(self, cls: type, context: Context) -> Any:
        """With this, the loader uses a class of its own script that has the same definition."""
        in_script = cls.__module__ == "__main__" and "<" not in cls.__qualname__
        return definition(cls) if in_script else None


class Stored(Destination):
    """Where `dumps` and files go: any process, at any time, a later run of this script too."""

    def __init__(self, byref: bool = False) -> None:
        """With `byref`, the script's classes and functions go by name, as in pickle."""
        self._byref = byref

    shares_module_globals = True

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if self._byref and getattr(obj, "__module__", None) == "__main__":
            return origins.resolve("__main__", obj.__qualname__) is obj
        return super().by_name(obj, context)

    def class_digest(self, cls: type, context: Context) -> Any:
        """The class's snapshot, by which the loader chooses between it and a class that it has."""
        describer = context.once_per_dump(_new_describer, None)
        by_value = context.module_by_value if context.sends_modules else None
        snapshot = describer.snapshot_of(cls, lambda _, v: settings.named(v) is None, by_value)
        if cls.__module__ == "__main__" and origins.resolve("__main__", cls.__qualname__) is cls:
            return *snapshot[:-1], tuple(script_identity.running_script())
        return tuple(snapshot)


ANYWHERE = Stored()


def _new_describer(_: None) -> snapshots.Describer:
    return snapshots.Describer()


def used_globals(func: FunctionType) -> Variables:
    variables = func.__globals__
    names = facts_of(func.__code__).global_names
    return {name: variables[name] for name in names if name in variables} if names else {}


def private_namespace(variables: Variables, context: Context) -> object:
    """What loads as the globals of the payload's own copies of functions from one module."""

    def make() -> object:
        name = variables.get("__name__")
        if type(name) is str and _goes_by_value(name, variables, context):
            return Call(vars, context.blank_module(variables, ModuleType))
        return module_identity(variables)

    return context.shared(id(variables), variables, make)


def _goes_by_value(name: str, variables: Variables, context: Context) -> bool:
    """Whether the module of these globals would, if the payload held it."""
    if name not in sys.modules or context.module_by_value(name):
        return True
    if name == "__main__" or variables.get("__spec__") is None:
        return False
    is_another = getattr(sys.modules[name], "__file__", None) != variables.get("__file__")
    return is_another or lacks_module(name, context)
