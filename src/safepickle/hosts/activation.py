"""Which hosts are on, and applying each one's seams when the modules that have them are imported.

A host's file has `SEAMS`, which maps a module's name to a function of that module and a `Changes`.
The file itself is imported only when the host is.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import warnings
from types import ModuleType

from safepickle.hosts.changes import MOVED, Changes
from safepickle.import_hooks import after_import, before_import
from safepickle.introspect.origins import has_standard_name, package_of

# The packages that have a host's seams, where that is not just the one of its name.
_PACKAGES = {
    "children": ("multiprocessing", "multiprocess"),
    "dask": ("dask", "dask_expr", "distributed"),
    "fingerprints": ("datasets",),
    "joblib": ("joblib", "loky"),
    "multiprocessing": ("multiprocessing", "concurrent"),
    "joblib.memory": ("joblib",),
}
_wanted: list[str] = []  # the hosts that were turned on, dropped or not
_changes: dict[str, Changes] = {}  # of the hosts that are on
_expected: set[tuple[str, str]] = set()  # each host and package whose import is waited for
_awaited: set[tuple[str, str]] = set()  # and each host and module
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
    with _lock:
        if host in _wanted:
            return False
        _wanted.append(host)
        if host in _moved:
            return True
        _changes[host] = Changes()
    for package in _PACKAGES.get(host, (host,)):
        if (host, package) not in _expected:
            _expected.add((host, package))
            before_import(package, functools.partial(_await_seams, host, package))
    return True


def _await_seams(host: str, package: str) -> None:
    _expected.discard((host, package))
    for name in _seams(host) if is_on(host) else ():
        # A hook cannot be taken back, so one that still waits is used again.
        if package_of(name) == package and (host, name) not in _awaited:
            _awaited.add((host, name))
            after_import(name, functools.partial(_apply, host, name))


def turn_off(host: str) -> None:
    with _lock:
        if host in _wanted:
            _wanted.remove(host)
        if host in _changes:
            _changes.pop(host).undo()


def _seams(host: str) -> dict[str, object]:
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
    package = package_of(name)
    _moved[host] = f"{package} {_version(package)} has changed ({reason})"
    text = f"safepickle leaves {host} unpatched: {_moved[host]}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def _version(package: str) -> str:
    if has_standard_name(package):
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
