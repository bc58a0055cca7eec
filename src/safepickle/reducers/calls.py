"""The parts from which reducers build their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Reduction = Any  # what __reduce__ returns, or NotImplemented


class Call:
    """Stands in a payload for the result of calling a function at the load."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __reduce_ex__(self, protocol: Any) -> Reduction:
        return self.function, self.arguments


def value_after(steps: list[Call], value: Any) -> Call:
    """`value`, loaded once the steps have run."""
    return Call(list.pop, [*steps, value])


def two_phase(
    make: Callable[..., Any], arguments: tuple[Any, ...], fill: Callable[..., Any], state: Any
) -> Reduction:
    """`obj = make(*arguments)`, then `fill(obj, state)`. Only the state may refer back to `obj`."""
    return make, arguments, state, None, None, fill
