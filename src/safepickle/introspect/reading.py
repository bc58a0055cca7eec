"""What a fingerprint needs from a code object: its digest, and how it uses modules."""

from __future__ import annotations

import dis
import functools
import itertools
import weakref
from types import CodeType
from typing import NamedTuple

from safepickle.introspect.comparing import digest
from safepickle.introspect.instructions import (
    ATTRIBUTE_LOADS,
    CONSTANTS,
    LOCALS,
    VARIABLE_LOADS,
    Chain,
    Step,
    attribute_chains,
    steps_of,
)
from safepickle.rebuild.bytecode import Import, facts_of

IMPORT_BY_STRING = frozenset({"import_module", "__import__", "resolve_name", "run_module"})
_ENDS_OF_AN_ARGUMENT = ("PRECALL", "CALL", "KW_NAMES", "BINARY_SUBSCR")
_VARIABLE_STORES = ("STORE_FAST", "STORE_NAME")


class Binding(NamedTuple):
    """An import statement, the way from its result to a variable, and that variable if local."""

    statement: Import
    chain: Chain
    variable: str | None


class Reading:
    """One code object. Its uses and bindings include those of the code nested in it."""

    def __init__(self, code: CodeType) -> None:
        self._code = weakref.ref(code, functools.partial(_READINGS.pop, id(code)))
        steps = steps_of(code)
        self.digest = digest(code, steps)
        # Only those that are used: a nested class's line number is a constant too.
        self.constant_indexes = [s.argument or 0 for s in steps if s.opcode in CONSTANTS]
        self.module_lookups = _module_lookups(steps)
        self.annotations = _annotations(steps)
        self.lists_environment = _lists_environment(steps)
        self.chains: dict[str, set[Chain]] = {}
        for step, chain in attribute_chains(steps):
            self.chains.setdefault(step.value, set()).add(chain)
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


def _module_lookups(steps: list[Step]) -> set[str | None]:
    """What `import_module`, `sys.modules` and the like are asked for.

    Each is the name of a variable, "" for a constant, or None for a name that is computed.
    """
    steps = [step for step in steps if step.name != "PUSH_NULL"]
    lookups: set[str | None] = set()
    for at, step in enumerate(steps):
        if not step.name.startswith((*VARIABLE_LOADS, *ATTRIBUTE_LOADS)):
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
        if rest[0].name in ATTRIBUTE_LOADS and rest[0].value == "get":
            del rest[0]
        ends = [_ends_an_argument(following) for following in rest[1:3]]
        if rest[0].name == "LOAD_CONST" and any(ends):
            lookups.add("")
        else:
            lookups.add(
                rest[0].value
                if rest[0].name.startswith(VARIABLE_LOADS) and ends[:1] == [True]
                else None
            )
    return lookups


def _ends_an_argument(step: Step) -> bool:
    return _is_subscript(step) or step.name.startswith(_ENDS_OF_AN_ARGUMENT)


def _is_subscript(step: Step) -> bool:
    return step.name == "BINARY_OP" and step.argument == 26  # since 3.14


def _lists_environment(steps: list[Step]) -> bool:
    """Whether the code does more with `os.environ` than to use it by key."""
    names = {"environ", "environb"}
    aliases: set[str] = set()
    for at, (step, after) in enumerate(itertools.pairwise(steps)):
        is_variable = step.name.startswith(VARIABLE_LOADS)
        if not (is_variable or step.name in (*ATTRIBUTE_LOADS, "IMPORT_FROM")):
            continue
        if step.value in names or (is_variable and step.value in aliases):
            if after.name in _VARIABLE_STORES:
                aliases.add(after.value)
            elif step.name != "IMPORT_FROM" and not _is_used_by_key(steps[at + 1 :]):
                return True
    return False


def _is_used_by_key(following: list[Step]) -> bool:
    """Whether these steps only look up, set or remove keys of the mapping on top of the stack."""
    first = following[0]
    if first.name in ATTRIBUTE_LOADS:
        return first.value in ("get", "pop", "setdefault", "update", "__getitem__")
    above = 0
    for step in following:
        if step.opcode in LOCALS:  # it may be half of an instruction
            above += -1 if step.name.startswith("STORE_") else step.name.startswith("LOAD_")
        else:
            above += dis.stack_effect(step.opcode, step.argument, jump=False)
        if above <= 0:  # this step has taken the mapping
            return _is_subscript(step) or step.name.endswith(("_SUBSCR", "CONTAINS_OP"))
    return False


def _annotations(steps: list[Step]) -> set[str]:
    """The annotations that a class body stores as text."""
    return {
        before.value
        for before, step in itertools.pairwise(steps)
        if step.name == "LOAD_NAME" and step.value == "__annotations__"
        if type(before.value) is str
    }


def _bindings(steps: list[Step], statements: tuple[Import, ...]) -> list[Binding]:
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
