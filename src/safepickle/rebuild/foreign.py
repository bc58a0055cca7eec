"""Shared libraries and their functions, opened again through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any

from safepickle.errors import LoadError, reraise_if_signalled

__all__ = ["fill_function", "library"]


def library(cls: Any, name: str | None, use_errno: bool, use_last_error: bool) -> Any:
    new = object.__new__(cls)
    try:
        ctypes.CDLL.__init__(new, name, use_errno=use_errno, use_last_error=use_last_error)
    except OSError as error:
        reraise_if_signalled(error)
        raise LoadError(
            f"the payload has a handle on {name}, which cannot be opened here: {error}"
        ) from error
    return new


def fill_function(function: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name != "errcheck" or value is not None:  # it reads as None, but cannot be set to it
            setattr(function, name, value)
