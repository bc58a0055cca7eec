"""fsspec's local files."""

from __future__ import annotations

from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state

builtin = Family(Holds.VIEW)


@builtin("fsspec.implementations.local.LocalFileOpener")
def reduce_local_file(file: Any, context: Context) -> Reduction:
    """fsspec reopens a reader by its path, but loses the handle of a writer or a closed file."""
    expect(file, "f", "autocommit")
    if not file.closed and not file.f.writable():
        return LEFT_TO_PICKLE
    if not file.closed and not file.autocommit:
        raise UnpicklableError("its transaction is open; commit it, and send its path")
    return from_state(file, vars(file))
