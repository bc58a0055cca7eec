"""Enums sent by value. The loader's own `enum` module lays out their tables."""

from __future__ import annotations

import enum
import sys
from typing import Any

from safepickle.rebuild import classes, tracking
from safepickle.rebuild.instances import derived, native_base

__all__ = ["bare_enum", "fill_enum", "member"]

# A member's name, its value, and the arguments of its mixed-in type's `__new__`.
Member = tuple[str, Any, tuple[Any, ...]]


def bare_enum(
    meta: Any,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    key: str,
    digest: bytes | None,
    member_type: Any,
    members: list[Member],
) -> type:
    """The enum and its members, made without the user's `__new__` or `__init__`."""
    meta = meta or enum.EnumMeta  # which has had two names
    known = classes.known_class(meta, bases, body, key, digest)
    if known is not None:
        return known

    def new_member(cls: type, index: int) -> Any:
        _, value, arguments = members[index]
        native = native_base(member_type)
        new = derived(cls, native, arguments)
        object.__setattr__(new, "_value_", value)
        return new

    namespace: Any = enum.EnumMeta.__prepare__(name, bases)
    stand_ins: dict[str, Any] = {"__new__": new_member, "__init__": lambda *_: None}
    indexes = {made[0]: index for index, made in enumerate(members)}
    if member_type is tuple:  # enum wraps a tuple member's arguments once more
        stand_ins["__new__"] = lambda cls, arguments: new_member(cls, *arguments)
    for attribute, value in {**body, **stand_ins, **indexes}.items():
        if attribute != "_boundary_":
            namespace[attribute] = value
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 11) and "_boundary_" in body:
        options["boundary"] = enum.FlagBoundary(body["_boundary_"])
    copies = {cls for base in bases for cls in base.__mro__ if tracking.copy_record(cls)}
    with classes.hooks_skipped([c for c in copies if "__init_subclass__" in vars(c)], name):
        cls = enum.EnumMeta.__new__(meta, name, bases, namespace, **options)
    for stand_in in ("__init__", "__new_member__", "_new_member_"):
        if stand_in in vars(cls):
            type.__delattr__(cls, stand_in)
    return tracking.track_copy(cls, key)  # type: ignore[no-any-return]


def fill_enum(
    cls: Any,
    state: tuple[classes.ClassState, dict[str, dict[str, Any]], list[tuple[Any, str]]],
) -> None:
    """The state also has each member's attributes, and further values that stand for members."""
    if tracking.copy_record(cls):
        class_state, attributes_by_member, value_aliases = state
        for name, attributes in attributes_by_member.items():
            vars(cls._member_map_[name]).update(attributes)
        for value, name in value_aliases:
            cls._value2member_map_[value] = cls._member_map_[name]
        classes.fill_class(cls, class_state)


def member(cls: enum.EnumMeta, name: str) -> Any:
    return cls._member_map_[name]
