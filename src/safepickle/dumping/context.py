"""The decisions of one dump: how each type is reduced, and what goes by name."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeVar, final

import cloudpickle

from safepickle.dumping.destination import ANYWHERE, Destination
from safepickle.dumping.holdings import Holdings
from safepickle.dumping.library_names import LibraryNames
from safepickle.introspect import origins
from safepickle.introspect.hooks import hooks_of, only_reads, setstate_reads
from safepickle.rebuild import functions as rebuild
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers import catalog, hash_cycles, instances
from safepickle.reducers.builtin import builtin_registry
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.catalog import CLOUDPICKLE_TABLE
from safepickle.reducers.class_cache import cached_for_libraries
from safepickle.reducers.context import BuiltinReducer, Globals, Variables
from safepickle.reducers.definitions.functions import by_real_name, module_identity, reduce_function
from safepickle.registry import Registry, default_registry, takes_context

T = TypeVar("T")
ByValue = str | ModuleType | Iterable[str | ModuleType] | None
UsersReducer = Callable[[Any], Reduction]
# Takes a type and the reducer chosen for it so far, and returns the one to use.
Wrapper = Callable[[type, BuiltinReducer | None], BuiltinReducer | None]

# These packages fill copyreg with reducers that the built-in ones mend.
_MENDED_PACKAGES = ("tblib", "numpy", "lxml")
_COPYREG_TABLE: Mapping[type, UsersReducer] = copyreg.dispatch_table
_BY_VALUE_MODULES = cloudpickle.list_registry_pickle_by_value


class Plan:
    """How the instances of a class are reduced, and what a dump must watch for meanwhile."""

    # Slots, since these are read for each object.
    __slots__ = (
        "has_hooks",
        "hash_reads_state",
        "is_definition",
        "is_recorded",
        "may_write",
        "reducer",
        "runs_foreign_code",
        "setstate_reads",
    )

    def __init__(self, cls: type, reducer: BuiltinReducer | None, registered: object) -> None:
        """`registered` is the function from outside safepickle behind the reducer, or None."""
        hooks = hooks_of(cls)
        foreign = hooks if registered is None else [*hooks, registered]
        self.reducer = reducer  # None leaves it to pickle
        self.has_hooks = bool(hooks)  # pickling hooks that are written in Python
        self.runs_foreign_code = bool(foreign)  # which must answer only once for an object
        self.may_write = not all(map(only_reads, foreign))  # to a buffer that the payload borrowed
        self.hash_reads_state = hash_cycles.hash_reads_state(cls)
        self.setstate_reads = setstate_reads(cls)
        self.is_recorded = self.runs_foreign_code or self.hash_reads_state or self.setstate_reads
        self.is_definition = not self.is_recorded and _reduces_definitions(cls, reducer)

    def with_reducer(self, reducer: BuiltinReducer | None) -> Plan:
        twin = object.__new__(Plan)
        twin.reducer, twin.has_hooks, twin.may_write = reducer, self.has_hooks, self.may_write
        twin.runs_foreign_code, twin.is_recorded = self.runs_foreign_code, self.is_recorded
        twin.hash_reads_state, twin.setstate_reads = self.hash_reads_state, self.setstate_reads
        twin.is_definition = False
        return twin


@final
class DumpContext:
    """What every built-in reducer is given. It varies only by its destination and its wrappers.

    A dump that meets trouble is walked again, so `reduce` and the methods that it calls may see an
    object more than once, and may see objects that never reach the payload. Only the answers for
    objects with hooks of their own are kept and replayed: see `hook_answers`.
    """

    def __init__(
        self,
        protocol: int = 5,
        registry: Registry | None = None,
        by_value: ByValue = None,
        portable: bool = False,
        *,
        destination: Destination = ANYWHERE,
        wrappers: Sequence[Wrapper] = (),
        table: Mapping[type, UsersReducer] | None = None,
    ) -> None:
        self.protocol = protocol
        self.registry = default_registry if registry is None else registry
        self.portable = portable
        self.destination = destination
        self.shares_module_globals = destination.shares_module_globals
        self.table = table  # the pickler's own dispatch_table, which comes before all else
        self._wrappers = wrappers if destination is ANYWHERE else (destination.wrap, *wrappers)
        self._chosen = origins.Choice(by_value) if by_value is not None else None
        self._shared: dict[object, tuple[object, Any]] = {}
        self.begin()

    def begin(self) -> None:
        """Forget what may have changed since the last dump."""
        self._has_entries = self.registry.parent is not None or bool(self.registry)
        self._defaults = _current_defaults()
        is_default = not (self._has_entries or self._wrappers or self.table is not None)
        self.plans = self._defaults.fixed_plans.copy() if is_default else {}
        self._registered_by_value: set[str] = _BY_VALUE_MODULES()
        self.sends_modules = (
            bool(self._registered_by_value or self._chosen) or self.destination.sends_modules
        )
        is_usual = is_default and not self.sends_modules  # other destinations bring a wrapper
        self.library_names = self._defaults.library_names if is_usual else None
        self.references: dict[int, object] = {}  # what by-value code refers to
        # Parts that their owner can do without, and those of them that could not be copied.
        self.optional: dict[int, object] = {}
        self.dropped: set[int] = set()
        self.asked: list[int] = []  # the part of each call to `mark_optional`
        self._facts: dict[tuple[object, int], tuple[object, Any]] = {}
        self.root: tuple[object] | None = None  # the object being dumped, in a tuple
        self.answers: Mapping[int, tuple[object, Any]] = {}  # what hooks have said so far
        self.is_overridden = False  # the pickler has a hook of its own, which may take any object

    @property
    def is_sending(self) -> bool:
        """Whether a payload is being written. If not, a fingerprint or `verify` is only reading."""
        return self.root is not None

    def forget(self) -> None:
        """Let go of all that earlier dumps met. What they shared must have left the memo too."""
        self._shared.clear()
        self.begin()

    def reduce(self, obj: object) -> Reduction:
        """A pickler's `reducer_override`."""
        reducer = (self.plans.get(type(obj)) or self.plan_for(type(obj))).reducer
        return NotImplemented if reducer is None else reducer(obj, self)

    def plan_for(self, cls: type) -> Plan:
        """The plan for a type, which is made once in a dump."""
        if cls in self.plans:
            return self.plans[cls]
        own = self._own_reducer(cls) if self._has_entries or self.table is not None else None
        if own is None:
            plan = self._defaults.plan_for(cls)
        else:
            is_tables = self.table is not None and self.table.get(cls) is own
            adapt = _with_context if takes_context(own) and not is_tables else _without_context
            plan = Plan(cls, adapt(own), own)
        reducer = plan.reducer
        if self.protocol < 2:
            reducer = instances.for_old_protocol(cls, reducer)
        for wrapper in self._wrappers:
            reducer = wrapper(cls, reducer)
        if reducer is not plan.reducer:
            plan = plan.with_reducer(reducer)
        self.plans[cls] = plan
        return plan

    def _own_reducer(self, cls: type) -> UsersReducer | None:
        reducer = None if self.table is None else self.table.get(cls)
        if reducer and reducer is not _COPYREG_TABLE.get(cls) and not _is_stock(reducer):
            return reducer
        return self.registry.lookup(cls) if self._has_entries else None

    def without(self, wrapper: Wrapper) -> DumpContext:
        """A context like this one, less a wrapper, for a payload within this one's."""
        twin = DumpContext(self.protocol, self.registry, None, self.portable, table=self.table)
        twin.destination, twin.shares_module_globals = self.destination, self.shares_module_globals
        twin._wrappers = [other for other in self._wrappers if other is not wrapper]
        twin._chosen = self._chosen
        twin.begin()
        return twin

    def by_name(self, obj: FunctionType | type) -> bool:
        return self.destination.by_name(obj, self)

    def globals_of(self, func: FunctionType) -> Globals:
        return self.destination.globals_of(func, self)

    def class_digest(self, cls: type) -> Any:
        return self.destination.class_digest(cls, self)

    def module_by_value(self, name: str) -> bool:
        """Whether this module, or a package above it, goes by value."""
        return self.sends_modules and (
            origins.is_within(name, self._registered_by_value)
            or (self._chosen is not None and name in self._chosen)
            or self.destination.module_by_value(name)
        )

    @property
    def sends_script_globals(self) -> bool:
        return self.destination.sends_script_globals

    def has_places_in(self, module: str) -> bool:
        """Whether an object of no listed type may go by its place in this module."""
        return not self.module_by_value(module) and self.destination.has_places_in(module)

    def blank_module(self, variables: Variables, cls: type) -> Call:
        """The module that a by-value module and its functions share at the load."""
        return self.shared(
            ("module", id(variables)),
            variables,
            lambda: Call(rebuild.blank_module, cls, module_identity(variables)),
        )

    def shared(self, key: object, owner: object, make: Callable[[], T]) -> T:
        """One value for each key, so that it is pickled once. `owner` keeps the key's id valid."""
        found = self._shared.get(key)
        if found is None:
            found = self._shared[key] = owner, make()
        return found[1]

    def once_per_dump(self, work_out: Callable[[Any], T], subject: Any) -> T:
        """`work_out(subject)`, once in a dump. A pickler's next dump asks again."""
        key = work_out, id(subject)
        found = self._facts.get(key)
        if found is None:
            found = self._facts[key] = subject, work_out(subject)
        return found[1]

    def holds(self, target: object, surely: bool = True) -> bool:
        """Whether the payload is sure, or else likely, to hold an object strongly."""
        if self.root is None:
            return True
        key = Holdings, len(self.dropped)  # what a dropped part held has gone with it
        if key not in self._facts:
            self._facts[key] = None, Holdings(self.root[0])
        holdings: Holdings = self._facts[key][1]
        return holdings.has(target, surely, self._known_reduction, self)

    def _known_reduction(self, obj: Any) -> tuple[Reduction, bool]:
        """An object's reduction if that takes no call of a hook, and whether it is a hook's."""
        plan = self.plan_for(type(obj))
        if self.is_overridden or plan.runs_foreign_code:
            answer = self.answers.get(id(obj), (None, None))[1]
            return answer if type(answer) in (tuple, str) else None, True
        answer = self.reduce(obj)
        return obj.__reduce_ex__(self.protocol) if answer is NotImplemented else answer, False

    def mark_optional(self, part: object) -> bool:
        """Mark `part` as one that the caller can do without. False once it has failed to dump."""
        self.optional[id(part)] = part
        self.asked.append(id(part))
        return id(part) not in self.dropped


