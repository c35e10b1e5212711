import math

import numpy as np
import pytest

from tests.frontend.semantics.specs import f32, i32, result


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sum(x[k] for k in 1..N by 2)", 16),
        ("sum(x[k] for k in N - 1..0 by -2)", 7),
        ("sum(x[k] for k in 3..1)", 0),
        ("sum(x[j] * x[k] for j in N, k in j)", 211),
        ("mean(x[k] for k in N if x[k] > 3)", 20 / 3),
        ("count(x[k] == 8 for k in N)", 2),
        ("argmax(x[k] for k in 2..N)", 3),
        ("argmin(x[k] for k in 1..N if x[k] > 9)", -1),
        ("fold(acc * 10 + x[k] for k in N with acc = 0)", 18384),
        ("fold(acc / 2 + x[k] for k in N if k < 2 with acc = 0)", 8.5),
        ("i32(any(x[k] > 7 for k in N)) + i32(all(x[k] > 1 for k in N))", 1),
        ("sum(x) - max(x)", 16),
        ("sum([d * d for d in N]) + size((2, 3)) + (0.5, 0.25)[N - 4]", 36.25),
        ("ravel(unravel(17, (2, 3, 4)), (2, 3, 5))", 21),
    ],
)
def test_reductions(expression, expected):
    found = result(f"op f(x: i32[N]) -> (y: f32[]) {{ y = {expression} }}", x=i32([1, 8, 3, 8, 4]))
    assert found == pytest.approx(expected)


def test_an_empty_mean_is_nan():
    assert math.isnan(result("op f(x: f32[N]) -> (y: f32[]) { y = mean(x[k] for k in N) }", x=f32([])))


def test_argmax_over_two_indices_gives_both():
    text = """op f(x: f32[H, W]) -> (y: i32[2]) {
        let u, v = argmax(x[i, j] for i in H, j in 1..W)
        y[0] = u
        y[1] = v
    }"""
    assert result(text, x=f32([[9, 1, 2], [0, 3, 7], [0, 7, 0]])) == [1, 2]
    assert result(text, x=np.zeros((2, 1), np.float32)) == [-1, -1]


def test_argmax_over_a_group_gives_a_position():
    text = "op f(x: f32[*S]) -> (y: i32[]) { y = ravel(argmax(x[*s] for *s in S), S) }"
    assert result(text, x=f32([[[1, 2], [9, 4]], [[5, 6], [7, 8]]])) == 2


def test_a_comprehension_can_work_out_a_shape():
    text = """op f(x: f32[*S], shape: int[*]) -> (y: f32[*P]) {
        dim *P = [size(S) // -size(shape) if shape[d] == -1 else shape[d] for d in rank(shape)]
        for *p in P { y[*p] = x[*unravel(ravel(p, P), S)] }
    }"""
    assert result(text, x=f32([[1, 2, 3], [4, 5, 6]]), shape=(-1, 2)) == [[1, 2], [3, 4], [5, 6]]
