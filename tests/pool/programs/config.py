"""A user's module, with state of many kinds for a script to change."""

import dataclasses
import enum
import functools


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    dry_run: bool = False
    mode: Mode = Mode.FAST


class Single:
    _instance = None
    rate = 1

    def scaled(self):
        return self.rate


settings, TABLE, _LIMIT, RATE = Settings(), {}, 0, 1


def table(given=TABLE):
    return given


def send():
    return "real"


def notify():
    return send()


@functools.singledispatch
def normalise(value):
    return value


@functools.lru_cache
def cached():
    return RATE


def converter():
    return lambda: RATE


def prepare():
    global RATE
    RATE = "worker's"
