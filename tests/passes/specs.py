"""Optimizes a spec, and holds the result to the passes' guarantees and to the spec's meaning."""

from functools import cached_property
from pathlib import Path

import numpy as np

from opkiln.frontend.semantics import check_text
from opkiln.ir.build import join, rank, sub
from opkiln.ir.expressions import Const, walk
from opkiln.ir.polynomials import collected
from opkiln.ir.program import blocks
from opkiln.passes import optimize
from opkiln.passes.analysis.access import has_repeat, loaded, roots, writers
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.cost import is_heavy, reductions
from opkiln.passes.analysis.one_pass import one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.sweeps import misplaced_nested, misplaced_outermost
from opkiln.passes.hazards import hazards
from opkiln.reference import evaluate

AS_WRITTEN = Path(__file__).parents[1] / "ops" / "as_written"
USER = Path(__file__).parents[2] / "examples" / "user.op"


def data(*shape, dtype=np.float32):
    random = np.random.default_rng([7, *shape])
    if np.issubdtype(dtype, np.integer):
        return random.integers(max(np.iinfo(dtype).min, -100), 100, shape).astype(dtype)
    return np.asarray(random.standard_normal(shape), dtype)


def assert_guarantees(op):
    for block in blocks(op.body):
        assert not hazards(block)
        assert one_pass(block, Shapes(op)) or not (misplaced_outermost(block) or misplaced_nested(block))
        assert all(index.extent.on_host for index in block.indices)
        assert all(root.free <= set(block.indices) for root in roots(block))
        assert all(tensor.role != "temp" or tensor in writers(op.body) for tensor in loaded(block))
    if has_repeat(op):
        return
    for output in op.outputs:
        writing = writers(op.body)[output]
        assert not any(output in loaded(block) for block in op.body)
        is_apart = all(store.tensor.role == "output" for block in writing for store in block.stores)
        gaps = (collected(sub(rank(each.shape), rank(output.shape))) for each in op.outputs)
        assert is_apart or any(isinstance(gap, Const) and gap.value for gap in gaps)
        is_whole = all(
            store.subscript is join(*block.indices) and Shapes(op).whole(block, store)
            for block in writing
            for store in block.stores
        )
        if not (is_whole and exclusive(*(block.when for block in writing))):
            assert not any(is_heavy(node) for block in writing for node in reductions(*roots(block)))


class Optimized:
    """The last op of a spec, or the one with a given name."""

    def __init__(self, text, name=None, regions=True):
        ops = check_text(text, folder=AS_WRITTEN).ops
        self.before = next(op for op in reversed(ops) if name in (None, op.name))
        self.op = optimize(self.before, regions)
        assert_guarantees(self.op)

    @cached_property
    def blocks(self):
        return blocks(self.op.body)

    @property
    def temps(self):
        return [tensor for tensor in writers(self.op.body) if tensor.role == "temp"]

    def nodes(self, kind):
        return [node for block in self.blocks for node in walk(*roots(block)) if isinstance(node, kind)]

    def agrees(self, types=None, **arguments):
        """Asserts that a call gives what it gave before, and returns the outputs, or the message of its IndexError."""
        types = types or {variable.name: "f32" for variable in self.op.type_variables}
        expected = evaluate(self.before, types, arguments)
        actual = evaluate(self.op, types, arguments, precision=None)
        assert bool(actual.fault) == bool(expected.fault)
        if actual.fault:
            return actual.fault
        for name, output in expected.outputs.items():
            mismatch = output.compare(actual.outputs[name].array)
            assert mismatch is None, str(mismatch)
        return [output.array for output in actual.outputs.values()]
