"""What the `require`s let the compiler prove about positions."""

import itertools

import numpy as np
import pytest

from opkiln.diagnostics import SpecError
from opkiln.ir.expressions import Checked
from opkiln_runtime import ArgumentError
from tests.frontend.semantics.specs import f32, nodes, op_of, outputs, result

EVEN = "require D % 2 == 0\n"


def spec(body, signature="(x: f32[D], k: int in 1.. = 2) -> (y: f32[D])"):
    return f"op f{signature} {{\n{body.replace('; ', chr(10))}\n}}"


@pytest.mark.parametrize(
    "body",
    [
        EVEN + "for d in D // 2 { y[2 * d] = x[2 * d]; y[2 * d + 1] = x[2 * d + 1] }",
        EVEN + "dim R = D // 2; for d in R { y[d * 2 + 1] = x[1 + d * 2]; y[d + d] = x[d << 1] }",
        EVEN + "for d in D // 2 { y[d] = x[d]; y[d + D // 2] = x[d + D // 2] }",
        EVEN + "dim R = D // 2; for d in R { y[d] = x[d]; y[R + d] = x[R + d] }",
        EVEN + "let half = D >> 1; for d in half { y[d] = x[d]; y[D - 1 - d] = x[D - d - 1] }",
        EVEN + "for d in D // 2 { let at = 2 * d; y[at] = x[at]; y[at + 1] = x[at + 1] }",
        EVEN + "for d in 0..D by 2 { y[d] = x[d]; y[d + 1] = x[d + 1] }",
        EVEN + "for d in D // 2, j in 2 { y[2 * d + j] = x[2 * d + j] }",
        EVEN + "for j in 2, d in D // 2 { y[j * (D // 2) + d] = x[j * (D // 2) + d] }",
        EVEN + "for d in D // 2 { y[2 * d] = x[2 * d] }; for d in D // 2 { y[2 * d + 1] = x[2 * d + 1] }",
        EVEN + "repeat t in D // 2 { y[2 * t] = x[2 * t]; y[2 * t + 1] = x[2 * t + 1] }",
        EVEN + "temp t: f32[D]; for d in D // 2 { t[2 * d] = x[2 * d] }; for d in D // 2 { t[2 * d + 1] = t[2 * d] }"
        "; y = x + 0 * t",
        "require D & 1 == 0; for d in D // 2 { y[2 * d] = x[2 * d]; y[2 * d + 1] = x[2 * d + 1] }",
        "require D % 2 != 1; for d in D // 2 { y[2 * d] = x[2 * d]; y[2 * d + 1] = x[2 * d + 1] }",
        "require D // 2 * 2 == D; for d in D // 2 { y[2 * d] = x[2 * d]; y[2 * d + 1] = x[2 * d + 1] }",
        "dim R = D // 2; require D == 2 * R; for d in R { y[d] = x[d]; y[d + R] = x[d + R] }",
        "require D % 4 == 0; for d in D // 2 { y[d] = x[d]; y[d + D // 2] = x[d + D // 2] }",
        "require 0 == D % 3; for d in D // 3 { y[3 * d] = x[3 * d]; y[3 * d + 1] = x[3 * d + 1]"
        "; y[3 * d + 2] = x[3 * d + 2] }",
        "require D % 4 == 0; for d in D // 2 { y[2 * d] = x[2 * d] }"
        "; for d in D // 4 { y[4 * d + 1] = x[4 * d + 1]; y[4 * d + 3] = x[4 * d + 3] }",
        "require D % k == 0; for g in D // k, j in k { y[g * k + j] = x[g * k + j] }",
        "require D % k == 0; dim G = D // k; for g in G, j in k { y[j * G + g] = x[j * G + g] }",
        "for d in 0..D by 2 { y[d] = x[d] }; for d in 1..D by 2 { y[d] = x[d] }",
        "for d in (D + 1) // 2 { y[2 * d] = x[2 * d] }; for d in D // 2 { y[2 * d + 1] = x[2 * d + 1] }",
        "for d in D { y[D - 1 - d] = x[D - 1 - d] }",
    ],
)
def test_stores_that_fill_an_axis_between_them(body):
    op = op_of(spec(body))
    assert not nodes(op, Checked)
    assert not [step for step in op.steps if "would be outside" in str(getattr(step, "message", ""))]
    assert result(spec(body), x=f32(range(12))) == list(range(12))


