"""Dumps many kinds of function and class as source, for another Python to load."""

import contextlib
import dataclasses
import enum
import functools
import math
import typing
from typing import ClassVar

import safepickle

SCALE = 10


def counter(start):
    def step(by=1, *, twice: bool = False):
        "Counts."
        nonlocal start
        start += by * (1 + twice)
        return [math.floor(start) * SCALE for _ in "a"][0]  # noqa: RUF015

    return step, lambda: start


pair = lambda x: x + 1, lambda x: x * 2


@functools.lru_cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


@contextlib.contextmanager
def scope():
    class Inner:
        text = f"""{SCALE!r:>4}"""

    try:
        yield Inner.text
    finally:
        pass


class Base:
    def name(self): return "base"  # fmt: skip


@dataclasses.dataclass(frozen=True, order=True)
class Row(Base):
    n: int
    kind: "ClassVar[str]" = "row"
    tags: list = dataclasses.field(default_factory=list)

    def __hidden(self):
        return self.n

    def name(self):
        return f"{super().name()}{self.__hidden()}"

    @property
    def twice(self):
        return 2 * self.n


@dataclasses.dataclass(slots=True, frozen=True)
class Slim:
    n: int = 1


class Span(typing.NamedTuple):
    start: int
    stop: int = 9

    def width(self):
        return self.stop - self.start


class Kind(enum.IntFlag):
    A = 1
    B = 2

    def other(self):
        return Kind.B


obj = counter(1), pair, fib, scope, Row(3), Slim(), Span(4), Kind.A
safepickle.dump(obj, "payload", portable=True)
