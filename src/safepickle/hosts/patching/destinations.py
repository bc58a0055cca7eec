"""How the code travels that a host fails on, such as a lambda. All other code is the host's."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from safepickle.dumping.destination import Destination, used_globals
from safepickle.introspect import origins
from safepickle.rebuild import functions, script, tracking
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.rebuild.instances import fill_raw
from safepickle.reducers.calls import Call, Recipe, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context, Globals
from safepickle.reducers.definitions.functions import submodules_used
from safepickle.script.loader import home_module, script_name
from safepickle.script.namespace import is_main


class HostDestination(Destination):
    """By value, with copies of its globals, and a class is never taken for the loader's own."""

    def takes(self, obj: FunctionType | type) -> bool:
        """Whether a function or class is ours to write, though the host would not complain."""
        return False

    def class_digest(self, cls: type, context: Context) -> None:
        return None


class WithModules(HostDestination):
    """Beside a cloudpickle, which lists the modules that go by value, and keys the classes."""

    def __init__(self, peer: Any, lacks: Callable[[str], bool] | None = None) -> None:
        super().__init__(lacks)
        self._peer = peer
        self.sends_modules |= bool(peer._PICKLE_BY_VALUE_MODULES)

    def module_by_value(self, name: str) -> bool:
        is_listed = origins.is_within(name, self._peer._PICKLE_BY_VALUE_MODULES)
        return is_listed or super().module_by_value(name)

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            if context.by_name(obj):
                return inner(obj, context)
            # Its other payloads may have brought the class to the loader already.
            hosts_key = self._peer._get_or_create_tracker_id(obj)
            answer = inner(obj, context)
            if type(answer) is not tuple:
                return answer
            own_key = tracking.key_of(obj)
            arguments = tuple(hosts_key if part is own_key else part for part in answer[1])
            return answer[0], arguments, *answer[2:]

        return reduce


class ByName(HostDestination):
    """Beside plain pickle. The script's classes and functions keep their names.

    A function that only a lambda needs has a copy. With `prefers_own`, that serves only a loader
    whose script lacks the function.
    """

    def __init__(self, prefers_own: bool = True) -> None:
        self._prefers_own = prefers_own
        self._helpers: dict[int, object] = {}

    def takes(self, obj: FunctionType | type) -> bool:
        return id(obj) in self._helpers

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if getattr(obj, "__module__", None) not in SCRIPT_NAMES:
            return super().by_name(obj, context)
        return script_name(obj) is not None and not self.takes(obj)

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or cls is not FunctionType:
            return inner

        def reduce(func: FunctionType, context: Context) -> Reduction:
            copy = inner(func, context)
            return own_or_copy(func, copy) if self._prefers_own and self.takes(func) else copy

        return reduce

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        found = super().globals_of(func, context)
        for value in (*found.carried.values(), *closure_variables(func).values()):
            is_scripts = type(value) is FunctionType and value.__module__ in SCRIPT_NAMES
            if is_scripts and script_name(value):
                self._helpers[id(value)] = value
        return found


class LoadersGlobals(HostDestination):
    """As with dill, no globals travel: a function uses those of its module in the loader.

    With `classes_by_name`, the script's classes keep their names.
    """

    def __init__(self, classes_by_name: bool) -> None:
        self._classes_by_name = classes_by_name

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if self._classes_by_name and isinstance(obj, type) and obj.__module__ in SCRIPT_NAMES:
            return script_name(obj) is not None
        return super().by_name(obj, context)

    def script_globals(self) -> Call:
        return Call(script.namespace)

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        if not is_main(func.__globals__):
            return home_module(func, context) or super().globals_of(func, context)
        namespace = context.shared("script's globals", None, self.script_globals)
        return Globals(namespace, {}, submodules_used(func, used_globals(func).values()))


def in_two_steps(copy: Recipe) -> tuple[Any, tuple[Any, ...], Any, Any]:
    """A by-value reduction as what makes the object, its arguments, its setter and its state."""
    padded: Any = (*copy, None, None, None, None)
    make, arguments, state, _, _, fill = padded[:6]
    return make, arguments, fill or fill_raw, state


def own_or_copy(obj: Any, copy: Reduction) -> Reduction:
    """The loader's own function of this name if its script has one, and otherwise `copy`."""
    if not isinstance(copy, tuple) or script_name(obj) is None:
        return copy
    make, arguments, fill, state = in_two_steps(copy)
    name = "__main__", obj.__qualname__
    return two_phase(
        functions.own_or_copy,
        (*name, make, arguments),
        functions.fill_unless_own,
        (*name, fill, state),
    )
