"""The path by which released programs and payloads know `safepickle.local_path`."""

from safepickle.files.local_paths import local_path

__all__ = ["local_path"]
