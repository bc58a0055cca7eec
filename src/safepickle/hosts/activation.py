"""Which hosts are on, and applying each one's seams when the modules that have them are imported.

A host's file has `SEAMS`, which maps a module's name to a function of that module and a `Changes`.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import warnings
from types import ModuleType

import wrapt

from safepickle.hosts.changes import MOVED, Changes

_wanted: list[str] = []  # the hosts that were turned on, dropped or not
_changes: dict[str, Changes] = {}  # of the hosts that are on
_awaited: set[tuple[str, str]] = set()
_moved: dict[str, str] = {}  # the hosts that were dropped, and why
_lock = threading.RLock()


def is_on(host: str) -> bool:
    return host in _changes


def why_dropped(host: str) -> str | None:
    return _moved.get(host)


def hosts_on() -> list[str]:
    """What a child turns on. It must drop a host too, to keep its other patches off it."""
    return list(_wanted)


def turn_on(host: str) -> bool:
    """Returns whether the host was off."""
    seams = _seams(host)
    with _lock:
        if host in _wanted:
            return False
        _wanted.append(host)
        if host in _moved:
            return True
        _changes[host] = Changes()
    for name in seams:
        if (host, name) not in _awaited:  # wrapt cannot take a hook back, so each is used again
            _awaited.add((host, name))
            wrapt.register_post_import_hook(functools.partial(_apply, host, name), name)
    return True


def turn_off(host: str) -> None:
    with _lock:
        if host in _wanted:
            _wanted.remove(host)
        if host in _changes:
            _changes.pop(host).undo()


def _seams(host: str) -> dict[str, object]:
    if host == "fingerprints":  # only a switch, which the datasets host reads
        return {}
    return importlib.import_module(f"{__package__}.{host}").SEAMS  # type: ignore[no-any-return]


def _apply(host: str, name: str, module: ModuleType) -> None:
    seam = _seams(host)[name]
    with _lock:
        _awaited.discard((host, name))
        if host not in _changes:
            return
        try:
            seam(module, _changes[host])  # type: ignore[operator]
            return
        except MOVED as error:
            _changes.pop(host).undo()
            reason = _moved[host] = str(error)
    package = name.partition(".")[0]
    _moved[host] = f"{package} {_version(package)} has changed ({reason})"
    text = f"safepickle leaves {host} unpatched: {_moved[host]}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def _version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return f"of Python {sys.version.split()[0]}"
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is None:  # the package is still being imported
        from importlib import metadata

        version = next((found.version for found in metadata.distributions(name=package)), "")
    return str(version)


def _in_forked_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
