"""multiprocessing, and what sends through it: concurrent.futures and torch's DataLoader."""

from __future__ import annotations

from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import pickler_for_pipes, take_over_pipes


def _our_pickler(
    host: Any,
    file: Any,
    protocol: int | None = None,
    fix_imports: bool = True,
    buffer_callback: Any = None,
) -> Any:
    return pickler_for_pipes(
        host, file, protocol, fix_imports=fix_imports, buffer_callback=buffer_callback
    )


def _patch_pickler(reduction: Any, changes: Changes) -> None:
    take_over_pipes(reduction.ForkingPickler, changes, _our_pickler)


SEAMS = {"multiprocessing.reduction": _patch_pickler}
