import numpy as np
import pytest

import opkiln
from opkiln.passes import optimize
from opkiln.passes.analysis.one_pass import one_pass
from opkiln.passes.analysis.shapes import Shapes
from tests.passes.specs import Optimized

HEAD = """
import softmax
import contraction
op f<T: float>(q: T[B, L, E], k: T[B, S, E], kt: T[B, E, S], v: T[B, S, D], n: i32[B]) -> (y: T[B, L, D]) {
"""
DOT = "sum(q[b, i, e] * k[b, j, e] for e in E)"
SCORES = f"temp s: f32[B, L, S]\nfor b in B, i in L, j in S {{ s[b, i, j] = {DOT} }}\n"
ROWS = "for b in B, i in L, d in D {\n"


def in_one_block(score=DOT, keys="S", weight="exp({} - top)", result="sum({w} * v[b, j, d] for j in {keys}) / total"):
    w = weight.format(score)
    lines = (f"let top = max({score} for j in {keys})", f"let total = sum({w} for j in {keys})")
    return ROWS + "\n".join(lines) + f"\ny[b, i, d] = {result.format(w=w, keys=keys)}\n}}"


REGIONS = {
    "one block": in_one_block(),
    "divided first": in_one_block(result="sum({w} / total * v[b, j, d] for j in {keys})"),
    "times a reciprocal": in_one_block(result="sum(v[b, j, d] * ((1 / total) * {w}) for j in {keys})"),
    "scaled late": in_one_block(weight="exp2(({} - top) / sqrt(E))"),
    "scaled terms": in_one_block(score="sum(q[b, i, e] * k[b, j, e] * 0.125 for e in E)"),
    "a range": in_one_block(keys="min(i + 1, S)"),
    "a range from data": in_one_block(keys="n[b]"),
    "a sliding range": in_one_block(keys="max(0, i - 3)..min(i + 1, S)"),
    "a filter": in_one_block(keys="S if j <= i"),
    "a temp of scores": SCORES + in_one_block(score="s[b, i, j]"),
    "a norm for each row": in_one_block(score=f"{DOT} * rsqrt(sum(q[b, i, e] ** 2 for e in E))"),
    "calls": "y = matmul(softmax(matmul(q, kt)), v)",
    "a temp for each step": SCORES
    + """
    temp top: f32[B, L]
    temp w: f32[B, L, S]
    temp total: f32[B, L]
    for b in B, i in L { top[b, i] = max(s[b, i, j] for j in S) }
    for b in B, i in L, j in S { w[b, i, j] = exp(s[b, i, j] - top[b, i]) }
    for b in B, i in L { total[b, i] = sum(w[b, i, j] for j in S) }
    for b in B, i in L, d in D { y[b, i, d] = sum(w[b, i, j] * v[b, j, d] for j in S) / total[b, i] }
    """,
    "a weight that is rounded": in_one_block(result="sum(f16({w}) * v[b, j, d] for j in {keys}) / total"),
}
NO_REGIONS = {
    "other keys in the maximum": in_one_block().replace("for j in S)", "for j in S if j != 1)", 1),
    "a term that is rounded": in_one_block(result="sum(f16({w} * v[b, j, d]) for j in {keys}) / total"),
    "a weight that rises": in_one_block(weight="exp(top - {})"),
    "a second use of the scores": SCORES + in_one_block(score="s[b, i, j]").replace("/ total", "/ total + s[b, 0, 0]"),
}


def arguments():
    shapes = {"q": (2, 5, 3), "k": (2, 6, 3), "kt": (2, 3, 6), "v": (2, 6, 4)}
    drawn = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return drawn | {"n": np.int32([6, 2])}


@pytest.mark.parametrize("body", REGIONS.values(), ids=REGIONS)
def test_attention_keeps_no_scores_however_it_is_spelled(body):
    optimized = Optimized(HEAD + body + "\n}")
    assert one_pass(optimized.blocks[-1], Shapes(optimized.op))
    assert all(len(temp.shape.children) < 3 for temp in optimized.temps)
    optimized.agrees(**arguments())
    assert opkiln.compile(HEAD + body + "\n}").f.plan(**arguments()).kernels[-1].schedule == "one_pass"


@pytest.mark.parametrize("body", NO_REGIONS.values(), ids=NO_REGIONS)
def test_what_only_looks_like_it_is_left(body):
    optimized = Optimized(HEAD + body + "\n}")
    assert not any(one_pass(block, Shapes(optimized.op)) for block in optimized.blocks)
    optimized.agrees(**arguments())


def test_a_map_of_its_results_joins_it():
    region = in_one_block().replace("y[b, i, d]", "seen[b, i, d]")
    optimized = Optimized(
        HEAD + f"temp seen: f32[B, L, D]\n{region}\n{ROWS}y[b, i, d] = tanh(seen[b, i, d]) + n[b] }}\n}}"
    )
    (block,) = optimized.blocks
    assert one_pass(block, Shapes(optimized.op))
    optimized.agrees(**arguments())


def test_a_loss_keeps_no_logits():
    optimized = Optimized("""
    op loss(x: f32[N, E], w: f32[V, E]) -> (y: f32[N]) {
        temp logits: f32[N, V]
        for n in N, v in V { logits[n, v] = sum(x[n, e] * w[v, e] for e in E) }
        for n in N {
            let top = max(logits[n, v] for v in V)
            y[n] = top + log(sum(exp(logits[n, v] - top) for v in V))
        }
    }""")
    assert not optimized.temps
    assert one_pass(optimized.blocks[0], Shapes(optimized.op))
    optimized.agrees(x=arguments()["q"][0], w=arguments()["k"][0])


def test_a_target_without_regions_gets_none():
    op = optimize(Optimized(HEAD + REGIONS["one block"] + "\n}").before, regions=False)
    assert len(op.body) > 1
    assert not any(one_pass(block, Shapes(op)) for block in op.body)
