"""A zip or tar that holds one file, as `to_pickle("frame.pkl.zip")` writes it."""

from __future__ import annotations

import contextlib
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

from safepickle.errors import LoadError, printable, reraise_if_signalled
from safepickle.files import compression, streams
from safepickle.files.archive import layout


def starts_like_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


@contextlib.contextmanager
def unpacked(file: IO[bytes], is_tar: bool) -> Iterator[tuple[IO[bytes], bool]]:
    """A copy of the only member and True. For any other zip, the zip itself and False."""
    with contextlib.ExitStack() as stack:
        if not streams.can_seek(file):
            spool = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, spool)
            spool.seek(0)
            file = spool
        start = file.tell()
        member = stack.enter_context(tempfile.TemporaryFile())
        try:
            is_copied = (_copy_from_tar if is_tar else _copy_from_zip)(file, member)
        except Exception as error:
            reraise_if_signalled(error)
            if isinstance(error, (tarfile.TarError, zipfile.BadZipFile, ValueError)) or (
                compression.is_codec_error(error)
            ):
                raise layout.damaged(str(error) or "it is truncated") from error
            raise
        file.seek(*((0, 2) if is_copied else (start, 0)))
        member.seek(0)
        yield (member if is_copied else file), is_copied


def _copy_from_zip(file: IO[bytes], target: IO[bytes]) -> bool:
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        reraise_if_signalled(error)
        return False  # the archive's reader words the error
    with archive:
        entries = [entry for entry in archive.infolist() if _is_content(entry.filename)]
        if len(entries) != 1 or entries[0].filename.endswith((".npy", layout.MANIFEST)):
            return False
        if entries[0].header_offset < 0:
            raise layout.damaged("a member lies outside it")
        try:
            member = archive.open(entries[0].filename)
        except RuntimeError as error:  # a password, or a method such as Windows' Deflate64
            reraise_if_signalled(error)
            raise LoadError(f"unzip this file first: {printable(str(error))}") from None
        with member:
            shutil.copyfileobj(member, target)
    return True


def _copy_from_tar(file: IO[bytes], target: IO[bytes]) -> bool:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        entries = [entry for entry in archive if entry.isfile() and _is_content(entry.name)]
        member = archive.extractfile(entries[0]) if len(entries) == 1 else None
        if member is None:
            names = printable(", ".join(entry.name for entry in entries[:5]))
            raise LoadError(
                f"this tar holds {len(entries):,} files ({names}): load one of them with "
                "safepickle.load(tarfile.open(path).extractfile(name))"
            )
        shutil.copyfileobj(member, target)
    return True


def _is_content(name: str) -> bool:
    """Whether a member is neither a folder nor what macOS adds beside a file."""
    last = posixpath.basename(name)
    return last not in ("", ".DS_Store") and not last.startswith("._")
