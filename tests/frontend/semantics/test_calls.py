import numpy as np
import pytest

from opkiln.ir.expressions import Load
from opkiln.ir.program import Define, blocks
from opkiln.reference import Operand
from opkiln_runtime.errors import ArgumentError
from tests.frontend.semantics.specs import f32, nodes, op_of, outputs, result

CALLEES = """
op plus<T: number>(a: T[*A], b: T[*B]) -> (y: T[*broadcast(A, B)]) { y = a + b }

op centre<T: float>(x: T[*A, N @ axis, *B], axis: int = -1, gain: T[N]?) -> (y: T[*A, N, *B]) {
    require N > 0, "an axis is empty"
    for *a in A, n in N, *b in B {
        y[*a, n, *b] = (x[*a, n, *b] - mean(x[*a, k, *b] for k in N)) * (gain[n] ?? 1)
    }
}

op turn<T: any>(x: T[N]) -> (y: T[N], first: T[]) {
    for n in N { y[n] = x[N - 1 - n] }
    first = x[0] ?? 0
}

op to<T: number, U: number>(x: T[*S]) -> (y: U[*S]) { y = saturate(x) }

op tenths<T: quantized>(x: T[*S]) -> (y: T[*S]) {
    y = x
    y.scale = 0.1
}
"""
MATRIX = f32([[1, 3], [5, 11]])


def test_nested_calls_end_in_the_callers_own_dimensions():
    op = op_of(CALLEES + "op f<T: float>(x: T[*R, N], b: T[N]) -> (y: T[*R, N]) { y = centre(plus(x, b)) }")
    assert [step.symbol.name for step in op.steps if isinstance(step, Define)] == ["R", "N"]
    assert [[index.extent.name for index in block.indices] for block in op.body] == [["R", "N"]] * 2
    assert op.body[-1].stores[0].tensor is op.outputs[0]
    assert all(load.proved for load in nodes(op, Load))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_an_axis_that_is_only_known_at_the_call(axis):
    text = CALLEES + "op f(x: f32[*S], axis: int) -> (y: f32[*S]) { y = centre(2 * x + 1, axis) }"
    assert result(text, x=MATRIX, axis=axis) == (2 * (MATRIX - MATRIX.mean(axis, keepdims=True))).tolist()
    assert len(blocks(op_of(text).body)) == 2


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = centre(x, axis = 0)", [[-2, -4], [2, 4]]),
        ("y = plus(x, 1)", [[2, 4], [6, 12]]),
        ("y = centre(x, gain = g)", [[-2, 3], [-6, 9]]),
        ("y = plus(g ?? 0, 1)", [[3, 4], [3, 4]]),
        ("let c = centre(x)\n for m in M, n in N { y[m, n] = c[n, m] ?? 0 }", [[-1, -3], [1, 3]]),
        ("y = x\n repeat t in 2 { y = plus(y, y) }", [[4, 12], [20, 44]]),
        ("y = to(to(x * 30, dtype = u8))", [[30, 90], [150, 255]]),
    ],
)
def test_calls(body, expected):
    text = CALLEES + f"op f(x: f32[M, N], g: f32[N]?) -> (y: f32[M, N]) {{\n{body}\n}}"
    assert result(text, x=MATRIX, g=f32([2, 3])) == expected


def test_an_absent_tensor_passes_through():
    text = CALLEES + "op f(x: f32[M, N], g: f32[N]?) -> (y: f32[M, N]) { y = centre(x, gain = g) }"
    assert result(text, x=MATRIX, g=None) == [[-1, 1], [-3, 3]]


def test_a_callee_never_writes_the_tensor_that_it_reads():
    text = CALLEES + "op f(x: f32[N]) -> (y: f32[N], z: f32[]) {\n y = x\n y, z = turn(y)\n}"
    found = outputs(text, x=f32([1, 2, 3]))
    assert (found["y"].array.tolist(), found["z"].array.tolist()) == ([3, 2, 1], 1)


def test_a_callees_require_names_it_and_holds_only_where_it_is_called():
    text = CALLEES + "op f(x: f32[N], on: bool) -> (y: f32[N]) { y = centre(x) if on else x }"
    assert result(text, x=f32([]), on=False) == []
    with pytest.raises(ArgumentError, match="centre: an axis is empty"):
        result(text, x=f32([]), on=True)


@pytest.mark.parametrize(
    ("body", "scale", "expected"),
    [
        ("y = plus(x, x)", 0.5, [4, 12]),
        ("y = tenths(x)", 0.1, [10, 30]),
        ("y = tenths(x, out_scale = 0.25)", 0.25, [4, 12]),
        ("y.scale = 2 * x.scale\n y = tenths(x)", 1.0, [1, 3]),
        ("temp t: qu8[N]\n t = x\n t.scale = 2\n y = t", 0.5, [0, 8]),
        ("for n in N { code(y[n]) = code(x[n]) * 50 }", 0.5, [100, 255]),
    ],
)
def test_where_a_scale_comes_from(body, scale, expected):
    text = CALLEES + f"op f(x: qu8[N]) -> (y: qu8[N]) {{\n{body}\n}}"
    found = outputs(text, x=Operand(np.array([2, 6], np.uint8), 0.5))["y"]
    assert (found.scale, found.array.tolist()) == (pytest.approx(scale), expected)


def test_fns_take_defaults_types_and_tensors_and_give_tuples():
    text = """
    fn ends(t, U, reach = 1) {
        require size(t) >= reach, "too short"
        return U(t[reach - 1]), t[size(t) - reach]
    }
    op f(x: f32[N], size: int) -> (y: f32[]) {
        let first, last = ends(x, i32, reach = size)
        y = first * 10 + last
    }"""
    assert result(text, x=f32([1.9, 5, 2.5]), size=1) == 12.5
    with pytest.raises(ArgumentError, match="too short"):
        result(text, x=f32([]), size=1)


def test_an_op_does_not_hide_the_built_in_of_its_name():
    assert result("op abs(x: f32[N]) -> (y: f32[N]) { y = abs(x) + 1 }", x=f32([-2])) == [3]


def test_constant_arguments_fold_the_callee_down_to_plain_indices():
    text = """
    op shuffle<T: any>(x: T[*S], order: perm[S]) -> (y: T[*S[order]]) {
        for *o in S[order] { y[*o] = x[*o[inverse(order)]] }
    }
    op refold<T: any>(x: T[*S], shape: int[*]) -> (y: T[*P]) {
        require count(shape[d] == -1 for d in rank(shape)) <= 1, "one -1 at most"
        dim *P = [size(S) if shape[d] == -1 else shape[d] for d in rank(shape)]
        for *p in P { y[*p] = x[*unravel(ravel(p, P), S)] }
    }
    op f(x: f32[M, N]) -> (y: f32[M * N]) { y = refold(shuffle(x, (1, 0)), (-1,)) }"""
    op = op_of(text)
    assert len(op.steps) == len(op_of("op f(x: f32[M, N]) -> (y: f32[M * N]) { y = 0 }").steps)
    assert [block.stores[0].tensor.name for block in op.body] == ["shuffle_y", "y"]
    assert nodes(op, Load)[0].proved
    assert result(text, x=MATRIX) == [1, 5, 3, 11]
