"""Uses children that were forked before and after its definitions."""

import importlib
import os
import sys

import safepickle.auto  # noqa: F401

case = os.environ.setdefault("CASE", " ".join(sys.argv[1:])).split()  # a fork server has no argv
library = importlib.import_module(case[0])
context = library.get_context(case[1])


def ask(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(60)


class Heavy:
    def __reduce__(self):
        raise SystemExit("it was pickled")


with context.Manager() as manager, context.Pool(1) as early:
    HEAVY, LIMIT = Heavy(), 5

    def weigh():
        return type(HEAVY).__name__

    def tally(seen=[]):  # noqa: B006
        seen.append(LIMIT)
        return sum(seen)

    class Point:
        pass

    with context.Pool(1) as late:
        assert ask(late, weigh) == "Heavy"
        by_value = library.__name__ == "multiprocess"  # so each call has fresh defaults
        assert [ask(late, tally), ask(late, tally)] == [5, 5 if by_value else 10]
        assert ask(early, tally) == 5
        shared = manager.list([Point()])
        assert type(shared[0]) is type(ask(early, Point)) is type(ask(late, Point)) is Point
