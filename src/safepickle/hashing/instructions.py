"""What a code object does, apart from where its lines break, and how it uses modules."""

from __future__ import annotations

import bisect
import dis
import functools
import hashlib
import inspect
import itertools
import re
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple

from safepickle.rebuild.bytecode import Import, facts_of

Chain = tuple[str, ...]  # `name.a.b` is ("a", "b"). An empty one hands over the whole value.

# The compiler keeps these only so that each line has an instruction.
_FILLERS = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "CACHE"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_LOCALS = frozenset({*dis.haslocal, *dis.hasfree})
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
IMPORT_BY_STRING = frozenset({"import_module", "__import__", "resolve_name", "run_module"})
_ENDS_OF_AN_ARGUMENT = ("PRECALL", "CALL", "KW_NAMES", "BINARY_SUBSCR")


class _Step(NamedTuple):
    name: str
    opcode: int
    argument: int | None
    value: Any
    offset: int


class Binding(NamedTuple):
    """An import statement, the way from its result to a variable, and that variable if local."""

    statement: Import
    chain: Chain
    variable: str | None


class Reading:
    """One code object. Its uses and bindings include those of the code nested in it."""

    def __init__(self, code: CodeType) -> None:
        self._code = weakref.ref(code, functools.partial(_READINGS.pop, id(code)))
        steps = _steps(code)
        self.digest = _digest(code, steps)
        # Only those that are used: a nested class's line number is a constant too.
        self.constant_indexes = [s.argument or 0 for s in steps if s.opcode in dis.hasconst]
        self.module_lookups = _module_lookups(steps)
        self.annotations = _annotations(steps)
        self.chains = _chains(steps)
        self.bindings = _bindings(steps, facts_of(code).imports)
        self.texts = {constant for constant in code.co_consts if type(constant) is str}
        for inner in (reading_of(c) for c in code.co_consts if type(c) is CodeType):
            self.bindings += inner.bindings
            self.texts |= inner.texts
            self.module_lookups |= inner.module_lookups
            self.annotations |= inner.annotations
            for name, chains in inner.chains.items():
                self.chains.setdefault(name, set()).update(chains)


_READINGS: dict[int, Reading] = {}


def reading_of(code: CodeType) -> Reading:
    reading = _READINGS.get(id(code))
    # A dead code object's entry stays if its callback failed, as it does at the recursion limit.
    if reading is None or reading._code() is not code:
        reading = _READINGS[id(code)] = Reading(code)
    return reading


def _steps(code: CodeType) -> list[_Step]:
    steps: list[_Step] = []
    for i in dis.get_instructions(code):
        name = i.opname.replace("_BORROW", "")
        if name == "STORE_NAME" and i.argval == "__firstlineno__":
            steps.pop()
        elif i.opcode in _LOCALS and type(i.argval) is tuple:  # two, joined if on one line
            halves = zip(re.findall("[A-Z]+_FAST", name), i.argval, strict=True)
            steps += (_Step(half, i.opcode, None, variable, i.offset) for half, variable in halves)
        elif name not in _FILLERS:
            steps.append(_Step(name, i.opcode, i.arg, i.argval, i.offset))
    return steps


def _digest(code: CodeType, steps: list[_Step]) -> bytes:
    """How a call finds its callable, and where the code was nested, say only how it was compiled.

    `math.sqrt(x)` has other instructions if `import math` was compiled along with it.
    """
    steps = [
        step._replace(name=step.name.replace("LOAD_METHOD", "LOAD_ATTR"))
        for step in steps
        if step.name != "PUSH_NULL"
    ]
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def operand(step: _Step) -> Any:
        if step.opcode in _JUMPS:
            return place(step.value)
        if step.opcode in _LOCALS or step.name in ("LOAD_GLOBAL", "LOAD_ATTR"):
            return step.value
        return None if step.opcode in dis.hasconst else step.argument

    handlers = []
    if sys.version_info >= (3, 11):
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined,unused-ignore]
        handlers = [(*map(place, entry[:3]), *entry[3:]) for entry in entries]
    body = [(step.name, operand(step)) for step in steps]
    flags = code.co_flags & ~inspect.CO_NESTED
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    handlers = [handler for handler in handlers if handler[0] != handler[1]]
    return hashlib.blake2b(ascii((body, handlers, signature, names)).encode()).digest()


def _chains(steps: list[_Step]) -> dict[str, set[Chain]]:
    chains: dict[str, set[Chain]] = {}
    for at, step in enumerate(steps):
        if step.name.startswith(_LOADS):
            end = at + 1
            while end < len(steps) and steps[end].name in _ATTRIBUTE_LOADS:
                end += 1
            chains.setdefault(step.value, set()).add(tuple(s.value for s in steps[at + 1 : end]))
    return chains


def _module_lookups(steps: list[_Step]) -> set[str | None]:
    """What `import_module`, `sys.modules` and the like are asked for.

    Each is the name of a variable, "" for a constant, or None for a name that is computed.
    """
    steps = [step for step in steps if step.name != "PUSH_NULL"]
    lookups: set[str | None] = set()
    for at, step in enumerate(steps):
        if not step.name.startswith((*_LOADS, *_ATTRIBUTE_LOADS)):
            continue
        is_table = step.value == "modules" and (
            step.name == "LOAD_GLOBAL" or steps[at - 1].value in ("sys", "_sys")
        )
        is_locate = step.value == "locate" and steps[at - 1].value == "pydoc"
        if not (is_table or is_locate or step.value in IMPORT_BY_STRING):
            continue
        rest = steps[at + 1 : at + 5]
        if rest[0].name == "CONTAINS_OP":
            continue
        if rest[0].name in _ATTRIBUTE_LOADS and rest[0].value == "get":
            del rest[0]
        ends = [_ends_an_argument(following) for following in rest[1:3]]
        if rest[0].name == "LOAD_CONST" and any(ends):
            lookups.add("")
        else:
            lookups.add(
                rest[0].value if rest[0].name.startswith(_LOADS) and ends[:1] == [True] else None
            )
    return lookups


def _ends_an_argument(step: _Step) -> bool:
    is_subscript = step.name == "BINARY_OP" and step.argument == 26  # since 3.14
    return is_subscript or step.name.startswith(_ENDS_OF_AN_ARGUMENT)


def _annotations(steps: list[_Step]) -> set[str]:
    """The annotations that a class body stores as text."""
    return {
        before.value
        for before, step in itertools.pairwise(steps)
        if step.name == "LOAD_NAME" and step.value == "__annotations__"
        if type(before.value) is str
    }


def _bindings(steps: list[_Step], statements: tuple[Import, ...]) -> list[Binding]:
    bindings = []
    remaining = iter(statements)
    statement = Import("", 0, ())
    chain: Chain = ()
    for before, step in itertools.pairwise(steps):
        if before.name == "IMPORT_NAME":
            statement, chain = next(remaining), ()
            if statement.names == ("*",):
                bindings.append(Binding(statement, (), None))
        elif before.name == "IMPORT_FROM":  # `import a.b.c as d` takes one step at a time
            chain = (before.value,) if statement.names else (*chain, before.value)
        else:
            continue
        if step.name.startswith("STORE_"):
            is_local = step.name in ("STORE_FAST", "STORE_DEREF")
            bindings.append(Binding(statement, chain, step.value if is_local else None))
    return bindings
