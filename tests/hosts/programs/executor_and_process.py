"""Prints what the tasks of an executor and of a process see of changed globals."""

import importlib
import sys
from concurrent.futures import ProcessPoolExecutor

import safepickle.auto  # noqa: F401

context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])

RATE, COUNT = 1, 0


def rate():
    return RATE


def count():
    global COUNT
    COUNT += 1
    return COUNT


if __name__ == "__main__":
    with ProcessPoolExecutor(1, context) as executor:
        first = executor.submit(rate).result()
        RATE = 2
        print(first, executor.submit(lambda: rate()).result(), executor.submit(rate).result())
        print([executor.submit(lambda: count()).result() for _ in range(3)], flush=True)
    child = context.Process(target=lambda: print(RATE, rate()))
    child.start()
    child.join()
