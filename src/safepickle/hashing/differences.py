"""Where two graphs differ."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from safepickle.dumping.culprits import key_text
from safepickle.errors import printable
from safepickle.hashing.digests import digest_of, encode
from safepickle.hashing.nodes import Form, Node, Route
from safepickle.rebuild.constants import is_constant

OTHER_SHARING = "equal parts refer to each other in another way"


class Difference(NamedTuple):
    """One place where two fingerprints part."""

    path: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.reason}")


def compare(a: Node, b: Node, root: str) -> list[Difference]:
    if digest_of(a) == digest_of(b):
        return []
    found = dict.fromkeys(
        Difference(root + route.path(), reason) for route, reason in _Comparison().run(a, b)
    )
    return list(found) or [Difference(root, OTHER_SHARING)]


class _Comparison:
    def __init__(self) -> None:
        self._pairs: collections.deque[tuple[Any, Any, Route]] = collections.deque()
        self._seen: set[tuple[Node, Node]] = set()
        self._partners: dict[Node, Node] = {}

    def run(self, first: Node, second: Node) -> Iterator[tuple[Route, str]]:
        self._pairs.append((first, second, Route(None, None, None, 0)))
        while self._pairs:
            a, b, route = self._pairs.popleft()
            if type(a) is not Node or type(b) is not Node or a.kind != b.kind:
                yield route, f"{_text(a)} != {_text(b)}"
            elif (a, b) not in self._seen:
                self._seen.add((a, b))
                yield from self._nodes(a, b, route)

    def _nodes(self, a: Node, b: Node, route: Route) -> Iterator[tuple[Route, str]]:
        if a.has_identity and (a in self._partners or b in self._partners):
            side = "first" if a in self._partners else "second"
            yield route, f"only in the {side} is it shared with another place"
            return
        if a.has_identity:
            self._partners.update({a: b, b: a})
        if a.content != b.content:
            yield route, f"the {a.kind} changed"
        elif a.form is Form.SET:
            yield from self._sets(a, b, route)
        elif a.form is Form.SEQUENCE:
            if len(a.parts) != len(b.parts):
                yield route, f"{len(a.parts):,} items != {len(b.parts):,} items"
            for index in range(min(len(a.parts), len(b.parts))):
                self._queue(a, index, b, index, route)
        else:
            yield from self._by_key(a, b, route)

    def _queue(self, a: Node, a_index: int, b: Node, b_index: int, route: Route) -> None:
        x, y = a.parts[a_index], b.parts[b_index]
        if type(x) is Node or type(y) is Node or encode(x) != encode(y):
            self._pairs.append((x, y, Route(None, route, a, a_index)))

    def _by_key(self, a: Node, b: Node, route: Route) -> Iterator[tuple[Route, str]]:
        ours, theirs = part_indexes(a), part_indexes(b)
        for node, own, other, side in (a, ours, theirs, "first"), (b, theirs, ours, "second"):
            for key, index in own.items():
                if key not in other:
                    yield Route(None, route, node, index), f"only in the {side}"
        common = [key for key in ours if key in theirs]
        if common != [key for key in theirs if key in ours]:
            yield route, "the order differs"
        for key in common:
            if a.form is Form.MAPPING:
                self._queue(a, ours[key] - 1, b, theirs[key] - 1, route)
            self._queue(a, ours[key], b, theirs[key], route)

    def _sets(self, a: Node, b: Node, route: Route) -> Iterator[tuple[Route, str]]:
        ours, theirs = part_indexes(a), part_indexes(b)
        for node, own, other, side in (a, ours, theirs, "first"), (b, theirs, ours, "second"):
            for key, index in own.items():
                if key not in other:
                    yield route, f"{_text(node.parts[index])} is only in the {side}"
                elif node is a:
                    self._queue(a, index, b, other[key], route)


def part_indexes(node: Node) -> dict[Any, int]:
    """Where each part is, by what it is matched on. Keys that are no constants match in turn."""
    if node.form is Form.RECORD:
        return {label: index for index, label in enumerate(node.labels)}
    step = 2 if node.form is Form.MAPPING else 1
    indexes: dict[Any, int] = {}
    others = 0
    for index in range(0, len(node.parts), step):
        key = node.parts[index]
        key = key.obj if type(key) is Node else key
        others += not is_constant(key)
        indexes[encode(key) if is_constant(key) else others] = index + step - 1
    return indexes


def _text(part: Any) -> str:
    if type(part) is not Node:
        return key_text(part) if type(part) is not int or part.bit_length() < 1000 else "a huge int"
    return key_text(part.obj) if type(part.obj) is tuple and is_constant(part.obj) else part.kind
