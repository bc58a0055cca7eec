"""Pairing the items of a set with those of its copy, which holds them in another order."""

from __future__ import annotations

import collections
from typing import Any

from safepickle.hashing.digests import encode
from safepickle.hashing.nodes import Form, Node

_DEPTHS = (0, 1, 2, 4, 8, 16, 32)
_TRAITS = 200  # how many values of an item are looked at, to find the one most like it
_COMMON = 100  # a value that more items than this share tells little, and takes long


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
        closest = self._closest(*left)
        return paired[0] + closest[0], paired[1] + closest[1]

    def _closest(self, ours: list[Node], theirs: list[Node]) -> tuple[list[Node], list[Node]]:
        """Pair items that have no equal, as when each keeps its id(), by what they still share."""
        if not ours or not theirs:
            return ours, theirs
        holders: dict[object, list[Node]] = collections.defaultdict(list)
        for node in theirs:
            for trait in self._traits(node):
                holders[trait].append(node)
        free, pairs = dict.fromkeys(theirs), {}
        for node in ours:
            votes: dict[Node, float] = collections.defaultdict(float)
            for trait in self._traits(node):
                if len(holders[trait]) <= _COMMON:
                    for other in filter(free.__contains__, holders[trait]):
                        votes[other] += 1 / len(holders[trait])
            if votes:
                pairs[node] = max(votes, key=votes.__getitem__)
                del free[pairs[node]]
        return [*pairs, *(node for node in ours if node not in pairs)], [*pairs.values(), *free]

    def _traits(self, start: Node) -> list[object]:
        """The nearest values in an item, each with the way to it."""
        traits: list[object] = []
        waiting: collections.deque[tuple[Any, int]] = collections.deque([(start, 0)])
        while waiting and len(traits) < _TRAITS:
            part, way = waiting.popleft()
            traits.append((way, (part.kind, part.content) if type(part) is Node else encode(part)))
            for index, child in enumerate(part.parts[:_TRAITS] if type(part) is Node else ()):
                step = part.labels[index] if part.labels else part.form is Form.SET or index
                waiting.append((child, hash((way, step))))
        return traits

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
