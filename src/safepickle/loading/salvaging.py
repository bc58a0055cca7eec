"""Loading as much of a payload as can be loaded, and knowing which objects are not whole."""

from __future__ import annotations

import collections
import functools
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import IO, Any, NamedTuple

from safepickle.errors import raised_by_signal_handler
from safepickle.loading import opcodes
from safepickle.loading.unpickler import Unpickler
from safepickle.rebuild.constants import ATOMS

Rename = Mapping[str, Any] | None

_Stock: Any = pickle._Unpickler
# Opcodes that build a container of values on the stack, and those that call the payload's code.
_CONTAINER_MAKERS = (*opcodes.TUPLE_MAKERS, pickle.LIST, pickle.DICT, pickle.FROZENSET)
_CALLS = (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.BUILD)


class Missing:
    """Stands for an object that could not be made."""


class Skipped(NamedTuple):
    """A call that failed, or was not made because an argument was not whole."""

    function: object
    arguments: tuple[Any, ...]
    error: Exception


def is_objects_fault(error: Exception) -> bool:
    """Whether an error says something of one object, and so need not end the whole load."""
    return not isinstance(error, MemoryError) and not raised_by_signal_handler(error)


class SalvagingUnpickler(_Stock):  # type: ignore[misc]
    """The pure-Python unpickler, which goes on where an import or a call fails.

    No call is given an object that is known not to be whole. Whatever holds one is not whole
    either, even if a cycle had it made before the failure. Only `module`, which the payload fills,
    stays whole whatever it lacks.
    """

    dispatch = _Stock.dispatch.copy()

    def __init__(self, file: IO[bytes], module: ModuleType, rename: Rename, **options: Any) -> None:
        super().__init__(file, **options)
        self.skipped: list[Skipped] = []
        self._module = module
        self._finder = functools.cache(functools.partial(_finder, rename))
        # Both keep their objects alive, so that no address is used twice.
        self._errors: dict[int, tuple[object, Exception]] = {}
        self._holders: dict[int, list[object]] = collections.defaultdict(list)
        self._last_call: tuple[object, tuple[Any, ...]] | None = None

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

    def _run(self, opcode: bytes, count: int | None, fills: bool) -> None:
        if count is None:  # the opcode takes all since the last mark
            below, parts = self.metastack[-1], self.stack[:]
            size = len(below)
        else:
            below, parts = self.stack, self.stack[-count:]
            size = len(below) - count
        if size < fills:
            raise pickle.UnpicklingError("the pickle is damaged: an opcode lacks its arguments")
        filled = below[size - 1] if fills else None
        error = next(filter(None, map(self.error_of, (*parts, filled))), None)
        # A plain container takes what is not whole, so that its other items can still be had.
        if error is None or (opcode not in _CALLS and (not fills or type(filled) in (dict, list))):
            error = self._attempt(opcode) or error
        if self.stack is not below:
            self.pop_mark()
        if error and (fills or opcode in _CALLS or len(below) == size):
            below[size:] = [] if fills else [self._missing(error)]
        self._hold(below[-1], parts, error)
        if opcode == pickle.REDUCE and type(parts[1]) is tuple:
            self._last_call = below[-1], parts[1]
            if error:
                self.skipped.append(Skipped(parts[0], parts[1], error))

    def _attempt(self, opcode: bytes) -> Exception | None:
        try:
            _Stock.dispatch[opcode[0]](self)
        except Exception as error:
            if not is_objects_fault(error):
                raise
            return error
        return None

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

    def _pop(self) -> None:
        """Run POP. A call whose result is dropped is taken to have filled its first argument."""
        call, self._last_call = self._last_call, None
        if call and self.stack and self.stack[-1] is call[0] and call[1]:
            result, (filled, *state) = call
            if result is None or type(result) is Missing:
                self._hold(filled, state, self.error_of(result))
        _Stock.load_pop(self)

    dispatch[pickle.POP[0]] = _pop


def _finder(rename: Rename, protocol: int) -> Unpickler:
    """An unpickler that has read a protocol's number, on which the meaning of a name depends."""
    unpickler = Unpickler(io.BytesIO(pickle.dumps(None, protocol)), rename=rename, classes="saved")
    unpickler.load()
    return unpickler


def _handler(opcode: bytes) -> Callable[[SalvagingUnpickler], None]:
    count, fills = opcodes.values_taken(opcode), opcode in opcodes.FILLERS
    return lambda unpickler: unpickler._run(opcode, count, fills)


SalvagingUnpickler.dispatch.update(
    {opcode[0]: _handler(opcode) for opcode in (*_CONTAINER_MAKERS, *_CALLS, *opcodes.FILLERS)}
)
