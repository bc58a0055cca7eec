"""What `missing="placeholder"` gives for an object that cannot be made, and how it is dumped."""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import functools
import pkgutil
from typing import Any, NoReturn

from safepickle.errors import LoadError, UnpicklableError, printable
from safepickle.imports import public
from safepickle.rebuild import cycles
from safepickle.rebuild.constants import ATOMS

NEW, NEW_WITH_KEYWORDS = vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"]


@dataclasses.dataclass(eq=False)
class Saved:
    """All that a payload says of one object."""

    name: str
    reason: str
    function: Any  # called with `call`, it makes the object
    call: tuple[Any, ...]
    args: tuple[Any, ...] = ()  # `call` without the class
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    pairs: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    setter: Any = None  # the function that takes the state, in place of `__setstate__`
    # The attributes that its hash reads, which a key in a cycle gets before its state.
    hashed: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_complete: bool = True  # False if the payload filled it in more steps than these hold


@public
class Placeholder:
    """Stands for a class, function or object that a load could not make.

    It has the attributes that were saved, and `__saved__` has the rest: `name`, `reason`, `args`,
    `kwargs`, `state`, `items` and `pairs`. Dumped, it is the object that it stands for.
    """

    __slots__ = ("__dict__", "__saved__", "__weakref__")
    __saved__: Saved

    def __init__(self, saved: Saved) -> None:
        object.__setattr__(self, "__saved__", saved)

    def __repr__(self) -> str:
        return f"<placeholder for {printable(self.__saved__.name)}>"

    def __getattr__(self, name: str) -> Any:
        if name == "__saved__":
            raise AttributeError(name)
        for attributes in _attribute_dicts(self.__saved__.state):
            if name in attributes:
                return attributes[name]
        raise AttributeError(f"{self!r} has no saved attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if not _is_own_dict(self.__saved__):
            raise AttributeError(f"{self!r} cannot be changed: only its class knows its state")
        vars(self)[name] = value

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise LoadError(f"{self!r} cannot be called: {printable(self.__saved__.reason)}")

    def __copy__(self) -> Placeholder:
        saved = self.__saved__
        twin = Placeholder(dataclasses.replace(saved, items=[*saved.items], pairs=[*saved.pairs]))
        vars(twin).update(vars(self))
        if type(saved.state) is dict:
            twin.__saved__.state = vars(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Placeholder:
        twin = memo[id(self)] = Placeholder(self.__saved__)
        object.__setattr__(twin, "__dict__", copy.deepcopy(vars(self), memo))
        object.__setattr__(twin, "__saved__", copy.deepcopy(self.__saved__, memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        saved = self.__saved__
        if not saved.is_complete:
            raise UnpicklableError(f"{self!r} was filled in steps that cannot be written again")
        function = saved.function
        if function is NEW or function is NEW_WITH_KEYWORDS:
            function = functools.partial(function)  # or pickle demands the placeholder's own class
        state = saved.state
        if _is_own_dict(saved) and vars(self):
            state = vars(self)
        if saved.hashed:
            # One at a time, and constants first, since any other value may lead to the key.
            early = sorted(saved.hashed.items(), key=lambda pair: type(pair[1]) not in ATOMS)
            loans = (_call(cycles.lend, self, {name: value}) for name, value in early)
            state = _call(cycles.last, *loans, state)
        return function, saved.call, state, iter(saved.items), iter(saved.pairs), saved.setter


def for_name(module: str, qualname: str, reason: str) -> Placeholder:
    """A placeholder for a class or function. pickle writes only names that it can import."""
    call = (f"{module}:{qualname}",)
    return Placeholder(Saved(f"{module}.{qualname}", reason, pkgutil.resolve_name, call))


def _call(function: Any, *arguments: Any) -> Placeholder:
    """An object that any pickler writes as this call."""
    return Placeholder(Saved(function.__name__, "", function, arguments))


def give_state(placeholder: Placeholder, state: object, setter: object = None) -> None:
    saved = placeholder.__saved__
    if saved.state is not None:
        saved.is_complete = False
        return
    saved.state, saved.setter = state, setter
    if type(state) is dict:
        object.__setattr__(placeholder, "__dict__", state)


def _is_own_dict(saved: Saved) -> bool:
    """Whether the state, if there is any, is the placeholder's `__dict__`."""
    return saved.state is None or type(saved.state) is dict


def _attribute_dicts(state: object) -> list[dict[str, Any]]:
    """The dicts in a state that is a tuple, as that of an object with slots is."""
    return [part for part in state if type(part) is dict] if type(state) is tuple else []
