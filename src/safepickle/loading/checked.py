"""Loading under `allow=`: first a scan of the whole payload, then a load that trusts no scan."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from safepickle.errors import LoadError
from safepickle.loading import error_messages, opcodes
from safepickle.loading.allowing import GuardedFinder
from safepickle.loading.readers import BufferReader, WatchedFile

_PythonUnpickler: Any = pickle._Unpickler
# Where each opcode that changes an object finds it. None is just below the last mark.
_TARGETS = {
    pickle.BUILD: -2,
    pickle.APPEND: -2,
    pickle.SETITEM: -3,
    pickle.APPENDS: None,
    pickle.SETITEMS: None,
    pickle.ADDITEMS: None,
}


class CheckedLoader:
    """Keeps what the payloads of one stream share."""

    def __init__(self, finder: GuardedFinder, options: dict[str, Any]) -> None:
        self._finder = finder
        buffers = options["buffers"]
        self._options = {**options, "buffers": None if buffers is None else iter(buffers)}
        self._scan_memo: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}

    def load_from(self, source: BufferReader | WatchedFile, owner: Any) -> Any:
        """`owner` supplies `find_class` and `persistent_load`."""
        unpickler = _Unpickler(self._checked_payload(source), **self._options)
        unpickler.finder, unpickler.owner, unpickler.memo = self._finder, owner, self._memo
        if hasattr(owner, "persistent_load"):
            unpickler.persistent_load = owner.persistent_load
        try:
            return unpickler.load()
        except (ModuleNotFoundError, AttributeError) as error:
            error_messages.advise(error)
            raise

    def _checked_payload(self, source: BufferReader | WatchedFile) -> Any:
        """What is loaded is the very bytes that were scanned, whatever happens to the file."""
        file: Any = source.replay() if isinstance(source, BufferReader) else _Recorder(source)
        try:
            survey = opcodes.survey(file, self._options["fix_imports"], self._scan_memo)
        except LoadError:
            if source.has_started:
                raise
            raise EOFError("Ran out of input") from None
        self._finder.check(survey)
        payload = file.record if isinstance(file, _Recorder) else file
        payload.seek(0)
        return payload


class _Recorder:
    def __init__(self, file: WatchedFile) -> None:
        self._file = file
        self.record = io.BytesIO()

    def read(self, size: int) -> bytes:
        return self._kept(self._file.read(size))

    def readline(self) -> bytes:
        return self._kept(self._file.readline())

    def _kept(self, data: bytes) -> bytes:
        self.record.write(data)
        return data


def _guarding(opcode: bytes, place: int | None) -> Callable[[Any], None]:
    change = _PythonUnpickler.dispatch[opcode[0]]

    def guarded(self: Any) -> None:
        self.finder.check_changeable(self.metastack[-1][-1] if place is None else self.stack[place])
        change(self)

    return guarded


class _Unpickler(_PythonUnpickler):  # type: ignore[misc]
    """The one in C has no hook for BUILD, and takes extension codes from a cache unasked."""

    dispatch: ClassVar[dict[int, Any]] = {
        **_PythonUnpickler.dispatch,
        **{opcode[0]: _guarding(opcode, place) for opcode, place in _TARGETS.items()},
    }

    def find_class(self, module: str, name: str) -> Any:
        if self.proto < 3 and self.fix_imports:
            module, name = opcodes.modern_name(module, name)
        return self.owner.find_class(module, name)

    def get_extension(self, code: int) -> None:
        name = opcodes.extension_name(code)
        if name is None:
            raise LoadError(f"this pickle uses extension code {code}, which is not registered")
        self.append(self.owner.find_class(*name))
