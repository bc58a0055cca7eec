"""An unguarded script that changes its globals. The argument is the start method."""

import functools
import sqlite3
import sys
import xml.dom.minidom
from dataclasses import dataclass

from safepickle import Pool, UnpicklableError

print("started", flush=True)
SCALE, TABLE, seen, offset, dynamic, MISSING = 10, {"a": 1}, [], None, None, object()
ALIAS = TABLE
database = sqlite3.connect(":memory:")


@dataclass
class Point:
    x: int

    def scaled(self):
        return self.x * SCALE

    def query(self):
        return database.execute("select 7").fetchone()[0]


def initialize(value):
    global offset, database
    offset, database = value, sqlite3.connect(":memory:")
    globals()["dyna" + "mic"] = "set"


def helper(x):
    return x * SCALE


def task(x):
    return Point(helper(x) + offset + TABLE["a"])  # noqa: F821


def count(x):
    seen.append(x)
    return len(seen)


@functools.lru_cache
def cached():
    return count(0)


def make_function():
    global SCALE
    SCALE = -1
    return lambda: SCALE


pool = Pool(1, initialize, (100,), context=sys.argv[1])
TABLE["a"] = 2  # before its first use
assert pool.map(task, [1]) == [Point(112)]
assert pool.apply(lambda: (dynamic, ALIAS is TABLE or "apart"))[0] == "set"  # noqa: F821
assert pool.apply(Point(1).query) == 7
assert pool.apply(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
assert pool.apply(lambda x: (x is MISSING, MISSING), (MISSING,)) == (True, MISSING)

assert pool.map(count, range(3), 1) == [1, 2, 3]
assert [pool.apply(cached), pool.apply(cached)] == [4, 4]
seen = []  # equal to what was sent, but a new one
assert pool.apply(count, (0,)) == 1

SCALE = 20
TABLE["a"] = 3
assert pool.apply(task, (1,)) == Point(123)
assert pool.apply(lambda: ALIAS["a"]) == 3


def helper(x):  # noqa: F811
    return 0


offset = 5  # the initializer's stays
assert list(pool.imap(task, [1])) == [Point(103)]
Point.scaled = lambda self: "changed"
assert pool.apply(lambda p: p.scaled(), (Point(1),)) == "changed"


@dataclass
class Point:
    y: int


assert pool.apply(task, (1,)).y == 103

pending = []
for SCALE in range(5):
    pending.append(pool.apply_async(lambda: SCALE))  # noqa: B023
assert [result.get() for result in pending] == list(range(5))
assert (pool.apply(make_function)(), SCALE) == (-1, 4)

del TABLE
try:
    pool.apply(task, (1,))
except NameError:
    print("deleted")
rows = {"lazy": (row for row in "ab")}
try:
    pool.apply(lambda: rows)
except UnpicklableError as error:
    print(error.culprits[0].path)
pool.terminate()
