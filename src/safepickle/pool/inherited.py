"""The rule for `__main__` in patched pools and pipes.

What the child has already, inherited or imported again, goes by name and uses the child's globals.
What it lacks, or what has been redefined since, travels by value and joins those globals.
"""

from __future__ import annotations

import copyreg
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import private_namespace
from safepickle.dumping.driver import dump_chunks
from safepickle.errors import UnpicklableError
from safepickle.pool.heirs import Has, MainSnapshot, assigned_globals, is_small_constant, relatives
from safepickle.rebuild import names, script, tracking
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.definition import stamp
from safepickle.reducers import origins
from safepickle.reducers.calls import Call, Reduction, filled
from safepickle.reducers.context import BuiltinReducer, Globals
from safepickle.reducers.functions import submodules_used

_SCRIPTS = ("__main__", "__mp_main__")
_CACHE = type(functools.lru_cache(len))
# The hosts' stand-ins for what pickle once lacked. They lose `super().f`, and attributes.
_OUTDATED_REDUCERS = ("_reduce_method", "_reduce_partial")


class HostTable:
    """A host's reducers. Some hand over a descriptor, so each runs once for an object."""

    def __init__(self, table: Mapping[type, Any]) -> None:
        self._table = table
        self._reductions: dict[int, tuple[Any, Reduction]] = {}

    def get(self, cls: type) -> Callable[[Any], Reduction] | None:
        reducer = self._table.get(cls)
        if reducer is None or reducer is copyreg.dispatch_table.get(cls):
            return None
        if getattr(reducer, "__name__", None) in _OUTDATED_REDUCERS:
            return None
        if getattr(reducer, "__module__", None) == "cloudpickle.cloudpickle":
            return None
        return functools.partial(_once, self._reductions, reducer)


def _once(done: dict[int, Any], reducer: Callable[[Any], Reduction], obj: Any) -> Reduction:
    if id(obj) not in done:
        done[id(obj)] = obj, reducer(obj)
    return done[id(obj)][1]


class SplitContext(DumpContext):
    """Asks for a function's namespace and its carried globals in turn."""

    def __init__(self, *options: Any) -> None:
        super().__init__(*options, wrappers=[lambda _, inner: inner])

    def globals_of(self, func: FunctionType) -> Globals:
        carried = self.carried_globals(func, facts_of(func.__code__).global_names)
        steps = submodules_used(func, carried.values())
        return Globals(self.namespace(func.__globals__), carried, steps)

    def namespace(self, variables: dict[str, Any]) -> Any:
        return private_namespace(variables, self)

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: func.__globals__[name] for name in names if name in func.__globals__}


class ModuleSession(SplitContext):
    """As with dill, a closure from an imported module uses that module's globals at the load."""

    def is_imported(self, variables: dict[str, Any]) -> bool:
        name = variables.get("__name__")
        if type(name) is not str or name in _SCRIPTS or self.module_by_value(name):
            return False
        return getattr(sys.modules.get(name), "__dict__", None) is variables

    def namespace(self, variables: dict[str, Any]) -> Any:
        if not self.is_imported(variables):
            return super().namespace(variables)
        module = Call(names.module, variables["__name__"])
        return self.shared(("home", id(variables)), variables, lambda: Call(vars, module))

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
        return {} if self.is_imported(func.__globals__) else super().carried_globals(func, names)


