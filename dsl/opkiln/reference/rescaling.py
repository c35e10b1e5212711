"""Sums of `exp(x - top)`, which a kernel may take in the same pass as the maximum `top`.

Such a kernel subtracts the greatest value so far, and multiplies its sum by `exp(old - new)` when that grows.
"""

from __future__ import annotations

import numpy as np

from opkiln.ir.expressions import Apply, Expr, Named, Reduce
from opkiln.reference.formats import Format
from opkiln.reference.precision import Precision
from opkiln.reference.values import Array, Floats

# The exponent's pieces have one sign, so their roundings add up to a share of the whole: this many units in its
# last place pay for a subtraction and three scalings.
_EXPONENT_ULP = 2.0


def may_be_rescaled(node: Reduce) -> bool:
    match _bare(node.term):
        case Apply(operation="exp", operands=(exponent,)):
            return _is_less_a_maximum(exponent, node)
    return False


def _is_less_a_maximum(exponent: Expr, total: Reduce) -> bool:
    """Whether it is `x - top`, perhaps scaled, where `top` is a maximum over the same range as the sum."""
    match _bare(exponent):
        case Apply(operation="sub", operands=(_, subtracted)):
            top = _bare(subtracted)
            return isinstance(top, Reduce) and top.kind == "max" and _extents(top) == _extents(total)
        case Apply(operation="mul", operands=(factor, rest)) if factor.free.isdisjoint(total.indices):
            return _is_less_a_maximum(rest, total)
        case Apply(operation="mul" | "div", operands=(rest, factor)) if factor.free.isdisjoint(total.indices):
            return _is_less_a_maximum(rest, total)
    return False


def _bare(node: Expr) -> Expr:
    return _bare(node.value) if isinstance(node, Named) else node


def _extents(node: Reduce) -> list[Expr]:
    return [index.extent for index in node.indices]


def in_pieces(terms: Floats, form: Format) -> Floats:
    """Exponentials whose exponents are split into several differences, each rounded on its own."""

    def shift(end: Array) -> Array:
        return np.nan_to_num(np.abs(np.log(end)), posinf=0.0) * _EXPONENT_ULP * form.epsilon

    return terms._replace(low=terms.low * np.exp(-shift(terms.low)), high=terms.high * np.exp(shift(terms.high)))


def step_error(precision: Precision, form: Format) -> float:
    """The relative error of one rescaling. What `exp` adds for a large exponent, the term's own bound has."""
    limits = (precision.ulp[operation] for operation in ("exp", "mul"))
    return sum(float(limit(np.float64(0)) if callable(limit) else limit) for limit in limits) * form.epsilon