def test_pieces_of_rows_and_of_squares():
    heads = spec(
        EVEN + "dim R = D // 2; y = 0; for h in H, d in R { y[h * D + d] = x[h, d + R]; y[h * D + R + d] = x[h, d] }",
        "(x: f32[H, D]) -> (y: f32[H * D])",
    )
    assert result(heads, x=f32([[0, 1, 2, 3], [4, 5, 6, 7]])) == [2, 3, 0, 1, 6, 7, 4, 5]
    stores = (f"y[2 * i + {a}, 2 * j + {b}] = x[i, j] + {2 * a + b}" for a in (0, 1) for b in (0, 1))
    doubled = spec(f"for i in M, j in N {{ {'; '.join(stores)} }}", "(x: f32[M, N]) -> (y: f32[2 * M, 2 * N])")
    assert result(doubled, x=f32([[0, 10]])) == [[0, 1, 10, 11], [2, 3, 12, 13]]


@pytest.mark.parametrize(
    ("required", "size", "read"),
    [
        ("I % 2 == 0", "I // 2", "w[i // 2]"),
        ("I % 32 == 0", "I // 2", "w[i // 2]"),
        ("I % 32 == 0", "I // 32", "w[i // 32] + w[i >> 5] + w[i // 2 // 16]"),
        ("I % 4 == 0 and I % 3 == 0", "I // 12", "w[i // 12]"),
        ("I % 32 == 0", "I // 2", "w[i // 32 * 16 + i % 16] + w[(i >> 5) * 16 + (i & 15)]"),
        ("I % k == 0", "I // k", "w[i // k]"),
        ("I % k == 0", "k", "w[i // (I // k)] + w[i % k]"),
        ("I == 2 * W", "W", "w[i // 2] + w[i % W]"),
        ("I == W * k", "W", "w[i // k]"),
        ("W > 0 and I % W == 0", "W", "w[i // (I // W)]"),
        ("true", "(I + 1) // 2", "w[i // 2]"),
        ("true", "ceildiv(I, k)", "w[i // k]"),
        ("true", "(I + k - 1) // k", "w[i // k]"),
        ("I % 2 == 0", "I", "w[i ^ 1] + w[i | 1] + w[i - i % 2 + 1] + w[i // 2 * 2 + 1]"),
        ("I % 2 == 0", "I", "w[i + 1] if i % 2 == 0 else w[i - 1]"),
        ("I % 2 == 0", "I", "w[i - 1] if i % 2 == 1 else w[i + 1]"),
        ("I % 2 == 0", "I // 2", "w[i % (I // 2)] + (w[i] if i < I // 2 else w[i - I // 2])"),
        ("true", "I", "w[i + I // 2] if i < I // 2 else w[i - I // 2]"),
    ],
)
def test_a_read_needs_no_check(required, size, read):
    signature = f"(x: f32[I], w: f32[{size}], k: int in 1..) -> (y: f32[I])"
    assert not nodes(op_of(spec(f"require {required}; for i in I {{ y[i] = {read} }}", signature)), Checked)
    if required != "true":
        assert nodes(op_of(spec(f"for i in I {{ y[i] = {read} }}", signature)), Checked)


@pytest.mark.parametrize(("size", "checked"), [("size(S[1:])", False), ("size(S)", True)])
def test_the_ordinal_of_a_position_is_below_the_size_of_its_group(size, checked):
    signature = f"(x: f32[*S], w: f32[{size}]) -> (y: f32[*P])"
    assert (
        bool(nodes(op_of(spec("dim *P = S[1:]; for *p in P { y[*p] = w[ravel(p, P)] }", signature)), Checked))
        == checked
    )


