"""Which variables and attributes a code object reads and assigns.

Nested functions and classes count only where a docstring says so.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Literal, NamedTuple

from safepickle.introspect.instructions import (
    ATTRIBUTE_LOADS,
    VARIABLE_LOADS,
    Chain,
    attribute_chains,
    exception_table,
    names_given_to,
    steps_of,
)
from safepickle.rebuild.bytecode import facts_of, nested_codes

Source = Literal["constant", "import", "from import", "computed"]

_SOURCES: dict[str, Source] = {
    "LOAD_CONST": "constant",
    "LOAD_COMMON_CONSTANT": "constant",
    "LOAD_SMALL_INT": "constant",
    "IMPORT_NAME": "import",
    "IMPORT_FROM": "from import",
}
_CATCH_NAME_ERRORS = frozenset({"NameError", "Exception", "BaseException"})


class Assignment(NamedTuple):
    """A statement that binds a name in the body of a module or a class."""

    name: str
    source: Source
    constant: object  # the value, if the source is a constant
    is_declared_global: bool  # by a `global` statement, as in a function that rebinds it


def assignments(body: CodeType) -> Iterator[Assignment]:
    for before, step in itertools.pairwise(steps_of(body)):
        if step.name in ("STORE_NAME", "STORE_GLOBAL"):
            source = _SOURCES.get(before.name, "computed")
            constant = before.value if source == "constant" else None
            yield Assignment(step.value, source, constant, step.name == "STORE_GLOBAL")


def names_bound(body: CodeType, *sources: Source) -> frozenset[str]:
    """The names that a body binds from these sources, except those that are declared `global`."""
    return frozenset(
        assignment.name
        for assignment in assignments(body)
        if assignment.source in sources and not assignment.is_declared_global
    )


def assigned_attributes(code: CodeType) -> set[str]:
    """The names in statements such as `self.name = value`."""
    return names_given_to("STORE_ATTR", code)


def assigned_globals(code: CodeType) -> frozenset[str]:
    """The names that code, or code nested in it, sets through a `global` statement."""
    return frozenset(
        name for inner in nested_codes(code) for name in names_given_to("STORE_GLOBAL", inner)
    )


def assigned_names(code: CodeType) -> set[str]:
    """The globals and attributes that a function's code assigns."""
    return names_given_to("STORE_GLOBAL", code) | assigned_attributes(code)


def read_names(code: CodeType) -> set[str]:
    """The globals and attributes that a function's code reads."""
    return {step.value for step in steps_of(code) if step.name in ("LOAD_GLOBAL", "LOAD_ATTR")}


def used_constants(code: CodeType) -> list[object]:
    return [step.value for step in steps_of(code) if "CONST" in step.name]


def literal_arguments(code: CodeType, function: str) -> list[str] | None:
    """The strings with which code, or code nested in it, calls a function of this name.

    None if it uses the function in any other way, or under another name.
    """
    found = []
    for inner in nested_codes(code):
        steps = [step for step in steps_of(inner) if step.name not in ("PUSH_NULL", "PRECALL")]
        for at, step in enumerate(steps):
            if step.name.startswith((*VARIABLE_LOADS, *ATTRIBUTE_LOADS)) and step.value == function:
                argument, call = steps[at + 1], steps[min(at + 2, len(steps) - 1)]
                if argument.name != "LOAD_CONST" or not call.name.startswith("CALL"):
                    return None
                found.append(str(argument.value))
    return found or None


def read_first(code: CodeType) -> frozenset[str]:
    """The globals that code sets, and reads before that, as in `COUNT += 1`."""
    first: dict[str, str] = {}
    for step in steps_of(code):
        if step.name in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            first.setdefault(step.value, step.name)
    return frozenset(name for name in assigned_globals(code) if first.get(name) == "LOAD_GLOBAL")


def probed_globals(code: CodeType) -> frozenset[str]:
    """The globals that code, or code nested in it, reads in a `try` that may catch a NameError."""
    return frozenset().union(*map(_probed_here, nested_codes(code)))


@functools.lru_cache(maxsize=4096)
def _probed_here(code: CodeType) -> frozenset[str]:
    steps = steps_of(code)
    spans = [entry[:3] for entry in exception_table(code)]
    # 3.10 has no table. An instruction opens each block, which ends where its handler starts.
    starts = (step for step in steps if step.name in ("SETUP_FINALLY", "SETUP_WITH"))
    spans += [(step.offset, step.value, step.value) for step in starts]
    work = [step for step in steps if step.name != "PUSH_EXC_INFO"]
    firsts = [next(step for step in work if step.offset >= target) for *_, target in spans]
    has_bare_except = any(step.name == "POP_TOP" for step in firsts)
    if not has_bare_except and _CATCH_NAME_ERRORS.isdisjoint(code.co_names):
        return frozenset()
    inside = [step for step in steps if any(start <= step.offset < end for start, end, _ in spans)]
    nested = [step.value for step in inside if type(step.value) is CodeType]
    names = [step.value for step in inside if step.name == "LOAD_GLOBAL"]
    return frozenset(names).union(*(facts_of(inner).global_names for inner in nested))


@functools.lru_cache(maxsize=256)
def outer_chains(code: CodeType) -> list[tuple[str, Chain]]:
    """Each read of a global or a closure's variable, with its attributes, in nested code too."""
    return [
        (step.value, chain)
        for inner in nested_codes(code)
        for step, chain in attribute_chains(steps_of(inner))
        if step.name in ("LOAD_GLOBAL", "LOAD_DEREF")
    ]


def reads_arguments(code: CodeType) -> bool:
    """Whether a method's code reads any parameter but its first."""
    starred = bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred])
    parameters -= set(code.co_varnames[: min(code.co_argcount, 1)])
    if not parameters.isdisjoint(code.co_cellvars):
        return True
    return any("LOAD_FAST" in step.name and step.value in parameters for step in steps_of(code))


def has_loop(code: CodeType) -> bool:
    """Whether code has a `for` statement or a comprehension."""
    return any(step.name == "FOR_ITER" for step in steps_of(code))
