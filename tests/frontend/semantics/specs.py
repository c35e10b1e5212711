"""Short ways to check a spec and to run it on the reference."""

import numpy as np
import pytest

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_text
from opkiln.ir.expressions import walk
from opkiln.ir.program import blocks
from opkiln.reference import evaluate


def op_of(text):
    return check_text(text).ops[-1]


def outputs(text, types=None, **arguments):
    evaluation = evaluate(op_of(text), types or {}, arguments)
    if evaluation.fault:
        raise IndexError(evaluation.fault)
    return evaluation.outputs


def result(text, types=None, **arguments):
    """The first output, as nested lists."""
    return next(iter(outputs(text, types, **arguments).values())).array.tolist()


def codes(text):
    with pytest.raises(SpecError) as caught:
        check_text(text)
    return [each.code for each in caught.value.diagnostics]


def nodes(op, kind):
    values = [store.value for block in blocks(op.body) for store in block.stores]
    return [node for node in walk(*values) if isinstance(node, kind)]


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)
