"""A guarded script, whose children have their own copy of its globals."""

import importlib
import os
import sqlite3
import sys
import threading

import safepickle.auto  # noqa: F401

case = os.environ.setdefault("CASE", " ".join(sys.argv[1:])).split()  # a fork server has no argv
library = importlib.import_module(case[0])
context = library.get_context(case[1])


def ask(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(60)


class Heavy:
    def __reduce__(self):
        open("was-pickled", "w").close()
        return Heavy, ()


class Job:
    def __init__(self):
        self.lock = threading.Lock()


HEAVY, DATABASE, SETTING, SCALE = Heavy(), sqlite3.connect(":memory:"), None, 1


def configure(value):
    global SETTING
    SETTING = value


def read():
    return SETTING, type(HEAVY).__name__, type(DATABASE).__name__


def replaced():
    return "old"


def reply(connection, job):
    connection.send((isinstance(job, Job), Job(), lambda: SCALE))


if __name__ == "__main__":
    SCALE, OFFSET = 3, [100]

    def replaced():
        return "new"

    class Late:
        def total(self):
            return SCALE + OFFSET[0]

    expected = 42, "Heavy", "Connection"
    with context.Pool(1, configure, (42,)) as pool:
        assert ask(pool, read) == expected and not os.path.exists("was-pickled")
        assert ask(pool, lambda: (SETTING, type(HEAVY).__name__, read()[2])) == expected
        configure(7)
        assert ask(pool, lambda: SETTING) == 42
        # multiprocess can send all of these, so they see the child's SCALE.
        is_older = case[1] != "fork"
        scale = 1 if is_older and case[0] == "multiprocess" else 3
        assert ask(pool, replaced) == ("old" if is_older and scale == 3 else "new")
        assert ask(pool, lambda: SCALE + OFFSET[0]) == ask(pool, Late().total) == scale + 100
        assert type(ask(pool, Late)) is Late and type(ask(pool, Job)) is Job
        assert ask(pool, lambda job: isinstance(job, Job), Job())
    ours, theirs = context.Pipe()
    child = context.Process(target=reply, args=(theirs, Job()))
    child.start()
    known, job, closure = ours.recv()
    child.join()
    # dill gives a spawned process a copy of the class, as it does unpatched.
    assert (known, type(job), closure()) == (scale == 3, Job, 3)
