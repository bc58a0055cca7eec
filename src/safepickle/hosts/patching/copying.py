"""The second try of a `deepcopy` that failed. Our reducers take only the objects that it cannot."""

from __future__ import annotations

import copy
import copyreg
import functools
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

from safepickle.dumping import culprits
from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination
from safepickle.dumping.fast import ran_out_of_stack
from safepickle.errors import UnpicklableError
from safepickle.hosts.patching import refusals
from safepickle.reducers import catalog
from safepickle.reducers.context import Context

Memo = dict[int, Any]
_COPY: Any = copy  # its private names have no types
_PROTOCOL = 4  # the one that `deepcopy` asks for


class _ThisProcess(Destination):
    """A copy shares every function and class with its original."""

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        return True


def can_help(error: Exception) -> bool:
    """Whether an object refused to be copied. A refusal within a hook still needs its full path."""
    if isinstance(error, UnpicklableError):
        return True
    return refusals.is_pickling_error(error) and not ran_out_of_stack(error)


def _forget(memo: Memo, size: int) -> None:
    """Drop the copies that a failed try made, since some of them are half filled."""
    while len(memo) > size:
        memo.popitem()


class SecondTry:
    """`stock` is the unpatched `deepcopy`, and `containers` its copiers of lists and the like."""

    def __init__(self, stock: Callable[..., Any], containers: Mapping[type, Any]) -> None:
        self._stock, self._containers = stock, containers
        self._context = DumpContext(_PROTOCOL, destination=_ThisProcess())
        self._trail: culprits.Trail | None = None
        self._failure: culprits.Failure | None = None
        self._is_ours = False  # the failure is a refusal, and no error of the user's own hook
        self._owners: dict[int, object] = {}  # of the built-in methods that were shared
        self._followed: set[int] = set()  # those of them that were copied afterwards

    def run(self, obj: object, memo: Memo, size: int, expected: type[Exception]) -> Any:
        """`size` is the memo's before the first try, and `expected` the type of its error."""
        context = self._context
        context.root = (obj,)
        while True:
            _forget(memo, size)
            dropped = len(context.dropped)
            try:
                twin = self.copy(obj, memo)
            except Exception as error:
                if len(context.dropped) > dropped:  # its owner can do without the part that failed
                    continue
                _forget(memo, size)
                failure, self._failure = self._failure, None
                if failure is None or failure.error is not error or not self._is_ours:
                    raise
                break
            late = (self._owners.keys() & memo.keys()) - self._followed
            if not late:
                return twin
            self._followed |= late
        refusal = culprits.error_for([failure], culprits.root_name(obj), "copy")
        raise refusals.also(expected, refusal) if type(refusal) is UnpicklableError else refusal

    def copy(self, obj: Any, memo: Memo) -> Any:
        """`deepcopy`, which notes the way to each object."""
        if id(obj) in memo:
            return memo[id(obj)]
        trail = self._trail = culprits.Trail(obj, self._trail)
        try:
            twin = self._copy_new(obj, memo)
        except Exception as error:
            if self._failure is None or self._failure.error is not error:
                self._failure, self._is_ours = culprits.Failure(trail, error), can_help(error)
            if self._is_ours and id(obj) in self._context.optional:
                self._context.dropped.add(id(obj))
            raise
        finally:
            self._trail = trail.parent
        if twin is not obj:
            memo[id(obj)] = twin
            _COPY._keep_alive(obj, memo)
        return twin

    def _copy_new(self, obj: Any, memo: Memo) -> Any:
        cls = type(obj)
        if cls in self._containers:
            return self._containers[cls](obj, memo, self.copy)
        if cls is BuiltinMethodType:
            return self._copy_method(obj, memo)
        if issubclass(cls, (type, ModuleType)):
            return obj
        is_atom = cls in getattr(copy, "_atomic_types", ())  # a table of their own since 3.14
        if is_atom or cls in _COPY._deepcopy_dispatch or getattr(obj, "__deepcopy__", None):
            return self._stock(obj, memo)
        size = len(memo)
        try:
            if self._is_taken_whole(cls):
                self._stock(obj, {})  # a trial, which our copies in the memo must not help
                return self._stock(obj, memo)
            reduction = self._stock_reduction(obj)
        except Exception as error:
            if not can_help(error) and not self._context.registry.lookup(cls):
                raise
            _forget(memo, size)
            reduction = None
        if reduction is None:
            reduction = self._context.reduce(obj)
        if reduction is NotImplemented:
            reduction = self._stock_reduction(obj)
        return obj if isinstance(reduction, str) else self._build(obj, memo, *reduction)

    def _is_taken_whole(self, cls: type) -> bool:
        """Part by part, a thread or a connection pool would become a copy that only looks alive."""
        context = self._context
        is_registered = context.registry.lookup(cls) is not None
        return is_registered or catalog.takes_whole(context.plan_for(cls).reducer)

    def _stock_reduction(self, obj: Any) -> Any:
        reducer = copyreg.dispatch_table.get(type(obj))
        return obj.__reduce_ex__(_PROTOCOL) if reducer is None else reducer(obj)

    def _copy_method(self, method: Any, memo: Memo) -> Any:
        """A `Condition` keeps its lock's `acquire`, which in a copy must take the copied lock."""
        owner = method.__self__
        if isinstance(owner, (type, ModuleType)) or not self._is_taken_whole(type(owner)):
            return method
        if id(owner) in memo or id(owner) in self._followed:
            return getattr(self.copy(owner, memo), method.__name__)
        self._owners[id(owner)] = owner
        return method

    def _build(self, obj: Any, memo: Memo, make: Any, arguments: Any, *rest: Any) -> Any:
        """As `deepcopy` builds an object, but a reduction may have pickle's sixth part."""
        state, items, pairs, setter = (*rest, None, None, None, None)[:4]
        make = functools.partial(make, *[self.copy(part, memo) for part in arguments])
        if id(obj) in memo:  # its arguments led back to it
            return memo[id(obj)]
        own_state = None if setter else state
        twin = _COPY._reconstruct(obj, memo, make, (), own_state, items, pairs, deepcopy=self.copy)
        if setter and state is not None:
            setter(twin, self.copy(state, memo))
        return twin
