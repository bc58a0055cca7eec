"""The part of a global that cannot be copied goes by its place there. The rest is the parent's."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from safepickle.rebuild.constants import ATOMS, is_constant
from safepickle.rebuild.instances import slots_of

# For each step a key or an index, and whether that is an attribute's name.
Steps = tuple[tuple[Any, bool], ...]
Path = tuple[str, Steps]  # from the global with that name


def paths_in(
    variables: dict[str, Any], enters: Callable[[object], bool] = lambda obj: True
) -> dict[int, Path]:
    """The shortest way to each object inside these globals, by its id. No hook is run."""
    paths: dict[int, Path] = {}
    level: list[tuple[object, Path]] = [(value, (name, ())) for name, value in variables.items()]
    while level:
        following = []
        for obj, (name, steps) in level:
            if type(obj) not in ATOMS and id(obj) not in paths:
                paths[id(obj)] = name, steps
                parts = parts_of(obj) if enters(obj) else ()
                following += [(part, (name, (*steps, step))) for step, part in parts]
        level = following
    return paths


def parts_of(obj: Any) -> Iterator[tuple[tuple[Any, bool], object]]:
    cls = type(obj)
    if issubclass(cls, (type, FunctionType, ModuleType)):
        return
    if issubclass(cls, dict):
        yield from (((k, False), v) for k, v in list(dict.items(obj)) if _finds_its_copy(k))
    elif cls in (list, tuple):
        yield from (((index, False), item) for index, item in enumerate(obj))
    attributes = _attributes(obj) | _slot_values(obj)
    yield from (((name, True), value) for name, value in attributes.items())


def _finds_its_copy(key: object) -> bool:
    return is_constant(key) or issubclass(type(key), (enum.Enum, type))


def _slot_values(obj: object) -> dict[str, Any]:
    values = {}
    for name, descriptor in slots_of(type(obj)).items():
        with contextlib.suppress(AttributeError):  # it is empty
            values[name] = descriptor.__get__(obj)
    return values


def _attributes(obj: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def follow(root: Any, steps: Steps) -> Any:
    for key, is_attribute in steps:
        root = (_attributes(root) | _slot_values(root))[key] if is_attribute else root[key]
    return root


def remove(root: Any, steps: Steps) -> None:
    holder, (key, is_attribute) = follow(root, steps[:-1]), steps[-1]
    if not is_attribute and not isinstance(holder, dict):
        raise LookupError(f"item {key} of a sequence cannot be copied, and this worker has none")
    object.__delattr__(holder, key) if is_attribute else holder.pop(key)
