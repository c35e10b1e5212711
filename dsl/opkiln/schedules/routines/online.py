"""Finds a softmax's total among a row's passes. A GPU can take it along with the maximum, for one read fewer."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Reduce
from opkiln.ir.products import is_product
from opkiln.schedules.lowering.nodes import Field
from opkiln.schedules.routines.placement import Pass


@dataclass(frozen=True)
class Online:
    """The `total`, alone in the pass of this `number`, is `sum(exp(rate * (score - top)))`."""

    top: Reduce
    total: Reduce
    rate: Expr
    number: int


def online_total(passes: list[Pass]) -> Online | None:
    tops = [node for each in passes[:1] if each.need is TRUE for node in each.reductions if node.kind == "max"]
    for number, each in enumerate(passes):
        total, *others = each.reductions
        is_exponential = isinstance(total.term, Apply) and total.term.operation == "exp"
        if others or each.need is not TRUE or total.kind != "sum" or total.condition is not TRUE or not is_exponential:
            continue
        gap, rate = total.term.children[0], Const(total.type, 1.0)
        for own, factor in (gap.children, gap.children[::-1]) if is_product(gap) else ():
            if isinstance(factor, Field | Const):
                gap, rate = own, factor  # type: ignore[assignment]
        for top in tops if isinstance(gap, Apply) and gap.operation == "sub" else ():
            if gap.children == (top.term, top) and top.condition is TRUE and top.indices == total.indices:
                return Online(top, total, rate, number)
    return None
