"""Defines and redefines functions and classes while a pool runs. It is run with `-c`."""

import importlib
import os
import sqlite3
import sys

import safepickle.auto

case = os.environ.setdefault("CASE", " ".join(sys.argv[1:])).split()  # a fork server has no argv
library = importlib.import_module(case[0])
context = library.get_context(case[1])


def ask(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(60)


STATE, COUNT = {}, 0


def prepare():
    STATE["ready"] = True


def count():
    global COUNT
    COUNT += 1
    return COUNT, STATE


def helper():
    return 1


def outer():
    return helper()


with context.Pool(1, prepare) as pool:
    assert [ask(pool, count) for _ in "ab"] == [(1, {"ready": True}), (2, {"ready": True})]
    assert ask(pool, outer) == 1
    for number in range(2, 6):
        exec(f"def helper(): return {number}")
        # As unpatched, a child goes on using the function that it has.
        assert ask(pool, outer) == (1 if case[1] == "fork" else number)
        items = [number]
        assert ask(pool, lambda: items[0] * number) == number**2  # noqa: B023, F821
        items[0] = 0
        assert ask(pool, lambda: items[0]) == 0  # noqa: B023, F821
        del items

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    class Point:
        size = 1

    assert ask(pool, factorial, 5) == 120
    assert type(ask(pool, Point)) is Point

    class Point:
        size = 2

    assert ask(pool, lambda: Point.size) == ask(pool, getattr, Point(), "size") == 2
    database = sqlite3.connect(":memory:")
    try:
        ask(pool, lambda: database.total_changes)
    except safepickle.UnpicklableError as error:
        assert "<globals>.database" in str(error), error
    except NameError:  # dill sends it without the global, as it does unpatched
        assert library.__name__ == "multiprocess"
    else:
        raise AssertionError("a connection was sent")
