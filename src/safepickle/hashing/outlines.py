"""Outlines: a graph as JSON data that has steps and digests, and none of the values.

An outline is a tree of entries. Each has the `step` that leads to it and the `digest` of all below
it. One that is listed in detail also has `parts`, and `own`, the digest of what is in no part.
"""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from safepickle.hashing.differences import OTHER_SHARING, Difference, part_indexes
from safepickle.hashing.digests import digest_of, encode, release
from safepickle.hashing.nodes import Form, Node

Outline = dict[str, Any]
Entry = dict[str, Any]

_MARK, _FORMAT = "safepickle_outline", 1
# Past these an entry stands for all below it, so an outline is small whatever the data's size.
_MOST_ENTRIES, _WIDEST_CONTAINER, _DEEPEST = 10_000, 500, 60
_NAMES = re.compile(r"(\.(\w+|<\w+>))*")


def is_outline(obj: object) -> bool:
    return type(obj) is dict and _MARK in obj


def outline_of(root: Node, names: Iterable[str] = (), *, all_keys: bool = False) -> Outline:
    """The outline of a graph. It shows the dict keys that are `names`, or names in its code."""
    fingerprint = digest_of(root).hex()  # first, since it puts the items of sets in order
    tree = _Tree(root)
    shown = {*names, *_names_in_code(tree.places)}
    return {
        _MARK: _FORMAT,
        "fingerprint": fingerprint,
        "release": list(release()),
        "root": tree.entries(lambda key: all_keys or (type(key) is str and key in shown)),
    }


def _short_digest(*values: Any) -> str:
    return hashlib.blake2b(encode(values), digest_size=8).hexdigest()


def _matched_parts(node: Node) -> dict[int, Any]:
    """What each part is matched on in another outline, by its index. A dict's keys are left out."""
    if node.form in (Form.RECORD, Form.MAPPING):
        return {index: key for key, index in part_indexes(node).items()}
    return {}


class _Tree:
    """A graph cut down to a tree: each node hangs at the end of its shortest path."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self.places = {root: ""}  # a digest of each node's path
        self._owners: dict[Node, tuple[Node, int]] = {}
        self._digests: dict[Node, str] = {}
        self._branches: set[Node] = set()  # the nodes that hold other nodes
        order = [root]
        for node in order:
            children = [(at, part) for at, part in enumerate(node.parts) if type(part) is Node]
            if not children:
                self._digest(node)
                continue
            self._branches.add(node)
            keys = _matched_parts(node)
            for index, child in children:
                if child not in self.places:
                    self.places[child] = _short_digest(self.places[node], keys.get(index, index))
                    self._owners[child] = node, index
                    order.append(child)
        for node in reversed(order):
            if node in self._branches:
                self._digest(node)

    def _digest(self, node: Node) -> None:
        parts = [
            (self._part_digest(node, index),) if type(part) is Node else part
            for index, part in enumerate(node.parts)
        ]
        self._digests[node] = _short_digest(node.kind, node.labels, node.content, parts)

    def _part_digest(self, node: Node, index: int) -> str:
        part = node.parts[index]
        if type(part) is not Node:
            return _short_digest(part)
        # A part that hangs elsewhere counts by its place, so that a change to it is reported once.
        is_plain_value = not part.has_identity and part not in self._branches
        if is_plain_value or self._owners.get(part) == (node, index):
            return self._digests[part]
        return self.places[part]

    def entries(self, shows_key: Callable[[Any], bool]) -> Entry:
        top: Entry = {"step": "", "digest": self._digests[self._root]}
        queue = collections.deque([(self._root, top, 0)])
        room = _MOST_ENTRIES
        while queue:
            node, entry, depth = queue.popleft()
            count = len(node.parts) // (2 if node.form is Form.MAPPING else 1)
            widest = room if node.form is Form.RECORD else min(room, _WIDEST_CONTAINER)
            if node.form is Form.SET or not 0 < count <= widest or depth > _DEEPEST:
                continue
            room -= count
            entry.update(own=_short_digest(node.kind, node.content), parts={})
            for index, key in (_matched_parts(node) or {at: at for at in range(count)}).items():
                step = _step(node, index, shows_key)
                child = {"step": step, "digest": self._part_digest(node, index)}
                entry["parts"][_short_digest(key)] = child
                part = node.parts[index]
                if type(part) is Node and self._owners.get(part) == (node, index):
                    queue.append((part, child, depth + 1))
        return top


def _step(node: Node, index: int, shows_key: Callable[[Any], bool]) -> str:
    """The text that leads to a part. A key is data, and may be a secret, so it goes by position."""
    if node.form is Form.MAPPING and not shows_key(node.parts[index - 1]):
        return f"[<key {index // 2}>]"
    label = node.label(index)
    # The state that an object gives may be a dict of data, whose keys then pose as attributes.
    if node.form is Form.RECORD and not (_NAMES.fullmatch(label) or shows_key(label)):
        return f".<part {index}>"
    return label


def _names_in_code(nodes: Iterable[Node]) -> Iterator[str]:
    """The parameters and variables of a graph's code, and the names that it has in quotes."""
    for node in nodes:
        if type(node.obj) is CodeType:
            words = (*node.obj.co_varnames, *node.obj.co_consts)
            yield from (word for word in words if type(word) is str and word.isidentifier())


def compare_outlines(a: Outline, b: Outline, root: str) -> list[Difference]:
    """Where two outlines differ. Raises `ValueError` for one that is damaged."""
    if a[_MARK] != _FORMAT or b[_MARK] != _FORMAT:
        raise ValueError("the outline is of a format that this release of safepickle does not know")
    try:
        if a["fingerprint"] == b["fingerprint"]:
            return []
        found = list(dict.fromkeys(_differences(a["root"], b["root"], root)))
        if a["release"] != b["release"]:
            first, second = ("{} with safepickle {}".format(*side["release"]) for side in (a, b))
            found.insert(0, Difference(root, f"{first} != {second}"))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the outline is damaged: {error!r}") from error
    return found or [Difference(root, OTHER_SHARING)]


def _differences(a: Entry, b: Entry, path: str) -> list[Difference]:
    if a["digest"] == b["digest"]:
        return []
    if "parts" not in a or "parts" not in b or a["own"] != b["own"]:
        return [Difference(path, "changed")]
    found = []
    for key, part in {**a["parts"], **b["parts"]}.items():
        if key not in a["parts"] or key not in b["parts"]:
            side = "first" if key in a["parts"] else "second"
            found.append(Difference(path + part["step"], f"only in the {side}"))
            continue
        first = a["parts"][key]
        step = first["step"] if part["step"].startswith(("[<key ", ".<part ")) else part["step"]
        found += _differences(first, part, path + step)
    return found or [Difference(path, "its keys or their order changed")]
