"""Which release of which package a module belongs to, found without importing it."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from safepickle.hashing.builds import digest_of_build
from safepickle.hashing.nodes import contents
from safepickle.introspect import origins
from safepickle.rebuild.constants import SCRIPT_NAMES


class _Installation:
    """The releases that put one package into a folder."""

    def __init__(self, releases: dict[Path, str]) -> None:
        self._records = list(releases)
        self.release = ", ".join(releases.values())

    @functools.cached_property
    def build(self) -> str:
        return " ".join(map(digest_of_build, self._records))


def release_of(name: str, *, exact: bool = False) -> str | None:
    """Such as "numpy 2.1.0". None for the user's own modules, and for what nothing vouches for.

    `exact` adds a digest of the release's files and of what it requires.
    """
    top = origins.package_of(name)
    if top in SCRIPT_NAMES or not top.isidentifier():
        return None
    if top == "safepickle":  # its version is in every fingerprint
        return top
    for prefix, location in _locations(name):
        if origins.has_standard_name(top) and origins.is_standard_location(location):
            return "Python"
        if location is None:
            return None
        if installation := _installed(prefix, location):
            return (
                f"{installation.release}, {installation.build}" if exact else installation.release
            )
    return _compiled(name)


def exists(name: str) -> bool:
    """Whether a module's top-level package can be imported."""
    top = origins.package_of(name)
    if top in sys.modules:
        return sys.modules[top] is not None
    return top.isidentifier() and bool(_find(top, None))


def is_module(name: str) -> bool:
    """Whether a dotted name is a module's. This imports the packages above it."""
    parent = name.rpartition(".")[0]
    if parent and not (is_module(parent) and hasattr(importlib.import_module(parent), "__path__")):
        return False
    return name in sys.modules or importlib.util.find_spec(name) is not None


def spec_of(name: str) -> importlib.machinery.ModuleSpec | None:
    """Where a module would be imported from. Unlike `is_module`, this imports nothing."""
    parent, _, last = name.rpartition(".")
    if not last.isidentifier() or name in SCRIPT_NAMES:
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__dict__", {}).get("__spec__")
    if not parent:
        return _find(name, None)
    package = spec_of(parent)
    folders = package and package.submodule_search_locations
    return _find(name, list(folders)) if folders else None


def is_own_folder(folder: str) -> bool:
    """Whether an entry of `sys.path` is neither Python's nor a place for installed packages."""
    module = os.path.join(os.path.normpath(folder), "module")
    return not (origins.is_installed_path(module) or origins.is_standard_location(module))


def _find(name: str, folders: list[str] | None) -> importlib.machinery.ModuleSpec | None:
    if folders is None:
        return importlib.util.find_spec(name)
    # By its last name alone, since a namespace package's spec would look up its parent.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders)


def _locations(name: str) -> Iterator[tuple[str, str | None]]:
    """The first package on the way to a module that is more than a namespace, and its path."""
    parts = name.split(".")
    folders = None
    for length in range(1, len(parts) + 1):
        prefix = ".".join(parts[:length])
        if prefix in sys.modules:
            module = sys.modules[prefix]
            variables = vars(module) if isinstance(module, ModuleType) else {}
            file, search = variables.get("__file__"), variables.get("__path__")
        elif spec := _find(prefix, folders):
            file, search = spec.has_location and spec.origin, spec.submodule_search_locations
        else:
            return
        folders = list(search or ())
        if isinstance(file, str) and file:
            is_package = os.path.basename(file).startswith("__init__.")
            yield prefix, os.path.dirname(file) if is_package else file
            return
        if not folders:
            yield prefix, None
            return
    yield from ((name, folder) for folder in folders or ())


def _installed(name: str, location: str) -> _Installation | None:
    folder = os.path.abspath(location)
    for _ in name.split("."):
        folder = os.path.dirname(folder)
    # What is imported stays as it is, whatever is installed later.
    moment = None if name in sys.modules or not os.path.isdir(folder) else os.stat(folder).st_mtime
    return _owners(name, folder, not origins.is_local(name), moment)


@functools.lru_cache(maxsize=1024)
def _owners(name: str, folder: str, is_site: bool, moment: float | None) -> _Installation | None:
    """The releases that put a package into a folder. An editable install puts none there."""
    # An egg-info folder beside the user's source is left by a build, and vouches for nothing.
    patterns = ("*.dist-info", "*.egg-info") if is_site else ("*.dist-info",)
    records = sorted(path for pattern in patterns for path in Path(folder).glob(pattern))
    namesakes = [path for path in records if path.stem.partition("-")[0].lower() == name.lower()]
    owners = namesakes or [path for path in records if _provides(path, name)]
    releases = {path: release for path in owners if (release := _release(path))}
    return _Installation(releases) if releases else None


def _provides(record: Path, name: str) -> bool:
    distribution = importlib.metadata.PathDistribution(record)
    files = distribution.read_text("RECORD")
    if files is None:
        return origins.package_of(name) in (distribution.read_text("top_level.txt") or "").split()
    start = "\n" + name.replace(".", "/")
    return f"{start}/" in f"\n{files}" or f"{start}." in f"\n{files}"


def _release(record: Path) -> str | None:
    distribution = importlib.metadata.PathDistribution(record)
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    if source.get("dir_info", {}).get("editable"):  # its files are links to the user's source
        return None
    # Parsing the metadata would also parse the package's whole README.
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    stated = re.search(r"^Version: *(\S+)", text, re.MULTILINE)
    name, _, version = record.stem.partition("-")
    commit = source.get("vcs_info", {}).get("commit_id", "")
    return f"{name.lower()} {stated[1] if stated else version} {commit}".rstrip()


def _compiled(name: str) -> str | None:
    """An extension of the user's own has no code to read, so its file stands for it."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if isinstance(file, str) and file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return f"build {contents([Path(file).read_bytes()]).content.hex()[:32]}"
    return None
