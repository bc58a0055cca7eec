"""Hugging Face tokenizers."""

from __future__ import annotations

from typing import Any

from safepickle.rebuild.libraries import fill_then_set
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction, two_phase
from safepickle.reducers.context import Context

builtin = Family(Holds.VALUE)


@builtin("tokenizers.Tokenizer")
def reduce_tokenizer(tokenizer: Any, context: Context) -> Reduction:
    """A tokenizer goes as its JSON form, with the one switch and the attributes that this omits."""
    omitted = dict(getattr(tokenizer, "__dict__", {}))
    if tokenizer.encode_special_tokens:
        omitted["encode_special_tokens"] = True
    if not omitted:
        return LEFT_TO_PICKLE
    make, arguments, state = tokenizer.__reduce_ex__(max(context.protocol, 2))[:3]
    return two_phase(make, arguments, fill_then_set, (state, omitted))
