"""Variables of many kinds that refer to each other, to be saved and restored."""

import dataclasses
import enum
import functools
import xml.dom.minidom  # noqa: F401

RATE, calls, REGISTRY = 2, 0, []


def scale(x):
    global calls
    calls += 1
    return x * RATE


@functools.lru_cache
def cached():
    return RATE


class Base:
    def __init_subclass__(cls):
        REGISTRY.append(cls)


@dataclasses.dataclass
class Row(Base):
    cells: list

    def total(self):
        return scale(sum(self.cells))


Color = enum.Enum("Color", "RED")
cells = [1, 2]
row, holder, color = Row(cells), {"cells": cells, "scale": scale}, Color.RED
namespace = globals()
import __main__ as me  # noqa: E402, F401
