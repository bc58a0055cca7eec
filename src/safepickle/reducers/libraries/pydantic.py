"""pydantic."""

from __future__ import annotations

import operator
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.definitions.classes import reduce_class

builtin = Family(Holds.VALUE)


@builtin("pydantic._internal._model_construction.ModelMetaclass")
def reduce_model_class(model: Any, context: Context) -> Reduction:
    """A model keeps every local of the function that defined it, and needs none once complete."""
    generic = vars(model).get("__pydantic_generic_metadata__", {})
    if generic.get("origin") and context.by_name(generic["origin"]) and not context.by_name(model):
        return operator.getitem, (generic["origin"], generic["args"])  # pydantic keeps one of each
    if vars(model).get("__pydantic_parent_namespace__") and model.__pydantic_complete__:
        return reduce_class(model, context, _no_statement, __pydantic_parent_namespace__=None)
    return reduce_class(model, context, _no_statement)


def _no_statement(model: Any, body: dict[str, Any], context: Context) -> None:
    """All that pydantic works out from the fields is in the class, and travels with it."""
