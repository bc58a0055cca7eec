"""The way of every dump: the fast pickler first, and the walker if that fails or may be wrong.

object --> fast pickler --+--------------------> chunks
             |  ^         |                        ^
             v  |         '--> walker -------------'
          DumpContext <----------' '--> the error that names the culprits
"""

from __future__ import annotations

import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from safepickle.errors import raised_by_signal_handler
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import buffers, culprits, walker
    from safepickle.dumping.context import DumpContext
    from safepickle.reducers.calls import Reduction
else:
    buffers, culprits, walker = (
        lazy_module(f"dumping.{name}") for name in ("buffers", "culprits", "walker")
    )

DEFAULT_PROTOCOL = pickle.HIGHEST_PROTOCOL
BufferCallback = Callable[[pickle.PickleBuffer], object]

# Before 3.12 only the recursion limit keeps the C pickler within its stack.
LIMIT_GUARDS_STACK = sys.version_info < (3, 12)
SAFE_DEPTH = 12_000


class Chunks(list[Any]):
    """A file that keeps what it is given. Large buffers are not copied until they are joined."""

    __slots__ = ()
    write = list.append


class FastPickler(pickle.Pickler):
    """The C pickler, with a context's reducers."""

    reducer_override: Callable[[object], Reduction]

    def __init__(self, context: DumpContext, log: buffers.BufferLog | None = None) -> None:
        self.chunks = Chunks()
        super().__init__(self.chunks, context.protocol, buffer_callback=log)
        self.reducer_override = context.reduce


def dump_chunks(
    obj: object, context: DumpContext, buffer_callback: BufferCallback | None = None
) -> list[Any]:
    """The payload as a list of bytes-like pieces, decided by a context of the caller's own."""
    log = buffer_log(buffer_callback)
    pickler = FastPickler(context, log)
    if dump_fast(pickler, obj, context):
        return pickler.chunks
    del pickler
    return dump_carefully(obj, context, log=log).chunks


def dump_fast(
    pickler: Any,
    obj: object,
    context: DumpContext,
    dump: Callable[[Any, object], None] = pickle.Pickler.dump,
) -> bool:
    """The first pass. Returns whether `pickler` wrote a payload that can be trusted."""
    guarded = LIMIT_GUARDS_STACK and sys.getrecursionlimit() > SAFE_DEPTH
    guarded = guarded and not hasattr(pickler, "persistent_id")
    if guarded:
        pickler.persistent_id = functools.partial(next, itertools.chain.from_iterable(_watch()))
    try:
        dump(pickler, obj)
    except Exception as error:
        leave_to_walker(error)
        return False
    finally:
        if guarded:
            pickler.persistent_id = _no_persistent_id
    return not context.needs_walker()


def leave_to_walker(error: Exception) -> None:
    """The walker meets the first pass's error again and finds its path, unless a signal sent it."""
    if raised_by_signal_handler(error):
        raise error


def dump_carefully(
    obj: object,
    context: DumpContext,
    pickler: object = None,
    memo: walker.Memo | None = None,
    log: buffers.BufferLog | None = None,
) -> walker.Walker:
    """The second pass, with the hooks of `pickler`. Raises the error that names the culprits."""
    hooks = getattr(pickler, "reducer_override", None), getattr(pickler, "persistent_id", None)
    careful = walker.Walker(context, *hooks, memo, log)
    if failures := careful.run(obj):
        raise culprits.error_for(failures, culprits.root_name(obj))
    return careful


def checked_protocol(protocol: int) -> int:
    if protocol > pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {pickle.HIGHEST_PROTOCOL}")
    return pickle.HIGHEST_PROTOCOL if protocol < 0 else int(protocol)


def buffer_log(callback: BufferCallback | None) -> buffers.BufferLog | None:
    return None if callback is None else buffers.BufferLog(callback)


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
