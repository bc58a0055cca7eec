"""Sorting many objects at C's speed. A global may hold millions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def by_type(
    objects: Iterable[Any], accepts: Callable[[type], bool]
) -> Iterator[tuple[type, list[Any]]]:
    """The objects of each type that is accepted. Types go by id: a metaclass may forbid hashing."""
    objects = list(objects)
    kinds = list(map(type, objects))
    ids = list(map(id, kinds))
    for at, kind in dict(zip(ids, kinds, strict=True)).items():
        if accepts(kind):
            yield kind, list(itertools.compress(objects, map(at.__eq__, ids)))


def unseen(objects: list[Any], seen: set[int]) -> list[Any]:
    """Each object once, but for those whose ids are in `seen`. They are added to it."""
    by_id = dict(zip(map(id, objects), objects, strict=True))
    for at in by_id.keys() & seen:
        del by_id[at]
    seen.update(by_id)
    return list(by_id.values())
