"""itertools, which lost its own reducers in 3.14. The collector shows what each one holds."""

from __future__ import annotations

import itertools
import operator
import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect.collector import layout_check, parts_of
from safepickle.rebuild import standard as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VALUE, is_needed=sys.version_info >= (3, 14))


def _parts(iterator: Any) -> list[Any]:
    _check_layout()
    return parts_of(iterator)


@layout_check("send a list of its items")
def _check_layout() -> bool:
    a, b, rows = iter([0, 1, 2]), iter([1]), iter([(1,)])
    sources = iter([a])
    chain, cycle = itertools.chain.from_iterable(sources), itertools.cycle(a)
    next(chain), next(cycle)
    samples: list[tuple[object, list[object]]] = [
        (itertools.count(0.5, 2), [0.5, 2]),
        (itertools.repeat(a), [a]),
        (cycle, [a, [1]]),
        (chain, [sources, a]),
        (itertools.starmap(abs, rows), [rows, abs]),
        (itertools.filterfalse(abs, a), [a, abs]),
        (itertools.compress(a, b), [a, b]),
    ]
    return all(parts_of(sample) == parts for sample, parts in samples)


@builtin("itertools.count", subclasses=False)
def reduce_count(count: Any, context: Context) -> Reduction:
    parts = _parts(count)
    if len(parts) == 1:  # a small int with the step 1 is kept in C, and only repr shows it
        parts.insert(0, int(repr(count).removeprefix("count(").removesuffix(")")))
    return itertools.count, tuple(parts)


@builtin("itertools.repeat", subclasses=False)
def reduce_repeat(repeat: Any, context: Context) -> Reduction:
    times = operator.length_hint(repeat, -1)
    return itertools.repeat, (*_parts(repeat), *([times] if times >= 0 else []))


@builtin("itertools.cycle", subclasses=False)
def reduce_cycle(cycle: Any, context: Context) -> Reduction:
    *source, saved = _parts(cycle)
    if source and _is_in_first_round(*source):
        return rebuild.advanced, (
            Call(itertools.cycle, Call(itertools.chain, saved, *source)),
            len(saved),
        )
    # A whole round shows the order from here, and leaves it where it was.
    return itertools.cycle, (list(itertools.islice(cycle, len(saved))),)


def _is_in_first_round(source: Any) -> bool:
    """Most builds drop the source when it ends. On the others, only the source can tell."""
    sample = itertools.cycle([0])
    next(sample), next(sample)
    if len(parts_of(sample)) == 1:
        return True
    left = operator.length_hint(source, -1) if type(source).__module__ == "builtins" else -1
    if left < 0:
        raise UnpicklableError("this build of Python hides its position; cycle over a list")
    return left > 0


@builtin("itertools.chain", subclasses=False)
def reduce_chain(chain: Any, context: Context) -> Reduction:
    parts = _parts(chain)
    if not parts:
        return itertools.chain, ()
    sources, *current = parts
    return itertools.chain.from_iterable, (Call(itertools.chain, current, sources),)


@builtin("itertools.starmap", "itertools.filterfalse", "itertools.compress")
def reduce_stateless(iterator: Any, context: Context) -> Reduction:
    """Reduce an iterator whose only state is in the iterators that it was given."""
    parts = _parts(iterator)
    takes_function = type(iterator) is not itertools.compress
    return type(iterator), tuple(reversed(parts) if takes_function else parts)
