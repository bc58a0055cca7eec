"""Flags by which a module notes that it has set something up in this process.

    if not _ready:
        connect()
        _ready = True

Such a flag would be a lie in a worker that its work does not reach. There it stays the worker's
own, and the worker does the work itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from safepickle.introspect import uses
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.script import functions_of


class Setup(NamedTuple):
    """The function that raises a flag."""

    names: frozenset[str]  # all that it mentions
    binds_more: bool  # than the flag


def setups_in(values: Iterable[object]) -> dict[str, Setup]:
    """By each flag that these functions and classes test before they call what sets it to True."""
    functions = [func for value in values for func in functions_of(value)]
    reads = {func: uses.read_names(func.__code__) for func in functions}
    found = {}
    for func in functions:
        stored = uses.assigned_names(func.__code__)
        constants = uses.used_constants(func.__code__)
        if not any(value is True for value in _flattened(constants)):
            continue
        callers = [f for f in functions if f is func or func.__name__ in facts_of(f.__code__).names]
        for flag in stored.intersection(
            itertools.chain.from_iterable(map(reads.__getitem__, callers))
        ):
            found[flag] = Setup(frozenset(facts_of(func.__code__).names), len(stored) > 1)
    return found


def _flattened(constants: Iterable[object]) -> Iterable[object]:
    for value in constants:
        yield from value if type(value) is tuple else [value]
