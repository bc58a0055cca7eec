"""What tells two installations of one version apart: their files, and the packages they require."""

from __future__ import annotations

import base64
import csv
import hashlib
import os
import re
import sys
from importlib.metadata import PathDistribution
from pathlib import Path

_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)
_FOR_AN_EXTRA = re.compile(r"\bextra *==")


def digest_of_build(record: Path) -> str:
    """A digest of the release that a metadata folder describes, and of all that it requires."""
    files = {_project(record.stem): _files(record, as_edited=True)}
    installed = _installed([str(record.parent), *sys.path])
    waiting = _requirements(record)
    while waiting:
        name = waiting.pop()
        if name in installed and name not in files:
            files[name] = [installed[name].stem.lower(), *_files(installed[name], as_edited=False)]
            waiting += _requirements(installed[name])
    return hashlib.blake2b(ascii(sorted(files.items())).encode(), digest_size=8).hexdigest()


def _installed(folders: list[str]) -> dict[str, Path]:
    """The metadata folder of each project. The first on the path is the one that is imported."""
    records = (
        record
        for folder in reversed(folders)
        for record in sorted(Path(folder).glob("*-info"))
        if record.suffix in (".dist-info", ".egg-info")
    )
    return {_project(record.stem): record for record in records}


def _project(stem: str) -> str:
    return re.sub(r"[_.]+", "_", stem.partition("-")[0]).lower()


def _requirements(record: Path) -> list[str]:
    headers = (PathDistribution(record).read_text("METADATA") or "").partition("\n\n")[0]
    return [
        _project(name.replace("-", "_"))
        for name, condition in _REQUIREMENT.findall(headers)
        if not _FOR_AN_EXTRA.search(condition)
    ]


def _files(record: Path, as_edited: bool) -> list[str]:
    """Each file with the hash that the installer noted, or with that of its edited source."""
    rows = csv.reader((PathDistribution(record).read_text("RECORD") or "").splitlines())
    # Scripts, bytecode and the installer's own notes vary with the folder and the installer.
    files = [
        row
        for row in rows
        if len(row) == 3 and row[1] and not row[0].endswith((".pyc", ".pth"))
        if not row[0].startswith(("..", "/", "bin/", f"{record.name}/"))
    ]
    if as_edited and files:
        folder, installed_at = str(record.parent), (record / "RECORD").stat().st_mtime
        for row in files:
            if row[0].endswith(".py"):
                row[1] = _edited(os.path.join(folder, row[0]), row[2], installed_at) or row[1]
    return sorted(f"{name} {digest}" for name, digest, _ in files)


def _edited(path: str, size: str, installed_at: float) -> str | None:
    """The hash of a file that may have been written since it was installed, as RECORD spells it."""
    try:
        status = os.stat(path)
        if str(status.st_size) == size and status.st_mtime <= installed_at:
            return None
        digest = hashlib.sha256(Path(path).read_bytes()).digest()
    except (FileNotFoundError, NotADirectoryError):
        return "removed"
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
