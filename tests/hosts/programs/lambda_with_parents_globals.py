"""Sends lambdas that read the parent's classes, holders and sentinels."""

import dataclasses
import importlib
import sqlite3
import sys

import safepickle.auto  # noqa: F401

context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])

MISSING = object()
CONFIG = {"db": sqlite3.connect(":memory:"), "rate": 1}


@dataclasses.dataclass
class Settings:
    rate: int = 1


class Flags:
    debug = True


if __name__ == "__main__":
    with context.Pool(1) as pool:

        @dataclasses.dataclass
        class Settings:
            rate: int = 2

        CONFIG["rate"] = 3
        del Flags.debug
        print(*pool.apply(lambda: (Settings().rate, CONFIG["rate"], hasattr(Flags, "debug"))))
        print(pool.apply(lambda given=MISSING: given is MISSING))
