"""Measure how the cost of each call grows with size, and the memory of a 2 GB `dump`.

    python tests/benchmarks/scale.py

Each row has the CPU time and added peak memory at 1, 10 and 100 times the size, then the growth of
each for one item from 10 to 100 times. Needs numpy, Linux and 3 GB of memory.
"""

import contextlib
import functools
import gc
import sys
import tempfile

import numpy as np
from growth import Row, chain, grows_linearly, peak_bytes, records
from hard_objects import hashed_tree, key_cycle, nested_lists

import safepickle

WORK = {
    "10,000 records": (records, 10_000),
    "10,000 instances": (lambda n: list(map(Row, range(n))), 10_000),
    "10,000 numpy scalars": (lambda n: list(np.arange(float(n))), 10_000),
    "200 closures": (lambda n: [(lambda k: lambda: k)(i) for i in range(n)], 200),
    "a chain of 2,000": (chain, 2_000),
    "lists nested 1,000 deep": (nested_lists, 1_000),
    "a tree of 500 hashed nodes": (hashed_tree, 500),
    "2,000 records and a cycle": (lambda n: [records(n), key_cycle()], 2_000),
}
FAILURES = {
    "one culprit, 2,000 records": (lambda n: [records(n), (x for x in ())], 2_000),
    "1,000 culprits": (lambda n: [Row(i, (x for x in ())) for i in range(n)], 1_000),
}


def refused(obj):
    with contextlib.suppress(safepickle.UnpicklableError):
        safepickle.dumps(obj)
        raise AssertionError("it was not refused")


def rows():
    def row(title, call, make, size):
        traced = call is safepickle.loads
        return grows_linearly(title, lambda n: functools.partial(call, make(n)), size, traced)

    for title, (make, size) in WORK.items():
        yield row(f"dumps {title}", safepickle.dumps, make, size)
        yield row(
            f"loads {title}", safepickle.loads, lambda n, m=make: safepickle.dumps(m(n)), size
        )
    for title, (make, size) in FAILURES.items():
        yield row(title, refused, make, size)
    for call in safepickle.fingerprint, safepickle.explain:
        for title in "10,000 records", "a chain of 2,000":
            yield row(f"{call.__name__} {title}", call, *WORK[title])
    yield row(
        "scan 10,000 records", safepickle.scan, lambda n: safepickle.dumps(records(n)), 10_000
    )


def large_dump():
    array = np.ones(2**31, np.uint8)
    with tempfile.TemporaryFile() as file:
        extra = peak_bytes(lambda: safepickle.dump(array, file))
    print(f"dump of a 2 GB array: {extra / 1e6:.1f} MB of extra memory (target: under 10%)")
    return extra < array.nbytes / 10


if __name__ == "__main__":
    gc.disable()  # its passes grow with the heap, whichever pickler runs
    sys.exit(not all([*rows(), large_dump()]))
