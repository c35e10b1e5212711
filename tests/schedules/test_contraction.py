"""The contraction schedule, on users' specs. Inputs are small whole numbers, so that every sum is exact."""

import numpy as np
import pytest
import torch

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets import manifest
from opkiln.targets.package import generate
from opkiln_runtime.steering import Steering, steer

SPECS = """
op product<T: float | i32>(a: T[P, M, K], b: T[P, K, N]) -> (y: T[P, M, N]) {
    for p in P, i in M, j in N { y[p, i, j] = sum(a[p, i, k] * b[p, k, j] for k in K) }
}

# Its tensors are named like the kernel's own variables.
op filter(tile: f32[N, I, H, W], strip: f32[O, C, KH, KW], sums: f32[O], step: int in 1.. = 1)
    -> (y: f32[N, O, OH, OW], panel: f32[N, O, OH, OW]) {
    require C > 0 and I > 0 and I % C == 0 and O % (I // C) == 0, "the channels do not fall into groups"
    dim OH = ceildiv(H, step)
    dim OW = ceildiv(W, step)
    for n in N, o in O, i in OH, j in OW {
        let total = sum(
            (tile[n, o // (O // (I // C)) * C + c, i * step + u - 1, j * step + v - 1] ?? 2) * strip[o, c, u, v]
            for c in C, u in KH, v in KW
        )
        y[n, o, i, j] = max(total + sums[o], 0)
        panel[n, o, i, j] = total + f32(i)
    }
}

op tensordot(a: f32[*A, I, J], b: f32[I, J, N]) -> (y: f32[*A, N]) {
    for *p in A, n in N { y[*p, n] = sum(sum(a[*p, i, j] * b[i, j, n] for j in J) for i in I) }
}

op shifted(a: f32[M, L], b: f32[K, N], by: int) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k + by] * b[k, j] for k in K) }
}

op gathered(a: f32[L, K], rows: i32[M], b: f32[K, N], table: f32[E], picks: i32[N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum((a[rows[i], k] ?? 1) * b[k, j] for k in K) + table[picks[j]] }
}

op scaled(a: f32[M, K], b: f32[K, *B], SUMS: f32[*C]) -> (y: f32[M, *B]) {
    require rank(B) == rank(C), "the scales must have the columns' axes"
    for i in M, *j in B { y[i, *j] = sum(a[i, k] * b[k, *j] for k in K) * (SUMS[*j] ?? 1) }
}

op ramp(a: f32[M, K], b: f32[K, N], slope: int) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) + f32(i * j * slope) }
}
"""
SMALL_TILE = {"ROWS": 32, "COLUMNS": 32, "SLAB": 8, "GROUP": 128}
FORMS = pytest.mark.parametrize("form", ["cpu", "gpu"])


@pytest.fixture(scope="module")
def ops():
    return opkiln.compile(SPECS)


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def forced(op, form="cpu", **knobs):
    name = f"{op.definition.name}_contraction_{form}"
    knobs = {"SWAP": 0, **(SMALL_TILE if form == "gpu" else {"METHOD": 0}), **knobs}
    pinned = {(name, knob): value for knob, value in knobs.items()}
    return steer(op, Steering(gpu=form == "gpu", kernels=frozenset([name]), knobs=pinned))


def schedule_of(op, *arguments, **keywords):
    (launch,) = op.plan(*arguments, **keywords).kernels
    return launch.schedule


def run(op, *arguments, **keywords):
    assert schedule_of(op, *arguments, **keywords) == "contraction"
    return op(*arguments, **keywords)


@FORMS
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (7, 5, 17), (33, 192, 31), (5, 193, 3), (270, 401, 259)])
def test_tiles_may_hang_over_every_edge(ops, form, m, k, n):
    a, b = whole(2, m, k), whole(2, k, n)
    np.testing.assert_array_equal(run(forced(ops.product, form), a, b), a @ b)


@FORMS
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 2, 1),
        lambda x: x[::-1, ::-1, ::-1],
        lambda x: x.transpose(2, 1, 0).transpose(2, 0, 1)[:, ::2, ::2],
    ],
    ids=["transposed", "reversed", "sparse"],
)
def test_any_strides_will_do(ops, form, view):
    a, b, device = whole(2, 70, 70), whole(2, 70, 70)[:, ::-1].copy(), opkiln.device()
    expected = view(a) @ view(b)
    out = view(device.empty(a.shape, "f32"))
    forced(ops.product, form)(view(device.tensor(a)), view(device.tensor(b)), out=out)
    np.testing.assert_array_equal(out.numpy(), expected)


