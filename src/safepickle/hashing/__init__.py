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
from safepickle.imports import public
from safepickle.registry import Registry

__all__ = ["Difference", "fingerprint", "fingerprint_diff"]


@public
def fingerprint(obj: Any, *, registry: Registry | None = None) -> str:
    """32 hex digits that stand for all the code and data that `obj` can reach.

    They are equal across processes and folders, and across edits to comments. The user's own
    modules count by their code, and are imported if a function would import them. An installed
    package counts by name and version. What cannot be hashed is refused with its path.
    """
    return digest_of(Graph(registry).read(obj)).hex()


@public
def fingerprint_diff(a: Any, b: Any, *, registry: Registry | None = None) -> list[Difference]:
    """Where the fingerprints of two objects differ. The list is empty if they are equal."""
    return compare(Graph(registry).read(a), Graph(registry).read(b), root_name(a))
