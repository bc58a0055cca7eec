"""Writes standalone payloads with each of the options that change them."""

import dataclasses
import enum
import threading

import safepickle


class Color(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Settings:
    color: Color
    rate: float = 0.5

    def scaled(self, n):
        return n * self.rate


try:
    1 / 0  # noqa: B018
except ZeroDivisionError as caught:
    error = caught
state = [Settings(Color.RED), lambda n: n + 1, threading.Lock(), error]
deep = []
for _ in range(20_000):
    deep = [deep]
safepickle.dump(Color.RED, "color", standalone=True)
safepickle.dump([state, deep], "deep", standalone=True)
for name, options in {
    "default": {},
    "old": {"protocol": 2},
    "dill": {"backend": "dill"},
    "source": {"portable": True},
}.items():
    safepickle.dump(state, name, standalone=True, **options)
