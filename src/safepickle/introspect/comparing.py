"""Forms of a code object that are equal for two that do the same. Each ignores other things."""

from __future__ import annotations

import bisect
import functools
import hashlib
import inspect
from types import CodeType
from typing import Any

from safepickle.introspect.instructions import (
    CONSTANTS,
    JUMPS,
    LOCALS,
    Step,
    exception_table,
    steps_of,
)

_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}
_KIND_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def exact_outline(code: CodeType) -> object:
    """The bytecode with its names and constants, without the file and the line numbers."""
    constants = [exact_outline(c) if type(c) is CodeType else c for c in code.co_consts]
    return code.co_code, code.co_names, constants


def digest(code: CodeType, steps: list[Step]) -> bytes:
    """A digest of the code's steps, without its constants. Fingerprints depend on its value.

    How a call finds its callable, and where the code was nested, say only how it was compiled:
    `math.sqrt(x)` has other instructions if `import math` was compiled along with it.
    """
    steps = [
        step._replace(name=step.name.replace("LOAD_METHOD", "LOAD_ATTR"))
        for step in steps
        if step.name != "PUSH_NULL"
    ]
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def operand(step: Step) -> Any:
        if step.opcode in JUMPS:
            return place(step.value)
        if step.opcode in LOCALS or step.name in ("LOAD_GLOBAL", "LOAD_ATTR"):
            return step.value
        return None if step.opcode in CONSTANTS else step.argument

    handlers = [(*map(place, entry[:3]), *entry[3:]) for entry in exception_table(code)]
    body = [(step.name, operand(step)) for step in steps]
    flags = code.co_flags & ~inspect.CO_NESTED
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    handlers = [handler for handler in handlers if handler[0] != handler[1]]
    return hashlib.blake2b(ascii((body, handlers, signature, names)).encode()).digest()


def outline(code: CodeType) -> object:
    """What code does, without what depends on where it was compiled."""
    # The compiler varies PUSH_NULL with what else a module defines, such as its imports.
    steps = [step for step in steps_of(code) if step.name != "PUSH_NULL"]
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])
    body = [
        (
            _SYNONYMS.get(step.name, step.name),
            place(step.value) if step.opcode in JUMPS else _operand(step.value),
        )
        for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True)
        if following.value != "__qualname__"
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return body, counts, code.co_varnames, code.co_flags & _KIND_FLAGS


def _operand(value: Any) -> Any:
    if type(value) is CodeType:
        return outline(value)
    if type(value) is str:  # 3.10 has inner functions' qualified names among the constants
        return value.rpartition("<locals>.")[2]
    if type(value) is frozenset:
        return sorted(map(repr, value))
    return repr(value)
