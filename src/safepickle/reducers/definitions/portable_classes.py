"""For `portable=True`: methods that the standard library wrote, which have no source to send."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from safepickle.introspect.classes import FIELD_OPTIONS
from safepickle.rebuild import source

_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


def take_recipe(cls: Any, attributes: dict[str, Any]) -> tuple[Callable[..., None], Any] | None:
    """Remove the generated attributes. Returns what makes them again, and its input."""
    if "__dataclass_fields__" in attributes:
        return source.fill_dataclass, _dataclass_recipe(cls, attributes)
    if "_fields" in attributes and issubclass(cls, tuple):
        for name, value in list(attributes.items()):
            if name in cls._fields or _was_written_by(value, "collections"):
                del attributes[name]
        defaults = tuple(cls._field_defaults.values())
        return source.fill_named_tuple, {"field_names": cls._fields, "defaults": defaults}
    return None


def _dataclass_recipe(cls: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    fields, parameters = (
        attributes.pop("__dataclass_fields__"),
        attributes.pop("__dataclass_params__"),
    )
    generated = [
        name for name, value in attributes.items() if _was_written_by(value, "dataclasses")
    ]
    for name in generated:
        del attributes[name]
    attributes["__doc__"] = cls.__doc__  # since 3.15 it is written on first use
    own = attributes.get("__annotations__", {})
    return {
        "fields": {
            name: (fields[name]._field_type.name, _field_options(fields[name]))
            for name in own
            if name in fields
        },
        "options": {name: getattr(parameters, name) for name in _CLASS_OPTIONS},
        "state_hooks": [name for name in ("getstate", "setstate") if f"__{name}__" in generated],
    }


def _field_options(field: Any) -> dict[str, Any]:
    options = {name: getattr(field, name) for name in FIELD_OPTIONS}
    given = {name: value for name, value in options.items() if value is not dataclasses.MISSING}
    return {**given, "metadata": dict(field.metadata)}


def _was_written_by(value: Any, module: str) -> bool:
    func = getattr(value, "__func__", value)
    if not inspect.isfunction(func):
        return False
    func = inspect.unwrap(func)
    return bool(func.__globals__.get("__name__") == module) or bool(
        func.__code__.co_filename == "<string>" and func.__name__.startswith("__")
    )
