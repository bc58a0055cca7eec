"""pytz's time zones, whose hook gives only a name."""

from __future__ import annotations

import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.DATA)


@builtin("pytz.tzinfo.StaticTzInfo", "pytz.tzinfo.DstTzInfo")
def reduce_zone(zone: Any, context: Context) -> Reduction:
    """A zone that was built from a file may have a name that no load can look up."""
    pytz = sys.modules["pytz"]
    try:
        pytz.timezone(zone.zone)
    except pytz.UnknownTimeZoneError:
        raise UnpicklableError(
            f"pytz has no zone named {zone.zone!r} to load; use pytz.timezone, or convert to UTC"
        ) from None
    reduction: Reduction = zone.__reduce__()
    return reduction