@pytest.mark.parametrize(
    ("body", "message", "hint"),
    [
        (
            "for d in D // 2 { y[2 * d] = 0; y[2 * d + 1] = 1 }",
            "the stores do not fill axis 0, of size D",
            "add `require D % 2 == 0`",
        ),
        ("dim R = D // 2; for d in R { y[d] = 0; y[d + R] = 1 }", "do not fill axis 0", "add `require D % 2 == 0`"),
        ("for g in D // k, j in k { y[g * k + j] = 0 }", "do not fill axis 0", "add `require D % k == 0`"),
        (EVEN + "for d in D // 2 { y[2 * d] = 0 }", "do not fill axis 0", "or begin with `y = 0`"),
        ("y = 0; for d in D // 2 { y[d] = 0; y[d + k] = 1 }", "same element, along axis 0", "`require` what keeps"),
        ("y = 0; for d in D // 2, j in k { y[2 * d + j] = 0 }", "two values of d may store", "`require` that"),
        ("y = 0; for d in D { y[d // 2] = 0 }", "two values of d may store", "an axis of its own"),
    ],
)
def test_a_proof_that_fails_names_the_axis_and_the_remedy(body, message, hint):
    with pytest.raises(SpecError) as caught:
        op_of(spec(body))
    (error,) = caught.value.diagnostics
    assert message in error.message
    assert hint in error.hint


def test_what_is_accepted_writes_each_element_once():
    """Of all pairs of some stores, the accepted ones are held to the positions that Python finds."""
    items = ["d", "2 * d", "2 * d + 1", "d + D // 2", "D - 1 - d", "D - 2 - 2 * d", "3 * d", "D // 2 - 1 - d", "d + 1"]
    accepted = 0
    for pair, required in itertools.product(itertools.combinations(items, 2), ["D >= 0", "D % 2 == 0", "D % 2 == 1"]):
        try:
            op_of(spec(f"require {required}; for d in D // 2 {{ y[{pair[0]}] = 0; y[{pair[1]}] = 1 }}"))
        except SpecError:
            continue
        accepted += 1
        for size in (size for size in range(12) if eval(required, {"D": size})):
            places = [eval(item, {"d": d, "D": size}) for item in pair for d in range(size // 2)]
            assert sorted(places) == list(range(size)), (pair, required, size)
    assert accepted == 5


def test_a_dimension_is_worked_out_from_a_size():
    halves = spec("for l in L, r in R { y[l, r] = x[l, r] * x[l, R + r] }", "(x: f32[L, 2 * R]) -> (y: f32[L, R])")
    assert not nodes(op_of(halves), Checked)
    assert result(halves, x=f32([[1, 2, 3, 4]])) == [[3, 8]]
    with pytest.raises(ArgumentError, match=r"x has shape \(1, 3\), but no R makes 2 \* R equal to 3"):
        result(halves, x=f32([[1, 2, 3]]))
    caller = halves + "\nop g(x: f32[L, D]) -> (y: f32[L, D // 2]) { y = f(x) }"
    assert result(caller, x=f32([[1, 2, 3, 4]])) == [[3, 8]]


@pytest.mark.parametrize(("size", "length", "solved"), [("H * D", 12, 4), ("2 * H + 1", 9, 4), ("H + D", 3, 0)])
def test_sizes_that_can_be_solved(size, length, solved):
    text = spec("y = 0", f"(x: f32[{size}], w: f32[D]) -> (y: f32[H])")
    assert outputs(text, x=np.zeros(length, "f4"), w=np.zeros(3, "f4"))["y"].array.shape == (solved,)
    with pytest.raises(ArgumentError, match="no H makes"):
        outputs(text, x=np.zeros(length - 1, "f4"), w=np.zeros(3, "f4"))
