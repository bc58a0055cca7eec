"""Facts about the classes and functions that Python makes.

Those that a load needs too are in `rebuild/constants.py` and `rebuild/definition.py`.
"""

from __future__ import annotations

import functools

from safepickle.rebuild.constants import FIELD_FLAGS, HEAP_TYPE, IMMUTABLE_TYPE

FIELD_OPTIONS = ("default", "default_factory", *FIELD_FLAGS)  # of `dataclasses.field`
MEMBER_MACHINERY = ("__objclass__", "_sort_order_", "_inverted_")  # what `enum` keeps in a member
# Every function that `singledispatch` returns has this code.
DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_C_METHODS = frozenset({type(str.join), type(str.__len__)})


def is_native(cls: type) -> bool:
    """Whether a class is written in C. Some that are have the flags of any other."""
    if cls.__flags__ & IMMUTABLE_TYPE or not cls.__flags__ & HEAP_TYPE:
        return True
    values = list(vars(cls).values())
    if _C_METHODS.isdisjoint(map(type, values)):
        return False
    return any(type(v) in _C_METHODS and v.__objclass__ is cls for v in values)
