"""Each construct of the language, against finite differences of its forward reference."""

import numpy as np
import pytest
import torch

from opkiln.ir.expressions import integer
from opkiln.ir.operations import ELEMENTWISE
from opkiln.passes.gradients import bands
from tests.passes.gradients.deriving import assert_like_autograd, derived, run, seeded, verdicts

SIZES = {"x": (7,), "w": (3,), "m": (4, 7)}


def spec(body, output="y: f32[N]"):
    return f"op f(x: f32[N], w: f32[K], m: f32[M, N], at: i32[N], s: int = 2) -> ({output}) {{\n{body}\n}}"


def each_n(value):
    return spec(f"for n in N {{\ny[n] = {value}\n}}")


def arguments(rng):
    return {name: rng.standard_normal(shape) for name, shape in SIZES.items()} | {"at": np.int32([3, 0, 3, 6, 1, 1, 3])}


SPECS = {
    "window": each_n("sum((x[n + k - 1] ?? 0) * w[k] for k in K) ** 2"),
    "strided window": each_n("sum((x[s * n + 3 * k - 4] ?? 1) * w[k] for k in K) ** 2"),
    "reversed window": each_n("sum((x[n - k] ?? 0) * (x[k] ?? 0) for k in N)"),
    "stride that may be 0": each_n("(x[(s - 2) * n + 1] ?? 0) ** 3 + (x[5 - s * n] ?? 0) ** 2"),
    "clamped": each_n("sum(x[clamp(n + k - 1, 0, N - 1)] ** 2 * w[k] for k in K)"),
    "quotient and remainder": each_n("x[n // 3] * w[n % K] * x[(n + 1) // s]"),
    "mixed radix": each_n("sum((x[(i * K + k) * 2 + j] ?? 0) * w[k] for i in 2, k in K, j in 2) * x[n]"),
    "diagonal": each_n("(m[n, n] ?? 0) * (m[1, n] ?? 0)"),
    "chosen subscript": each_n("x[n - 2 if n > 3 else n + 1] ** 2"),
    "gather": each_n("x[at[n]] * (m[at[n] // 2, n] ?? 0) * sum(x[at[n] + k] ?? 0 for k in K)"),
    "scatter": each_n("sum(x[k] ** 2 for k in N if at[k] == n)"),
    "prefix and suffix": each_n("sum(x[k] ** 2 for k in n + 1) * sum(x[k] for k in n..N)"),
    "sliding range": each_n("mean(x[k] ** 2 for k in max(n - s, 0)..n + 1)"),
    "stepped range": each_n("sum(x[k] ** 2 for k in n..N by 2)"),
    "range from data": each_n("sum(x[k] ** 2 for k in min(at[n], N))"),
    "range from a reduction": each_n("sum(x[k] ** 2 * x[n] for k in count(at[j] < at[n] for j in N))"),
    "shifted range from data": each_n("sum((x[n + 1] ?? 1) * (x[n * s] ?? 1) * m[0, k] for k in min(at[n], N))"),
    "range chosen as a subscript is": each_n("sum(x[k if s > 1 else n] ** 2 * x[n] for k in (N if s > 1 else K))"),
    "triangle": each_n("sum(m[i, k] * x[k] for i in M, k in min(i + n, N)) ** 2"),
    "product": each_n("prod(m[i, n] + x[n] for i in M if i != 1) + prod(x[k] for k in n)"),
    "extremes": each_n("max(m[i, n] * x[n] + w[0] for i in M) * min(m[i, k] for i in M, k in N if k != n)"),
    "nested": each_n("min(sqrt(sum((m[i, k] - m[i, n]) ** 2 for i in M) + 1) * x[k] for k in N if k != n)"),
    "read at an argmax": each_n("m[argmax(m[i, n] for i in M), n] * x[n]"),
    "shifted by a maximum that counts": each_n("exp(x[n] - max(x[k] for k in N))"),
    "casts": each_n("f32(f64(f16(x[n])) * x[n]) * i32(x[n] * 3)"),
    "fold": each_n("fold(a * x[n] + w[k] for k in K with a = x[0])"),
    "filtered fold": each_n("fold(tanh(a + m[i, n]) for i in M if m[i, n] > -1 with a = 0.0)"),
    "scanning fold": each_n("fold(a * x[k] + 1 for k in n + 1 with a = w[0])"),
    "striding fold": each_n("fold(a * x[k] + 1 for k in 0..n + 1 by 2 with a = w[0])"),
    "fold in a fold": each_n("fold(fold(b * w[k] + a for k in K with b = x[n]) * m[i, n] for i in M with a = 1.0)"),
    "fold in a sum": each_n("sum(fold(a * w[k] + m[i, n] for k in K with a = 0.0) for i in M)"),
    "fold of two states": spec(
        "for n in N {\nlet p, q = fold((a * b + m[i, n], sin(a)) for i in M with a, b = (x[n], 1.0))\ny[n] = p * q\n}"
    ),
    "pieces": spec("for n in N {\ny[n] = x[n] ** 2\n}\nfor k in K {\ny[N + k] = w[k] * x[0]\n}", "y: f32[N + K]"),
    "interleaved": spec("for n in N {\ny[2 * n] = x[n] ** 2\ny[2 * n + 1] = x[n] * w[0]\n}", "y: f32[2 * N]"),
    "overwritten": spec("y = x * x\nfor n in 1..N {\ny[n] = y[n] * y[n - 1]\n}\ny = sin(y)"),
    "overwritten on a condition": spec("y = x * x\nif s > 1 {\ny = y * x\n}\nif s > 2 {\ny = x\n}"),
    "stored where data says": spec(
        "temp t: f32[N, N]\nfor i in N, n in N {\nt[i, n] = x[i] * x[n]\n}\n"
        "for n in N {\nt[n, at[n]] = sin(t[n, n])\n}\nfor n in N {\ny[n] = sum(t[n, k] ** 2 * k for k in N)\n}"
    ),
    "looked up in a loop": spec("repeat t in N {\ny[t] = tanh((y[t - 1] ?? 1) * x[at[t]])\n}"),
    "looked up in two loops": spec(
        "y = x\nrepeat i in M {\nrepeat k in i {\nfor n in N {\ny[n] = sin(y[n] * (m[k, at[n] + i] ?? 2))\n}\n}\n}"
    ),
    "looked up in a fold": each_n("fold(tanh(a * x[at[k]]) for k in n + 1 with a = 1.0)"),
    "swapped": spec("temp t: f32[N]\nt = x * w[0]\ny = sin(x)\nrepeat k in K {\nt, y = y * w[k], t * y\n}"),
    "sweep": spec("repeat t in N {\ny[t] = tanh((y[t - 1] ?? w[0]) * x[t])\n}"),
    "nested repeats": spec(
        "y = x\nrepeat i in M {\nrepeat k in min(i, K) {\n"
        "for n in k..N {\ny[n] = sin(y[n - k] * w[k]) + m[i, n]\n}\n}\n}"
    ),
    "single values": spec("let total = sum(m * x)\ny = total * total * w[1]", "y: f32[]"),
    "two outputs": spec("y = x * x\nz = y * m", "y: f32[N], z: f32[M, N]"),
}  # fmt: skip


