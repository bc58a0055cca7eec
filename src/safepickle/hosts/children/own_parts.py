"""The part of a global that cannot be copied goes by its place there. The rest is the parent's."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from safepickle.rebuild.constants import ATOMS, is_constant

# A global's name, then for each step a key or an index, and whether that is an attribute's name.
Path = tuple[str, tuple[tuple[Any, bool], ...]]


def paths_in(variables: dict[str, Any]) -> dict[int, Path]:
    """The shortest way to each object inside these globals, by its id. No hook is run."""
    paths: dict[int, Path] = {}
    level: list[tuple[object, Path]] = [(value, (name, ())) for name, value in variables.items()]
    while level:
        following = []
        for obj, (name, steps) in level:
            if type(obj) not in ATOMS and id(obj) not in paths:
                paths[id(obj)] = name, steps
                following += [(part, (name, (*steps, step))) for step, part in _parts(obj)]
        level = following
    return paths


def _parts(obj: Any) -> Iterator[tuple[tuple[Any, bool], object]]:
    cls = type(obj)
    if issubclass(cls, (type, FunctionType, ModuleType)):
        return
    if issubclass(cls, dict):
        yield from (((k, False), v) for k, v in list(dict.items(obj)) if is_constant(k))
    elif cls in (list, tuple):
        yield from (((index, False), item) for index, item in enumerate(obj))
    yield from (((name, True), value) for name, value in list(_attributes(obj).items()))


def _attributes(obj: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def follow(root: Any, steps: tuple[tuple[Any, bool], ...]) -> object:
    for key, is_attribute in steps:
        root = _attributes(root)[key] if is_attribute else root[key]
    return root
