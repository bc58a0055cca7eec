"""structlog."""

from __future__ import annotations

from typing import Any

from safepickle.rebuild.instances import derived, fill_raw
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, with_changes

builtin = Family(Holds.VIEW)


@builtin(
    "structlog._output.PrintLogger",
    "structlog._output.WriteLogger",
    "structlog._output.BytesLogger",
)
def reduce_writer(logger: Any, context: Context) -> Reduction:
    """structlog pickles only those that write to standard output or error."""
    expect(logger, "_file")
    cls = type(logger)
    base = next(c for c in cls.__mro__ if c.__module__ == "structlog._output")
    state = with_changes(logger, without=("_file", "_write", "_flush", "_lock"))
    return two_phase(derived, (cls, base, (logger._file,)), fill_raw, state)