class InheritedSession(ModuleSession):
    """For a payload that goes to one of `heirs`: by default a running child, or the parent.

    With `strangers`, it may also go to a process that runs another script.
    """

    def __init__(
        self,
        protocol: int = 5,
        *options: Any,
        heirs: Sequence[MainSnapshot] | None = None,
        table: Mapping[type, Any] | None = None,
        strangers: bool = False,
    ) -> None:
        super().__init__(protocol, *options)
        self.table: Any = None if table is None else HostTable(table)
        self._heirs = heirs
        self._assigned_names: frozenset[str] | None = None
        self._strangers = strangers
        self._copying = False  # this is the dump of a copy that goes beside a name

    @property
    def heirs(self) -> Sequence[MainSnapshot]:
        """With no process to send to yet, the receiver is taken for one that is forked later."""
        self._heirs = self._heirs or relatives() or [MainSnapshot("fork")]
        return self._heirs

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        plan = super().reducer_for(cls)
        if cls is FunctionType or cls is _CACHE or issubclass(cls, type):
            plan = self.reducers[cls] = functools.partial(_reduce_definition, plan)
        return plan

    def by_name(self, obj: FunctionType | type) -> bool:
        if getattr(obj, "__module__", None) not in _SCRIPTS:
            return super().by_name(obj)
        return not self._strangers and self._holdings(obj) == {Has.SAME}

    def namespace(self, variables: dict[str, Any]) -> Any:
        if not _is_script(variables):
            return super().namespace(variables)
        return self.shared("script's globals", None, lambda: Call(script.namespace))

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
        if not _is_script(func.__globals__):
            return super().carried_globals(func, names)
        return self._needs(names, by_value=True)

    def reduce_from_script(self, obj: Any, by_value: Callable[[], Reduction]) -> Reduction:
        """A function or class whose module is `__main__`."""
        holdings = self._holdings(obj)
        if holdings == {Has.SAME} and not self._strangers:
            needs = self._needs(_globals_used(obj), by_value=False)
            if not needs:
                return NotImplemented
            return filled(script.named, (obj.__qualname__,), script.settled, needs)
        if self._copying or holdings.isdisjoint({Has.SAME, Has.UNKNOWN}):
            return by_value()
        return self.shared(("either", id(obj)), obj, lambda: self._name_and_copy(obj))

    def _name_and_copy(self, obj: Any) -> Reduction:
        """Only the receiver can tell whether it has `obj`."""
        context = InheritedSession(self.protocol, heirs=self.heirs, strangers=self._strangers)
        context.table, context._copying = self.table, True
        try:
            copy = b"".join(dump_chunks(obj, context))
        except UnpicklableError:  # those that have it need no copy
            return script.named, (obj.__qualname__,)
        name = obj.__qualname__.partition(".")[0]
        newer_for = self._newer_for(name, origins.resolve("__main__", name))
        arguments = obj.__qualname__, script.family, newer_for, copy
        needs = self._needs(_globals_used(obj), by_value=False)
        return filled(script.named_or_copy, arguments, script.settled, needs or None)

    def _holdings(self, obj: Any) -> set[Has]:
        qualname = getattr(obj, "__qualname__", "<")
        if origins.resolve("__main__", qualname) is not obj:
            return {Has.NOTHING}
        name = qualname.partition(".")[0]
        value = origins.resolve("__main__", name)
        return {heir.has(name, value) for heir in self.heirs}

    def _needs(self, names: Iterable[str], by_value: bool) -> dict[str, Any]:
        """What the receiver may lack of the globals `names`, and of those that these use."""
        variables = script.namespace()
        needs, seen = {}, set()
        waiting = [(name, by_value) for name in names]
        for name, direct in waiting:
            if name in seen or name not in variables:
                continue
            seen.add(name)
            value = variables[name]
            holdings = {heir.has(name, value) for heir in self.heirs}
            if holdings != {Has.SAME} and self._travels(name, value, holdings, direct):
                needs[name] = self._delivery(name, value)
            elif _is_definition(value):
                waiting += [(used, False) for used in _globals_used(value)]
        return needs

    def _travels(self, name: str, value: Any, holdings: set[Has], direct: bool) -> bool:
        """Data stays where it may be large and is not missed: a function that goes by name keeps
        the child's, and any function keeps what an initializer may have set."""
        had = any(heir.had(name) for heir in self.heirs)
        if had and name in self._assigned and not _is_definition(value):
            return False
        if direct and holdings.isdisjoint({Has.SAME, Has.UNKNOWN}):
            required = not had and name not in self._assigned
            return required or self.mark_optional(value)
        if _is_definition(value) or isinstance(value, ModuleType):
            return self.mark_optional(value)
        return is_small_constant(value) and (direct or not all(h.had(name) for h in self.heirs))

    def _delivery(self, name: str, value: Any) -> Any:
        if isinstance(value, ModuleType):  # bare, so that the submodules in use are found
            return value
        return self.shared(
            ("global", name, id(value)),
            value,
            lambda: Call(script.settle, name, value, _version(value), self._newer_for(name, value)),
        )

    def _newer_for(self, name: str, value: Any) -> tuple[bytes, ...]:
        if name in self._assigned and not _is_definition(value):
            return ()
        return tuple(heir.token for heir in self.heirs if heir.has(name, value) is Has.OLDER)

    @property
    def _assigned(self) -> frozenset[str]:
        """The globals that the script's functions set, so that each process has its own."""
        if self._assigned_names is None:
            values = filter(_is_from_script, list(script.namespace().values()))
            codes = [func.__code__ for value in values for func in script.functions_of(value)]
            self._assigned_names = frozenset().union(*map(assigned_globals, codes))
        return self._assigned_names


def _reduce_definition(
    plan: BuiltinReducer | None, obj: Any, context: InheritedSession
) -> Reduction:
    if plan is None:
        return NotImplemented
    if getattr(obj, "__module__", None) not in _SCRIPTS:
        return plan(obj, context)
    return context.reduce_from_script(obj, lambda: plan(obj, context))


def _is_script(variables: dict[str, Any]) -> bool:
    return variables is script.namespace() or variables is vars(sys.modules["__main__"])


def _is_definition(value: Any) -> bool:
    return type(value) in (FunctionType, _CACHE) or issubclass(type(value), type)


def _is_from_script(value: Any) -> bool:
    return _is_definition(value) and getattr(value, "__module__", None) in _SCRIPTS


def _globals_used(definition: Any) -> list[str]:
    if not _is_from_script(definition):
        return []
    lineage = definition.__mro__ if isinstance(definition, type) else (definition,)
    owners = [owner for owner in lineage if owner.__module__ in _SCRIPTS]
    functions = (func for owner in owners for func in script.functions_of(owner))
    own = (func for func in functions if _is_script(func.__globals__))
    return [name for func in own for name in facts_of(func.__code__).global_names]


def _version(value: Any) -> Any:
    """Changes when a global does, so that a child's copy is replaced then and only then."""
    if _is_definition(value):
        return tracking.key_of(value)
    return stamp(value) or os.urandom(8)
