"""The path by which released programs and payloads know `safepickle.DillPickler`."""

from safepickle.dumping.dill_pickler import DillPickler

__all__ = ["DillPickler"]
