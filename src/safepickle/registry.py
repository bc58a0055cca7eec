"""The reducer registry: which function takes apart which type."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple, TypeVar, overload

from safepickle.imports import public

Purpose = Literal["pickle", "fingerprint"]
Target = type | str
Reducer = Callable[..., Any]
R = TypeVar("R", bound=Reducer)

_PURPOSES = ("pickle", "fingerprint")


class Entry(NamedTuple):
    """One registration."""

    target: Target
    reducer: Reducer
    subclasses: bool = False
    purpose: Purpose = "pickle"
    # Also serves subclasses that define pickling hooks of their own.
    over_hooks: bool = False


class _Match(NamedTuple):
    entry: Entry
    depth: int  # the place of the entry's class in the MRO


@public
class Registry:
    """Maps a type, its subclasses or a dotted name to a reducer.

    A reducer takes the object, and returns what `__reduce__` would, or `NotImplemented` to leave
    the object to pickle. With a parameter called `context`, it gets a `ReducerContext` too.
    `Registry()` extends the default registry, and follows its changes; `Registry(None)`
    starts from the built-in reducers alone.
    """

    def __init__(self, parent: Registry | Literal["default"] | None = "default") -> None:
        self.parent: Registry | None = default_registry if parent == "default" else parent
        # Each step below is one dict operation, so neither threads nor a fork need a lock.
        self._entries: dict[tuple[Target, Purpose], Entry] = {}

    @overload
    def register(
        self,
        target: Target,
        reducer: R,
        *,
        subclasses: bool = ...,
        purpose: Purpose = ...,
        over_hooks: bool = ...,
    ) -> R: ...

    @overload
    def register(
        self,
        target: Target,
        reducer: None = None,
        *,
        subclasses: bool = ...,
        purpose: Purpose = ...,
        over_hooks: bool = ...,
    ) -> Callable[[R], R]: ...

    def register(
        self,
        target: Target,
        reducer: Reducer | None = None,
        *,
        subclasses: bool = False,
        purpose: Purpose = "pickle",
        over_hooks: bool = False,
    ) -> Any:
        """Register `reducer` for a class or its "module.qualname". Without one, decorate."""
        _check(target, purpose)

        def add(reducer: R) -> R:
            if not callable(reducer):
                raise TypeError(f"a reducer must be callable, not {reducer!r}")
            if purpose == "pickle":
                _check_arguments(reducer)
            self._entries[target, purpose] = Entry(target, reducer, subclasses, purpose, over_hooks)
            return reducer

        return add if reducer is None else add(reducer)

    def unregister(self, target: Target, *, purpose: Purpose = "pickle") -> None:
        """Remove what was registered here for `target`. Raises KeyError if nothing was."""
        if self._entries.pop((target, purpose), None) is None:
            raise KeyError(f"no {purpose} reducer is registered for {target!r}")

    def copy(self) -> Registry:
        """A registry with the same entries and parent, which changes on its own."""
        twin = Registry(self.parent)
        twin._entries = self._entries.copy()
        return twin

    __copy__ = copy

    def __reduce__(self) -> Any:
        if self is default_registry:
            return "default_registry"
        return type(self), (self.parent,), {"_entries": self._entries.copy()}

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.copy().values())

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, target: object) -> bool:
        return any(entry.target == target for entry in self)

    def __repr__(self) -> str:
        return f"<Registry of {[entry.target for entry in self]}>"

    def lookup(self, cls: type, purpose: Purpose = "pickle") -> Reducer | None:
        """The most specific reducer for instances of `cls`, here or in a parent."""
        best = self._match(cls, purpose)
        parent = self.parent
        while parent is not None:
            match = parent._match(cls, purpose)
            if match and (best is None or match.depth < best.depth):
                best = match
            parent = parent.parent
        if best is None:
            return None
        entry, depth = best
        if depth and purpose == "pickle" and not entry.over_hooks and _has_hook(cls, depth):
            return None
        return entry.reducer

    def _match(self, cls: type, purpose: Purpose) -> _Match | None:
        if not self._entries:
            return None
        for depth, base in enumerate(cls.__mro__):
            for target in (base, f"{getattr(base, '__module__', '')}.{base.__qualname__}"):
                entry = self._entries.get((target, purpose))
                if entry and (entry.subclasses or not depth):
                    return _Match(entry, depth)
        return None


def _check(target: object, purpose: str) -> None:
    if purpose not in _PURPOSES:
        raise ValueError(f"purpose must be one of {_PURPOSES}, not {purpose!r}")
    if isinstance(target, str):
        if "." not in target.strip("."):
            raise ValueError(f"a name must be 'module.Class', not {target!r}")
    elif not isinstance(target, type):
        raise TypeError(f"register takes a class or its dotted name, not {target!r}")
    elif purpose == "pickle" and target in _WRITTEN_BY_PICKLE:
        raise ValueError(f"pickle writes {target.__name__} itself and asks no reducer; subclass it")


_TAKES_ANY_KEYWORD = 0x8  # the flag of code that has **kwargs


def takes_context(reducer: Any) -> bool:
    """Whether a reducer can be given the keyword `context`, after its object."""
    function, filled = reducer, 1
    if isinstance(function, functools.partial):
        if "context" in function.keywords:
            return False
        filled, function = filled + len(function.args), function.func
    if type(function) is not FunctionType:  # a method, or an instance that can be called
        function, filled = getattr(function, "__func__", type(function).__call__), filled + 1
    if type(function) is not FunctionType:
        return False
    while function.__code__.co_flags & _TAKES_ANY_KEYWORD:  # a decorator passes it on
        if type(wrapped := vars(function).get("__wrapped__")) is not FunctionType:
            break
        function = wrapped
    code = function.__code__
    first, end = max(filled, code.co_posonlyargcount), code.co_argcount + code.co_kwonlyargcount
    return "context" in code.co_varnames[first:end]


def _check_arguments(reducer: Reducer) -> None:
    if type(reducer) is not FunctionType:
        return
    code = reducer.__code__
    required = code.co_varnames[: code.co_argcount - len(reducer.__defaults__ or ())][1:]
    if required and not (required == ("context",) and takes_context(reducer)):
        raise TypeError(
            f"a reducer takes only the object and perhaps a `context`, but "
            f"{reducer.__qualname__} needs more arguments. A function of a pickler and an object "
            "goes to dill.register, which safepickle follows too"
        )


_WRITTEN_BY_PICKLE = frozenset(
    {type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset}
)


def _has_hook(cls: type, depth: int) -> bool:
    """Whether a class before `cls.__mro__[depth]` says how its instances are pickled."""
    base: Any = cls.__mro__[depth]
    # A base with a __reduce__ of its own never asks __getstate__.
    asks_state = base.__reduce__ is object.__reduce__
    for subclass in cls.__mro__[:depth]:
        body = vars(subclass)
        if "__reduce__" in body or "__reduce_ex__" in body:
            return True
        if asks_state and "__getstate__" in body and subclass.__module__ != base.__module__:
            return True
    return False


default_registry = Registry(None)
register = default_registry.register
unregister = default_registry.unregister
