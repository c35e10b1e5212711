import numpy as np
import pytest

from opkiln.ir.expressions import TRUE, Reduce
from opkiln.passes import sweep_index
from opkiln.passes.analysis.cost import contractions
from tests.passes.specs import AS_WRITTEN, Optimized, data


def test_softmax_sweeps_its_axis():
    (block,) = Optimized((AS_WRITTEN / "softmax.op").read_text()).blocks
    assert sweep_index(block).name == "n"


def test_a_window_has_no_sweep():
    (block,) = Optimized((AS_WRITTEN / "pooling.op").read_text()).blocks
    assert sweep_index(block) is None


def test_statistics_over_separate_axes_get_one_block():
    spec = Optimized("""
        op f(x: f32[N, C, H]) -> (y: f32[N, C, H]) {
            for n in N, c in C, h in H {
                let centre = mean(x[a, c, b] for a in N, b in H)
                let spread = mean((x[a, c, b] - centre) ** 2 for a in N, b in H)
                y[n, c, h] = (x[n, c, h] - centre) * rsqrt(spread)
            }
        }""")
    assert [len(block.indices) for block in spec.blocks] == [1, 3]
    assert len(spec.nodes(Reduce)) == 2
    spec.agrees(x=data(2, 3, 4))


def test_neighbouring_axes_become_one_row_and_one_sweep():
    spec = Optimized("""
        op f(x: f32[N, H, W, C]) -> (y: f32[N, H, W, C]) {
            for n in N, i in H, j in W, c in C {
                y[n, i, j, c] = x[n, i, j, c] - mean(x[n, u, v, c] for u in H, v in W)
            }
        }""")
    (block,), (total,) = spec.blocks, spec.nodes(Reduce)
    assert sweep_index(block).vector
    assert [index.vector for index in total.indices] == [True]
    spec.agrees(x=data(2, 3, 4, 5))


@pytest.mark.parametrize("term", ["x[u, v] * u", "x[u, v] * x[v, u]"])
def test_indices_that_are_used_alone_stay_apart(term):
    spec = Optimized(f"op f(x: f32[N, N]) -> (y: f32[]) {{ y = sum({term} for u in N, v in N) }}")
    assert len(spec.nodes(Reduce)[0].indices) == 2
    spec.agrees(x=data(3, 3))


@pytest.mark.parametrize("keys", ["N", "0..i + 1"])
def test_attention_without_regions_computes_each_score_once(keys):
    spec = Optimized(
        f"""
        op f(q: f32[N, E], k: f32[N, E], v: f32[N, D]) -> (y: f32[N, D]) {{
            for i in N, d in D {{
                let top = max(sum(q[i, e] * k[j, e] for e in E) for j in {keys})
                let total = sum(exp(sum(q[i, e] * k[j, e] for e in E) - top) for j in {keys})
                y[i, d] = sum(exp(sum(q[i, e] * k[j, e] for e in E) - top) * v[j, d] for j in {keys}) / total
            }}
        }}""",
        regions=False,
    )
    assert len(spec.blocks) == 3
    assert len([node for node in spec.nodes(Reduce) if node.indices[0].name == "e"]) == 1
    spec.agrees(q=data(4, 3), k=data(4, 3)[::-1], v=data(4, 2))


def test_a_row_statistic_leaves_a_contraction():
    spec = Optimized("""
        op f(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
            for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) - sum(a[i, k] for k in K) }
        }""")
    assert [len(contractions(block.stores[0].value)) for block in spec.blocks] == [0, 1]
    spec.agrees(a=data(2, 3), b=data(3, 4))


def test_a_reduction_in_a_host_branch_runs_only_there():
    spec = Optimized("""
        op f(x: f32[N, C, H], training: bool) -> (y: f32[N, C, H]) {
            for n in N, c in C, h in H {
                y[n, c, h] = x[n, c, h] - (mean(x[a, c, b] for a in N, b in H) if training else 0)
            }
        }""")
    assert spec.blocks[0].when is not TRUE
    spec.agrees(x=data(2, 3, 4), training=True)
    spec.agrees(x=data(2, 3, 4), training=False)


def test_a_hoisted_reduction_raises_only_where_it_was_needed():
    spec = Optimized("""
        op f(x: f32[V], ids: i32[C, K], mask: bool[N, C, H]) -> (y: f32[N, C, H]) {
            for n in N, c in C, h in H { y[n, c, h] = sum(x[ids[c, k]] for k in K) if mask[n, c, h] else 0 }
        }""")
    ids, mask = np.array([[0, 1], [2, 9]], np.int32), np.zeros((2, 2, 3), bool)
    mask[0, 0, 1] = True
    assert spec.agrees(x=data(3), ids=ids, mask=mask)[0][0, 0, 1] != 0
    mask[1, 1, 2] = True
    assert "outside" in spec.agrees(x=data(3), ids=ids, mask=mask)


def test_counts_and_tests_survive_the_trip_through_a_temp():
    spec = Optimized("""
        op f(x: f32[N, C, H]) -> (y: i32[N, C, H]) {
            for n in N, c in C, h in H {
                y[n, c, h] = argmax(x[0, c, k] ?? 0 for k in H) if any(x[k, c, 0] ?? 0 > 0 for k in N) else h
            }
        }""")
    assert len(spec.blocks) > 1
    spec.agrees(x=data(2, 5, 3))
