"""`dumps`, `dump` and `Pickler`. C does the walking; the walker takes over if that goes wrong."""

from __future__ import annotations

import collections
import copyreg
import functools
import itertools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from safepickle.forking import importing, part

if TYPE_CHECKING:
    from safepickle.buffers import BufferLog
    from safepickle.reducers.calls import Reduction
    from safepickle.reducers.session import ByValue, Session
    from safepickle.registry import Registry
    from safepickle.walker import Memo, Walker

DEFAULT_PROTOCOL = pickle.HIGHEST_PROTOCOL
BufferCallback = Callable[[pickle.PickleBuffer], Any]

_StockPickler = pickle.Pickler
_stock_dump = pickle.Pickler.dump
_UNKNOWN: Any = object()
# Before 3.12 only the recursion limit keeps the C pickler within its stack.
_LIMIT_GUARDS_STACK = sys.version_info < (3, 12)
_SAFE_DEPTH = 12_000
_recursion_limit = sys.getrecursionlimit


def _new_session(*arguments: Any) -> Session:
    return part("reducers.session").Session(*arguments)  # type: ignore[no-any-return]


class Chunks(list[Any]):
    """A file that keeps what it is given. Large buffers are not copied until they are joined."""

    __slots__ = ()
    write = list.append


class _Quick(pickle.Pickler):
    """The pickler behind `dumps`. Plain data never reaches Python, so it gets no session."""

    protocol: int
    session: Any = None
    plans: Any = MappingProxyType({})

    def reducer_override(self, obj: Any) -> Reduction:
        plan = self.plans.get(type(obj), _UNKNOWN)
        if plan is _UNKNOWN:
            if self.session is None:
                self.session = part("reducers.session").DefaultSession(self.protocol)
            self.plans = self.session.plans
            plan = self.session.plan(type(obj))
        return NotImplemented if plan is None else plan(obj, self.session)


# Making a pickler is half the cost of a small message, so those that met only plain data are kept.
_idle: dict[int, list[tuple[_Quick, Chunks]]] = {n: [] for n in range(DEFAULT_PROTOCOL + 1)}
_SMALL = 2048


def dumps(
    obj: Any,
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    fix_imports: bool = True,
    byref: bool | None = None,
    registry: Registry | None = None,
    by_value: ByValue = None,
    portable: bool = False,
    backend: str = "cloudpickle",
) -> bytes:
    """Return the pickle of `obj`, or raise an error with the path to each obstacle.

    `registry` adds reducers for this call. `by_value` sends modules along: "local" for the user's
    own, or a list. `portable` sends code as source, for another Python version. dill's `byref`,
    `fmode` and `recurse` are accepted, and have no effect.
    """
    if protocol is None:
        protocol = DEFAULT_PROTOCOL
    if (
        buffer_callback is not None
        or registry is not None
        or by_value is not None
        or portable
        or backend != "cloudpickle"
        or not fix_imports
    ):
        file: Any = Chunks()
        options: Any = {"registry": registry, "by_value": by_value, "portable": portable}
        _backend(backend)(
            file, protocol, buffer_callback=buffer_callback, fix_imports=fix_imports, **options
        ).dump(obj)
        return b"".join(file)
    idle = _idle.get(protocol)
    if idle is None or (_LIMIT_GUARDS_STACK and _recursion_limit() > _SAFE_DEPTH):
        return b"".join(dump_chunks(obj, _new_session(checked_protocol(protocol))))
    try:
        pickler, file = idle.pop()
    except IndexError:
        file = Chunks()
        pickler = _Quick(file, protocol)
        pickler.protocol = protocol
    try:
        pickler.dump(obj)
        payload = b"".join(file)
    except Exception:  # the walker meets the same fault, and finds its path
        pass
    else:
        if pickler.session is None:
            if len(payload) < _SMALL:
                pickler.clear_memo()
                file.clear()
                idle.append((pickler, file))
            return payload
        if not pickler.session.needs_walker():
            return payload
    return b"".join(walk(obj, pickler.session or _new_session(protocol)).chunks)


