"""Sends a `HostPool` definitions that its child has, and one that it lacks."""

import os
import sys

from safepickle.hosts.multiprocess_pool import HostPool

rows = (row for row in "ab")  # cannot be pickled
ORIGIN, offset = os.getpid(), 0


class Point:
    pass


def initialize(value):
    global offset
    offset = value


def task(point):
    return next(rows), offset, type(point) is Point, Point()


if __name__ == "__main__":
    with HostPool(1, initialize, (5,), context=sys.argv[1]) as pool:
        *seen, point = pool.apply(task, (Point(),))

        def task(x):
            return x + offset

        print(seen, type(point) is Point, pool.map(task, [1]))
        print(pool.apply(eval, ("__import__('__main__').ORIGIN",)) == ORIGIN)
