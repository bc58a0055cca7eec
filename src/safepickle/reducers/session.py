"""The decisions of one pickler: how each type is reduced, and what goes by name."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar

import cloudpickle

from safepickle.rebuild import functions as rebuild
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers import catalog, hash_cycles, origins
from safepickle.reducers.calls import Call, Plan, Reduction
from safepickle.reducers.catalog import CLOUDPICKLE_TABLE
from safepickle.registry import Registry, default_registry

T = TypeVar("T")
ByValue = str | ModuleType | Iterable[str | ModuleType] | None

_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
# These packages fill copyreg with reducers that the built-in ones mend.
_MENDED_PACKAGES = ("tblib", "numpy")
_COPYREG_TABLE: dict[type, Any] = copyreg.dispatch_table
_BY_VALUE_MODULES = cloudpickle.list_registry_pickle_by_value
_UNKNOWN: Any = object()


class Session:
    """Passed to every built-in reducer. Subclasses change what goes by name, and how globals go.

    A dump that meets trouble is walked again, so `reduce` and the methods that it calls may see an
    object more than once, and may see objects that never reach the payload.
    """

    def __init__(
        self,
        protocol: int = 5,
        registry: Registry | None = None,
        by_value: ByValue = None,
        portable: bool = False,
        table: Mapping[type, Any] | None = None,
    ) -> None:
        self.protocol = protocol
        self.registry = default_registry if registry is None else registry
        self.portable = portable
        self.table = table  # the pickler's own dispatch_table, which comes before all else
        self.chosen = origins.Choice(by_value) if by_value is not None else None
        self._shared: dict[Any, tuple[Any, Any]] = {}
        self.begin()

    def begin(self) -> None:
        """Forget what may have changed since the last dump."""
        self.plans: dict[type, Plan | None] = {}
        self._has_entries = self.registry.parent is not None or bool(self.registry)
        dill_pickler = getattr(sys.modules.get("dill"), "Pickler", None)
        self._dill_table = dill_pickler.dispatch if dill_pickler else {}
        self.registered_by_value: set[str] = _BY_VALUE_MODULES()
        # Instances whose hash reads their attributes, and what by-value code refers to.
        self.hashed: list[Any] = []
        self.references: dict[int, Any] = {}
        # Parts that their owner can do without, and those of them that could not be copied.
        self.optional: dict[int, Any] = {}
        self.dropped: set[int] = set()
        self.places_are_fresh = False
        # The object being dumped, in a tuple. Only the walker tells it, if a reducer wants it.
        self.root: tuple[Any] | None = None
        self.wants_root = False

    def reduce(self, obj: Any) -> Reduction:
        """A pickler's `reducer_override`."""
        plan = self.plans.get(type(obj), _UNKNOWN)
        if plan is _UNKNOWN:
            plan = self.plan(type(obj))
        return NotImplemented if plan is None else plan(obj, self)

    def plan(self, cls: type) -> Plan | None:
        """Choose the reducer for a type. None leaves it to pickle."""
        plan: Plan | None
        asks_users = self._has_entries or self.table is not None or cls in self._dill_table
        if (asks_users or cls in _COPYREG_TABLE or cls in CLOUDPICKLE_TABLE) and (
            reducer := self._users_reducer(cls)
        ):
            plan = lambda obj, _: reducer(obj)  # noqa: E731
        else:
            plan = catalog.plan_for(cls)
        if not cls.__flags__ & IMMUTABLE_TYPE and hash_cycles.has_python_hash(cls):
            plan = _watching_hash(plan)
        self.plans[cls] = plan
        return plan

    def _users_reducer(self, cls: type) -> Callable[[Any], Reduction] | None:
        in_copyreg = _COPYREG_TABLE.get(cls)
        if self.table is not None:
            reducer = self.table.get(cls)
            if reducer is not None and reducer is not in_copyreg and not _is_stock(reducer):
                return reducer  # type: ignore[no-any-return]
        if self._has_entries and (reducer := self.registry.lookup(cls)):
            return reducer
        if cls in CLOUDPICKLE_TABLE and not _is_stock(CLOUDPICKLE_TABLE[cls]):
            return CLOUDPICKLE_TABLE[cls]  # type: ignore[no-any-return]
        if in_copyreg is not None and not (
            _package_of(in_copyreg) in _MENDED_PACKAGES and catalog.builtin_registry.lookup(cls)
        ):
            return in_copyreg  # type: ignore[no-any-return]
        if cls in self._dill_table:
            return catalog.registered_with_dill(self._dill_table[cls], self.protocol)
        return None

    def needs_walker(self) -> bool:
        """Whether what has been reduced so far may load wrongly unless the walker writes it."""
        if self.wants_root:
            return True
        return bool(self.hashed) and hash_cycles.may_hash_in_a_cycle(self.hashed, self.references)

    def module_by_value(self, name: str) -> bool:
        """Whether the user asked for this module, or a package above it, to go by value."""
        if self.registered_by_value and origins.is_within(name, self.registered_by_value):
            return True
        return self.chosen is not None and name in self.chosen

    def by_name(self, obj: FunctionType | type) -> bool:
        """Whether the loader finds this function or class by its qualified name."""
        module_name = getattr(obj, "__module__", None)
        if module_name == "__main__" or type(module_name) is not str:
            return False
        return origins.resolve(module_name, obj.__qualname__) is obj and not (
            (self.registered_by_value or self.chosen) and self.module_by_value(module_name)
        )

    def namespace(self, variables: dict[str, Any]) -> Any:
        """What is pickled to become the globals of functions whose globals are `variables`."""
        known = self._shared.get(id(variables))
        if known is not None:
            return known[1]
        name = variables.get("__name__")
        if type(name) is str and (name not in sys.modules or self.module_by_value(name)):
            namespace: Any = Call(vars, self.blank_module(variables, ModuleType))
        else:
            namespace = _identity(variables)
        self._shared[id(variables)] = variables, namespace
        return namespace

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> dict[str, Any]:
        """Those of the globals `names` that travel with a function sent by value."""
        variables = func.__globals__
        return {name: variables[name] for name in names if name in variables}

    def blank_module(self, variables: dict[str, Any], cls: type) -> Call:
        """The module that a by-value module and its functions share at the load."""
        return self.shared(
            ("module", id(variables)),
            variables,
            lambda: Call(rebuild.blank_module, cls, _identity(variables)),
        )

    def shared(self, key: Any, owner: Any, make: Callable[[], T]) -> T:
        """One value for each key, so that it is pickled once. `owner` keeps the key's id valid."""
        if key not in self._shared:
            self._shared[key] = owner, make()
        return self._shared[key][1]  # type: ignore[no-any-return]

    def can_copy(self, part: Any) -> bool:
        """Mark `part` as one that the caller can do without. False once it has failed to dump."""
        self.optional[id(part)] = part
        return id(part) not in self.dropped


