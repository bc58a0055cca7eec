"""A code object's instructions, in one form for every version of Python."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from types import CodeType, TracebackType
from typing import Any, NamedTuple

Chain = tuple[str, ...]  # `name.a.b` is ("a", "b"). An empty one hands over the whole value.

# How the names of the instructions that read a variable begin.
VARIABLE_LOADS = (
    "LOAD_GLOBAL",
    "LOAD_NAME",
    "LOAD_FAST",
    "LOAD_DEREF",
    "LOAD_CLASSDEREF",
    "LOAD_FROM_",
)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
LOCALS = frozenset({*dis.haslocal, *dis.hasfree})
CONSTANTS = frozenset(dis.hasconst)
# The compiler keeps these only so that each line has an instruction.
_FILLERS = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "CACHE"})


class Step(NamedTuple):
    """One instruction. `value` is what its `argument` stands for, such as a name or a constant."""

    name: str
    opcode: int
    argument: int | None
    value: Any
    offset: int


def steps_of(code: CodeType) -> list[Step]:
    """The code's own instructions, without what depends on where its lines are or break."""
    steps: list[Step] = []
    for i in dis.get_instructions(code):
        name = i.opname.replace("_BORROW", "")
        if name == "STORE_NAME" and i.argval == "__firstlineno__":
            steps.pop()
        elif i.opcode in LOCALS and type(i.argval) is tuple:  # two, joined if on one line
            halves = zip(re.findall("[A-Z]+_FAST", name), i.argval, strict=True)
            steps += (Step(half, i.opcode, None, variable, i.offset) for half, variable in halves)
        elif name not in _FILLERS:
            steps.append(Step(name, i.opcode, i.arg, i.argval, i.offset))
    return steps


def attribute_chains(steps: list[Step]) -> Iterator[tuple[Step, Chain]]:
    """Each step that reads a variable, with the attributes that follow it, as in `xml.dom`."""
    for at, step in enumerate(steps):
        if step.name.startswith(VARIABLE_LOADS):
            end = at + 1
            while end < len(steps) and steps[end].name in ATTRIBUTE_LOADS:
                end += 1
            yield step, tuple(attribute.value for attribute in steps[at + 1 : end])


def names_given_to(instruction: str, code: CodeType) -> set[str]:
    """The names that the code's own STORE_ATTR or STORE_GLOBAL instructions are given."""
    # Read from the bytes, since `dis` takes too long over a class as large as a DataFrame.
    wanted, opcodes = dis.opmap[instruction], code.co_code[::2]
    names: set[str] = set()
    if wanted not in opcodes:
        return names
    high = 0
    for opcode, low in zip(opcodes, code.co_code[1::2], strict=True):
        if opcode == wanted:
            names.add(code.co_names[high | low])
        high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0
    return names


def exception_table(code: CodeType) -> list[tuple[Any, ...]]:
    """Entries that begin with the offsets of a start, an end and a handler. Empty on 3.10."""
    return list(getattr(dis.Bytecode(code), "exception_entries", ()))


def is_at_raise(call: TracebackType) -> bool:
    """Whether a step of a traceback stopped at a `raise` statement."""
    return call.tb_frame.f_code.co_code[call.tb_lasti] == dis.opmap["RAISE_VARARGS"]
