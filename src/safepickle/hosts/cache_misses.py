"""Logging why a cache missed, from the outline that the function's last run left in a file."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from safepickle.errors import printable
from safepickle.hashing.differences import Difference
from safepickle.hashing.outlines import Outline, compare_outlines, is_outline

logger = logging.getLogger("safepickle.fingerprints")
_MOST_LINES = 10
_REASONS = {"only in the first": "removed", "only in the second": "added"}


def report(function: str, outline: Outline, files: Sequence[Path]) -> None:
    """Log how a call differs from the first of `files` that is there, and store it in them all.

    It is stored even while nobody listens, since the log is turned on after the surprise.
    Trouble with the files is logged too, and never fails the call.
    """
    earlier = next(filter(os.path.exists, files), None)
    if earlier and logger.isEnabledFor(logging.INFO):
        try:
            _log_changes(function, json.loads(earlier.read_bytes()), outline)
        except (OSError, ValueError) as error:
            logger.info("cannot read the last run of %s: %r", printable(function), error)
    try:
        text = json.dumps(outline)
        for file in files:
            _store(text, file)
    except OSError as error:
        logger.info("cannot record this run of %s: %r", printable(function), error)


def _log_changes(function: str, earlier: Outline, outline: Outline) -> None:
    if not is_outline(earlier):
        raise ValueError("the file holds no outline")
    found = compare_outlines(earlier, outline, "call")
    lines = [str(Difference(path, _REASONS.get(why, why))) for path, why in found[:_MOST_LINES]]
    if len(found) > _MOST_LINES:
        lines.append(f"and {len(found) - _MOST_LINES:,} more")
    if lines:
        text = "\n  ".join(lines)
        logger.info("%s missed the cache. Since it last ran:\n  %s", printable(function), text)


def _store(text: str, file: Path) -> None:
    """Replace the file in one step, since other workers may be reading or writing it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_text(text, encoding="ascii")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
