"""Making a host's pickler class dump through one of ours, under every name that it has.

Subclasses keep their output: other libraries hash it, or read it without safepickle.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from types import BuiltinMethodType, SimpleNamespace
from typing import Any

from safepickle.dumping.causes import isolate_causes
from safepickle.dumping.context import ByValue, DumpContext, Wrapper
from safepickle.dumping.copy_warning import warn_of_copies
from safepickle.dumping.destination import Destination
from safepickle.dumping.like_host import DILLS_ARRAYS, HostTable, LikeHost, dump_or_leave
from safepickle.dumping.pickler import Pickler
from safepickle.hosts.changes import Changes
from safepickle.script.child import Child

# Takes the host's pickler, a file and the constructor's other arguments. None leaves it alone.
PicklerFactory = Callable[..., Any]
Dump = Callable[[Any, Any], None]
_FILES = ("file", "writer")
_HOOKS = ("persistent_id", "reducer_override", "save", "dispatch")
_PROTOCOL_5 = pickle.PROTO + bytes([5])
_SKIP_BUFFER = pickle.NEXT_BUFFER + pickle.POP


def host_context(
    protocol: int,
    destination: Destination,
    stock_dumps: Callable[[Any], object],
    *wrappers: Wrapper,
    by_value: ByValue = None,
    is_dills: bool = False,
) -> DumpContext:
    """The context of a dump that a program expects to be made by `stock_dumps`."""
    wrappers = (
        LikeHost(stock_dumps, DILLS_ARRAYS if is_dills else protocol),
        isolate_causes,
        *wrappers,
    )
    return DumpContext(protocol, by_value=by_value, destination=destination, wrappers=wrappers)


def take_over(cls: type, changes: Changes, make: PicklerFactory, to_process: bool = False) -> None:
    def init(stock: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if type(self) is cls:
            vars(self)["_safepickle"] = _Delegate(args, kwargs)

    def dump(stock: Dump, self: Any, obj: Any) -> None:
        delegate = vars(self).get("_safepickle")
        if delegate is None:
            return stock(self, obj)
        delegate.dump(self, obj, make, stock)
        if to_process and delegate.context is not None:
            warn_of_copies(obj, delegate.context)

    def clear_memo(stock: Callable[[Any], None], self: Any) -> None:
        stock(self)
        if "_safepickle" in vars(self):
            self._safepickle.forget()

    changes.wrap(cls, "__init__", init)
    changes.wrap(cls, "dump", dump)
    changes.wrap(cls, "clear_memo", clear_memo)


class _Delegate:
    """Dumps share a memo, so the pickler that wrote the first one writes them all."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.forget()

    def forget(self) -> None:
        self.context: DumpContext | None = None
        self._write: Dump | None = None

    def dump(self, host: Any, obj: Any, make: PicklerFactory, stock: Dump) -> None:
        if self._write is not None:
            return self._write(host, obj)
        handed: list[None] = []  # an entry for each buffer that has gone out of band
        args = (*self.args[:1], *(_counting(value, handed) for value in self.args[1:]))
        kwargs = {k: v if k in _FILES else _counting(v, handed) for k, v in self.kwargs.items()}
        pickler = None if _is_customised(host) else make(host, *args, **kwargs)
        if pickler is None:
            self._write = stock
            return stock(host, obj)
        self.context = pickler.dump_context
        self._write = lambda _, later: pickler.dump(later)
        dump_or_leave(
            lambda: pickler.dump(obj), lambda: self._leave(host, obj, stock, pickler, len(handed))
        )

    def _leave(self, host: Any, obj: Any, stock: Dump, ours: Any, handed: int) -> None:
        """Dump as the host does, but write nothing if that fails too.

        The buffers that ours has `handed` over cannot be taken back, so the load skips them.
        """
        chunks: list[Any] = []
        options = {name: value for name, value in self.kwargs.items() if name not in _FILES}
        twin = type(host)(SimpleNamespace(write=chunks.append), *self.args[1:], **options)
        if isinstance(ours.dump_context.table, HostTable):  # it has reduced some objects already
            _set_table(twin, ours.dump_context.table.for_host())
        elif "dispatch_table" in vars(host):
            twin.dispatch_table = host.dispatch_table
        file = (
            self.args[0] if self.args else next(self.kwargs[n] for n in _FILES if n in self.kwargs)
        )

        def write(_: Any, obj: Any, skipped: int = 0) -> None:
            chunks[:] = [_PROTOCOL_5 + _SKIP_BUFFER * skipped] if skipped else []
            stock(twin, obj)
            for chunk in chunks:
                file.write(chunk)

        write(host, obj, handed)
        self._write = write


def _counting(argument: Any, handed: list[None]) -> Any:
    """A pickler's argument. The only callable one, the `buffer_callback`, is made to count."""

    def callback(buffer: pickle.PickleBuffer) -> Any:
        in_band = argument(buffer)
        if not in_band:
            handed.append(None)
        return in_band

    return callback if callable(argument) else argument


def _set_table(pickler: Any, table: dict[type, Any]) -> None:
    pickler.dispatch_table = table
    if isinstance(pickler, pickle.Pickler):  # a subclass's table hides the one that C reads
        vars(pickle.Pickler)["dispatch_table"].__set__(pickler, table)


def _is_customised(host: Any) -> bool:
    named = getattr(host, "persistent_id", None) if isinstance(host, pickle.Pickler) else None
    if named is not None and type(named) is not BuiltinMethodType:
        return True
    return bool(host.fast) or any(hook in vars(host) for hook in _HOOKS)


class _Plain(pickle.Pickler):
    """Gives up at the first object that is not plain data."""

    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError("not plain data")


def take_over_pipes(cls: type, changes: Changes, make: PicklerFactory) -> None:
    """For a `ForkingPickler`. Most messages are small and plain, and need no context."""
    stock = vars(cls)["dumps"].__func__

    def dumps(owner: type, obj: Any, protocol: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if owner is cls and not args and not kwargs:
            file = io.BytesIO()
            with contextlib.suppress(pickle.PicklingError, RecursionError):
                _Plain(file, protocol).dump(obj)
                return file.getbuffer()
        return stock(owner, obj, protocol, *args, **kwargs)

    take_over(cls, changes, make, to_process=True)
    changes.add(cls, "dumps", classmethod(dumps))


def pickler_for_pipes(
    host: Any, file: Any, protocol: int | None, by_value: bool = False, **options: Any
) -> Pickler:
    """Ours, with a forking pickler's own reducers first. `by_value` is how it sends code."""

    def stock_dumps(obj: object) -> None:
        stock = pickle._Pickler if isinstance(host, pickle._Pickler) else pickle.Pickler
        stock.dump(type(host)(io.BytesIO()), obj)

    pickler = Pickler(file, pickle.DEFAULT_PROTOCOL if protocol is None else protocol, **options)
    pickler.dump_context = host_context(
        pickler.proto, Child(by_value), stock_dumps, is_dills=by_value
    )
    pickler.dispatch_table = HostTable(host.dispatch_table)
    return pickler
