"""How a class that goes by value meets the loader's class, where a destination has its own rule.

Each function changes what the class's own reducer returned.
"""

from __future__ import annotations

from collections.abc import Callable

from safepickle.reducers.calls import Reduction, filled

_KEY = 4  # its place among the arguments of `bare_class`, and of the functions like it


def is_by_value(reduction: Reduction) -> bool:
    return type(reduction) is tuple and len(reduction) == 6 and len(reduction[1]) > _KEY


def adapted(reduction: Reduction, setter: Callable[..., None]) -> Reduction:
    """The same class, filled by `setter(cls, (fill, state))`."""
    make, arguments, state, _, _, fill = reduction
    return filled(make, arguments, setter, (fill, state))
