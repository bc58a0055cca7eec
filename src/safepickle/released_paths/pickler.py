"""The path by which released programs and payloads know `safepickle.dumps`."""

from safepickle.dumping.driver import DEFAULT_PROTOCOL
from safepickle.dumping.pickler import Pickler, dumps
from safepickle.files.saving import dump

__all__ = ["DEFAULT_PROTOCOL", "Pickler", "dump", "dumps"]
