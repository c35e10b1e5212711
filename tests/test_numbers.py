"""The rules of "Numbers" in the manual, held to exact values on the reference and on each kind of device."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.reference import evaluate
from opkiln.targets.package import generate
from opkiln_runtime.package import from_files


@pytest.fixture(params=["reference", "opencl", "gles"])
def run(request):
    """Calls the one op `f` of a spec."""

    def call(spec, *arguments, **named):
        if request.param == "reference":
            return compiled(spec, "opencl").reference(*arguments, **named)
        device = request.getfixturevalue("gles") if request.param == "gles" else opkiln.device()
        return compiled(spec, request.param)(*arguments, **named, device=device)

    return call


with_f64 = pytest.mark.parametrize("run", ["reference", "opencl"], indirect=True)
on_devices = pytest.mark.parametrize("run", ["opencl", "gles"], indirect=True)


@cache
def compiled(spec, target):
    return from_files(generate([check_text(spec)], target=target)).f


@pytest.mark.parametrize("step", ["k", "int(ks[n])"])
def test_a_subscript_that_wraps_past_64_bits_reads_nothing_outside(step):
    op = opkiln.compile(f"""
        op f(x: f32[N], ks: i64[N], k: int) -> (y: f32[N]) {{
            for n in N {{ y[n] = x[min(max({step}, 0) * 3 + n, N - 1)] }}
        }}""").f
    k, around = (2**64 - 1) // 3, opkiln.device().tensor(np.arange(100, 164, dtype=np.float32))
    assert_array_equal(np.asarray(op(around[32:40], np.full(8, k), k)), [0, *range(132, 139)])


# ---- Integer sums ----

TOTALS = """op f(x: u8[N]) -> (total: i64[], by_hand: f32[], average: f32[], low: i32[]) {
    total = sum(x)
    by_hand = sum(x) / N
    average = mean(x)
    low = sum(x)
}"""


@on_devices
@pytest.mark.parametrize("length", [1000, 2**31 // 255, 2**31 // 255 + 1])
def test_a_sum_of_bytes_does_not_wrap(run, length):
    total, by_hand, average, low = run(TOTALS, np.full(length, 255, np.uint8))
    assert (total, low) == (255 * length, np.int64(255 * length).astype(np.int32))
    assert_allclose([by_hand, average], 255, rtol=3e-7)


@pytest.mark.parametrize(("name", "dtype", "long"), [("i32", np.int32, "i64"), ("u32", np.uint32, "u64")])
def test_sums_products_and_scans_have_64_bits_and_their_terms_wrap(run, name, dtype, long):
    spec = f"""op f(x: {name}[N]) -> (y: {long}[N]) {{
        for n in N {{ y[n] = sum(x[k] for k in 0..n + 1) + prod(x[k] for k in 2) + sum(x[k] * x[k] for k in N) }}
    }}"""
    x = np.iinfo(dtype).max - np.arange(0, 70_000, 1000, dtype=dtype)
    assert_array_equal(run(spec, x), x.cumsum() + x[:2].prod() + (x * x).sum())


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32])
def test_a_matrix_product_of_integers_adds_up_as_numpy_sums_do(run, dtype):
    spec = """op f<T: i16 | u16 | i32>(a: T[M, K], b: T[K, N]) -> (y: i64[M, N]) {
        for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) }
    }"""
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.max // 2, limits.max, (2, 16, 16), dtype)
    assert_array_equal(run(spec, a, b), (a.astype(np.int32)[:, :, None] * b.astype(np.int32)).sum(1))


@pytest.mark.parametrize(("name", "dtype"), [("i32", np.int32), ("u32", np.uint32)])
def test_a_count_keeps_its_64_bits_beside_a_shorter_integer(name, dtype):
    spec = f"op f(x: {name}[N]) -> (y: i64[]) {{ y = (count(x > 0) + 1) * x[0] }}"
    assert compiled(spec, "opencl").reference(np.full(3, 2**31 - 1, dtype)) == 4 * (2**31 - 1)


@pytest.mark.parametrize(
    "call", ["plus(t, x)", "plus(x, t)", "plus(x - sum(x), x)", "short(t) + x", "short(x - sum(x)) + x"]
)
def test_a_sum_goes_to_an_op_that_needs_32_bits(call):
    spec = f"""
    op plus<T: integer>(a: T[N], b: T[N]) -> (y: T[N]) {{ y = a + b }}
    op short<T: i32 | f32>(a: T[N]) -> (y: T[N]) {{ y = a }}
    op f(x: i32[N]) -> (y: i32[N]) {{
        let t = x - sum(x)
        y = {call}
    }}"""
    found = evaluate(check_text(spec).ops[-1], {}, {"x": np.array([1, 5], np.int32)})
    assert found.outputs["y"].array.tolist() == [-4, 4]


def test_saturate_is_exact_for_a_float_target_too():
    op = compiled("op f(x: i32[N]) -> (y: f64[N]) { y = saturate(x * x) }", "opencl")
    assert op.reference(np.array([100_000], np.int32)) == 1e10


def test_the_accumulator_is_short_while_the_total_fits():
    def short(depth):
        # A GPU leaves fewer long sums to its row kernel.
        codes = opkiln.device().tensor(np.zeros((128, depth), np.uint8), scale=1.0, zero_point=0)
        (launch,) = ops.dense.plan(codes, codes).kernels
        assert launch.schedule == "contraction"
        return "-DTYPE_short_sum1=i32" in launch.options

    assert short(2**31 // 255**2)
    assert not short(2**31 // 255**2 + 1)


@pytest.mark.parametrize(("rows", "depth"), [(1, 34_000), (8, 34_000), (8, 33_000)])
def test_a_long_quantized_matrix_product_does_not_wrap(rows, depth):
    device = opkiln.device()
    a, b = (
        device.tensor(np.full(shape, 255, np.uint8), scale=1 / 255, zero_point=0)
        for shape in ((rows, depth), (depth, rows))
    )
    assert_array_equal(ops.matmul(a, b, out_scale=200.0, out_zero_point=0).numpy(), np.full((rows, rows), depth // 200))


# ---- Integers that become floats ----

LARGE = np.array([1_700_000_001, 16_777_217, 3], np.int64)


@with_f64
def test_an_integer_becomes_a_float_as_precise_as_its_target(run):
    spec = """
    fn third(v) = v / 3
    op halved<T: float>(v: T[N]) -> (y: T[N]) { y = v / 2 }
    op f<T: i64 | f32>(x: T[N]) -> (y: f64[9, N], called: f64[N]) {
        temp copy: T[N]
        copy = x
        let whole = x / 3
        let first = copy[0] / 3
        for n in N {
            let local = third(x[n])
            y[0, n] = x[n] / 3
            y[1, n] = sqrt(x[n]) + x[n] * 0.5
            y[2, n] = local if local > 2 else x[n]
            y[3, n] = (whole[n + 1] ?? 0) + whole[n]
            y[4, n] = first
            y[5, n] = mean(x[k] for k in N)
            y[6, n] = max(x[k] / 3 for k in N)
            y[7, n] = fold(acc / 3 + x[k] if acc < 1e12 else acc for k in N with acc = 0)
            y[8, n] = f32(x[n]) / 1
        }
        copy = 0
        called = halved(whole)
    }"""
    x = LARGE.astype(np.float64)
    y, called = run(spec, LARGE)
    rows = [x / 3, np.sqrt(x) + x / 2, np.where(x > 6, x / 3, x), (np.append(x[1:], 0) + x) / 3, x[0] / 3, x.mean()]
    rows += [x[0] / 3, (x[0] / 3 + x[1]) / 3 + x[2], x.astype(np.float32)]
    assert_allclose(y, np.broadcast_arrays(*rows), rtol=1e-15)
    assert_allclose(called, x / 6, rtol=1e-15)


@with_f64
def test_a_reduction_of_a_whole_tensor_is_as_precise_as_its_target(run):
    spec = "op f(x: i32[N]) -> (y: f64[]) { y = sum(x / 3) + mean(x) }"
    assert_allclose(run(spec, LARGE.astype(np.int32)), 2 * LARGE.sum() / 3, rtol=1e-15)


@pytest.mark.parametrize("symbol", ["<", "<=", "==", "!=", ">", ">="])
@pytest.mark.parametrize("literal", ["1e9", "999999999.5", "2.00000001"])
def test_an_integer_compares_exactly_with_a_float_literal(symbol, literal):
    op = check_text(f"op f<T: number>(x: T[N]) -> (y: bool[N]) {{ y = x {symbol} {literal} }}").ops[0]
    values = [2, 3, 10**9 - 1, 10**9, 10**9 + 1]
    found = evaluate(op, {"T": "i32"}, {"x": np.array(values, np.int32)}).outputs["y"].array
    assert found.tolist() == [eval(f"{value} {symbol} {literal}") for value in values]


# ---- Casts ----


@pytest.mark.parametrize("there", ["cast(x, dtype = f16)", "f16(x)", "stored"])
def test_fusion_keeps_the_rounding_of_a_cast(run, there):
    spec = f"""import conversion
    op f(x: f32[N]) -> (y: f32[N]) {{
        temp stored: f16[N]
        stored = f16(x)
        let short = {there}
        y = cast(short, dtype = f32)
    }}"""
    assert run(spec, np.array([2049, 70_000], np.float32)).tolist() == [2048, np.inf]


@on_devices
def test_a_cast_keeps_a_product_out_of_a_multiply_add(run):
    x = np.linspace(1e6, 9e6, 37, dtype=np.float32)
    assert not run("op f(x: f32[N], c: f32[N]) -> (y: f32[N]) { y = f32(x * 0.3) - c }", x, x * np.float32(0.3)).any()


@pytest.mark.parametrize(("source", "cast", "value"), [("f32", "f16", 2049), ("f64", "f32", 2**24 + 1)])
def test_the_bounds_of_a_cast_leave_out_the_unrounded_value(source, cast, value):
    op = check_text(f"op f(x: {source}[N]) -> (y: {source}[N]) {{ y = {cast}(x) }}").ops[0]
    x = np.array([value], f"float{source[1:]}")
    y = evaluate(op, {}, {"x": x}).outputs["y"]
    assert y.compare(x - 1) is None
    assert y.compare(x) is not None


# ---- One value is one value ----

SCORES = np.random.default_rng(0).uniform(1e6, 9e6, (5, 37)).astype(np.float32)


@on_devices
@pytest.mark.parametrize("value", ["x * 0.3", "x * 0.3 + x * x * 1e-7", "-(x * 0.3) if x > 0 else x"])
def test_the_largest_log_probability_is_zero(run, value):
    spec = f"""import softmax
    op f(x: f32[M, N]) -> (y: f32[M, N]) {{
        temp s: f32[M, N]
        s = {value}
        y = log_softmax(s)
    }}"""
    assert_array_equal(run(spec, SCORES).max(1), 0)


@on_devices
def test_a_short_temp_is_the_same_in_both_uses(run):
    spec = """import reduction
    op f(x: f32[M, N]) -> (y: f32[M, N]) {
        temp s: f16[M, N]
        s = x * 0.001
        let top = reduce_max(s, axis = 1, keepdims = true)
        let rounded = f16(top)
        y = s - rounded
    }"""
    assert_array_equal(run(spec, SCORES).max(1), 0)


@on_devices
def test_a_quotient_is_the_same_in_a_loop_and_outside(run):
    spec = """op f(x: f32[M, N], d: f32[M]) -> (y: f32[M]) {
        temp p: f32[M, N]
        for m in M, n in N { p[m, n] = sqrt(x[m, n]) / d[m] }
        for m in M { y[m] = max(p[m, k] for k in N) - p[m, 0] }
    }"""
    x = np.sort(SCORES.T)[:, ::-1].copy()
    assert not run(spec, x, x[:, 1].copy()).any()
