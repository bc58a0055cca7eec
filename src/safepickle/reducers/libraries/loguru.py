"""loguru."""

from __future__ import annotations

from typing import Any

import loguru

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name.places import Place, by_place
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)


@builtin("loguru._logger.Core")
def reduce_core(core: Any, context: Context) -> Reduction:
    """Every bound logger shares one core. As with logging, the loader's configuration wins."""
    if core is loguru.logger._core:
        return by_place(core, Place("loguru", "logger._core"))
    return LEFT_TO_PICKLE
