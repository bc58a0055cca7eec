"""Short forms for what `dataclasses` puts in a class, which is most of the class."""

from __future__ import annotations

import operator
from dataclasses import MISSING, Field
from typing import Any

from safepickle.rebuild import data_classes as rebuild
from safepickle.reducers.calls import Call

_SLOTS: tuple[str, ...] = Field.__slots__  # type: ignore[attr-defined,unused-ignore]
_values_of = operator.attrgetter(*_SLOTS)
_GUARD_CODE = rebuild.GUARD(lambda _: "").__code__


def shorten(attributes: dict[str, Any]) -> None:
    fields = attributes["__dataclass_fields__"]
    if type(fields) is dict and all(type(field) is Field for field in fields.values()):
        described = {name: _describe(field) for name, field in fields.items()}
        attributes["__dataclass_fields__"] = Call(rebuild.fields, described)
    wrapper: Any = attributes.get("__repr__")
    if getattr(wrapper, "__code__", None) is _GUARD_CODE and [*vars(wrapper)] == ["__wrapped__"]:
        attributes["__repr__"] = Call(
            rebuild.guarded_repr, wrapper.__wrapped__, wrapper.__qualname__
        )


def _describe(field: Any) -> dict[str, Any]:
    attributes = {k: v for k, v in zip(_SLOTS, _values_of(field), strict=True) if v is not MISSING}
    attributes["_field_type"] = field._field_type.name
    if not field.metadata:
        del attributes["metadata"]
    return attributes
