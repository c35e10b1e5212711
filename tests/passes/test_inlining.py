import numpy as np
import pytest

from opkiln.ir.expressions import Load, Reduce
from opkiln.passes import sweep_index
from opkiln.passes.inlining import reasons_to_keep
from opkiln.reference import Operand
from tests.passes.specs import USER, Optimized, data

MATMUL = """
op matmul(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) }
}
"""
CONV = """
op conv(x: f32[N, C, H], w: f32[O, C, K]) -> (y: f32[N, O, OH]) {
    require H >= K, "too short"
    dim OH = H - K + 1
    for n in N, o in O, i in OH { y[n, o, i] = sum(x[n, c, i + u] * w[o, c, u] for c in C, u in K) }
}
op relu(x: f32[*S]) -> (y: f32[*S]) { y = max(x, 0) }
"""
GATHER = """
op gather(x: f32[V], ids: i32[N]) -> (y: f32[N]) {
    for n in N { y[n] = x[ids[n]] }
}
"""


def assert_one_block(spec):
    assert (len(spec.blocks), spec.temps) == (1, [])


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f16", np.float16)])
def test_biased_softmax_is_one_sweep(name, dtype):
    spec = Optimized(USER.read_text(), "biased_softmax")
    assert_one_block(spec)
    assert sweep_index(spec.blocks[0]) is spec.blocks[0].indices[-1]
    spec.agrees({"T": name}, scores=data(2, 3, 5, dtype=dtype), bias=data(5, dtype=dtype))


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f16", np.float16)])
def test_add_rms_norm_is_one_sweep_with_two_stores(name, dtype):
    spec = Optimized(USER.read_text(), "add_rms_norm")
    assert_one_block(spec)
    assert len(spec.blocks[0].stores) == 2
    x = data(3, 9, dtype=dtype)
    spec.agrees({"T": name}, x=x, residual=x[::-1], weight=data(9, dtype=dtype))


@pytest.mark.parametrize("body", ["softmax(x * s, axis = axis)", "log(softmax(x * s, axis = axis)) * x"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis_takes_the_maps_around_it(body, axis):
    spec = Optimized(f"import softmax\nop f<T: float>(x: T[*S], s: f32, axis: int) -> (y: T[*S]) {{ y = {body} }}")
    assert_one_block(spec)
    spec.agrees(x=data(2, 3, 4), s=0.5, axis=axis)


@pytest.mark.parametrize(
    "last", ["for *r in R, n in N { y[*r, n] = e[*r, n] / sum(e[*r, k] for k in N) }", "y = softmax(e)"]
)
def test_sweeps_over_the_same_rows_are_one(last):
    spec = Optimized(f"""import softmax
        op f(x: f32[*R, N]) -> (y: f32[*R, N]) {{
            temp e: f32[*R, N]
            for *r in R, n in N {{ e[*r, n] = exp(x[*r, n] - max(x[*r, k] for k in N)) }}
            {last}
        }}""")
    assert_one_block(spec)
    spec.agrees(x=data(2, 3, 7))


def test_row_statistics_feed_the_sweep():
    spec = Optimized("""
        op f(x: f32[*R, N]) -> (y: f32[*R, N]) {
            temp m: f32[*R]
            temp v: f32[*R]
            temp scale: f32[*R]
            for *r in R { m[*r] = mean(x[*r, k] for k in N) }
            for *r in R { v[*r] = mean((x[*r, k] - m[*r]) ** 2 for k in N) }
            scale = rsqrt(v + 1e-5)
            for *r in R, n in N { y[*r, n] = (x[*r, n] - m[*r]) * scale[*r] }
        }""")
    assert_one_block(spec)
    assert len(spec.nodes(Reduce)) == 2
    spec.agrees(x=data(2, 3, 7))


@pytest.mark.parametrize("body", ["relu(conv(x, w) + b)", "relu(add(conv(x, w), b))"])
def test_an_epilogue_joins_its_contraction(body):
    signature = "op f(x: f32[N, C, H], w: f32[O, C, K], b: f32[O, 1]) -> (y: f32[N, O, H - K + 1])"
    spec = Optimized(f"import elementwise\n{CONV}{signature} {{ y = {body} }}")
    assert_one_block(spec)
    spec.agrees(x=data(2, 3, 6), w=data(4, 3, 2), b=data(4, 1))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("matmul(max(a, 0), b)", 1),
        ("matmul(exp(a), b)", 2),
        ("matmul(matmul(a, b), b)", 2),
        ("matmul(softmax(a), b)", 2),
        ("softmax(matmul(a, b) * 0.5)", 2),
        ("matmul(a, b) + matmul(b, a)", 2),
    ],
)
def test_real_work_is_not_repeated(body, count):
    spec = Optimized(f"import softmax\n{MATMUL}op f(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N]) {{ y = {body} }}")
    assert len(spec.blocks) == count
    spec.agrees(a=data(4, 4), b=data(4, 4).T)


