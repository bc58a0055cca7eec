"""The digest of a graph: the same for every order in which sets happen to hold their items.

A node with identity is written once, and is a number wherever it is used. Any other node is the
digest of its parts, so it does not matter whether it is shared. Each node is visited once.
"""

from __future__ import annotations

import collections
import hashlib
import marshal
import sys
from typing import Any

from safepickle.hashing.nodes import Form, Node

# How far down two items of a set are compared, to put them in order.
_DEPTHS = (1, 2, 4, 8, 16, 32, 64)


def digest_of(root: Node) -> bytes:
    return Digester().run(root)


def release() -> tuple[str | None, str]:
    """The versions of Python and of safepickle, which are part of every fingerprint."""
    return sys.implementation.cache_tag, sys.modules["safepickle"].__version__


def encode(value: Any) -> bytes:
    # The last marshal format without back references, which vary with reference counts.
    return marshal.dumps(value, 2)


def _digest(node: Node, parts: list[Any]) -> bytes:
    data = encode((node.kind, node.labels, node.content, parts))
    return hashlib.blake2b(data, digest_size=16).digest()


class Digester:
    """Leaves the parts of each set in their canonical order."""

    def __init__(self) -> None:
        # What stands for a node among its owner's parts. It is a tuple, which no atom is.
        self._tokens: dict[Node, tuple[Any, ...]] = {}
        self._count = 0
        self._unwritten: collections.deque[Node] = collections.deque()
        # Sets wait until last: by then, items that look alike may have been told apart by use.
        self._unwritten_sets: collections.deque[Node] = collections.deque()
        self._outlines: dict[tuple[Node, int], bytes] = {}

    def run(self, root: Node) -> bytes:
        total = hashlib.blake2b(encode((release(), self._token(root))), digest_size=16)
        tokens, token = self._tokens, self._token
        while queue := self._unwritten or self._unwritten_sets:
            node = queue.popleft()
            parts = [
                tokens.get(part) or token(part) if type(part) is Node else part
                for part in self._ordered(node)
            ]
            total.update(encode((node.kind, node.labels, node.content, parts)))
        return total.digest()

    def _token(self, start: Node) -> tuple[Any, ...]:
        tokens = self._tokens
        if start.has_identity:
            return self._number(start)
        stack = [(start, iter(self._ordered(start)))]
        tokens[start] = ("enclosing", 0)
        while stack:
            node, rest = stack[-1]
            for part in rest:
                if type(part) is not Node or part in tokens:
                    continue
                if part.has_identity:
                    self._number(part)
                else:
                    tokens[part] = ("enclosing", len(stack))
                    stack.append((part, iter(self._ordered(part))))
                    break
            else:
                stack.pop()
                parts = [tokens[part] if type(part) is Node else part for part in node.parts]
                tokens[node] = (_digest(node, parts),)
        return tokens[start]

    def _number(self, node: Node) -> tuple[int]:
        self._count += 1
        token = self._tokens[node] = (self._count,)
        (self._unwritten_sets if node.form is Form.SET else self._unwritten).append(node)
        return token

    def _ordered(self, node: Node) -> list[Any]:
        if node.form is Form.SET:
            atoms = sorted((part for part in node.parts if type(part) is not Node), key=encode)
            node.parts = atoms + self._sorted([part for part in node.parts if type(part) is Node])
        return node.parts

    def _sorted(self, nodes: list[Node], level: int = 0) -> list[Node]:
        """A tie that remains can cost a recompute. It cannot hide a change."""
        if len(nodes) < 2:
            return nodes
        if level == len(_DEPTHS):
            return sorted(nodes, key=lambda node: encode(self._tokens.get(node)))
        alike: dict[bytes, list[Node]] = {}
        for node in nodes:
            alike.setdefault(self._outline(node, _DEPTHS[level]), []).append(node)
        return [node for key in sorted(alike) for node in self._sorted(alike[key], level + 1)]

    def _outline(self, node: Node, depth: int) -> bytes:
        """A digest of what lies within `depth` steps, blind to identity."""
        outline = self._outlines.get((node, depth))
        if outline is None:
            parts = [
                (depth and self._outline(part, depth - 1),) if type(part) is Node else part
                for part in node.parts
            ]
            if node.form is Form.SET:
                parts.sort(key=encode)
            outline = self._outlines[node, depth] = _digest(node, parts)
        return outline
