import re

import numpy as np
import pytest

from opkiln.ir.program import Require
from opkiln.reference import Shaped, infer
from opkiln_runtime.errors import ArgumentError
from tests.frontend.semantics.specs import op_of


def shape_of(signature, body="", **arguments):
    """The shape of y. An argument that is a list stands for a tensor of that shape."""
    op = op_of(f"op f{signature} {{\n{body}\n y = 0\n}}")
    given = {name: Shaped(tuple(value)) if isinstance(value, list) else value for name, value in arguments.items()}
    return infer(op, {}, given).outputs["y"].shape


PINNED = "(x: f32[*A, N @ axis, *B], axis: int) -> (y: f32[*B, N, *A])"
PERMUTED = "(x: f32[*S], order: perm[S]) -> (y: f32[*S[order]])"
JOINED = "(a: f32[*A, N @ axis, *B], b: f32[*A, M, *B], axis: int) -> (y: f32[*A, N + M, *B])"


@pytest.mark.parametrize(
    ("signature", "arguments", "expected"),
    [
        (PINNED, {"x": [2, 3, 4, 5], "axis": 1}, (4, 5, 3, 2)),
        (PINNED, {"x": [2, 3, 4, 5], "axis": -4}, (3, 4, 5, 2)),
        (JOINED, {"a": [2, 3, 4], "b": [2, 5, 4], "axis": -2}, (2, 8, 4)),
        (
            "(x: f32[*A, P @ p, *B, Q @ q, *C], p: int, q: int) -> (y: f32[*A, Q, *B, P, *C])",
            {"x": [2, 3, 4, 5], "p": 0, "q": -2},
            (4, 3, 2, 5),
        ),
        ("(w: f32[M, N + 1], x: f32[N, M * 2]) -> (y: f32[M, N])", {"w": [2, 4], "x": [3, 4]}, (2, 3)),
        ("(k: int = N // 2, x: f32[N]) -> (y: f32[k])", {"k": None, "x": [7]}, (3,)),
        ("(x: f32[*S]) -> (y: f32[*S[1:], S[-1], *S[:-2]])", {"x": [2, 3, 4]}, (3, 4, 4, 2)),
        ("(a: f32[*A], b: f32[*B]) -> (y: f32[*broadcast(A, B)])", {"a": [2, 1], "b": [0]}, (2, 0)),
        (PERMUTED, {"x": [2, 3, 4], "order": (-1, 0, -2)}, (4, 2, 3)),
        (PERMUTED, {"x": [2, 3, 4], "order": (1, -3, 2)}, (3, 2, 4)),
        ("(x: f32[M, N], order: perm[(M, N)] = (-1, 0)) -> (y: f32[*(M, N)[order]])", {"x": [2, 3]}, (3, 2)),
        ("(eps: f32 in 1e-12..) -> (y: f32[])", {"eps": float(np.float32(1e-12))}, ()),
        ("(level: u8 in 0..256) -> (y: f32[])", {"level": 255}, ()),
    ],
)
def test_shapes_are_inferred(signature, arguments, expected):
    assert shape_of(signature, **arguments) == expected


@pytest.mark.parametrize(
    ("signature", "arguments", "message"),
    [
        (PINNED, {"x": [2, 3], "axis": 2}, "axis is 2, but x has shape (2, 3)"),
        (PINNED, {"x": [2, 3], "axis": -3}, "axis is -3, but x has shape (2, 3)"),
        (PINNED, {"x": [1] * 9, "axis": 0}, "x has 9 axes, but at most 8"),
        (
            JOINED,
            {"a": [2, 3], "b": [4, 3], "axis": 1},
            "b has shape (4, 3), but [*A, M, *B] must be (2, 3) to agree with a",
        ),
        (JOINED, {"a": [2, 3], "b": [2], "axis": 1}, "b has shape (2,), which has the wrong number of axes"),
        ("(x: f32[M, N]) -> (y: f32[M])", {"x": [2]}, "x has shape (2,), but must have 2 axes"),
        ("(x: f32[]) -> (y: f32[])", {"x": [1]}, "x has shape (1,), but must have 0 axes"),
        ("(x: f32[N, 4]) -> (y: f32[N])", {"x": [2, 3]}, "must be (2, 4)"),
        ("(x: f32[*S]) -> (y: f32[*S, 2])", {"x": [1] * 8}, "y would have 9 axes"),
        ("(x: f32[N]) -> (y: f32[N - 2])", {"x": [1]}, "y would have shape (-1,)"),
        ("(x: f32[*S]) -> (y: f32[S[2]])", {"x": [1]}, "S[2] is outside S"),
        ("(size: int[2]) -> (y: f32[*size])", {"size": (1, 2, 3)}, "size is (1, 2, 3), but must have length 2"),
        (PERMUTED, {"x": [2, 2], "order": (1, 1)}, "order is (1, 1), but must be a permutation"),
        (PERMUTED, {"x": [2, 2], "order": (1, -1)}, "order is (1, -1)"),
        (PERMUTED, {"x": [2, 2], "order": (0, -3)}, "order is (0, -3)"),
        (PERMUTED, {"x": [2, 2], "order": (0, 3)}, "order is (0, 3)"),
        (
            "(x: f32[N], k: int in 1..N + 1) -> (y: f32[k])",
            {"x": [3], "k": 4},
            "k is 4, but must be at least 1 and below 4",
        ),
        ("(rate: f32 in 0..1) -> (y: f32[])", {"rate": float("nan")}, "rate is nan"),
        (
            "(a: f32[*A], b: f32[*B]) -> (y: f32[*broadcast(A, B)])",
            {"a": [2, 3], "b": [4]},
            "a has shape (2, 3) and b has shape (4,): they do not broadcast",
        ),
    ],
)
def test_a_wrong_argument_is_refused(signature, arguments, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        shape_of(signature, **arguments)


def test_a_specs_own_require_speaks_before_a_negative_size_does():
    with pytest.raises(ArgumentError, match="too short"):
        shape_of("(x: f32[N]) -> (y: f32[M])", 'dim M = N - 2\n require M >= 0, "too short"', x=[1])


def test_a_require_in_a_branch_holds_only_there():
    signature, body = "(x: f32[N], strict: bool) -> (y: f32[N])", 'if strict { require N > 1, "too short" }'
    assert shape_of(signature, body, x=[1], strict=False) == (1,)
    with pytest.raises(ArgumentError, match="too short"):
        shape_of(signature, body, x=[1], strict=True)


def test_only_a_specs_own_requires_are_marked_as_written():
    op = op_of('op f(x: f32[N]) -> (y: f32[N]) {\n require N > 1, "too short"\n y = x\n}')
    assert [step.written for step in op.steps if isinstance(step, Require)] == [False, True]
