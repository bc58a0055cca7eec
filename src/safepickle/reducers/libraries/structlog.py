"""structlog."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)


@builtin(
    "structlog._output.PrintLogger",
    "structlog._output.WriteLogger",
    "structlog._output.BytesLogger",
)
def reduce_writer(logger: Any, context: Context) -> Reduction:
    """structlog pickles only those that write to standard output or error."""
    expect(logger, "_file")
    return type(logger), (logger._file,)
