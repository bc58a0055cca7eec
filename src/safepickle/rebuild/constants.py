"""Values that cannot change, and refer to nothing that can."""

from __future__ import annotations

from typing import Any

__all__: list[str] = []

HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of `type.__flags__`
SCRIPT_NAMES = ("__main__", "__mp_main__")  # a spawned child runs the script under the second
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# The attributes that Python makes for itself in a class, in each process, or keeps there as caches.
CLASS_MACHINERY = frozenset(
    {"_abc_impl", "__slotnames__", "__classdictcell__"}
    | {"__annotate__", "__annotate_func__", "__annotations_cache__"}
)
FIELD_FLAGS = ("init", "repr", "hash", "compare", "kw_only")  # of a dataclass's field


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value)))
