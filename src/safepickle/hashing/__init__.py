"""Cache keys that change when the code or data that an object reaches does.

An object becomes a graph of nodes that holds all that counts and nothing incidental. The
fingerprint is a digest of that graph, and a diff compares two graphs.
"""

from __future__ import annotations

from typing import Any

from safepickle.dumping.culprits import root_name
from safepickle.hashing.differences import Difference, compare
from safepickle.hashing.digests import digest_of
from safepickle.hashing.graph import Graph
from safepickle.hashing.outlines import compare_outlines, is_outline, outline_of
from safepickle.imports import public
from safepickle.registry import Registry

__all__ = ["Difference", "fingerprint", "fingerprint_diff", "fingerprint_outline"]


@public
def fingerprint(obj: Any, *, registry: Registry | None = None) -> str:
    """32 hex digits that stand for all the code and data that `obj` can reach.

    They are equal across processes and folders, and across edits to comments. The user's own
    modules count by their code, and are imported if a function would import them. An installed
    package counts by name and version. What cannot be hashed is refused with its path.
    """
    return digest_of(Graph(registry).read(obj)).hex()


@public
def fingerprint_outline(obj: Any, *, registry: Registry | None = None) -> dict[str, Any]:
    """JSON data of the paths in `obj` and their digests, to keep for a later `fingerprint_diff`.

    It holds no values, and of dict keys only the names that the object's own code spells out.
    """
    return outline_of(Graph(registry).read(obj))


@public
def fingerprint_diff(a: Any, b: Any, *, registry: Registry | None = None) -> list[Difference]:
    """Where the fingerprints of two objects differ. The list is empty if they are equal.

    Either may be an outline, which stands for the object that it was made from.
    """
    if is_outline(a) or is_outline(b):
        first, second = (
            side if is_outline(side) else outline_of(Graph(registry).read(side), all_keys=True)
            for side in (a, b)
        )
        return compare_outlines(first, second, root_name(a))
    return compare(Graph(registry).read(a), Graph(registry).read(b), root_name(a))
