"""Which parts of an object take the space in its payload.

The top of the object is unfolded into a tree of a few thousand pieces. One dump of the tree's
leaves measures them all at the C pickler's speed, with the inner pieces in its memo so that they
count once. Leaves that prove heavy are unfolded in turn.
"""

from __future__ import annotations

import collections
import itertools
import pickle
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from safepickle.dumping import driver
from safepickle.dumping.context import DumpContext
from safepickle.dumping.culprits import Failure, Trail, key_text
from safepickle.dumping.fast import Memo
from safepickle.hashing.objects import reduction_of
from safepickle.rebuild.constants import ATOMS

_HEAVY = 0.025  # the least share of the payload for which a leaf is unfolded
_FAN = 64  # a container with more items is cut into this many slices
_PIECES_A_ROUND = 600
_ROUNDS = 7
_DEEPEST = 40  # a path that is any longer would be shortened anyway
_LEAVES = ATOMS | {bytearray, pickle.PickleBuffer}
# Large enough that a pickler hands it straight to `write`, which marks a place in the output.
_FENCE = bytes(1 << 17)
_FENCE_COST = 10  # its opcode and length, and MEMOIZE
_FRAME, _FRAME_COST = 1 << 16, 9  # what is larger may have no frame


class Piece(Trail):
    """An object, or a slice of a container's items."""

    __slots__ = ("children", "depth", "is_slice", "key", "size", "start", "was_tried")

    def __init__(self, obj: Any, parent: Piece | None, key: Any = None) -> None:
        super().__init__(obj, parent)
        self.key = key  # an index, or a dict's key in a tuple
        self.children: list[Piece] = []
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_slice = self.was_tried = False
        self.start = self.size = 0

    def _label_of(self, child: Any) -> str | None:
        """A container's items have their keys at hand, which saves naming a million others."""
        if type(self.obj) not in (list, tuple, dict):
            return super()._label_of(child)
        for item in self.items():
            if item.obj is child and item.key is not None:
                return f"[{key_text(item.key[0]) if type(item.key) is tuple else item.key}]"
        return None

    def items(self) -> Iterator[Piece]:
        for child in self.children:
            yield from child.items() if child.is_slice else (child,)


def rehearse(
    obj: Any, context: DumpContext, memo: Memo | None = None
) -> tuple[list[Any], list[Failure]]:
    """Dump as `dumps` does, but go on past failures. Returns the payload's chunks, and those."""
    pickler = driver.pickler_for(obj, context, memo=memo)
    later_passes = driver.first_pass(pickler, obj)
    return (pickler.chunks, []) if later_passes is None else later_passes.rehearse()


def measure(obj: Any, context: DumpContext, total: int | None) -> Piece:
    """The tree of pieces. `total` is the payload's size, or None if the dump fails."""
    return _Measurer(obj, context).run(total)


class _Measurer:
    def __init__(self, obj: Any, context: DumpContext) -> None:
        self.context = context
        self.root = Piece(obj, None)
        self.pieces = [self.root]  # parents come first
        self.placed = {id(obj)}

    def run(self, total: int | None) -> Piece:
        heavy = [self.root]
        for _ in range(_ROUNDS):
            self._unfold_from(heavy)
            self._weigh()
            least = self.root.size * _HEAVY
            heavy = [p for p in self.pieces if not p.was_tried and p.size >= max(least, 1)]
            if not heavy:
                break
        if total is not None:
            for piece in self.pieces:
                piece.size = min(piece.size, total)
            self.root.size = total
        return self.root

    def _unfold_from(self, heavy: list[Piece]) -> None:
        queue = collections.deque(heavy)
        limit = len(self.pieces) + _PIECES_A_ROUND + _FAN * len(heavy)
        while queue and len(self.pieces) < limit:
            piece = queue.popleft()
            piece.was_tried = True
            piece.children = self._unfold(piece) if piece.depth < _DEEPEST else []
            self.pieces += piece.children
            if len(piece.children) < _FAN // 2:  # of many, few matter: weigh them first
                queue += (child for child in piece.children if not child.is_slice)

    def _unfold(self, piece: Piece) -> list[Piece]:
        obj, cls = piece.obj, type(piece.obj)
        if piece.is_slice:
            return self._items(piece.parent, obj, piece.start)  # type: ignore[arg-type]
        if cls in (list, tuple, set, frozenset):
            return self._items(piece, list(obj), 0)
        if cls is dict:
            return self._items(piece, list(itertools.chain.from_iterable(obj.items())), 0)
        return [] if cls in _LEAVES else self._items(piece, self._parts(obj), 0)

    def _parts(self, obj: Any) -> list[Any]:
        """What the pickler would write for an object, which may be less than its attributes."""
        try:
            is_code = type(obj) is FunctionType or issubclass(type(obj), type)
            if is_code and self.context.reduce(obj) is NotImplemented:
                return []
            reduction = reduction_of(obj, self.context)
            if isinstance(reduction, str):
                return []
            make, arguments, state, items, pairs, setter = reduction
            flat = itertools.chain.from_iterable(pairs or ())
            return [make, arguments, state, setter, *(items or ()), *flat]
        except Exception:  # it is among the report's problems, and takes no space
            return []

    def _items(self, owner: Piece, items: list[Any], start: int) -> list[Piece]:
        is_dict = type(owner.obj) is dict
        width = 2 if is_dict else 1
        if len(items) > _FAN * width:
            step = -(-len(items) // (_FAN * width)) * width
            return [
                _slice(owner, items[at : at + step], start + at)
                for at in range(0, len(items), step)
            ]
        pieces = []
        for at, item in enumerate(items):
            key = ((items[at - 1],) if at % 2 else None) if is_dict else start + at
            piece = Piece(item, owner, key)
            # What has a piece already weighs only its reference here.
            if id(item) not in self.placed or type(item) in (int, float):
                self.placed.add(id(item))
                pieces.append(piece)
        return pieces

    def _weigh(self) -> None:
        leaves = [piece for piece in self.pieces if not piece.children]
        inner = [piece.obj for piece in self.pieces if piece.children]
        memo = {id(obj): (index, obj) for index, obj in enumerate(inner)}
        # Single objects go first, so that a slice is not charged for what has a name.
        leaves.sort(key=lambda leaf: leaf.is_slice)
        fenced = [part for leaf in leaves for part in (pickle.PickleBuffer(_FENCE), leaf.obj)]
        sizes = _between_fences(
            rehearse((*fenced, pickle.PickleBuffer(_FENCE)), self.context, memo)[0]
        )
        for leaf, size in zip(leaves, sizes, strict=True):
            leaf.size = size
        for piece in reversed(self.pieces):
            if piece.children:
                piece.size = sum(child.size for child in piece.children)


def _slice(owner: Piece, items: list[Any], start: int) -> Piece:
    piece = Piece(items, owner)
    piece.is_slice, piece.start = True, start
    return piece


def _between_fences(chunks: list[Any]) -> list[int]:
    sizes = [0]
    for chunk in chunks:
        view = memoryview(chunk)
        if view.obj is _FENCE or (
            view.nbytes == len(_FENCE) and memoryview(view.obj).obj is _FENCE
        ):
            sizes.append(0)
        else:
            sizes[-1] += view.nbytes
    return [max(size - _FENCE_COST - _FRAME_COST * (size < _FRAME), 1) for size in sizes[1:-1]]
