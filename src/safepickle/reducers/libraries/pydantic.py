"""pydantic."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.calls import Reduction
from safepickle.reducers.classes import reduce_class
from safepickle.reducers.context import Context


def reduce_model_class(model: Any, context: Context) -> Reduction:
    """A model keeps every local of the function that defined it, and needs none once complete."""
    if vars(model).get("__pydantic_parent_namespace__") and model.__pydantic_complete__:
        return reduce_class(model, context, __pydantic_parent_namespace__=None)
    return reduce_class(model, context)