@FORMS
def test_a_window_writes_nothing_else(ops, form):
    a, b, window = whole(3, 40, 9), whole(3, 9, 50), np.s_[1:2, 3:38, 7:44]
    out, expected = np.full((2, 3, 40, 50), 0.5, np.float32)
    expected[window] = (a @ b)[window]
    forced(ops.product, form)(a, b, out=out, window=window)
    np.testing.assert_array_equal(out, expected)


@FORMS
def test_an_infinity_stays_in_its_own_sums(ops, form):
    a, b = np.ones((1, 5, 3), np.float32), np.ones((1, 3, 5), np.float32)
    a[0, -1, -1] = b[0, -1, -1] = np.inf
    expected = np.full((1, 5, 5), 3.0)
    expected[0, -1] = expected[0, :, -1] = np.inf
    np.testing.assert_array_equal(run(forced(ops.product, form), a, b), expected)


@FORMS
@pytest.mark.parametrize("terms", [192 * 48, 192 * 48 + 1, 192 * 97 + 5])
def test_no_run_of_a_long_sum_is_lost(ops, form, terms):
    a, b = whole(1, 2, terms), whole(1, terms, 3)
    np.testing.assert_array_equal(run(forced(ops.product, form), a, b), a @ b)


@pytest.mark.parametrize("terms", [192 * 32, 192 * 32 * 32, 192 * 32 * 32 + 1, 192 * 32 * 65 + 200, 1 << 20])
def test_a_cpu_has_a_third_digit_for_the_longest_sums(ops, terms):
    a, b = whole(1, 2, terms), whole(1, terms, 3)
    np.testing.assert_array_equal(run(forced(ops.product, PANEL=120), a, b), a @ b)


def test_a_tall_tile_keeps_the_upper_digit_of_a_long_sum(ops):
    a, b = np.ones((1, 3, 9300), np.float32), np.ones((1, 9300, 2), np.float32)
    assert (run(forced(ops.product, "gpu", SWAP=1, ROWS=128, INDEX=64), a, b) == 9300).all()


@FORMS
def test_long_sums_are_blocked(ops, form):
    # Each term is lost when it is added to the first one, and so is each run of 192 of them.
    terms, tiny = 192 * 48 * 10, 2.0**-32
    a, b = np.ones((1, 1, terms), np.float32), np.full((1, terms, 1), tiny, np.float32)
    b[0, 0] = 1
    assert run(forced(ops.product, form), a, b).item() - 1 == pytest.approx(terms * tiny, rel=0.15)


@pytest.mark.parametrize(
    ("dtype", "knobs"),
    [
        (np.float16, {"SWAP": 1, "ROWS": 12, "COLUMNS": 32}),
        (np.float64, {"INDEX": 64}),
        (np.float32, {"VEC": 4, "ROWS": 8, "PANEL": 24}),
    ],
)
def test_other_types_and_tiles(ops, dtype, knobs):
    a, b = whole(2, 29, 200, dtype=dtype), whole(2, 200, 37, dtype=dtype)
    np.testing.assert_array_equal(run(forced(ops.product, **knobs), a, b), a.astype(float) @ b)


def test_every_work_item_of_a_wide_tile_writes_its_own_sums(ops):
    a, b = whole(1, 40, 20, dtype=np.float16), whole(1, 20, 150, dtype=np.float16)
    op = forced(ops.product, "gpu", GROUP=256, COLUMNS=128)
    np.testing.assert_array_equal(run(op, a, b), a.astype(float) @ b)


def test_integers_wrap(ops):
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 1, 20, 20), np.int32)
    np.testing.assert_array_equal(run(forced(ops.product), a, b), a @ b)


