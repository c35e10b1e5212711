import pytest

from opkiln.ir.expressions import Reduce
from tests.passes.specs import Optimized, data

PAIRS = """
op pairs(x: f32[N]) -> (y: f32[Half]) {
    dim Half = (N + 1) // 2
    for i in Half { y[i] = sum(x[2 * i + u] ?? 0 for u in 2) }
}
op f(x: f32[N], size: int in 0..) -> (y: f32[size]) { y = tanh(pairs(x)) }
"""
TOTALS = """
fn kept(keepdims) = [1 for d in int(keepdims)]
op total(x: f32[*R, N], keepdims: bool = false) -> (y: f32[*R, *K]) {
    dim *K = kept(keepdims)
    for *r in R, *o in K { y[*r, *o] = sum(x[*r, k] for k in N) }
}
"""


@pytest.mark.parametrize(("length", "size"), [(7, 4), (2, 5)])
def test_equal_shapes_fuse_and_others_broadcast(length, size):
    spec = Optimized(PAIRS)
    assert [block.stores[0].tensor.role for block in spec.blocks] == ["output", "temp", "output"]
    spec.agrees(x=data(length), size=size)


@pytest.mark.parametrize(
    "rest", ["(y: f32[*R]) { y = tanh(total(x)) }", "(y: f32[*R, N]) { y = x / total(x * x, keepdims = true) }"]
)
def test_kept_axes_are_no_obstacle(rest):
    spec = Optimized(f"{TOTALS}op f(x: f32[*R, N]) -> {rest}")
    assert (len(spec.blocks), len(spec.nodes(Reduce)), spec.temps) == (1, 1, [])
    spec.agrees(x=data(2, 3, 4))
