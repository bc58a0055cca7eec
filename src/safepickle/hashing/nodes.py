"""What an object comes down to in a fingerprint."""

from __future__ import annotations

import enum
import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from safepickle.dumping.culprits import Trail, key_text

BLOCK = 1 << 22
Text = TypeVar("Text", bound=str | bytes)


class Form(enum.Enum):
    RECORD = "record"
    SEQUENCE = "sequence"
    MAPPING = "mapping"  # keys and values alternate
    SET = "set"


class Node:
    """A node's parts start as any objects. The graph replaces all but atoms with their nodes."""

    __slots__ = ("content", "form", "has_identity", "kind", "labels", "obj", "parts")

    def __init__(
        self,
        kind: str,
        parts: list[Any],
        form: Form = Form.SEQUENCE,
        has_identity: bool = False,
        labels: tuple[str, ...] = (),
        content: bytes = b"",
    ) -> None:
        self.kind = kind
        self.parts = parts
        self.form = form
        # Whether code can tell one such object, held twice, from two equal ones.
        self.has_identity = has_identity
        self.labels = labels
        self.content = content  # a digest of what has no parts, such as an array's memory
        self.obj: Any = None

    def label(self, index: int) -> str:
        """The text that leads from this node to one of its parts."""
        if self.form is Form.RECORD:
            return self.labels[index]
        if self.form is Form.SEQUENCE:
            return f"[{index}]"
        if self.form is Form.SET:
            return ".<item>"
        key = self.parts[index - 1]
        return f"[{key_text(key.obj if type(key) is Node else key)}]" if index % 2 else ".<key>"


def record(
    kind: str, parts: Mapping[str, Any], has_identity: bool = False, content: bytes = b""
) -> Node:
    """The keys of `parts` are steps of a path, such as ".shape"."""
    return Node(kind, list(parts.values()), Form.RECORD, has_identity, tuple(parts), content)


def attributes(variables: Mapping[str, Any], without: Iterable[str] = ()) -> dict[str, Any]:
    return {f".{name}": value for name, value in list(variables.items()) if name not in without}


def texts_in(nodes: Iterable[Node], kind: type[Text]) -> set[Text]:
    """All the strings, or all the bytes, that some nodes hold."""
    return {part for node in nodes for part in (node.obj, *node.parts) if type(part) is kind}


def contents(pieces: Iterable[Any]) -> Node:
    """A node for the bytes in some flat buffers. All but the last must be whole blocks."""
    digests = [digest for piece in pieces for digest in _block_digests(memoryview(piece))]
    return Node("contents", [], content=hashlib.blake2b(b"".join(digests)).digest())


def _block_digests(view: memoryview) -> list[bytes]:
    blocks = [view[start : start + BLOCK] for start in range(0, len(view), BLOCK)]
    if len(blocks) < 4:
        return list(map(_block_digest, blocks))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:  # hashlib frees the GIL
        return list(threads.map(_block_digest, blocks))


def _block_digest(block: memoryview) -> bytes:
    # The fastest hash in the standard library. Only data crafted to collide does.
    return hashlib.sha1(block, usedforsecurity=False).digest()


class Route(Trail):
    """A trail whose steps are named by the nodes."""

    __slots__ = ("index", "node")

    def __init__(self, obj: Any, parent: Route | None, node: Node | None, index: int) -> None:
        super().__init__(obj, parent)
        self.node, self.index = node, index

    def _extend(self) -> Any:
        if self.node is None or self.parent is None or self.parent._path is None:
            return super()._extend()
        return self.parent._path.then(self.node.label(self.index), self)
