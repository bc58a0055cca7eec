"""How the script's functions and classes travel to workers that never ran it, and back."""

from __future__ import annotations

import functools
import hashlib
import operator
import pickle
import sys
from collections.abc import Container
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from safepickle.dumping.driver import dump_chunks
from safepickle.dumping.pickler import Pickler
from safepickle.pool.copies import dump_or_leave, stock_multiprocess_dumps
from safepickle.pool.handles import SharingSession
from safepickle.pool.inherited import InheritedSession
from safepickle.pool.payloads import Payload, flat, pack
from safepickle.rebuild import tracking
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer

Variables = dict[str, Any]


def main_variables() -> Variables:
    return vars(sys.modules["__main__"])


def _is_script(variables: Variables) -> bool:
    """Profilers and runpy give a script a namespace of its own. A loaded copy has no __cached__."""
    return variables is main_variables() or (
        "__cached__" in variables and variables.get("__name__") == "__main__"
    )


def is_being_imported(name: str) -> bool:
    """A module that uses a pool as it is imported goes by value: a worker would do the same."""
    while name:
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            return True
        name = name.rpartition(".")[0]
    return False


class TaskSession(SharingSession):
    """The script's functions use the worker's `__main__`. Their globals are listed, not carried."""

    def __init__(self) -> None:
        super().__init__()
        self.needs: dict[str, Variables] = {}
        self.functions: list[FunctionType] = []
        self.classes: dict[str, type] = {}

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        if cls is object:
            self.reducers[cls] = _reduce_sentinel
            return _reduce_sentinel
        return super().reducer_for(cls)

    def by_name(self, obj: FunctionType | type) -> bool:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            self.classes[tracking.key_of(obj)] = obj
        return super().by_name(obj) and not is_being_imported(obj.__module__)

    def module_by_value(self, name: str) -> bool:
        return is_being_imported(name) or super().module_by_value(name)

    def namespace(self, variables: Variables) -> Any:
        return Call(main_variables) if _is_script(variables) else super().namespace(variables)

    def carried_globals(self, func: FunctionType, names: tuple[str, ...]) -> Variables:
        variables = func.__globals__
        if not _is_script(variables):
            return super().carried_globals(func, names)
        self.functions.append(func)
        self.needs.update(dict.fromkeys(names, variables))
        # The core finds submodules among what is carried. Other names leave the globals alone.
        return {
            f"{name} (package)": variables[name]
            for name in names
            if issubclass(type(variables.get(name)), ModuleType)
            and _leads_to_submodule(variables[name], func)
        }

    def reference(self, func: Any) -> Any:
        """A function that is a global goes as one, so that a worker keeps it between calls."""
        name = getattr(func, "__name__", None) if type(func) in _FUNCTIONS else None
        if name is None or func.__module__ != "__main__" or main_variables().get(name) is not func:
            return func
        self.needs[name] = main_variables()
        return Call(operator.getitem, Call(main_variables), name)


def _leads_to_submodule(module: ModuleType, func: FunctionType) -> bool:
    return any(f"{module.__name__}.{name}" in sys.modules for name in facts_of(func.__code__).names)


_FUNCTIONS = (FunctionType, type(functools.lru_cache(len)))
_NOT_DATA = (*_FUNCTIONS, BuiltinFunctionType, type, ModuleType)


class ReplySession(SharingSession):
    """A class that the parent sent goes home as its key, without the worker's globals."""

    def __init__(self, parents_classes: Container[str]) -> None:
        super().__init__()
        self._parents_classes = parents_classes

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        plan = super().reducer_for(cls)
        if cls is object:
            plan = self.reducers[cls] = _reduce_returning_sentinel
        elif plan is not None and issubclass(cls, type):
            plan = self.reducers[cls] = functools.partial(_reduce_class, plan)
        return plan


class HostSession(SharingSession, InheritedSession):
    """For a patched pool, in both directions. What only multiprocess can pickle is left to it."""

    def pack(self, obj: Any) -> Payload:
        return dump_or_leave(lambda: pack(obj, self), lambda: self._pack_as_host(obj))

    def _pack_as_host(self, obj: Any) -> Payload:
        self.has_handles = True  # for all that is known
        return Payload(stock_multiprocess_dumps(obj))


def _reduce_class(plan: BuiltinReducer, cls: type, context: ReplySession) -> Reduction:
    record = tracking.copy_record(cls)
    if record is not None and record.key in context._parents_classes:
        return tracking.find, (record.key,)
    return plan(cls, context)


def _reduce_sentinel(obj: object, context: Any, make: Any = None) -> Reduction:
    """A bare `object()` is only its identity, which its name carries from payload to payload."""
    name = next((name for name, value in list(main_variables().items()) if value is obj), None)
    return NotImplemented if name is None else (make or lasting_sentinel, (name,))


def _reduce_returning_sentinel(obj: object, context: Any) -> Reduction:
    return _reduce_sentinel(obj, context, sentinel)


def sentinel(name: str) -> object:
    found = main_variables().get(name)
    return found if type(found) is object else object()


def lasting_sentinel(name: str) -> object:
    found = main_variables()[name] = sentinel(name)
    return found


def parts_among_globals(value: Any, variables: Variables) -> frozenset[str]:
    """The names of the mutable globals that a value's pickle holds, its own among them."""
    met: list[Any] = []

    class Recorder(Pickler):
        persistent_id = staticmethod(met.append)  # C calls it for every object, at C's speed

    sink: Any = SimpleNamespace(write=id)
    recorder = Recorder(sink, 5, buffer_callback=lambda _: False)
    recorder.dump_context = TaskSession()
    recorder.dump(value)
    name_by_id: dict[int, list[str]] = {}
    for name, candidate in list(variables.items()):
        if not is_constant(candidate) and not issubclass(type(candidate), _NOT_DATA):
            name_by_id.setdefault(id(candidate), []).append(name)
    found = name_by_id.keys() & map(id, met)
    return frozenset(name for address in found for name in name_by_id[address])


def measure(value: Any, context: TaskSession) -> tuple[bytes, int]:
    """The digest and size of a value's pickle. Arrays are read where they lie."""
    pieces: list[pickle.PickleBuffer] = []
    pieces += dump_chunks(value, context, pieces.append)
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(flat(piece))
    return digest.digest(), sum(flat(piece).nbytes for piece in pieces)