@pytest.mark.parametrize("times", [1, pytest.param(2, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", SPECS)
def test_a_gradient_has_the_slopes_of_its_op(name, times):
    rng = np.random.default_rng(0)
    given = arguments(rng)
    for order in range(1, times + 1):
        given = seeded(op := derived(SPECS[name], order), given, rng)
    found = verdicts(op, given, rng)
    assert set(found.values()) == {True}, found


@pytest.mark.parametrize("name", [name for name, each in ELEMENTWISE.items() if each.callable and each.derivative])
def test_a_built_in_has_the_derivative_in_its_row(name):
    call = f"{name}({', '.join(['x[n]', 'm[0, n]'][: ELEMENTWISE[name].arity])})"
    rng = np.random.default_rng(0)
    given = arguments(rng) | {"x": rng.uniform(0.1, 1.9, 7)}
    op = derived(each_n(call))
    assert set(verdicts(op, seeded(op, given, rng), rng).values()) == {True}


def test_a_gradient_can_be_differentiated_three_times():
    op = derived("op f(x: f32[N]) -> (y: f32[N]) {\ny = x ** 4\n}", 3)
    ones = dict.fromkeys((each.name for each in op.parameters), np.ones(1)) | {"x": np.array([2.0])}
    assert run(op, **ones)["grad_x"] == 24 * 2 + 12 * 2**2


def test_a_product_with_zeros_has_two_derivatives():
    text = "op f(x: f32[M, N]) -> (y: f32[M]) {\nfor i in M {\ny[i] = prod(x[i, k] for k in N)\n}\n}"
    x = np.array([[2.0, 3, 4], [0, 3, 4], [0, 0, 4], [0, 0, 0]])
    assert_like_autograd(derived(text), lambda x: x.prod(1), {"x": x})

    def backward(x, seed):
        return torch.autograd.grad(x[:, 0] * x[:, 1] * x[:, 2], x, seed, create_graph=True)

    assert_like_autograd(derived(text, 2), backward, {"x": x, "grad_y": np.ones(4)})


UNTAKEN = {
    "a branch": "y = sqrt(x) if x > 0 else x * 0",
    "two branches": "for n in N {\nlet v = sqrt(x[n])\ny[n] = v if x[n] > 3 else v * 1 if x[n] > 0 else 0\n}",
    "a temp": "let roots = sqrt(x)\nfor n in N {\ny[n] = roots[n] + 0 * roots[1] if x[n] > 0 else 0\n}",
    "a filter": "for n in N {\ny[n] = sum(sqrt(x[k]) for k in N if x[k] > 0 and k == n)\n}",
    "a sum in a branch": "for n in N {\ny[n] = sqrt(sum(x[k] for k in N if k == n)) if x[n] > 0 else 0\n}",
    "a bound": "y = sqrt(max(x, 0))",
    "a state": "y = sqrt(x)\nrepeat t in 2 {\ny = y if x > 0 else 0\n}",
}  # fmt: skip


@pytest.mark.parametrize("name", UNTAKEN)
def test_what_is_not_taken_leaks_no_nan(name):
    op = derived(f"op f(x: f32[N]) -> (y: f32[N]) {{\n{UNTAKEN[name]}\n}}")
    found = run(op, x=np.array([-1.0, 4.0, 0.0, 1.0]), grad_y=np.ones(4))
    assert found["grad_x"].tolist() == [0, 0.25, 0, 0.5]


def test_a_nan_that_is_taken_stays():
    op = derived(f"op f(x: f32[N]) -> (y: f32[N]) {{\n{UNTAKEN['a temp'].replace('x[n] > 0', 'x[n] < 2')}\n}}")
    assert np.isnan(run(op, x=np.array([-1.0, 4.0]), grad_y=np.ones(2))["grad_x"][0])


def attention_call(rng, length):
    return {name: rng.standard_normal((2, 2, length, 3)) for name in ("q", "k", "v", "grad_y")}


def test_keys_that_no_query_sees_may_be_nan():
    call = attention_call(np.random.default_rng(0), 5) | {"lengths": np.int32([3, 5])}
    expected = run(derived("attention"), **call)
    call["k"][0, :, 3:] = call["v"][0, :, 3:] = np.nan
    for name, found in run(derived("attention"), **call).items():
        np.testing.assert_allclose(found, expected[name], equal_nan=False)


def test_bands_of_any_height_add_up(monkeypatch):
    rng = np.random.default_rng(0)
    call = attention_call(rng, 7) | {"bias": rng.standard_normal((2, 7, 7)), "causal": True}
    expected = run(derived("attention"), **call)
    monkeypatch.setattr(bands, "_ELEMENTS", integer(1))
    monkeypatch.setattr(bands, "_FEWEST_ROWS", integer(3))
    for name, found in run(derived.__wrapped__("attention"), **call).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-12, equal_nan=False)


@pytest.mark.parametrize(("like", "slopes"), [(np.ones(1), [3, 5]), (np.int32([1]), [0, 0])])
def test_a_temp_passes_gradients_on_in_the_types_where_it_holds_floats(like, slopes):
    body = "temp t: U[N]\nt = U(x)\nrepeat k in 1 {\nt = t * t\n}\ny = f32(t)"
    op = derived(f"op f<U: f64 | i32>(x: f32[N], like: U[1]) -> (y: f32[N]) {{\n{body}\n}}\nop g = grad(f, wrt = x)", 0)
    assert run(op, x=np.array([1.5, 2.5]), like=like, grad_y=np.ones(2))["grad_x"].tolist() == slopes


def test_a_bad_index_still_raises():
    with pytest.raises(IndexError, match="outside x"):
        run(derived("gather"), x=np.ones(3), indices=np.int32([0, 3]), grad_y=np.ones(2))