class _Defaults:
    """The reducers that the whole process shares: copyreg's, cloudpickle's, dill's, then ours."""

    def __init__(self, tables: list[Mapping[type, Any]]) -> None:
        self.tables = [dict(table) for table in tables]
        self.plan_for = cached_for_libraries(self._make_plan)
        # The plans of types that cannot change. A dump without options starts with a copy.
        self.fixed_plans: dict[type, Plan] = {}
        self.library_names: LibraryNames = {}

    def _make_plan(self, cls: type) -> Plan:
        plan = self._registered_plan(cls) or Plan(cls, catalog.reducer_for(cls), None)
        if not plan.is_recorded and (cls.__flags__ & IMMUTABLE_TYPE or cls is Call):
            self.fixed_plans[cls] = plan
        return plan

    def _registered_plan(self, cls: type) -> Plan | None:
        in_copyreg, in_cloudpickle, in_dill = self.tables
        if cls in in_cloudpickle and not _is_stock(in_cloudpickle[cls]):
            return Plan(cls, _without_context(in_cloudpickle[cls]), in_cloudpickle[cls])
        if cls in in_copyreg and not (
            _package_of(in_copyreg[cls]) in _MENDED_PACKAGES and builtin_registry.lookup(cls)
        ):
            return Plan(cls, _without_context(in_copyreg[cls]), in_copyreg[cls])
        reducer = catalog.registered_with_dill(cls, in_dill[cls]) if cls in in_dill else None
        return None if reducer is None else Plan(cls, reducer, in_dill[cls])


_defaults = _Defaults([])


def _current_defaults() -> _Defaults:
    global _defaults
    dill_pickler = getattr(sys.modules.get("dill"), "Pickler", None)
    tables = [_COPYREG_TABLE, CLOUDPICKLE_TABLE, dill_pickler.dispatch if dill_pickler else {}]
    if tables != _defaults.tables:
        _defaults = _Defaults(tables)
    return _defaults


def _reduces_definitions(cls: type, reducer: BuiltinReducer | None) -> bool:
    """Whether this is the usual reducer of classes, or of functions."""
    if issubclass(cls, type):
        return reducer is builtin_registry.lookup(type)  # which imports it only if it is needed
    return reducer is reduce_function or reducer is by_real_name


def _with_context(reducer: Callable[..., Reduction]) -> BuiltinReducer:
    return lambda obj, context: reducer(obj, context=context)


def _without_context(reducer: UsersReducer) -> BuiltinReducer:
    return lambda obj, _: reducer(obj)


def _package_of(reducer: object) -> str:
    function = getattr(reducer, "func", reducer)
    return origins.package_defining(function)


def _is_stock(reducer: object) -> bool:
    return getattr(reducer, "__module__", None) == "cloudpickle.cloudpickle"
