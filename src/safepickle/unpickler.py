"""`loads`, `load` and `Unpickler`."""

from pickle import Unpickler, load, loads

__all__ = ["Unpickler", "load", "loads"]
