"""pydantic."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.reducers.calls import Reduction
from safepickle.reducers.classes import reduce_class

if TYPE_CHECKING:
    from safepickle.reducers.session import Session


def reduce_model_class(model: Any, session: Session) -> Reduction:
    """A model keeps every local of the function that defined it, and needs none once complete."""
    if vars(model).get("__pydantic_parent_namespace__") and model.__pydantic_complete__:
        return reduce_class(model, session, __pydantic_parent_namespace__=None)
    return reduce_class(model, session)
