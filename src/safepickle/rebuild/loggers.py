"""Logging handlers."""

from __future__ import annotations

import logging
from typing import Any

from safepickle.rebuild.instances import blank

__all__ = ["handler"]


def handler(cls: type) -> Any:
    """A handler that logging knows of: its lock survives a fork, and it is flushed at exit."""
    new = blank(cls)
    logging.Handler.__init__(new)
    return new
