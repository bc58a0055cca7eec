"""How a standalone payload gets our functions. Its source travels in the payload, with theirs."""

from __future__ import annotations
import __future__

import contextvars
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

__all__: list[str] = []

# A module's name below the package, a number that is unique in that module, and some source.
Part = tuple[str, int, str]
# The `find_class` of the safepickle unpickler that is running, if it has options to apply.
find_class: contextvars.ContextVar[Callable[[str, str], Any]] = contextvars.ContextVar("find_class")


def installed(module: str, name: str) -> Any:
    """Standalone payloads call this where safepickle is in use, so its signature is frozen."""
    if (find := find_class.get(None)) is not None:
        return find(module, name)
    return getattr(importlib.import_module(module), name)


def find(package: str, module: str, name: str, *parts: Part) -> Any:
    """One of safepickle's names: the real one if it is in use here, or else the one in `parts`.

    Those are run in a package of their own, so that all payloads from one release share their
    tables, and a class that two of them carry is one class.
    """
    if "safepickle.rebuild" in sys.modules:
        try:
            real = importlib.import_module("safepickle.rebuild.standalone")
            return real.installed(f"safepickle.{module}", name)
        except (ImportError, AttributeError):  # an older release
            pass

    def made(path: str) -> dict[str, Any]:
        return vars(sys.modules.setdefault(path, ModuleType(path)))

    with made(package).setdefault("lock", threading.RLock()):
        done = made(package).setdefault("done", set())
        for owner, _, _ in parts:
            made(f"{package}.{owner.partition('.')[0]}")
            made(f"{package}.{owner}")
        for owner, number, source in parts:
            if (owner, number) not in done:
                flags = __future__.annotations.compiler_flag
                code = compile(source, f"<safepickle.{owner}>", "exec", flags, dont_inherit=True)
                exec(code, made(f"{package}.{owner}"))
                done.add((owner, number))
        return made(f"{package}.{module}")[name]
