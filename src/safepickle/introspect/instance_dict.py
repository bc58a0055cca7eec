"""The dict in which an instance keeps its attributes, even where `__dict__` shows another."""

from __future__ import annotations

import functools
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any


def hides_dict(cls: type) -> bool:
    """Whether instances have a dict, and the class has put a property or the like in its place."""
    for base in cls.__mro__ if cls.__dictoffset__ else ():
        if "__dict__" in (body := vars(base)):
            return type(body["__dict__"]) not in (GetSetDescriptorType, MemberDescriptorType)
    return False


def variables_of(obj: object) -> dict[str, Any]:
    """An instance's own dict, read without any code of its class. It is empty if there is none."""
    cls = type(obj)
    if hides_dict(cls):
        read, pointer_to = _reader()
        return read(pointer_to(obj), None)  # type: ignore[no-any-return]
    try:
        return object.__getattribute__(obj, "__dict__") if cls.__dictoffset__ else {}
    except AttributeError:  # a C type, such as TypeVar, that has one and does not show it
        return {}


@functools.cache
def _reader() -> tuple[Any, Any]:
    """The C function behind the usual `__dict__`. Such a class has no descriptor that calls it."""
    import ctypes

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyObject_GenericGetDict", ctypes.pythonapi)), ctypes.py_object
