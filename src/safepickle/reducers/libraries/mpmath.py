"""mpmath's matrices and constants, which belong to a context that pickle cannot copy."""

from __future__ import annotations

import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import instances, names
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, expect

# Taken whole under `patch()` too. Part by part, a copy of the context would go along, and not load.
builtin = Family(Holds.RESOURCE)


@builtin("mpmath.matrices.matrices._matrix")
def reduce_matrix(matrix: Any, context: Context) -> Reduction:
    """Each context makes a class of its own for its matrices."""
    expect(matrix, "ctx")
    cls: Any = type(matrix)
    if cls is matrix.ctx.matrix:
        cls = Call(getattr, _loaders_own(matrix.ctx), "matrix")
    return two_phase(instances.blank, (cls,), instances.fill, attributes_of(matrix))


@builtin("mpmath.ctx_mp_python._constant", over_hooks=True)
def reduce_constant(constant: Any, context: Context) -> Reduction:
    """The hooks that a constant such as `pi` inherits set its value, which cannot be set."""
    expect(constant, "context")
    for name, value in vars(constant.context).items():
        if value is constant:
            return getattr, (_loaders_own(constant.context), name)
    raise UnpicklableError("it is none of mpmath's own constants; send its value, +constant")


@builtin("mpmath.ctx_mp.MPContext")
def reduce_context(numbers: Any, context: Context) -> Reduction:
    """A copy would not load. Code that refers to `mpmath.mp` gets the loader's own."""
    raise UnpicklableError("a context of mpmath's cannot be copied; send its precision, .prec")


def _loaders_own(numbers: Any) -> Call:
    for name in "mp", "fp", "iv":
        if getattr(sys.modules["mpmath"], name) is numbers:
            return Call(names.placed, "mpmath", name, type(numbers).__qualname__)
    raise UnpicklableError("it belongs to a private context of mpmath's; convert it with mpmath.mp")
