"""Replaces and deletes methods between calls, and prints the changes that a worker misses."""

import abc
import functools

import safepickle


class Rows(abc.ABC):  # noqa: B024
    def __len__(self):
        return 0

    def __str__(self):
        return "rows"

    def register(self):  # noqa: B027
        pass

    @functools.cached_property
    def total(self):
        return 1


def task():
    return bool(Rows()), str(Rows())[0], "register" in vars(Rows), Rows().total


with safepickle.Pool(1) as pool:
    for change in [
        "Rows.total.func = lambda self: 2",
        "del Rows.__len__",
        "del Rows.__str__",
        "del Rows.register",
    ]:
        for _ in "abc":
            pool.apply(task)
        exec(change)
        if pool.apply(task) != task():
            print(change)