def dump(
    obj: Any,
    file: IO[bytes] | str | os.PathLike[str],
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    backend: str = "cloudpickle",
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write the pickle of `obj` to a file, a path or a URL. A failed dump writes nothing.

    It takes the options of `dumps`, and fsspec's `storage_options` for a URL.
    """
    if hasattr(file, "write") or not isinstance(file, (str, os.PathLike)):
        _backend(backend)(file, protocol, buffer_callback=buffer_callback, **options).dump(obj)
        return
    from safepickle.storage import local_path

    with local_path(file, "w", **storage_options or {}) as path, open(path, "wb") as local:
        dump(obj, local, protocol, buffer_callback, backend=backend, **options)


def dump_chunks(obj: Any, session: Session, buffer_callback: BufferCallback | None = None) -> Any:
    """The payload as a list of bytes-like pieces, decided by a session of the caller's own."""
    chunks = Chunks()
    buffers = buffer_log(buffer_callback)
    pickler = _Quick(chunks, session.protocol, buffer_callback=buffers)
    pickler.session = session
    if _succeeds(pickler, obj, session):
        return chunks
    return walk(obj, session, buffers=buffers).chunks


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler with safepickle's reducers.

    A subclass's `dispatch_table`, `reducer_override` and `persistent_id` come before them.
    """

    dispatch_table: Any = collections.ChainMap({}, copyreg.dispatch_table)  # noqa: RUF012
    memo: Any
    session_class: Callable[..., Session] = staticmethod(_new_session)

    def __init__(
        self,
        file: IO[bytes],
        protocol: int | None = None,
        buffer_callback: Any = None,
        fix_imports: Any = True,
        recurse: bool | None = None,
        *,
        byref: bool | None = None,
        fmode: int | None = None,
        registry: Registry | None = None,
        by_value: ByValue = None,
        portable: bool = False,
    ) -> None:
        if not hasattr(file, "write"):
            raise TypeError("file must have a 'write' attribute")
        if type(buffer_callback) is bool:  # pickle has fix_imports here, and dill has byref
            buffer_callback = fix_imports if callable(fix_imports) else None
        self.proto = checked_protocol(DEFAULT_PROTOCOL if protocol is None else protocol)
        self.session = self.session_class(self.proto, registry, by_value, portable)
        self.globals_ref: dict[int, Any] = {}  # cloudpickle's own reducers keep theirs here
        self._write = file.write
        self._chunks = Chunks()  # held back until the dump has succeeded
        self._buffers = buffer_log(buffer_callback)
        self._has_dumped = False
        _StockPickler.__init__(self, self._chunks, self.proto, bool(fix_imports), self._buffers)
        # The session consults the table once for each type; C would do so for each object.
        vars(_StockPickler)["dispatch_table"].__set__(self, copyreg.dispatch_table)

    def reducer_override(self, obj: Any) -> Reduction:
        return self.session.reduce(obj)

    def clear_memo(self) -> None:
        super().clear_memo()
        self._has_dumped = False

    def dump(self, obj: Any) -> None:
        if "_chunks" not in vars(self):
            raise pickle.PicklingError(f"{type(self).__name__} did not call Pickler.__init__()")
        session, chunks = self.session, self._chunks
        session.begin()
        session.table = self.dispatch_table
        if self._buffers:
            self._buffers.restart()
        try:
            earlier = self._mark_memo()
            kept = len(chunks)
            if not _succeeds(self, obj, session):
                del chunks[kept:]
                chunks += self._walk_again(obj, earlier)
            self._has_dumped = True
            for chunk in chunks:
                self._write(chunk)
        finally:
            chunks.clear()

    def _mark_memo(self) -> Any:
        """Note where this dump's part of the memo starts, so that a failure can be undone."""
        if not self._has_dumped:
            return len(self.memo.copy())
        # Only a copy tells the memo's size, and a copy for each dump would be quadratic.
        marker: list[Any] = []
        named = getattr(self, "persistent_id", None)
        if named is not None and named(marker) is not None:
            return len(self.memo.copy())
        _stock_dump(self, marker)
        self._chunks[-1] = self._chunks[-1][:-1] + pickle.POP  # in place of STOP
        return marker

    def _walk_again(self, obj: Any, earlier: Any) -> list[Any]:
        memo = self.memo.copy()
        size = earlier if type(earlier) is int else memo[id(earlier)][0] + 1
        unwritten = type(earlier) is not int
        self.memo = {address: kept for address, kept in memo.items() if kept[0] < size - unwritten}
        memo = {address: kept for address, kept in memo.items() if kept[0] < size}
        walker = walk(obj, self.session, self, memo, self._buffers)
        self.memo = walker.memo
        return walker.chunks


def _succeeds(pickler: Any, obj: Any, session: Session) -> bool:
    """Whether the C pickler wrote a payload that can be trusted."""
    guarded = _LIMIT_GUARDS_STACK and _recursion_limit() > _SAFE_DEPTH
    guarded = guarded and not hasattr(pickler, "persistent_id")
    if guarded:
        pickler.persistent_id = functools.partial(next, itertools.chain.from_iterable(_watch()))
    try:
        _stock_dump(pickler, obj)
    except Exception:  # the walker meets the same fault, and finds its path
        return False
    finally:
        if guarded:
            pickler.persistent_id = _no_persistent_id
    return not session.needs_walker()


def _no_persistent_id(obj: Any) -> None:
    return None


def _watch() -> Iterator[Iterator[None]]:
    """Answers None for each object, and now and then checks that the C stack has room left."""
    while True:
        yield itertools.repeat(None, 1000)
        try:
            sys.setrecursionlimit(1)  # always refused, with the one report of the depth there is
        except RecursionError as refusal:
            if int(str(refusal).partition("depth ")[2].partition(":")[0]) > _SAFE_DEPTH:
                raise


def walk(
    obj: Any,
    session: Session,
    pickler: Any = None,
    memo: Memo | None = None,
    buffers: BufferLog | None = None,
) -> Walker:
    """Dump carefully, with the hooks of `pickler`, or raise the error that names the culprits."""
    with importing:
        from safepickle.culprits import error_for, root_name
        from safepickle.walker import Walker

    hooks = getattr(pickler, "reducer_override", None), getattr(pickler, "persistent_id", None)
    walker = Walker(session, *hooks, memo, buffers)
    if failures := walker.run(obj):
        raise error_for(failures, root_name(obj))
    return walker


def buffer_log(callback: Any) -> BufferLog | None:
    return None if callback is None else part("buffers").BufferLog(callback)


def checked_protocol(protocol: int) -> int:
    if protocol > pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {pickle.HIGHEST_PROTOCOL}")
    return pickle.HIGHEST_PROTOCOL if protocol < 0 else int(protocol)


def _backend(name: str) -> Any:
    if name == "cloudpickle":
        return Pickler
    if name != "dill":
        raise ValueError(f"backend must be 'cloudpickle' or 'dill', not {name!r}")
    return part("dill_pickler").DillPickler
