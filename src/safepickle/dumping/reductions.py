"""The form that pickle demands of a reduction. Any other would load wrongly, or not at all."""

from __future__ import annotations

from typing import Any

from safepickle.errors import UnpicklableError


def checked_parts(obj: object, reduction: object, protocol: int) -> tuple[Any, ...]:
    """All six parts of the reduction of `obj`. Raises where the C pickler would."""
    if not isinstance(reduction, tuple) or not 2 <= len(reduction) <= 6:
        raise UnpicklableError("its reducer must return a string or a tuple of 2 to 6 items")
    parts = (*reduction, None, None, None, None)[:6]
    make, arguments, _, items, pairs, setter = parts
    if not callable(make) or not isinstance(arguments, tuple):
        raise UnpicklableError("its reducer must return a callable and a tuple of arguments")
    for place, part in ("fourth", items), ("fifth", pairs):
        if part is not None and not hasattr(type(part), "__next__"):
            raise UnpicklableError(f"the {place} item from its reducer must be an iterator or None")
    if setter is not None and not callable(setter):
        raise UnpicklableError("the sixth item from its reducer must be a callable or None")
    if protocol >= 2:
        _check_new(obj, getattr(make, "__name__", ""), arguments)
    return parts


def _check_new(obj: object, name: object, arguments: tuple[Any, ...]) -> None:
    """A function with one of these names is never called: an opcode takes its place."""
    if name == "__newobj__":
        cls = arguments[0] if arguments else None
        if not isinstance(cls, type) or (cls is not type(obj) and cls is not obj.__class__):
            raise UnpicklableError("its reducer must give __newobj__ the object's own class")
    elif name == "__newobj_ex__" and not (
        len(arguments) == 3 and all(map(isinstance, arguments, (type, tuple, dict)))
    ):
        raise UnpicklableError("its reducer must give __newobj_ex__ a class, a tuple and a dict")


def checked_pairs(pairs: Any) -> list[Any]:
    """The fifth part of a reduction, as a list."""
    found = list(pairs)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in found):
        raise UnpicklableError("the fifth item from its reducer must yield tuples of 2 items")
    return found
