"""Watching the dumps of a host's pickler class, under every name that it has.

Subclasses are left alone: other libraries hash their output, or read it without safepickle.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.output import Output
from safepickle.hosts.patching.state import StockDump
from safepickle.hosts.patching.watching import PlainPickler, WatchedDump

# Fills `dump.held` with the payload of an object, given the host's `dump` and if it is the first.
Writer = Callable[[WatchedDump, Any, StockDump, bool], None]
_FILE_NAMES = ("file", "writer")


def write_to(
    output: Output,
    dump: WatchedDump,
    obj: object,
    stock: StockDump,
    write: Writer = WatchedDump.write,
) -> None:
    """Dump with a pickler that was made on `output`."""
    output.is_holding = True
    try:
        write(dump, obj, stock, not output.has_written and not dump.pickler.memo.copy())
        output.pass_on()
    finally:
        output.release()


def watch_class(
    cls: type,
    changes: Changes,
    host: Host,
    protocol_of: Callable[..., int | None] | None = None,
    write: Writer = WatchedDump.write,
) -> None:
    """`protocol_of` takes the arguments after the file, for a pickler that has no `proto`."""
    stock_init, stock_dump = cls.__init__, cls.dump  # type: ignore[misc,attr-defined]

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        name = None if args else next(filter(kwargs.__contains__, _FILE_NAMES), "")
        file = args[0] if name is None else kwargs.pop(name, None)
        if type(self) is not cls or not hasattr(file, "write"):
            return stock_init(self, *args, **kwargs, **({name: file} if name else {}))  # type: ignore[no-any-return]
        output = Output(file, host.takes_all_buffers)
        args = tuple(output.through(value) for value in args[1:])
        kwargs = {key: output.through(value) for key, value in kwargs.items()}
        stock_init(self, output, *args, **kwargs)
        protocol = vars(self)["proto"] if protocol_of is None else protocol_of(*args, **kwargs)
        vars(self)["_safepickle"] = output, protocol
        host.prepare(self, kwargs)

    def dump(self: Any, obj: object) -> None:
        variables = vars(self)
        has_override = getattr(cls, "reducer_override", None) is not host.override
        if "_safepickle" not in variables or "reducer_override" in variables or has_override:
            return stock_dump(self, obj)  # type: ignore[no-any-return]
        output, protocol = variables["_safepickle"]
        write_to(output, WatchedDump(host, self, protocol, output), obj, stock_dump, write)

    changes.replace_method(cls, "__init__", init)
    changes.replace_method(cls, "dump", dump)


@functools.cache
def unwatched(cls: type) -> Any:
    """A subclass, which the patch leaves alone. dill knows its own by their module's name."""
    return type(cls.__name__, (cls,), {"__module__": cls.__module__})


def dump_as_pickle(
    host: Host,
    obj: object,
    file: Any,
    protocol: int | None = None,
    *,
    persistent_id: Callable[[Any], Any] | None = None,
    **options: Any,
) -> None:
    """`pickle.dump`, watched."""
    output = Output(file, host.takes_all_buffers)
    options = {key: output.through(value) for key, value in options.items()}
    cls: Any = PlainPickler
    if persistent_id is not None:
        cls = type("Pickler", (PlainPickler,), {"persistent_id": staticmethod(persistent_id)})
    pickler = cls(output, protocol, **options)
    dump = WatchedDump(host, pickler, protocol, output)
    write_to(output, dump, obj, pickle.Pickler.dump)


def dumps_as_pickle(host: Host, obj: object, protocol: int | None = None, **options: Any) -> bytes:
    file = io.BytesIO()
    dump_as_pickle(host, obj, file, protocol, **options)
    return file.getvalue()


def preface(call: object) -> bytes:
    """Opcodes to put before a payload. They load `call`, and drop it."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # no memo, whose entries the payload would take for its own
    pickler.dump(call)
    return file.getvalue().removesuffix(pickle.STOP) + pickle.POP
