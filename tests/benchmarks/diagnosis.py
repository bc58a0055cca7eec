"""Time `explain` beside `dumps` on graphs of a million objects, and check the target.

    python tests/benchmarks/diagnosis.py [--scale]

`--scale` instead measures how `explain` and `scan` grow at 10 and 100 times the sizes.
"""

import functools
import sys

from growth import Row, chain, compare, grows_linearly, records

from safepickle import dumps, explain, scan

MILLION = 1_000_000
SCREEN = 24


def captured(count):
    job = Row(0, {"rows": records(count)})
    return lambda: job


def tree(depth):
    return [tree(depth - 1), tree(depth - 1)] if depth else []


def beside_dumps():
    work = {
        "numbers": lambda: list(range(MILLION)),
        "records": lambda: records(MILLION // 4),
        "instances": lambda: list(map(Row, range(MILLION // 4))),
        "records that a lambda captured": lambda: captured(MILLION // 4),
        "one dict": lambda: {str(i): i for i in range(MILLION // 2)},
        "binary tree": lambda: tree(19),
        "numbers and one heavy item": lambda: [*range(MILLION), bytes(MILLION)],
    }
    for title, make in work.items():
        obj = make()
        calls = (functools.partial(function, obj) for function in (explain, dumps))
        yield compare(title, *calls, target=20, rounds=3) and str(explain(obj)).count("\n") < SCREEN


def at_scale():
    def failing(count):
        return [records(count), (row for row in ())]

    work = {
        "explain 10,000 records": (lambda n: functools.partial(explain, records(n)), 10_000),
        "explain a chain of 1,000": (lambda n: functools.partial(explain, chain(n)), 1_000),
        "explain 1,000 records that fail": (
            lambda n: functools.partial(explain, failing(n)),
            1_000,
        ),
        "scan 10,000 records": (lambda n: functools.partial(scan, dumps(records(n))), 10_000),
        "scan 16 MB of bytes": (lambda n: functools.partial(scan, dumps(bytes(n))), 16 * MILLION),
    }
    for title, (call_for, size) in work.items():
        yield grows_linearly(title, call_for, size)


if __name__ == "__main__":
    met = list(at_scale() if "--scale" in sys.argv else beside_dumps())
    print(f"{sum(met)}/{len(met)} targets met")
    sys.exit(not all(met))
