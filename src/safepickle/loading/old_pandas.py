"""Pickles of an older pandas, read as `pandas.read_pickle` reads them."""

from __future__ import annotations

import importlib
import pickle
import traceback
from typing import IO, Any

_READER = "pandas.compat.pickle_compat"
_NOT_THE_USERS = ("safepickle", "pandas", "copyreg")


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where the installed pandas keeps what a payload names."""
    moved: dict[tuple[str, str], tuple[str, str]]
    moved = importlib.import_module(_READER)._class_locations_map
    return moved.get((module, name), (module, name))


def may_mend(error: Exception) -> bool:
    """Whether pandas' reader may get past an error. One from the user's hook is the user's."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    is_bad_call = type(error) in (TypeError, ValueError)
    return is_bad_call and all(package in _NOT_THE_USERS for package in packages)


def load(file: IO[bytes], finder: pickle.Unpickler, options: dict[str, Any]) -> Any:
    """Load with pandas' reader, which mends old calls. `finder` looks up the names."""
    known = {key: options[key] for key in ("encoding", "errors") if key in options}
    reader = importlib.import_module(_READER).Unpickler(file, **known)
    reader.find_class = finder.find_class
    return reader.load()