@pytest.mark.parametrize(("value", "count"), [("x * 2", 1), ("tanh(x)", 2)])
def test_only_cheap_maps_enter_a_window(value, count):
    spec = Optimized(f"""
        op f(x: f32[N]) -> (y: f32[N]) {{
            temp t: f32[N]
            t = {value} + 1
            for n in N {{ y[n] = sum(t[n + u - 1] ?? 5 for u in 3) }}
        }}""")
    assert len(spec.blocks) == count
    assert not any(load.proved for load in spec.nodes(Load) if len(load.free) == 2)
    spec.agrees(x=data(6))


def test_an_integer_temp_still_wraps():
    spec = Optimized("op f(x: u8[N]) -> (y: i32[N]) {\n temp t: u8[N]\n t = x + 200\n y = t * 2 }")
    assert_one_block(spec)
    assert spec.agrees(x=np.array([100], np.uint8))[0].tolist() == [88]


def test_a_quantized_temp_still_rounds():
    spec = Optimized("op f<T: number>(x: T[N]) -> (y: T[N]) {\n temp t: T[N]\n t = saturate(x / 4)\n y = t * 4 }")
    assert_one_block(spec)
    assert spec.agrees({"T": "qu8"}, x=Operand(np.array([5, 11], np.uint8)))[0].tolist() == [4, 12]


def test_a_float_temp_is_not_rounded():
    spec = Optimized("op f(x: f32[N]) -> (y: f32[N]) {\n temp t: f16[N]\n t = x * 2\n y = t / 2 }")
    assert spec.agrees(x=np.array([2049], np.float32))[0].tolist() == [2049]


def test_a_cast_is_rounded():
    spec = Optimized("op f(x: f32[N]) -> (y: f32[N]) {\n temp t: f32[N]\n t = f16(x)\n y = t * 2 }")
    assert spec.agrees(x=np.array([2049], np.float32))[0].tolist() == [4096]


@pytest.mark.parametrize(("read", "count"), [("t[n] * 2", 1), ("t[n] if n == 0 else 0", 2), ("t[n // 5]", 2)])
def test_a_checked_read_raises_even_if_its_reader_skips_it(read, count):
    spec = Optimized(f"""{GATHER}
        op f(x: f32[V], ids: i32[N]) -> (y: f32[N]) {{
            temp t: f32[N]
            t = gather(x, ids)
            for n in N {{ y[n] = {read} }}
        }}""")
    assert len(spec.blocks) == count
    assert "outside" in spec.agrees(x=data(3), ids=np.array([0, 1, 3], np.int32))
    spec.agrees(x=data(3), ids=np.array([0, 1, 2], np.int32))


@pytest.mark.parametrize("flag", [0, 1])
def test_each_branch_of_a_producer_gets_the_epilogue(flag):
    spec = Optimized("""
        op f(x: f32[N, N], flag: int) -> (y: f32[N]) {
            temp t: f32[N]
            if flag == 1 {
                for n in N { t[n] = sum(x[n, k] for k in N) }
            } else {
                for n in N { t[n] = max(x[k, n] for k in N) }
            }
            y = tanh(t)
        }""")
    assert (len(spec.blocks), spec.temps) == (2, [])
    spec.agrees(x=data(3, 3), flag=flag)


def test_a_value_is_not_carried_past_a_store_to_what_it_reads():
    spec = Optimized("""
        op f(x: f32[N]) -> (y: f32[N], z: f32[N]) {
            temp t: f32[N]
            y = x
            z = x
            repeat s in 3 {
                t = y * 2
                y = y + 1
                z = t + y
            }
        }""")
    spec.agrees(x=data(4))


def test_a_long_chain_stays_bounded():
    steps = "\n".join("for n in N { t[n] = tanh(t[n]) + (t[n + 1] ?? 0) * 0.5 }" for _ in range(60))
    spec = Optimized(f"op f(x: f32[N]) -> (y: f32[N]) {{\n temp t: f32[N]\n t = x\n{steps}\n y = t }}")
    assert len(spec.nodes(Load)) < 4 * 60
    spec.agrees(x=data(4))


@pytest.mark.parametrize(
    ("temp", "result", "reason"),
    [
        ("exp(exp(x[i, i]))", "sum(t[k] * x[i, k] for k in N)", "read too often"),
        ("sum(x[i, k] for k in N)", "t[i] + t[N - 1 - i]", "would repeat"),
        ("x[i, at[i]]", "t[0]", "is checked"),
    ],
)
def test_a_temp_that_stays_has_a_reason(temp, result, reason):
    optimized = Optimized(f"""
    op f(x: f32[N, N], at: i32[N]) -> (y: f32[N]) {{
        temp t: f32[N]
        for i in N {{ t[i] = {temp} }}
        for i in N {{ y[i] = {result} }}
    }}""")
    (said,) = reasons_to_keep(optimized.op).values()
    assert reason in said
