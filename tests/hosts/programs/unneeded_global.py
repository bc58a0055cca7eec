"""Sends tasks beside a global that none needs, and that says so if it is pickled."""

import importlib
import sys

import safepickle.auto  # noqa: F401

context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])


class Loud:
    def __reduce__(self):
        print("pickled", flush=True)
        return Loud, ()


class Job:
    def __init__(self):
        self.made_with = type(UNUSED).__name__

    def run(self):
        return self.helper()

    def helper(self):
        return NEEDED

    def save(self):
        return UNUSED


def cautious():
    try:
        return NEEDED
    except Exception:
        return "default"


if __name__ == "__main__":
    NEEDED, UNUSED = 5, Loud()
    with context.Pool(1) as pool:
        print(pool.apply(cautious), pool.apply(Job().run), pool.apply(cautious))
