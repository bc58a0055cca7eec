"""The destination of a saved module: its code goes by value, and uses the loader's module."""

from __future__ import annotations

import marshal
from types import CodeType, FunctionType, ModuleType

from safepickle.dumping.destination import Destination
from safepickle.introspect.statements import cell_statement
from safepickle.rebuild import saved_modules, tracking
from safepickle.rebuild.bytecode import marshal_code
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, Globals
from safepickle.script.loader import home_module


class SavedModule(Destination):
    """No globals travel with a function, since each is saved as a variable of its own.

    The pickler's memo must have the module and its globals, as references to the loader's.
    """

    def __init__(self, module: ModuleType) -> None:
        self._variables = vars(module)
        self._name: str = self._variables["__name__"]
        self.sends_modules = self._name != "__main__"

    def module_by_value(self, name: str) -> bool:
        return name == self._name

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        """A wrapper that the module put in place of a library's function has that one's name."""
        is_own = type(obj) is FunctionType and obj.__globals__ is self._variables
        return not is_own and super().by_name(obj, context)

    def class_digest(self, cls: type, context: Context) -> None:
        return None

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            reduction = inner(obj, context)
            if obj.__module__ != self._name or type(reduction) is not tuple:
                return reduction
            make, arguments, *rest = reduction
            key, new_key = tracking.key_of(obj), Call(saved_modules.class_key)
            return make, tuple(new_key if part is key else part for part in arguments), *rest

        return reduce

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        if func.__globals__ is not self._variables:
            return home_module(func, context) or super().globals_of(func, context)
        return Globals(self._variables, {}, () if context.portable else _cell_source(func.__code__))


def _cell_source(code: CodeType) -> list[Call]:
    """The statement that defined a function in a notebook. The rest of its cell is history."""
    lines = cell_statement(code)
    if not lines:
        return []
    filename = marshal.loads(marshal_code(code.replace(co_consts=()))).co_filename
    return [Call(saved_modules.cell_source, filename, lines)]
