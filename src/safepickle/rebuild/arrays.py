"""numpy arrays and scalars that numpy's own pickles would change."""

from __future__ import annotations

from typing import Any

import numpy as np

from safepickle.rebuild.instances import fill_raw

__all__ = ["array", "blank_array", "fill_array", "record", "scalar", "text", "ufunc"]


def array(cls: Any, shape: tuple[int, ...], dtype: Any, order: str, data: Any) -> Any:
    """An array on the bytes `data`, in their own byte order."""
    _check_plain(dtype)
    memory = np.frombuffer(data, np.uint8)  # unlike ndarray, this keeps the buffer from release
    return np.ndarray.__new__(cls, shape, dtype, memory, order=order)


def blank_array(cls: Any) -> Any:
    return np.ndarray.__new__(cls, (0,), "b")


def fill_array(new: Any, state: tuple[Any, bool, Any]) -> None:
    """`contents` is numpy's own state for a blank array, or None."""
    contents, writeable, attributes = state
    if contents is not None:
        np.ndarray.__setstate__(new, contents)
    fill_raw(new, attributes)
    if not writeable:
        np.ndarray.setflags(new, write=False)


def scalar(cls: Any, dtype: Any, data: bytes) -> Any:
    """A scalar with exactly these bits."""
    _check_plain(dtype)
    value = np.ndarray((), dtype, bytearray(data))[()]
    if type(value) is cls:
        return value
    # Where `longdouble` has the size of `float64`, its dtype arrives as that one's.
    twins = [base for base in (np.longdouble, np.clongdouble) if issubclass(cls, base)]
    return (twins[0] if twins else dtype.type).__new__(cls, value)


def text(cls: Any, value: str | bytes) -> Any:
    """numpy's own constructors drop trailing NULs from a subclass's text."""
    base = np.str_ if isinstance(value, str) else np.bytes_
    return base.__new__(cls, value)


def record(holder: Any) -> Any:
    """The one row of a structured array."""
    return holder[()]


def ufunc(function: Any, inputs: int, outputs: int, *identity: Any) -> Any:
    options = {"identity": identity[0]} if identity else {}
    return np.frompyfunc(function, inputs, outputs, **options)


def _check_plain(dtype: Any) -> None:
    if dtype.hasobject:
        raise ValueError("bytes cannot stand for Python objects")
