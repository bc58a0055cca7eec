"""Loading as much of a payload as can be loaded, and knowing which objects are not whole."""

from __future__ import annotations

import collections
import functools
import io
import pickle
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import IO, Any, NamedTuple

from safepickle.loading import opcodes
from safepickle.loading.forgiving import CALLS, ForgivingUnpickler, is_objects_fault
from safepickle.loading.unpickler import Unpickler
from safepickle.rebuild.constants import ATOMS

Rename = Mapping[str, Any] | None


class Missing:
    """Stands for an object that could not be made."""


class Skipped(NamedTuple):
    """A call that failed, or was not made because an argument was not whole."""

    function: object
    arguments: tuple[Any, ...]
    error: Exception


class SalvagingUnpickler(ForgivingUnpickler):
    """The pure-Python unpickler, which goes on where an import or a call fails.

    No call is given an object that is known not to be whole. Whatever holds one is not whole
    either, even if a cycle had it made before the failure. Only `module`, which the payload fills,
    stays whole whatever it lacks.
    """

    def __init__(self, file: IO[bytes], module: ModuleType, rename: Rename, **options: Any) -> None:
        super().__init__(file, **options)
        self.skipped: list[Skipped] = []
        self._module = module
        self._finder = functools.cache(functools.partial(_finder, rename))
        # Both keep their objects alive, so that no address is used twice.
        self._errors: dict[int, tuple[object, Exception]] = {}
        self._holders: dict[int, list[object]] = collections.defaultdict(list)

    def error_of(self, obj: object) -> Exception | None:
        """Why an object is not whole, or None if it is."""
        found = self._errors.get(id(obj))
        return found[1] if found else None

    def find_class(self, module: str, name: str) -> Any:
        try:
            return self._finder(self.proto).find_class(module, name)
        except Exception as error:
            if not is_objects_fault(error):
                raise
            return self._missing(error)

    def _missing(self, error: Exception) -> Missing:
        missing = Missing()
        self._errors[id(missing)] = missing, error
        return missing

    def _run(self, opcode: bytes, parts: list[Any], below: list[Any], size: int) -> None:
        fills = opcode in opcodes.FILLERS
        filled = below[size - 1] if fills else None
        error = next(filter(None, map(self.error_of, (*parts, filled))), None)
        # A plain container takes what is not whole, so that its other items can still be had.
        if error is None or (opcode not in CALLS and (not fills or type(filled) in (dict, list))):
            error = self._attempt(opcode) or error
        if self.stack is not below:
            self.pop_mark()
        if error and (fills or opcode in CALLS or len(below) == size):
            below[size:] = [] if fills else [self._missing(error)]
        self._hold(below[-1], parts, error)
        if error and opcode == pickle.REDUCE and type(parts[1]) is tuple:
            self.skipped.append(Skipped(parts[0], parts[1], error))

    def _hold(self, holder: object, parts: Iterable[object], error: Exception | None) -> None:
        if type(holder) in ATOMS or holder is self._module or holder is vars(self._module):
            return
        for part in parts:
            if type(part) not in ATOMS:
                self._holders[id(part)] += holder, part
        waiting = [holder]
        while error and waiting:
            obj = waiting.pop()
            if id(obj) not in self._errors:
                self._errors[id(obj)] = obj, error
                waiting += self._holders.get(id(obj), [])[::2]

    def _dropped(self, result: object, function: Any, arguments: tuple[Any, ...]) -> None:
        if arguments and (result is None or type(result) is Missing):
            self._hold(arguments[0], arguments[1:], self.error_of(result))


def _finder(rename: Rename, protocol: int) -> Unpickler:
    """An unpickler that has read a protocol's number, on which the meaning of a name depends."""
    unpickler = Unpickler(io.BytesIO(pickle.dumps(None, protocol)), rename=rename, classes="saved")
    unpickler.load()
    return unpickler
