"""Running the pure-Python unpickler for an `Unpickler`: for placeholders, or joblib's arrays."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import traceback
from collections.abc import Callable
from typing import Any

from safepickle.errors import LoadError
from safepickle.loading import error_messages, forgiving, old_pandas
from safepickle.loading.standing_in import PlaceholderUnpickler

# The modules that run the opcodes. An error of theirs is the payload's fault.
_OPCODE_RUNNERS = ("pickle", forgiving.__name__, PlaceholderUnpickler.__module__)


class _Rereadable:
    """A file that can go back to where it started. One that cannot seek is kept in memory."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._start = file.tell() if hasattr(file, "seekable") and file.seekable() else None
        self._kept = io.BytesIO()
        self.has_started = False

    def rewind(self) -> None:
        if self._start is None:
            self._kept.seek(0)
        else:
            self._file.seek(self._start)

    def read(self, size: int) -> bytes:
        return self._kept.read(size) or self._keep(self._file.read(size))

    def readline(self) -> bytes:
        return self._kept.readline() or self._keep(self._file.readline())

    def _keep(self, data: bytes) -> bytes:
        self.has_started |= bool(data)
        if self._start is None:
            self._kept.write(data)
        return data


class _Plain(forgiving.Stock):  # type: ignore[misc]
    """The unpickler that stops at a failure, with the methods of the one that goes on."""

    def __init__(self, file: Any, rejected: dict[int, str], **options: Any) -> None:
        super().__init__(file, **options)

    def start_with(self, memo: dict[int, Any]) -> None:
        self.memo = dict(memo)

    def look_up(self, module: str, name: str, find: Callable[[str, str], Any]) -> Any:
        return find(module, name)

    def _call(self, opcode: bytes) -> None:
        (old_pandas.handler_of(opcode, self.stack) or forgiving.Stock.dispatch[opcode[0]])(self)

    dispatch = forgiving.Stock.dispatch.copy()
    dispatch[pickle.REDUCE[0]] = functools.partial(_call, opcode=pickle.REDUCE)
    dispatch[pickle.NEWOBJ[0]] = functools.partial(_call, opcode=pickle.NEWOBJ)

    def warn(self) -> None:
        """Nothing is missing from a load that did not fail."""


class PythonLoader:
    """Loads the payloads of a file, and asks `owner` for their names and persistent ids."""

    def __init__(self, file: Any, options: dict[str, Any], has_placeholders: bool) -> None:
        self._file, self._options = file, options
        self._kind: Any = PlaceholderUnpickler if has_placeholders else _Plain
        self._buffers = options.pop("buffers")
        self._memo: dict[int, Any] = {}
        self.running: Any = None  # the unpickler, on whose protocol the meaning of a name depends

    def load(self, owner: Any, begin: Callable[[Any], None]) -> Any:
        """Return the next object. `begin` is given the unpickler of each reading of it."""
        file = _Rereadable(self._file)
        rejected: dict[int, str] = {}
        while True:
            known, unread = len(rejected), self._buffers
            if unread is not None:
                unread, self._buffers = itertools.tee(unread)
            unpickler = self._kind(file, rejected, buffers=unread, **self._options)
            self.attach(unpickler, owner, self._memo)
            begin(unpickler)
            try:
                loaded = unpickler.load()
            except Exception as error:
                self._clarify(error, file)
                raise
            if len(rejected) == known:
                break
            file.rewind()
        self._memo, self._buffers = unpickler.memo, unread
        unpickler.warn()
        return loaded

    def attach(self, unpickler: Any, owner: Any, memo: dict[int, Any]) -> None:
        """Make an unpickler the running one."""
        self.running = unpickler
        unpickler.start_with(memo)
        unpickler.find_class = functools.partial(unpickler.look_up, find=owner.find_class)
        if hasattr(owner, "persistent_load"):
            unpickler.persistent_load = owner.persistent_load

    def stock_find_class(self, module: str, name: str) -> Any:
        return forgiving.Stock.find_class(self.running, module, name)

    def _clarify(self, error: Exception, file: _Rereadable) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        module, function = frames[-1].f_globals.get("__name__"), frames[-1].f_code.co_name
        error_messages.advise(error)
        if not file.has_started or not error_messages.is_damage(error):
            return
        if isinstance(error, EOFError):
            raise LoadError("the pickle is truncated: it ends in the middle") from None
        if module == "pickle" and function == "load" and type(error) is KeyError:
            reason = f"{bytes(error.args)!r} is no opcode"
            raise LoadError(f"this is not a pickle, or it is damaged: {reason}") from None
        if self._kind is not _Plain:
            if module in _OPCODE_RUNNERS:
                raise error_messages.damaged(error) from None
        elif module == "pickle" and function == "load":
            raise error_messages.damaged(error) from None
        else:
            error_messages.advise_placeholders(error)
