"""The path by which released programs and payloads know `safepickle.loads`."""

from safepickle.files.loading import load
from safepickle.loading.ready_lists import NUMPY_NAMES, STDLIB_NAMES
from safepickle.loading.unpickler import Unpickler, loads

__all__ = ["NUMPY_NAMES", "STDLIB_NAMES", "Unpickler", "load", "loads"]
