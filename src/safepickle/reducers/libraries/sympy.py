"""sympy's polynomials, whose own hooks lose their domain, or raise."""

from __future__ import annotations

import functools
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)


@builtin("sympy.polys.polytools.Poly", "sympy.polys.polytools.PurePoly", subclasses=False)
def reduce_polynomial(polynomial: Any, context: Context) -> Reduction:
    """Made from its expression alone, it would guess its domain, and so forget a modulus."""
    cls: Any = type(polynomial)
    return functools.partial(cls, domain=polynomial.domain), polynomial.args


@builtin("sympy.polys.domains.realfield.RealField", "sympy.polys.domains.complexfield.ComplexField")
def reduce_floats(domain: Any, context: Context) -> Reduction:
    """A field of floats is made again, since it holds a context of mpmath's that does not load."""
    return type(domain), (domain.precision,)


@builtin("sympy.polys.rings.PolyRing", subclasses=False)
def reduce_ring(ring: Any, context: Context) -> Reduction:
    """A ring's constructor makes all that it holds, and its `__getstate__` raises."""
    return type(ring), ring.__getnewargs__()