@FORMS
@pytest.mark.parametrize(("groups", "step"), [(1, 1), (3, 1), (2, 2)])
def test_a_grouped_filter_with_padding_and_two_results(ops, form, groups, step):
    x, w, bias = whole(2, 6, 9, 21), whole(18, 6 // groups, 3, 3), whole(18)
    padded = torch.nn.functional.pad(torch.tensor(x), (1, 1, 1, 1), value=2).double()
    total = torch.nn.functional.conv2d(padded, torch.tensor(w).double(), stride=step, groups=groups).numpy()
    y, more = run(forced(ops.filter, form, SWAP=1), x, w, bias, step)
    np.testing.assert_array_equal(y, np.maximum(total + bias[:, None, None], 0))
    np.testing.assert_array_equal(more, total + np.arange(total.shape[2])[:, None])


def test_a_window_that_cuts_a_group_is_still_right(ops):
    arguments, window = (whole(1, 4, 5, 5), whole(6, 2, 3, 3), whole(6)), np.s_[:, 1:5, :, :]
    op = forced(ops.filter, SWAP=1)
    np.testing.assert_array_equal(op(*arguments, window=window)[1][window], op(*arguments)[1][window])


def test_nested_sums_and_groups_of_axes(ops):
    a, b = whole(3, 4, 5, 6, 7), whole(6, 7, 18)
    np.testing.assert_array_equal(run(forced(ops.tensordot), a, b), np.tensordot(a, b))


def test_the_epilogue_may_test_the_bounds_of_a_group_of_axes(ops):
    a, b, scales = whole(9, 7), whole(7, 3, 20), whole(2, 20)
    expected = np.tensordot(a, b, 1) * np.pad(scales, ((0, 1), (0, 0)), constant_values=1)
    np.testing.assert_array_equal(run(forced(ops.scaled), a, b, scales), expected)


def test_a_read_that_may_fail_is_left_to_a_kernel_that_checks(ops):
    a, b = whole(20, 12), whole(10, 20)
    np.testing.assert_array_equal(run(forced(ops.shifted), a, b, 2), a[:, 2:] @ b)
    assert schedule_of(forced(ops.shifted), a, b, 3) == "general"
    with pytest.raises(IndexError):
        forced(ops.shifted)(a, b, 3)


def test_factors_may_gather_and_the_epilogue_may_fail(ops):
    a, b, table, op = whole(4, 19), whole(19, 21), whole(7), forced(ops.gathered)
    rows, picks = np.array([3, 9, 0, 0, -1], np.int32), np.arange(21, dtype=np.int32) % 7
    chosen = np.where(((rows >= 0) & (rows < 4))[:, None], a[rows % 4], 1)
    np.testing.assert_array_equal(run(op, a, rows, b, table, picks), chosen @ b + table[picks])
    with pytest.raises(IndexError):
        op(a, rows, b, table, picks + 1)


@FORMS
def test_the_epilogue_s_indices_may_need_64_bits(ops, form):
    a, b, steps = np.zeros((9, 4), np.float32), whole(4, 9), np.arange(9)
    np.testing.assert_array_equal(run(forced(ops.ramp, form), a, b, 2**28), np.outer(steps, steps) * 2**28)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n", "taken"),
    [
        *((256, 256, 256, True), (1, 256, 256, False), (256, 256, 1, False), (256, 0, 256, False)),
        *((16, 2**23, 16, True), (16, 2**26, 16, False)),
    ],
)
def test_only_matrices_of_some_size_are_taken(ops, gpu, m, k, n, taken):
    one = opkiln.device().tensor(np.zeros(k + 512, np.float32))
    a, b = one.strided((1, m, k), (0, 1, 1), 0), one.strided((1, k, n), (0, 1, 1), 0)
    launches = steer(ops.product, Steering(gpu=gpu)).plan(a, b).kernels
    # A few rows are taken with vectors along the sum.
    assert (launches[0].schedule == "contraction") == (taken or (k > 0 and 1 in (m, n)))


@pytest.mark.parametrize(
    ("value", "found"),
    [
        ("tanh(sum(exp(a[i, k]) * (b[k, j] - 1) for k in N))", True),
        ("sum(a[i, k] + b[k, j] for k in N)", True),
        ("sum(a[i, k] * b[k, j] for k in N) * sum(a[i, k] * b[j, k] for k in N)", True),
        ("sum(a[i, k] * b[j, k] for k in N) if rarely(a[i, j] > 9) else sum(a[i, k] * b[k, j] for k in N)", False),
        ("sum(max(a[i, k], b[k, j], a[i, j]) for k in N)", False),
        ("sum(f32(a[i, k] < b[k, j]) for k in N)", True),
        ("f32(count(a[i, k] < b[k, j] for k in N))", False),
        ("max(a[i, k] * b[k, j] for k in N)", False),
        ("sum(a[i, k] * b[k, j] for k in N if k != j)", True),
        ("sum(a[i, k] * b[k, j] for k in N if i + k != j)", False),
        ("sum(a[i, k] * b[k, j] for k in 0..j)", False),
        ("sum(a[i, k] * b[i, k] for k in N) + a[i, j]", False),
    ],
)
def test_the_form_decides_who_gets_the_kernel(value, found):
    spec = f"op f(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N]) {{\n for i in N, j in N {{ y[i, j] = {value} }}\n}}\n"
    kernels = manifest.read(generate([check_text(spec)])["manifest.json"])["ops"]["f"]["kernels"]
    assert any(kernel["schedule"] == "contraction" for kernel in kernels) == found
