"""The search trees of scipy and scikit-learn, whose states hold more than the tree."""

from __future__ import annotations

from typing import Any

from safepickle.hashing.nodes import Node, record
from safepickle.hashing.objects import own_attributes
from safepickle.hashing.reader import Reader

_COUNTERS = slice(7, 11)  # trims, leaves, splits and calls, which each query changes


def describe_scipy_tree(tree: Any, graph: Reader) -> Node:
    """A tree counts by its points and their order, since its buffer of nodes holds addresses."""
    names = ("__class__", "data", "indices", "leafsize", "boxsize", "size")
    parts = {f".{name}": getattr(tree, name) for name in names}
    return record("k-d tree", {**parts, **own_attributes(tree)}, has_identity=True)


def describe_sklearn_tree(tree: Any, graph: Reader) -> Node:
    state = list(tree.__getstate__())
    if state[_COUNTERS] == [*tree.get_tree_stats(), tree.get_n_calls()]:
        del state[_COUNTERS]
    parts = {".__class__": type(tree), ".<state>": tuple(state), **own_attributes(tree)}
    return record("search tree", parts, has_identity=True)
