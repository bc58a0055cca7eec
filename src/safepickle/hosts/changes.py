"""Changes to other libraries, kept so that they can be undone exactly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

_ABSENT: Any = object()
MOVED = (AttributeError, ImportError, KeyError, TypeError)  # how a seam that is not there shows
Seam = Callable[[Any, "Changes"], None]


class Changes:
    """Each method raises if what it is to change is not there."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()

    def add(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that a module or class need not have."""
        earlier = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(functools.partial(_restore, owner, name, value, earlier))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        getattr(owner, name)
        self.add(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method, or a module's function, with `wrapper(stock, ...)`."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        self.add(owner, name, method)

    def replace_method(self, cls: type, name: str, method: Callable[..., Any]) -> None:
        self.add(cls, name, functools.wraps(getattr(cls, name))(method))

    def redirect(self, function: FunctionType, wrapper: Callable[..., Any]) -> None:
        """Make a function call `wrapper(stock, ...)`, under every name it was imported by."""
        self.reroute(function, functools.partial(wrapper, _twin(function)))

    def reroute(self, function: FunctionType, other: Callable[..., Any]) -> None:
        """Make a function call `other`, under every name it was imported by."""
        self.add(function, "__wrapped__", _twin(function))  # which keeps its signature
        code, keywords = function.__code__, function.__kwdefaults__
        function.__kwdefaults__ = {**(keywords or {}), "_to": other}
        function.__code__ = _forward.__code__
        self.on_undo(functools.partial(setattr, function, "__kwdefaults__", keywords))
        self.on_undo(functools.partial(setattr, function, "__code__", code))


def optional(*seams: Seam) -> Seam:
    """Seams that only add something. One that is missing is left out whole, and its host stays."""

    def apply(module: Any, changes: Changes) -> None:
        for seam in seams:
            own = Changes()
            changes.on_undo(own.undo)
            try:
                seam(module, own)
            except MOVED:
                own.undo()

    return apply


def _twin(function: FunctionType) -> FunctionType:
    if type(function) is not FunctionType or function.__closure__:
        raise TypeError(f"{function!r} is no plain function")
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _forward(*args: Any, _to: Any, **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def _restore(owner: Any, name: str, ours: Any, earlier: Any) -> None:
    if vars(owner).get(name, _ABSENT) is not ours:
        return  # someone has put their own there since
    if earlier is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, earlier)


class StandIn:
    """A module as one library sees it, with some of its attributes changed."""

    def __init__(self, module: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
