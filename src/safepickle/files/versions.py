"""The versions of the Python and the distributions that wrote a file, and of those that read it."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata

from safepickle.errors import add_note, printable, reraise_if_signalled, warn_of_load
from safepickle.files.archive.layout import Manifest
from safepickle.introspect.origins import has_standard_name, package_of
from safepickle.rebuild.constants import SCRIPT_NAMES

_Row = tuple[str, str, str | None]  # a name, its version in the file, and its version here
_NOT_RECORDED = (*SCRIPT_NAMES, "safepickle")


def describe(modules: Iterable[str]) -> Manifest:
    """The manifest's fields for a payload that names these modules."""
    modules = (name for name in modules if not has_standard_name(name))
    packages = {_package(name) for name in modules if package_of(name) not in _NOT_RECORDED}
    names = {name for package in packages for name in _distributions(package)}
    return {
        "python": platform.python_version(),
        "safepickle": sys.modules["safepickle"].__version__,
        "distributions": {name: version for name in sorted(names) if (version := _version(name))},
    }


@contextlib.contextmanager
def compared(manifest: Manifest) -> Iterator[None]:
    """Surrounds a load: warns of versions that differ, and shows them all if it fails."""
    rows: list[_Row] = [("Python", manifest["python"], platform.python_version())]
    rows += [(name, saved, _version(name)) for name, saved in manifest["distributions"].items()]
    changed = [row for row in rows[1:] if row[2] not in (None, row[1])]
    if manifest["python"].split(".")[:2] != platform.python_version().split(".")[:2]:
        changed.insert(0, rows[0])
    if changed:
        warn_of_load(f"this file was saved with other versions: {_listed(changed)}")
    try:
        yield
    except Exception as error:
        add_note(error, f"The file was saved with {_listed(rows)}")
        raise


def _listed(rows: Iterable[_Row]) -> str:
    parts = (f"{name} {saved} (here {here or 'not installed'})" for name, saved, here in rows)
    return printable(", ".join(parts))


def _version(distribution: str) -> str | None:
    """Looked up again only once a folder has changed: `metadata` drops a signal's error."""
    return _version_among(distribution, tuple((path, _changed_at(path)) for path in sys.path))


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder or ".").st_mtime_ns
    except OSError as error:
        reraise_if_signalled(error)
        return None


@functools.lru_cache(maxsize=1024)
def _version_among(distribution: str, folders: object) -> str | None:
    try:
        return metadata.version(distribution)
    except (metadata.PackageNotFoundError, ValueError):  # the second is for an empty name
        return None


def _package(module: str) -> str:
    """The top of a module's name, less the namespace packages that many distributions share."""
    package, *inner = module.split(".")
    while inner and package in sys.modules and not getattr(sys.modules[package], "__file__", None):
        package += f".{inner.pop(0)}"
    return package


@functools.cache
def _distributions(package: str) -> list[str]:
    """The names of the installed distributions that provide a package.

    `packages_distributions` would parse every list of files, which takes about a second.
    """
    if same_name := [found.name for found in metadata.distributions(name=package)]:
        return same_name[:1]
    path = package.replace(".", "/")
    return [
        found.name
        for found in metadata.distributions()
        if package in (found.read_text("top_level.txt") or "").split()
        or f"\n{path}/__init__.py," in (files := f"\n{found.read_text('RECORD')}")
        or f"\n{path}.py," in files
    ]
