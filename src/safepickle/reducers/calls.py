"""The parts from which reducers build their results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Recipe = tuple[Any, ...]  # what makes an object, its arguments, and the rest of a __reduce__
# A reducer's answer: a recipe, a global's name or LEFT_TO_PICKLE. None is a search that found none.
Reduction = Recipe | str | None
# pickle's own mark for this, under a type that the checker accepts as a reducer's answer.
LEFT_TO_PICKLE: Reduction = NotImplemented


class Call:
    """Stands in a payload for the result of calling a function at the load."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __reduce_ex__(self, protocol: Any) -> Recipe:
        return self.function, self.arguments


def value_after(steps: list[Call], value: Any) -> Call:
    """`value`, loaded once the steps have run."""
    return Call(list.pop, [*steps, value])


def two_phase(
    make: Callable[..., Any], arguments: tuple[Any, ...], fill: Callable[..., Any], state: Any
) -> Recipe:
    """`obj = make(*arguments)`, then `fill(obj, state)`. Only the state may refer back to `obj`."""
    return make, arguments, state, None, None, fill
