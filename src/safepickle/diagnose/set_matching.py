"""Pairing the items of a set with those of its copy, which holds them in another order."""

from __future__ import annotations

import collections
from typing import Any

from safepickle.hashing.digests import encode
from safepickle.hashing.nodes import Form, Node

_DEPTHS = (0, 1, 2, 4, 8, 16, 32)


class SetMatcher:
    """Pairs items by what is nearest to them, so a difference further down scrambles nothing."""

    def __init__(self) -> None:
        self._outlines: dict[tuple[Node, int], int] = {}

    def align(self, ours: Node, theirs: Node) -> None:
        """Put the parts of two sets in an order in which like faces like."""
        nodes = ([part for part in side.parts if type(part) is Node] for side in (ours, theirs))
        for side, ordered in zip((ours, theirs), self._aligned(*nodes), strict=True):
            side.parts = [part for part in side.parts if type(part) is not Node] + ordered

    def _aligned(
        self, ours: list[Node], theirs: list[Node], *, level: int = 0
    ) -> tuple[list[Node], list[Node]]:
        if level == len(_DEPTHS) or max(len(ours), len(theirs)) < 2:
            return ours, theirs
        groups: dict[int, tuple[list[Node], list[Node]]] = collections.defaultdict(lambda: ([], []))
        for side, nodes in enumerate((ours, theirs)):
            for node in nodes:
                groups[self._outline(node, _DEPTHS[level])][side].append(node)
        paired: tuple[list[Node], list[Node]] = [], []
        left: tuple[list[Node], list[Node]] = [], []
        for group in groups.values():
            count = min(map(len, group))
            for side, nodes in enumerate(
                self._aligned(*group, level=level + 1) if count else group
            ):
                paired[side].extend(nodes[:count])
                left[side].extend(nodes[count:])
        return paired[0] + left[0], paired[1] + left[1]

    def _outline(self, part: Any, depth: int) -> int:
        """A hash of what lies within `depth` steps. Kept hashes differ between the processes."""
        if type(part) is not Node:
            return hash(encode(part))
        if depth < 0:
            return 0
        if (part, depth) not in self._outlines:
            labels = part.labels or [""] * len(part.parts)
            inner = [
                self._outline(child, depth - 1)
                for label, child in zip(labels, part.parts, strict=True)
                if "hash" not in label
            ]
            inner = sorted(inner) if part.form is Form.SET else inner
            self._outlines[part, depth] = hash((part.kind, part.content, *inner))
        return self._outlines[part, depth]
