"""What later stages rely on in every checked op."""

from importlib import resources

import pytest

from opkiln.frontend.semantics import check_file
from opkiln.ir.expressions import Apply, Convert, Load, Reduce, Symbol, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Declare, Define, Repeat, Require, ValueParameter, blocks
from opkiln.ir.types import INT, TRUTH

LIBRARY = sorted(path for path in resources.files("opkiln.specs").iterdir() if path.name.endswith(".op"))
KINDS = {"number": {"integer", "float"}, "float": {"float"}, "integer": {"integer"}, "truth": {"bool"}}


def assert_well_typed(*roots):
    for node in walk(*roots):
        if isinstance(node, Apply) and node.operation in ELEMENTWISE:
            assert len({(operand.type, operand.vector) for operand in node.operands}) == 1
            type_, accepts = node.operands[0].type, ELEMENTWISE[node.operation].accepts
            assert type_ == type_.wide
            assert accepts == "any" or {scalar.kind for scalar in type_.scalars} <= KINDS[accepts]
        elif isinstance(node, Apply) and node.operation == "select":
            assert [operand.type for operand in node.operands] == [TRUTH, node.type, node.type]
        elif isinstance(node, Load):
            assert node.subscript.type == INT
        elif isinstance(node, Convert):
            assert node.value.type == node.value.type.wide
            assert bool(node.quantization) == node.type.ever("quantized")
        elif isinstance(node, Reduce):
            assert node.condition.type == TRUTH


def symbols(*roots):
    return {node for node in walk(*roots) if isinstance(node, Symbol)}


def counters(body):
    return {c for each in body if isinstance(each, Repeat) for c in (each.counter, *counters(each.body))}


def assert_sound(op):
    known = {each.symbol for each in op.parameters if isinstance(each, ValueParameter)}
    for step in op.steps:
        used = (
            step.condition
            if isinstance(step, Require)
            else step.tensor.shape
            if isinstance(step, Declare)
            else step.value
        )
        assert used.on_host
        assert symbols(used) <= known
        assert_well_typed(used)
        if isinstance(step, Define):
            assert step.symbol.name not in {symbol.name for symbol in known}
            known.add(step.symbol)
    assert [step.tensor for step in op.steps if isinstance(step, Declare)] == list(op.outputs)
    for block in blocks(op.body):
        for store in block.stores:
            assert store.value.type == store.tensor.type
            assert store.value.free <= store.subscript.free == set(block.indices)
            assert symbols(store.value, store.subscript, block.when) <= known | counters(op.body)
            assert_well_typed(store.value)


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.name)
def test_the_librarys_ir_is_well_formed(path):
    for op in check_file(path).ops:
        assert_sound(op)
