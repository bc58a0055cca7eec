"""Classes of many kinds, and their fingerprint before they are saved."""

import dataclasses
import enum
import typing

import safepickle

WORDS = {"a", "b"}


class Color(enum.Enum):
    def __new__(cls, code):
        member = object.__new__(cls)
        member.code = member._value_ = code
        return member

    RED = 1


@dataclasses.dataclass
class Base:
    kind: str = "base"


@dataclasses.dataclass(frozen=True, slots=True)
class Limit:
    most: int


class Point(typing.NamedTuple):
    x: "Color"


@dataclasses.dataclass
class Step(Base):
    """A step."""

    size: int = 3
    names = ["a"]  # noqa: RUF012

    def run(self):
        return WORDS, Limit(1), Point(Color.RED)


step = Step()


def outer():
    return step.run()


before = safepickle.fingerprint(outer)
