from opkiln.ir.expressions import Reduce
from tests.passes.specs import Optimized, data


def test_blocks_that_read_one_tensor_merge():
    spec = Optimized("op f(x: f32[*S]) -> (s: f32[*S], c: f32[*S]) {\n s = sin(x)\n c = cos(x) }")
    assert [len(block.stores) for block in spec.blocks] == [2]
    spec.agrees(x=data(2, 3))


def test_blocks_that_share_nothing_stay_apart():
    spec = Optimized("op f(a: f32[N], b: f32[N]) -> (s: f32[N], c: f32[N]) {\n s = sin(a)\n c = cos(b) }")
    assert len(spec.blocks) == 2


def test_a_reduction_spelled_twice_runs_once():
    spec = Optimized("""
        op f(x: f32[M, N]) -> (total: f32[M], half: f32[M]) {
            for i in M { total[i] = sum(x[i, k] for k in N) }
            for r in M { half[r] = sum(x[r, j] for j in N) / 2 }
        }""")
    assert len(spec.nodes(Reduce)) == 1
    spec.agrees(x=data(2, 3))


def test_an_output_and_its_epilogue_share_one_contraction():
    spec = Optimized("""
        op f(a: f32[M, K], b: f32[K, N]) -> (h: f32[M, N], y: f32[M, N]) {
            for i in M, j in N { h[i, j] = sum(a[i, k] * b[k, j] for k in K) }
            y = max(h, 0)
        }""")
    assert (len(spec.blocks), len(spec.nodes(Reduce)), spec.temps) == (1, 1, [])
    spec.agrees(a=data(2, 3), b=data(3, 4))
