"""The pure-Python unpickler that goes on after a failure, under salvaging and placeholders."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from safepickle.errors import raised_by_signal_handler
from safepickle.loading import opcodes

Stock: Any = pickle._Unpickler
# Opcodes that build a container of values on the stack, and those that call the payload's code.
CONTAINER_MAKERS = (*opcodes.TUPLE_MAKERS, pickle.LIST, pickle.DICT, pickle.FROZENSET)
CALLS = (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.BUILD)


def is_objects_fault(error: Exception) -> bool:
    """Whether an error says something of one object, and so need not end the whole load."""
    return not isinstance(error, MemoryError) and not raised_by_signal_handler(error)


class ForgivingUnpickler(Stock):  # type: ignore[misc]
    """Hands a subclass each opcode that makes or fills an object, and each POP that ends a fill."""

    dispatch = Stock.dispatch.copy()
    _last_call: tuple[object, Any, tuple[Any, ...]] | None = None

    def _run(self, opcode: bytes, parts: list[Any], below: list[Any], size: int) -> None:
        """Run an opcode that takes `parts`, which leaves the first `size` values of `below`."""
        raise NotImplementedError

    def _dropped(self, result: object, function: Any, arguments: tuple[Any, ...]) -> None:
        """Note a call whose result is dropped. It is taken to have filled its first argument."""
        raise NotImplementedError

    def _handler_of(self, opcode: bytes) -> Callable[[Any], None]:
        return Stock.dispatch[opcode[0]]  # type: ignore[no-any-return]

    def _attempt(self, opcode: bytes) -> Exception | None:
        try:
            self._handler_of(opcode)(self)
        except Exception as error:
            if not is_objects_fault(error):
                raise
            return error
        return None

    def _step(self, opcode: bytes, count: int | None, fills: bool) -> None:
        if count is None:  # the opcode takes all since the last mark
            below, parts = self.metastack[-1], self.stack[:]
            size = len(below)
        else:
            below, parts = self.stack, self.stack[-count:]
            size = len(below) - count
        if size < fills:
            raise pickle.UnpicklingError("an opcode lacks its arguments")
        self._run(opcode, parts, below, size)
        is_call = opcode == pickle.REDUCE and type(parts[1]) is tuple
        self._last_call = (below[-1], parts[0], parts[1]) if is_call else None

    def _pop(self) -> None:
        call, self._last_call = self._last_call, None
        if call and self.stack and self.stack[-1] is call[0]:
            self._dropped(*call)
        Stock.load_pop(self)

    dispatch[pickle.POP[0]] = _pop


def _handler(opcode: bytes) -> Callable[[ForgivingUnpickler], None]:
    count, fills = opcodes.values_taken(opcode), opcode in opcodes.FILLERS
    return lambda unpickler: unpickler._step(opcode, count, fills)


ForgivingUnpickler.dispatch.update(
    {opcode[0]: _handler(opcode) for opcode in (*CONTAINER_MAKERS, *CALLS, *opcodes.FILLERS)}
)
