"""Pygments' lexers, whose class is prepared by its first call, and its token types."""

from __future__ import annotations

import sys
from typing import Any

from safepickle.rebuild import instances
from safepickle.rebuild import libraries as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, expect

builtin = Family(Holds.VALUE)


@builtin("pygments.lexer.RegexLexer")
def reduce_lexer(lexer: Any, context: Context) -> Reduction:
    """pickle never calls the class, so its copy has no rules in a process that made no lexer."""
    cls = type(lexer)
    if not context.by_name(cls):  # the class takes its rules along
        return LEFT_TO_PICKLE
    expect(lexer, "_all_tokens", "_tmpname")
    return two_phase(rebuild.pygments_lexer, (cls,), instances.fill, attributes_of(lexer))


@builtin("pygments.token._TokenType", subclasses=False)
def reduce_token_type(kind: Any, context: Context) -> Reduction:
    """Token types are compared with `is`."""
    if kind is sys.modules["pygments.token"].Token:
        return sys.modules["pygments.token"].string_to_tokentype, ("",)
    return LEFT_TO_PICKLE if kind.parent is None else (getattr, (kind.parent, kind[-1]))
