"""An instance's attributes, read without the reducers' code, whose faults could hide a loss."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from safepickle.hashing.nodes import attributes


def real_attributes(obj: object, without: Collection[str] = ()) -> dict[str, Any]:
    """What is in an instance's real dict and its slots, as parts."""
    found = dict(_real_dict(obj))
    for base in reversed(type(obj).__mro__):
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType and slot.__objclass__ is base:
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = slot.__get__(obj)
    return attributes(found, without)


def _real_dict(obj: object) -> Any:
    cls = type(obj)
    shown = [vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)]
    if not cls.__dictoffset__ or not shown:
        return {}
    if type(shown[-1]) in (GetSetDescriptorType, MemberDescriptorType):
        return shown[-1].__get__(obj)
    import ctypes  # a property has taken the place of Python's only way to the dict

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyObject_GenericGetDict", ctypes.pythonapi))(ctypes.py_object(obj), None)
