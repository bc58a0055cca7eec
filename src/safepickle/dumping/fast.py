"""The C pickler, writing to memory."""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from safepickle.errors import raised_by_signal_handler

BufferCallback = Callable[[pickle.PickleBuffer], object]
Memo = dict[int, tuple[int, Any]]

# Before 3.12 only the recursion limit keeps the C pickler within its stack.
LIMIT_GUARDS_STACK = sys.version_info < (3, 12)
SAFE_DEPTH = 12_000


class Writable(Protocol):
    """All that pickle asks of a file to dump to. A `GzipFile` is one, and is no `IO[bytes]`."""

    def write(self, data: bytes, /) -> object: ...


class Chunks(list[Any]):
    """A file that keeps what it is given. Large buffers are not copied until they are joined."""

    __slots__ = ()
    write = list.append


class CPickler(pickle.Pickler):
    """The C pickler, with a function for its `reducer_override`."""

    reducer_override: Callable[[object], Any]
    memo: Any

    def __init__(
        self,
        chunks: Any,
        protocol: int,
        reduce: Callable[[object], Any],
        buffer_callback: BufferCallback | None = None,
        fix_imports: bool = True,
    ) -> None:
        super().__init__(chunks, protocol, fix_imports=fix_imports, buffer_callback=buffer_callback)
        self.reducer_override = reduce


class NeedsWalker(Exception):
    """A shortcut has met an object that only the walker may write."""


def truncate(memo: Memo, size: int) -> None:
    """Remove all but a memo's first entries. That is quick while the others are the dict's last."""
    while len(memo) > size and next(reversed(memo.values()))[0] >= size:
        memo.popitem()
    if len(memo) > size:
        for address in [address for address, kept in memo.items() if kept[0] >= size]:
            del memo[address]


def try_dump(
    pickler: Any, obj: object, dump: Callable[[Any, object], None] = pickle.Pickler.dump
) -> Exception | None:
    """Dump, and return the error that ended it. A signal's says nothing of `obj`, and is raised."""
    guarded = (
        LIMIT_GUARDS_STACK
        and sys.getrecursionlimit() > SAFE_DEPTH
        and persistent_id_of(pickler) is None
    )
    if guarded:
        pickler.persistent_id = functools.partial(next, itertools.chain.from_iterable(_watch()))
    try:
        dump(pickler, obj)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return error
    finally:
        if guarded:
            pickler.persistent_id = _no_persistent_id
    return None


def try_dump_with(
    reduce: Callable[[object], Any],
    pickler: object,
    obj: object,
    dump: Callable[[Any, object], None] = pickle.Pickler.dump,
) -> Exception | None:
    """`try_dump`, with `reduce` in place of the pickler's own `reducer_override`."""
    attributes = vars(pickler)
    own = attributes.get("reducer_override")
    try:
        attributes["reducer_override"] = reduce
        return try_dump(pickler, obj, dump)
    finally:
        if own is None:
            attributes.pop("reducer_override", None)
        else:
            attributes["reducer_override"] = own


def persistent_id_of(pickler: object) -> Callable[[Any], Any] | None:
    """A pickler's `persistent_id`, unless it is one that names nothing."""
    hook = getattr(pickler, "persistent_id", None)
    function = getattr(hook, "__func__", hook)
    is_stock = function is _no_persistent_id or function is pickle._Pickler.persistent_id
    is_native = type(hook) is type(len) and getattr(hook, "__self__", None) is pickler
    return None if is_stock or is_native else hook


def _no_persistent_id(obj: object) -> None:
    return None


def _watch() -> Iterator[Iterator[None]]:
    """Answers None for each object, and now and then checks that the C stack has room left."""
    while True:
        yield itertools.repeat(None, 1000)
        try:
            sys.setrecursionlimit(1)  # always refused, with the one report of the depth there is
        except RecursionError as refusal:
            if int(str(refusal).partition("depth ")[2].partition(":")[0]) > SAFE_DEPTH:
                raise


def ran_out_of_stack(error: BaseException) -> bool:
    """Whether an error is a RecursionError, or one that some code made of it."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if isinstance(link, RecursionError):
            return True
        seen.add(id(link))
        link = link.__context__ if link.__context__ is not sys.exc_info()[1] else None
    return False
