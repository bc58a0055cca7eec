"""structlog."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.reducers.calls import Reduction
from safepickle.reducers.instances import expect

if TYPE_CHECKING:
    from safepickle.reducers.session import Session


def reduce_writer(logger: Any, session: Session) -> Reduction:
    """structlog pickles only those that write to standard output or error."""
    expect(logger, "_file")
    return type(logger), (logger._file,)
