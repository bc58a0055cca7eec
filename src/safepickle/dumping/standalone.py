"""`standalone=True`: each function of ours that a payload would name is carried as source."""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Any

from safepickle import errors
from safepickle.dumping import rebuild_source
from safepickle.dumping.destination import Stored
from safepickle.errors import UnpicklableError
from safepickle.introspect import origins
from safepickle.rebuild import standalone as rebuild
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context

_ABSENT_AT_THE_LOAD = ("safepickle", "cloudpickle", "dill", "multiprocess")
# Runs the source of `rebuild.standalone.find`, and gives that function.
BOOTSTRAP = "exec(safepickle_standalone, globals()) or find"


class Standalone(Stored):
    """A process that has neither safepickle nor its dependencies."""

    sends_modules, shares_module_globals = True, False

    def module_by_value(self, name: str) -> bool:
        return origins.package_of(name) in _ABSENT_AT_THE_LOAD

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if not issubclass(cls, (type, FunctionType, ModuleType)):
            return inner

        def reduce(obj: Any, context: Context) -> Reduction:
            is_module = isinstance(obj, ModuleType)
            module: Any = vars(obj).get("__name__") if is_module else obj.__module__
            is_absent = type(module) is str and self.module_by_value(module)
            if is_absent and (is_module or origins.resolve(module, obj.__qualname__) is obj):
                return carried(obj, module)
            return NotImplemented if inner is None else inner(obj, context)

        return reduce


def carried(obj: Any, module: str) -> Reduction:
    """One of our own functions or classes, as its source."""
    package = rebuild_source.package_name()
    if obj is rebuild.find:
        parts = rebuild_source.parts_for("rebuild.standalone", "find")
        return eval, (BOOTSTRAP, {"safepickle_standalone": "\n".join(p[2] for p in parts)})
    is_error_class = getattr(errors, obj.__name__, None) is obj  # the only public ones that can go
    module = "errors" if is_error_class else module.removeprefix("safepickle.")
    if isinstance(obj, ModuleType) or not rebuild_source.can_carry(module, obj.__qualname__):
        raise UnpicklableError(
            "a standalone payload must load without safepickle and its dependencies. "
            "Leave this out, or dump without standalone=True"
        )
    # Each part is one object for the whole process, so pickle writes it once in a payload.
    parts = rebuild_source.parts_for(module, obj.__name__)
    return rebuild.find, (package, module, obj.__name__, *parts)
