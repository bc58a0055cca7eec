"""What a reducer may ask of the dump that it serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar

from safepickle.imports import public
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction

T = TypeVar("T")
Variables = dict[str, Any]


class Globals(NamedTuple):
    """How a function that is sent by value gets its globals."""

    namespace: object  # loads as its `__globals__`
    carried: Variables  # is put into those
    steps: Sequence[object] = ()  # are loaded before that, such as the submodules that it uses


@public
class ReducerContext(Protocol):
    """What a reducer gets if it has a parameter called `context`."""

    protocol: int

    def shared(self, key: object, owner: object, make: Callable[[], T]) -> T:
        """One value for each key, so that it is pickled once. `owner` is kept alive meanwhile."""

    def mark_optional(self, part: object) -> bool:
        """Mark `part` as one that the reducer can do without. False once it has failed to dump."""


class Context(ReducerContext, Protocol):
    """The part of `DumpContext` that built-in reducers use. Its methods are described there."""

    portable: bool
    shares_module_globals: bool
    sends_modules: bool
    references: dict[int, object]
    dropped: set[int]
    root: tuple[object] | None

    @property
    def is_sending(self) -> bool: ...

    def by_name(self, obj: FunctionType | type) -> bool: ...

    def module_by_value(self, name: str) -> bool: ...

    @property
    def sends_script_globals(self) -> bool: ...

    def has_places_in(self, module: str) -> bool: ...

    def globals_of(self, func: FunctionType) -> Globals: ...

    def class_digest(self, cls: type) -> Any: ...

    def holds(self, target: object, surely: bool = True) -> bool: ...

    def blank_module(self, variables: Variables, cls: type) -> Call: ...

    def once_per_dump(self, work_out: Callable[[Any], T], subject: Any) -> T: ...


BuiltinReducer = Callable[[Any, Context], Reduction]


def leave_to_pickle(obj: object, context: Context) -> Reduction:
    """The reducer of a type that has none."""
    return LEFT_TO_PICKLE
