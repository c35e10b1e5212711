import itertools
import math

import numpy as np
import pytest

from opkiln.ir.expressions import Apply, Convert, Named, Widen
from tests.frontend.semantics.specs import codes, f32, i32, nodes, op_of, result

DTYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "iu" for bits in (8, 16, 32, 64)}


def edges(dtype):
    limits = np.iinfo(dtype)
    return sorted({limits.min, limits.min + 1, max(-1, limits.min), 0, 1, 3, limits.max - 1, limits.max})


@pytest.mark.parametrize(
    ("a", "b", "expression", "expected"),
    [
        ("u8", "i16", "a[n] + b[n]", "i32"),
        ("i32", "i64", "a[n] + b[n]", "i64"),
        ("u32", "u64", "a[n] * b[n]", "u64"),
        ("u32", "u32", "a[n] + N", "u32"),
        ("i64", "f16", "a[n] + b[n]", "f32"),
        ("f32", "f64", "a[n] + b[n]", "f64"),
        ("qu8", "bf16", "a[n] + b[n]", "f32"),
        ("i32", "i32", "a[n] / b[n]", "f64"),
        ("i32", "i32", "sqrt(a[n])", "f64"),
        ("i32", "i32", "a[n] * 0.5", "f64"),
        ("i32", "f32", "a[n] * 0.5 + b[n]", "f32"),
        ("f64", "f64", "a[n] * (1 / N)", "f64"),
        ("i8", "i8", "n + N", "int"),
    ],
)
def test_operands_promote(a, b, expression, expected):
    op = op_of(f"op f(a: {a}[N], b: {b}[N]) -> (y: f64[N]) {{ for n in N {{\n let v = {expression}\n y[n] = v\n }} }}")
    assert [str(named.type) for named in nodes(op, Named)] == [expected]


def test_literals_and_float_parameters_keep_the_precision_of_what_they_meet():
    text = "op f<T: float>(x: T[N], gain: float) -> (y: T[N]) { y = x * sqrt(2 / pi) * (1 / N) * gain }"
    (found, _, _) = result(text, {"T": "f64"}, x=np.ones(3), gain=0.1)
    assert found == pytest.approx(math.sqrt(2 / math.pi) / 3 * 0.1, rel=1e-15)
    assert {str(node.type) for node in nodes(op_of(text), Apply)} == {"wide(T)", "int"}


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("symbol", ["<", "<=", "==", "!=", ">"])
def test_an_integer_compares_exactly_with_an_int(name, symbol):
    text = f"op f<T: integer>(x: T[N], n: int) -> (y: bool[N]) {{ y = x {symbol} n }}"
    values = edges(DTYPES[name])
    for n in (-(2**63), -1, 3, 2**32 + 3, 2**63 - 1):
        expected = [eval(f"{value} {symbol} {n}") for value in values]
        assert result(text, {"T": name}, x=np.array(values, DTYPES[name]), n=n) == expected


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("expression", ["a + b", "a - b", "a * b", "-a", "abs(a)", "max(a + b, a * b)"])
def test_saturate_clamps_the_exact_value(name, expression):
    dtype, limits = DTYPES[name], np.iinfo(DTYPES[name])
    pairs = list(itertools.product(edges(dtype), repeat=2))
    text = f"op f<T: number>(a: T[N], b: T[N]) -> (y: T[N]) {{ y = saturate({expression}) }}"
    a, b = np.array(pairs, dtype).T
    exact = [eval(expression, {"a": p, "b": q}) for p, q in pairs]
    assert result(text, {"T": name}, a=a, b=b) == [min(max(each, limits.min), limits.max) for each in exact]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[n] = saturate(x[n] * x[n] - x[n] * 2147483646)", 2**31 - 1),
        ("let twice = x[n] + x[n]\n y[n] = saturate(twice - x[n] - 1)", 2**31 - 2),
        ("y[n] = saturate(i32(x[n] + x[n]) - 1)", -3),
        ("y[n] = saturate(sum(x[k] for k in N))", 2**31 - 1),
        ("y[n] = saturate((x[n] << 8) >> 9)", 2**30 - 1),
        ("y[n] = saturate(x[n] + x[n], i16) + 1", 2**15),
        ("y[n] = saturate(2.5)", 2),
    ],
)
def test_saturate_sees_through_lets_and_sums_but_not_casts(body, expected):
    text = f"op f(x: i32[N]) -> (y: i32[N]) {{ for n in N {{\n{body}\n }} }}"
    assert result(text, x=i32([2**31 - 1] * 2)) == [expected] * 2


def test_a_type_test_gives_each_branch_its_own_type():
    text = "op f<T: number>(x: T[N]) -> (y: T[N]) { y = x >> 1 if T is integer else x / 2 }"
    assert result(text, {"T": "i64"}, x=np.array([2**62 + 2])) == [2**61 + 1]
    assert result(text, {"T": "f32"}, x=f32([3])) == [1.5]
    assert codes(text.replace("T is integer", "T is integer | f16")) == ["E030"]


def test_a_require_on_types_narrows_what_follows():
    text = 'op f<T: number>(x: T[N]) -> (y: T[N]) {\n require T is float, "floats only"\n y = x / 2\n}'
    assert result(text, {"T": "f32"}, x=f32([1])) == [0.5]


def test_small_powers_are_products():
    text = "op f(x: i32[N]) -> (y: f32[N]) { y = x ** 3 + x ** -1 }"
    assert result(text, x=i32([2, -4])) == [8.5, -64.25]
    assert sum(node.operation == "pow" for node in nodes(op_of(text), Apply)) == 1


@pytest.mark.parametrize("name", ["i32", "u32"])
def test_ceildiv_rounds_up(name):
    text = "op f<T: integer>(x: T[N]) -> (y: T[N]) { y = ceildiv(x, 3) }"
    assert result(text, {"T": name}, x=np.array([0, 1, 3, 4], DTYPES[name])) == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("name", "expected"), [("u64", [0, 2**64 - 1]), ("i8", [-128, 127]), ("f32", [-math.inf, math.inf])]
)
def test_lowest_and_highest(name, expected):
    text = "op f<T: number>() -> (y: T[2]) { for i in 2 { y[i] = T(lowest(T) if i == 0 else highest(T)) } }"
    assert result(text, {"T": name}) == expected


def test_a_moved_value_is_only_widened_and_narrowed():
    (block,) = op_of("op f<T: any>(x: T[N]) -> (y: T[N]) { y = x }").body
    value = block.stores[0].value
    assert isinstance(value, Convert)
    assert isinstance(value.value, Widen)