class DefaultSession(Session):
    """For a dump with no options. It starts with the last one's choices for immutable types."""

    _tables: ClassVar[list[dict[type, Any]]] = []
    _recalled: ClassVar[dict[type, Plan | None]] = {}

    def begin(self) -> None:
        super().begin()
        tables = [_COPYREG_TABLE, CLOUDPICKLE_TABLE, self._dill_table]
        if tables != self._tables:
            DefaultSession._recalled = {}
            DefaultSession._tables = [dict(table) for table in tables]
        self._kept = {} if self._has_entries else self._recalled
        self.plans = self._kept.copy()

    def plan(self, cls: type) -> Plan | None:
        plan = super().plan(cls)
        if catalog.is_chosen_for(cls, plan):
            self._kept[cls] = plan
        return plan


def _identity(variables: dict[str, Any]) -> dict[str, Any]:
    return {name: variables[name] for name in _IDENTITY if name in variables}


def _package_of(reducer: Any) -> str:
    function = getattr(reducer, "func", reducer)
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_stock(reducer: Any) -> bool:
    return getattr(reducer, "__module__", None) == "cloudpickle.cloudpickle"


def _watching_hash(plan: Plan | None) -> Plan:
    def watch(obj: Any, session: Session) -> Reduction:
        session.hashed.append(obj)
        return NotImplemented if plan is None else plan(obj, session)

    return watch
