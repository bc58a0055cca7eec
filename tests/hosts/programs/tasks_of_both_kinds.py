"""Prints what a task of the host's and a task of ours see of changed globals."""

import importlib
import logging
import sys

import safepickle.auto  # noqa: F401

context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])

RATE, WORDS, OWN, CONFIG = 1, {}, None, {"read": 1}
CHANGED = {}


class Price:
    tax = 0

    def total(self):
        return RATE + self.tax


def start():
    global OWN
    OWN, CHANGED["by"] = CONFIG["read"], "worker"


def look(_=None):
    return RATE, len(WORDS), Price().total(), CONFIG["read"], OWN, dict(CHANGED)


if __name__ == "__main__":
    with context.Pool(1, start) as pool:
        print(pool.apply(look))
        RATE, WORDS["cat"], Price.tax, CONFIG["read"], OWN = 2, 7, 10, 5, "parent"
        log = logging.Logger("own")  # neither library can send it
        print(pool.map(lambda _: look(), [log])[0], pool.apply(look, (log,)))
        print(pool.apply(look))
