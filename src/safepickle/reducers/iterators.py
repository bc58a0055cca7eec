"""itertools, which lost its own reducers in 3.14. The collector shows what each one holds."""

from __future__ import annotations

import gc
import itertools
import operator
from typing import Any

from safepickle.rebuild import standard as rebuild
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context


def _parts(iterator: Any) -> list[Any]:
    parts = gc.get_referents(iterator)
    parts.pop([part is type(iterator) for part in parts].index(True))
    return parts


def reduce_count(count: Any, context: Context) -> Reduction:
    parts = _parts(count)
    if len(parts) == 1:  # a small int with the step 1 is kept in C, and only repr shows it
        parts.insert(0, int(repr(count).removeprefix("count(").removesuffix(")")))
    return itertools.count, tuple(parts)


def reduce_repeat(repeat: Any, context: Context) -> Reduction:
    times = operator.length_hint(repeat, -1)
    return itertools.repeat, (*_parts(repeat), *([times] if times >= 0 else []))


def reduce_cycle(cycle: Any, context: Context) -> Reduction:
    *source, saved = _parts(cycle)
    if source:  # in its first round
        return rebuild.advanced, (
            Call(itertools.cycle, Call(itertools.chain, saved, *source)),
            len(saved),
        )
    # A whole round shows the order from here, and leaves it where it was.
    return itertools.cycle, (list(itertools.islice(cycle, len(saved))),)


def reduce_chain(chain: Any, context: Context) -> Reduction:
    parts = _parts(chain)
    if not parts:
        return itertools.chain, ()
    sources, *current = parts
    return itertools.chain.from_iterable, (Call(itertools.chain, current, sources),)


def reduce_stateless(iterator: Any, context: Context) -> Reduction:
    """Those whose only state is in the iterators that they were given."""
    parts = _parts(iterator)
    takes_function = type(iterator) is not itertools.compress
    return type(iterator), tuple(reversed(parts) if takes_function else parts)
