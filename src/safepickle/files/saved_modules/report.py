"""What `dump_module` and `load_module` tell of their work."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from safepickle.errors import LoadWarning, printable

_LARGEST_SHOWN = 5


class VariableSize(NamedTuple):
    """The bytes that a variable takes. What variables share counts for the first of them."""

    name: str
    size: int


@dataclasses.dataclass(frozen=True, repr=False)
class ModuleReport:
    """The outcome of saving or restoring a module."""

    action: str
    variables: list[str]
    """The names that were saved, or restored."""
    skipped: dict[str, str]
    """Why each of the others could not be."""
    largest: list[VariableSize]
    """The variables that were saved by value, the largest first."""
    left_out: list[str]
    """The names that the file was saved without, whether they were excluded or skipped."""

    def __repr__(self) -> str:
        count = len(self.variables)
        lines = [f"{self.action} {count:,} variable{'s' * (count != 1)}"]
        if sizes := [f"{name} {_size_text(size)}" for name, size in self.largest[:_LARGEST_SHOWN]]:
            lines.append(printable(f"largest: {', '.join(sizes)}"))
        if self.skipped:
            lines.append(f"skipped:\n{listing(self.skipped)}")
        if others := [name for name in self.left_out if name not in self.skipped]:
            lines.append(printable(f"not in the file: {', '.join(others)}"))
        return "\n".join(lines)


def listing(reasons: Mapping[str, str]) -> str:
    return "\n".join(printable(f"    {name}: {reason}") for name, reason in reasons.items())


def warn(message: str, category: type[Warning] = LoadWarning) -> None:
    """Warn at the user's line, every time: `warnings.warn` would show a message only once."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("safepickle."):
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, category, *place)


def _size_text(size: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
