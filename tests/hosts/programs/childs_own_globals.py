"""Sends tasks that the host can pickle, which see the child's globals."""

import importlib
import sys
import threading

import safepickle.auto  # noqa: F401

context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])

LEVEL = 1


def power():
    return pow(3, 2)


def step(is_first):
    global count
    count = 1 if is_first else count + 1
    return count


def level(_):
    return LEVEL


def optional():
    try:
        return EXTRA
    except NameError:
        return "absent"


if __name__ == "__main__":
    from math import pow

    LEVEL, EXTRA, count = 2, "present", 0
    error = ValueError()
    error.__cause__ = KeyError(threading.Lock())  # the host drops it, and so can send the task
    with context.Pool(1) as pool:
        print(pool.apply(power), pool.apply(level, (error,)), pool.apply(optional))
        first = pool.apply(step, (True,))
        count = 100
        print(first, pool.apply(step, (False,)))
