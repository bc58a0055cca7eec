"""The path by which released programs and payloads know `safepickle.copy`."""

from safepickle.dumping.copying import copy, pickles

__all__ = ["copy", "pickles"]
