"""The parts of a dataclass that `dataclasses` made, from their plain descriptions."""

from __future__ import annotations

import dataclasses
import reprlib
from typing import Any

__all__ = ["fields", "guarded_repr"]

_library: Any = dataclasses
_KINDS = {
    kind.name: kind for kind in (_library._FIELD, _library._FIELD_CLASSVAR, _library._FIELD_INITVAR)
}
_NO_METADATA = _library._EMPTY_METADATA
# What keeps a generated __repr__ from following a cycle for ever.
GUARD = getattr(dataclasses, "_recursive_repr", None) or reprlib.recursive_repr()


def fields(described: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each description has a field's attributes, less those that are MISSING or empty."""
    made = {}
    missing = dataclasses.MISSING
    for name, attributes in described.items():
        field = made[name] = object.__new__(dataclasses.Field)
        for slot in _library.Field.__slots__:
            setattr(field, slot, attributes.get(slot, missing))
        field.metadata = attributes.get("metadata", _NO_METADATA)
        field._field_type = _KINDS[attributes["_field_type"]]  # type: ignore[attr-defined]
    return made


def guarded_repr(inner: Any, qualname: str) -> Any:
    wrapper = GUARD(inner)
    wrapper.__qualname__ = qualname
    return wrapper
