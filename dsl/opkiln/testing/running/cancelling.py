"""Gradients that are exactly 0, as a layer norm's is for an even gradient of its output.

Beside their own size, any bounds are wide. They are judged beside the size of the output's gradient instead.
"""

from __future__ import annotations

import numpy as np

from opkiln.ir.program import Op
from opkiln.ir.types import BY_NAME
from opkiln.passes.gradients.origins import Gradient
from opkiln.reference import Evaluation
from opkiln.reference.formats import decode
from opkiln.testing.drawing.cases import Case
from opkiln.testing.running.findings import INCONCLUSIVE_ELEMENTS

# As shares of that size: what is left of a 0 in the reference's doubles, and the widest bounds that still say much.
_NOTHING, _NARROW = 2.0**-40, 2.0**-8


def only_cancels(op: Op, case: Case, evaluation: Evaluation) -> bool:
    """Whether an inconclusive case is so just because of such zeros."""
    if not isinstance(op, Gradient) or op.origin is None:
        return False
    with np.errstate(all="ignore"):
        seeds = [np.abs(decode(case.data[name], BY_NAME[case.inputs[name].dtype])) for name in op.origin.seeds.values()]
        size = min((float(np.median(each)) for each in seeds if each.size), default=0.0)
        for output in evaluation.outputs.values():
            is_zero = np.abs(decode(output.array, output.type)) <= _NOTHING * size
            wide = output.inconclusive & ~(is_zero & (output.high - output.low <= _NARROW * size))
            if wide.size and np.mean(wide) > INCONCLUSIVE_ELEMENTS:
                return False
    return True
