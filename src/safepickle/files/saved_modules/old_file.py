"""What the file that `dump_module` is about to replace holds. None of it is run."""

from __future__ import annotations

import contextlib
import json
import os
import pickletools
import zipfile
from collections.abc import Collection
from typing import IO

from safepickle.errors import LoadError, add_note
from safepickle.files import detection, replacing, streams
from safepickle.files.archive import layout
from safepickle.files.saved_modules import dill_sessions

FIELD = "module"  # of the manifest


def names_held(
    file: streams.File, names: Collection[str], storage_options: streams.StorageOptions
) -> list[str]:
    """Those of `names` that a saved module at this path or URL has."""
    if not names or not streams.is_path(file, "write"):
        return []
    if replacing.is_written_in_place(os.fsdecode(file)):  # type: ignore[arg-type]
        return []
    try:
        with streams.opened(file, "rb", storage_options) as old:
            is_archive = layout.starts_like_zip(detection.head_of(old)[0])
            held = _in_archive(old) if is_archive else _in_dills(old)
    except FileNotFoundError:
        return []
    except Exception as error:
        add_note(
            error,
            "the old file was read to see whether it has variables that cannot be saved now. "
            f"To replace it unread, pass exclude={list(names)!r}",
        )
        raise
    return [name for name in names if name in held]


def _in_archive(file: IO[bytes]) -> set[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            description = json.loads(archive.read(layout.MANIFEST))[FIELD]
        return {*description["variables"], *description.get("module_data", ())}
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):  # no saved module loads from it
        return set()


def _in_dills(file: IO[bytes]) -> set[str]:
    """Every string of dill's file, since only a load could tell which are variables' names."""
    texts: set[str] = set()
    with contextlib.suppress(LoadError, ValueError):  # it is no saved module, or it ends early
        dill_sessions.saved_name(file)
        texts.update(text for _, text, _ in pickletools.genops(file) if type(text) is str)
    return texts
