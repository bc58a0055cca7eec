"""The destinations of `safepickle.Pool`: a worker, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from types import FunctionType, ModuleType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination, used_globals
from safepickle.rebuild import names, tracking
from safepickle.reducers.by_name import settings
from safepickle.reducers.by_name.places import NEW_OBJECT
from safepickle.reducers.calls import Call, Recipe, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context, Globals, leave_to_pickle
from safepickle.reducers.definitions.functions import submodules_used
from safepickle.script.in_step import needs, worker_slots
from safepickle.script.in_step.owners import Need, Owner, Owners, sentinel_key
from safepickle.script.in_step.user_modules import cannot_be_imported
from safepickle.script.namespace import FUNCTION_TYPES

_KEY = 4  # its place among the arguments of `bare_class`, and of the functions like it


class ToWorker(Destination):
    """A task. Its code uses the worker's own globals, which are listed in `needs`, not carried."""

    sends_modules = shares_module_globals = True

    def __init__(self, owners: Owners) -> None:
        self.owners = owners
        self.needs: dict[Need, None] = {}
        self.referred: dict[Owner, None] = {}  # the payload cannot be loaded without these
        self.by_value: dict[int, Any] = {}  # its functions and classes

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not (
            cls is object or cls is ModuleType or cls in FUNCTION_TYPES or issubclass(cls, type)
        ):
            return inner

        def reduce(obj: Any, context: Context) -> Reduction:
            if cls is object:
                return self._reduce_sentinel(obj, context, inner)
            if (reference := self.reference(obj)) is not None:
                return reference.__reduce_ex__(context.protocol)
            reduction = inner(obj, context)
            if type(reduction) is tuple and len(reduction) > 2:
                self.by_value[id(obj)] = obj
                if isinstance(obj, type) and len(reduction) == 6 and len(reduction[1]) > _KEY:
                    return self._class_by_value(reduction)
            return reduction

        return reduce

    def reference(self, obj: Any) -> Call | None:
        """What goes in the place of a definition or a module that the worker has, or will have."""
        if type(obj) in FUNCTION_TYPES and (slot := self.owners.slot_of(obj)):
            holder, name = slot
            self.needs[(holder, name if holder.is_script else None)] = None
            return self._call(worker_slots.read, holder, name)
        return self._owner_reference(obj)

    def _owner_reference(self, obj: Any) -> Call | None:
        owner = self.owners.of(obj)
        if owner is not None:
            self.needs[owner, None] = None
            return self._call(worker_slots.owner, owner)
        if type(obj) is ModuleType:
            self.needs.update(dict.fromkeys(needs.of_other_module(obj, self.owners)))
        return None

    def _call(self, function: Callable[..., object], owner: Owner, *more: object) -> Call:
        self.referred[owner] = None
        return Call(function, owner.key, *more)

    def _class_by_value(self, reduction: Recipe) -> Recipe:
        make, arguments, state, _, _, fill = reduction
        return two_phase(make, arguments, worker_slots.fill_class, (fill, state))

    def _reduce_sentinel(self, obj: object, context: Context, inner: BuiltinReducer) -> Reduction:
        reduction = inner(obj, context)
        is_new = reduction is NotImplemented or reduction is NEW_OBJECT
        return (names.script_sentinel, (sentinel_key(obj),)) if is_new else reduction

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if not self.owners.is_users(obj):
            return super().by_name(obj, context)
        owner = self.owners.of(obj)
        return owner is not None and bool(owner.route)

    def module_by_value(self, name: str) -> bool:
        return cannot_be_imported(name) and self.owners.of_module(name) is None

    def class_digest(self, cls: type, context: Context) -> None:
        return None

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        home = self.owners.of_namespace(func.__globals__)
        self.needs.update(dict.fromkeys(needs.of_function(func, self.owners)))
        if home is None or not (home.is_script or needs.uses_its_module(func)):
            return super().globals_of(func, context)
        self.needs[home, "__name__"] = None  # even code that names no global needs its namespace
        steps = submodules_used(func, used_globals(func).values())
        return Globals(self._call(worker_slots.namespace, home), {}, steps)


class ToSlots(ToWorker):
    """An edition: what the slots hold, so it cannot refer to them.

    `stand_ins` go in the place of the objects with those ids. `by_value` classes are new to the
    workers, and so are any that it meets for which `is_new` holds.
    """

    sends_script_globals = True

    def __init__(
        self,
        owners: Owners,
        stand_ins: Mapping[int, Call] = {},
        is_new: Callable[[Owner], bool] = lambda owner: False,
    ) -> None:
        super().__init__(owners)
        self._stand_ins, self._is_new = stand_ins, is_new
        self.replaced: set[int] = set()

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        reducer = settings.always_named(cls, super().wrap(cls, inner))
        has_finalizer = type(getattr(cls, "__del__", None)) is FunctionType
        if not (self._stand_ins or has_finalizer):
            return reducer

        def reduce(obj: Any, context: Context) -> Reduction:
            if id(obj) in self._stand_ins:
                self.replaced.add(id(obj))
                return self._stand_ins[id(obj)].__reduce_ex__(context.protocol)
            reduction = (reducer or leave_to_pickle)(obj, context)
            if has_finalizer and reduction is NotImplemented:
                reduction = obj.__reduce_ex__(context.protocol)
            if has_finalizer and type(reduction) is tuple:
                return worker_slots.never_finalized, reduction[:2], *reduction[2:]
            return reduction

        return reduce

    def reference(self, obj: Any) -> Call | None:
        owner = self.owners.of(obj)
        if owner is not None and self._is_new(owner):
            self.needs[owner, None] = None
            return None
        return self._owner_reference(obj)

    def has_places_in(self, module: str) -> bool:
        return self.owners.of_module(module) is None


class ToDigest(ToSlots):
    """A dump that is only hashed. It has no key in it, so another process can make the same."""

    def _call(self, function: Callable[..., object], owner: Owner, *more: object) -> Call:
        return Call(str, owner.label.encode())

    def _class_by_value(self, reduction: Recipe) -> Recipe:
        return reduction[0], reduction[1][:_KEY], *reduction[2:]


class FromWorker(Destination):
    """A class that the parent has goes home as its key, without the worker's globals."""

    shares_module_globals = True

    def __init__(self, parents_classes: Container[int]) -> None:
        self._parents_classes = parents_classes

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is None or not issubclass(cls, type):
            return inner

        def reduce(obj: type, context: Context) -> Reduction:
            if id(obj) in self._parents_classes and (record := tracking.copy_record(obj)):
                return tracking.find, (record.key,)
            return inner(obj, context)

        return reduce


ContextFactory = Callable[[ToSlots], DumpContext]
