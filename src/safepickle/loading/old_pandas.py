"""Pickles of an older pandas, read as `pandas.read_pickle` reads them."""

from __future__ import annotations

import importlib
import pickle
from typing import IO, Any

from safepickle.loading.error_messages import packages_in

_READER = "pandas.compat.pickle_compat"
_NOT_THE_USERS = {"safepickle", "pandas", "copyreg", "pickle"}


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where the installed pandas keeps what a payload names."""
    moved = importlib.import_module(_READER)._class_locations_map
    module, name = moved.get((module, name), (module, name))
    return module, name


def may_mend(error: Exception) -> bool:
    """Whether pandas' reader may get past an error. One from the user's hook is the user's."""
    return type(error) in (TypeError, ValueError) and packages_in(error) <= _NOT_THE_USERS


def load(
    file: IO[bytes], finder: pickle.Unpickler, options: dict[str, Any], first: Exception
) -> Any:
    """Load with pandas' reader, which mends old calls. `finder` looks up the names.

    If it cannot mend the call either, the `first` load's error is raised, which is the clearer.
    """
    known = {key: options[key] for key in ("encoding", "errors") if key in options}
    reader = importlib.import_module(_READER).Unpickler(file, **known)
    reader.find_class = finder.find_class
    try:
        return reader.load()
    except (TypeError, ValueError) as error:
        if may_mend(error):
            raise first from None
        raise
