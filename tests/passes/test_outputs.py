import numpy as np
import pytest

from tests.passes.specs import Optimized, data

CONCAT = """
op concat<T: any>(a: T[*A, M @ axis, *B], b: T[*A, N, *B], axis: int) -> (y: T[*A, M + N, *B]) {
    for *p in A, m in M, *q in B { y[*p, m, *q] = a[*p, m, *q] }
    for *p in A, n in N, *q in B { y[*p, M + n, *q] = b[*p, n, *q] }
}
"""


def test_a_forwarded_output_keeps_its_rounding():
    spec = Optimized("op f(x: f32[N]) -> (h: f16[N], y: f32[N]) {\n h = x\n y = h * 2 }")
    assert len(spec.blocks) == 1
    assert spec.agrees(x=np.array([2049], np.float32))[1].tolist() == [4096]


def test_indices_take_the_order_of_the_output():
    spec = Optimized("op f(x: f32[M, N]) -> (y: f32[N, M]) { for i in M, j in N { y[j, i] = x[i, j] } }")
    assert [[index.name for index in block.indices] for block in spec.blocks] == [["j", "i"]]
    spec.agrees(x=data(2, 3))


def test_outputs_in_different_orders_get_their_own_blocks():
    spec = Optimized("""
        op f(x: f32[M, N, K]) -> (y: f32[M, N], z: f32[N, M]) {
            for i in M, j in N {
                let total = sum(x[i, j, k] for k in K)
                y[i, j] = total
                z[j, i] = total * 2
            }
        }""")
    spec.agrees(x=data(2, 3, 4))


def test_a_kept_axis_needs_no_copy():
    spec = Optimized("op f(x: f32[M, N]) -> (y: f32[M, 1]) { for i in M { y[i, 0] = sum(x[i, k] for k in N) } }")
    assert (len(spec.blocks), spec.temps) == (1, [])
    spec.agrees(x=data(2, 3))


@pytest.mark.parametrize(("axis", "a", "b"), [(0, (2, 3), (1, 3)), (1, (2, 0), (2, 4)), (-1, (2, 3), (2, 0))])
def test_pieces_become_one_select(axis, a, b):
    spec = Optimized(CONCAT)
    assert (len(spec.blocks), spec.temps) == (1, [])
    (y,) = spec.agrees(a=data(*a), b=data(*b), axis=axis)
    assert np.array_equal(y, np.concatenate([data(*a), data(*b)], axis))


def test_the_pieces_of_a_called_op_fuse_with_their_reader():
    spec = Optimized(f"{CONCAT}op f(a: f32[M], b: f32[N]) -> (y: f32[M + N]) {{ y = exp(concat(a, b, axis = 0)) }}")
    assert (len(spec.blocks), spec.temps) == (1, [])
    spec.agrees(a=data(2), b=data(3))


@pytest.mark.parametrize("flag", [0, 1])
@pytest.mark.parametrize(
    "body",
    [
        "y = x\n y = y * 2\n y = y + x",
        "y = x\n if flag == 1 { y = y * 2 }",
        "y = x\n if flag == 1 { y = y * 2 } else { y = y + 1 }",
        "y = x\n for n in N { y[n, 1] = 7 }",
        "y = x\n if flag == 1 { for n in N { y[n, 1] = 7 } }",
        "for n in N {\n y[n, 0] = x[n, 1]\n y[n, 1] = x[n, 0] }",
        "y = x\n for n in N, c in 2 { y[n, c] = y[N - 1 - n, 1 - c] }",
    ],
)
def test_rewriting_an_output_is_one_block(body, flag):
    spec = Optimized(f"op f(x: f32[N, 2], flag: int) -> (y: f32[N, 2]) {{\n{body}\n}}")
    assert (len(spec.blocks), spec.temps) == (1, [])
    spec.agrees(x=data(3, 2), flag=flag)


@pytest.mark.parametrize(
    "body",
    [
        "y = x\n for n in N { y[n, 0] = y[N - 1 - n, 0] + y[n, 1] }",
        "for n in N { y[n, 0] = sum(x[k, 0] * n for k in N) }\n for n in N { y[n, 1] = x[n, 1] }",
    ],
)
def test_other_pieces_go_through_a_temp(body):
    spec = Optimized(f"op f(x: f32[N, 2]) -> (y: f32[N, 2]) {{\n{body}\n}}")
    assert spec.temps
    spec.agrees(x=data(3, 2))
