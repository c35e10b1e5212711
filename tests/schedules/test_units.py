"""Products on matrix units. Inputs are small whole numbers, so that every sum is exact."""

import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.reference.precision import blocked_depth, unit_depth
from opkiln.targets.package import generate
from opkiln_runtime import layouts
from opkiln_runtime.calls import binding, planning
from opkiln_runtime.package import from_files
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_contraction import whole
from tests.targets.c.probing import GPU
from tests.targets.opencl.clang import as_ptx, needs_clang

SPECS = """
op product<T: float>(a: T[M, K], b: T[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) }
}

op bytes<A: i8 | u8, B: i8 | u8>(a: A[M, K], b: B[N, K]) -> (y: i32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[j, k] for k in K) }
}

op gated(x: f16[L, I], w: f16[O, I], v: f16[O, I]) -> (y: f32[L, O]) {
    for l in L, o in O { y[l, o] = sum(x[l, i] * w[o, i] for i in I) * max(sum(v[o, k] * x[l, k] for k in I), 1) }
}

op mixed<W: i8 | bf16 | f32>(x: f32[L, I], w: W[O, I]) -> (y: f32[L, O]) {
    for l in L, o in O { y[l, o] = sum(bf16(x[l, i] * 3) * w[o, i] for i in I) }
}

op singles(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
    for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) }
}
"""
# What the PTX manual says that the two instructions do, for a group whose `tiles` have room at their end.
EMULATION = """
#define SHARED(n) tiles[sizeof_tiles + (get_local_id(0) / 32 * 32 + (n)) * 6]
#define sizeof_tiles 6144
#define FUNCTION static inline __attribute__((always_inline))
#define LANE ((int)get_local_id(0) % 32)
FUNCTION uint4 ldmatrix(__local uint *tiles, uint address, int trans) {
    barrier(CLK_LOCAL_MEM_FENCE);
    SHARED(LANE) = address;
    barrier(CLK_LOCAL_MEM_FENCE);
    union { uint4 all; ushort b16[4][2]; } got;
    for (int m = 0; m < 4; m++) for (int e = 0; e < 2; e++) {
        const int row = trans ? LANE % 4 * 2 + e : LANE / 4, column = trans ? LANE / 4 : LANE % 4 * 2 + e;
        const uint word = tiles[(SHARED(8 * m + row) - (uint)(size_t)tiles) / 4 + column / 2];
        got.b16[m][e] = word >> column % 2 * 16;
    }
    return got.all;
}
float element(uint word, int k, int is_signed) {
    const ushort bits = word >> k % 2 * 16;
    const uchar byte = word >> k % 4 * 8;
    if (UNITS == 1) return vload_half(0, (const half *)&bits);
    return UNITS == 2 ? as_float((uint)bits << 16) : is_signed ? (char)byte : byte;
}
FUNCTION float4 mma(__local uint *tiles, __constant char *name, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
    const int per_word = name[0] == '1' ? 2 : 4;
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore4((uint4)(a0, a1, a2, a3), 0, &SHARED(LANE));
    vstore2((uint2)(b0, b1), 2, &SHARED(LANE));
    barrier(CLK_LOCAL_MEM_FENCE);
    union { float4 all; float c[4]; } d = {(float4)0};
    for (int i = 0; i < 4; i++) for (int k = 0; k < 8 * per_word; k++) {
        const int row = LANE / 4 + i / 2 * 8, column = LANE % 4 * 2 + i % 2;
        const int thread = k / per_word % 4, later = k / per_word / 4;
        d.c[i] += element((&SHARED(row % 8 * 4 + thread))[row / 8 + 2 * later], k, name[15] == 's')
            * element((&SHARED(column * 4 + thread))[4 + later], k, name[18] == 's');
    }
    return d.all;
}
"""


@pytest.fixture(scope="module")
def files():
    return generate([check_text(SPECS)])


@pytest.fixture(scope="module")
def specs(files):
    return from_files(files)


@pytest.fixture(scope="module")
def emulated(files):
    """The kernels as NVIDIA's compiler sees them, with each `asm` statement's own operands given to an emulation."""

    def operands(text):
        return re.findall(r'"[=+]?[rf]"\(([\w\[\] +]+)\)', text)

    def loading(match):
        *to, address = operands(match[0])
        copies = "".join(f"{each} = got.s{n}; " for n, each in enumerate(to))
        return (
            f"{{ const uint4 got = ldmatrix((__local uint *)tiles, {address}, {int('.trans' in match[0])}); {copies}}}"
        )

    def multiplying(match):
        found, names = (
            operands(match[0]),
            re.search(r"#if.*#endif", match[0], re.DOTALL)[0].replace("mma.sync.aligned.m16n8k", ""),
        )
        added = "".join(f"{each} += (int)d.s{n}; " for n, each in enumerate(found[:4]))
        return f"const float4 d = mma(tiles,\n{names}\n, {', '.join(found[4:])}); {added}"

    prelude = files["prelude.cl"].replace("#define MMA (PTX && NVIDIA >= 80)", f"#define MMA 1\n{EMULATION}")
    prelude = re.sub(r'asm volatile\("ldmatrix.*?"memory"\);', loading, prelude, flags=re.DOTALL)
    prelude = re.sub(r'asm volatile\(\s*#if UNITS.*?"r"\(second\)\);', multiplying, prelude, flags=re.DOTALL)
    prelude = re.sub(r"#if MMA(\s+asm volatile\(\"cp)", r"#if 0\1", prelude)
    with_tiles = r"#define \1(a, b, c, d, e, f) \1_(tiles, a, b, c, d, e, f)\nINLINE void \1_(__local uint *tiles, "
    prelude = re.sub(r"INLINE void (multiply_matrices_\w+)\(", with_tiles, prelude)
    roomy = {
        name: text.replace("tiles[TILES_LENGTH]", "tiles[sizeof_tiles + 6 * GROUP]") for name, text in files.items()
    }
    return from_files(roomy | {"prelude.cl": prelude})


def on_units(op, *arguments, stage="", options=(), knobs=None, levels=64, **named):
    name = f"{op.definition.name}{stage}_units_gpu"
    settings = {
        (name, knob): value for knob, value in ({"ROWS": 32, "COLUMNS": 64, "STAGES": 2} | (knobs or {})).items()
    }
    op = steer(op, Steering(True, frozenset([name]), settings, options={"LEVEL_SIZE": levels}))
    launch = op.plan(*arguments, **named).kernels[0]
    assert launch.name == name
    assert {f"-D{each}" for each in options} <= set(launch.options)
    return np.asarray(op(*arguments, **named))


def halves(*shape):
    return whole(*shape, dtype=np.float16)


def launches(op, *arguments, target=GPU, **named):
    bound = binding.bind(op.definition, [layouts.contiguous(*each) for each in arguments], named, data=False)
    return planning.plan_launches(op.definition, bound, None, target).launches


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "copies", "knobs"),
    [
        (150, 72, 136, (1, 2), {"ROWS": 128, "COLUMNS": 128}),
        (37, 1103, 21, (0, 0), {"STAGES": 4}),
        (5, 200, 72, (1, 2), {"ROWS": 16, "STAGES": 3, "CHUNKS": 8}),
        (70, 13, 24, (2, 0), {"ROWS": 16, "SWAP": 1}),
    ],
)
def test_sizes_need_not_fill_a_tile_or_a_chunk(specs, rows, depth, columns, copies, knobs):
    a, b, options = halves(rows, depth), halves(depth, columns), (f"ROW_COPY={copies[0]}", f"COLUMN_COPY={copies[1]}")
    assert_array_equal(on_units(specs.product, a, b, options=options, knobs=knobs), np.float32(a) @ b)


def test_a_view_is_copied_only_if_it_is_aligned_and_its_neighbours_never_count(specs):
    a, b = np.full((40, 64), np.nan, np.float16), halves(24, 80)
    for first, copies in ((8, 1), (4, 0)):
        a[:], a[:, first : first + 24] = np.nan, halves(40, 24)
        view = opkiln.device().tensor(a)[:, first : first + 24]
        assert_array_equal(
            on_units(specs.product, view, b, options=[f"ROW_COPY={copies}"]), np.float32(halves(40, 24)) @ b
        )


def test_an_infinity_meets_no_padding(specs):
    a, b = np.ones((20, 13), np.float16), np.ones((13, 20), np.float16)
    a[3, 12] = b[12, 5] = np.inf
    assert_array_equal(on_units(specs.product, a, b), np.float32(a) @ b)


def test_long_sums_go_in_runs(specs):
    a, b = halves(20, 264), halves(264, 24)
    assert_array_equal(on_units(specs.product, a, b, levels=4), np.float32(a) @ b)


def full_range(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(("left", "right", "depth"), [("i1", "i1", 80), ("u1", "i1", 77)])
def test_bytes_keep_their_signs(specs, left, right, depth):
    a, b = full_range(left, 33, depth), full_range(right, 70, depth)
    assert_array_equal(on_units(specs.bytes, a, b), np.int32(a) @ b.T)


def test_codes_count_from_their_zero_points():
    device, x, w = opkiln.device(), full_range("u1", 20, 48), full_range("i1", 24, 48)
    tensors = device.tensor(x, scale=1.0, zero_point=128), device.tensor(w, scale=1.0, zero_point=0)
    options = ["UNITS=3", "ROW_COPY=0", "COLUMN_COPY=1"]
    found = on_units(ops.dense, *tensors, options=options, out_scale=1024.0, out_zero_point=128)
    assert_array_equal(found, np.clip(np.rint((np.int32(x) - 128) @ w.T / 1024) + 128, 0, 255))
    assert "units" not in ops.dense.plan(device.tensor(x, scale=1.0, zero_point=3), tensors[1]).kernels[0].name


def test_two_sums_share_their_rows(specs, rows=32):
    x, w, v = halves(40, 48), halves(70, 48), -halves(70, 48)[::-1].copy()
    assert_array_equal(
        on_units(specs.gated, x, w, v, knobs={"ROWS": rows}), (np.float32(x) @ w.T) * np.maximum(np.float32(x) @ v.T, 1)
    )


def test_a_cast_and_small_integers_are_short_enough(specs):
    x, w = whole(20, 40) * 37, full_range("i1", 30, 40)
    expected = np.float32((x * 3).astype(ml_dtypes.bfloat16)) @ w.T
    assert_array_equal(on_units(specs.mixed, x, w, options=["UNITS=2"]), expected)


@pytest.mark.parametrize(("layout", "channels", "stage"), [("NHWC", 16, "_2"), ("NCHW", 3, "_1")])
def test_a_convolution_has_zeros_beyond_its_border(layout, channels, stage):
    x, w, bias = halves(2, channels, 7, 5), halves(20, channels, 3, 3), halves(20)
    expected = torch.nn.functional.conv2d(*(torch.tensor(each).float() for each in (x, w, bias)), padding=1).numpy()
    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    found = on_units(ops.conv2d, x.transpose(order).copy(), w, bias, stage=stage, pad=1, layout=layout)
    assert_array_equal(found, expected.transpose(order))


def test_nothing_is_narrowed(specs, files):
    def schedule(op, *types, target=GPU):
        return launches(op, *((each, (512, 512)) for each in types), target=target)[0].schedule

    assert schedule(specs.product, "bf16", "bf16") == schedule(specs.mixed, "f32", "bf16") == "units"
    assert schedule(specs.product, "f32", "f32") == schedule(specs.mixed, "f32", "f32") == "contraction"
    assert schedule(specs.product, "f16", "f16", target=GPU._replace(matrix_units=False)) == "contraction"
    assert "units" not in files["_singles.cl"]


@pytest.mark.parametrize(("swap", "dtype"), [(0, np.float16), (1, ml_dtypes.bfloat16)])
def test_the_instructions_get_the_registers_that_they_need(emulated, swap, dtype):
    a, b = whole(72, 40, dtype=dtype), whole(40, 72, dtype=dtype)
    found = on_units(emulated.product, a, b, knobs={"ROWS": 64, "SWAP": swap})
    assert_array_equal(found, np.float32(a) @ np.float32(b))


def test_so_do_those_for_two_sums(emulated):
    # With more rows, the emulation crashes on Intel's CPU driver. It is right on PoCL and under Oclgrind.
    test_two_sums_share_their_rows(emulated, 16)


@pytest.mark.parametrize(("left", "right"), [("i1", "i1"), ("u1", "i1"), ("i1", "u1"), ("u1", "u1")])
def test_so_do_those_for_bytes(emulated, left, right):
    test_bytes_keep_their_signs(emulated, left, right, 48)


@needs_clang
@pytest.mark.parametrize(("op", "type_"), [("product", "f16"), ("product", "bf16"), ("bytes", "i8")])
def test_the_instructions_assemble(specs, op, type_, tmp_path):
    (launch,) = launches(getattr(specs, op), *[(type_, (4096, 4096))] * 2)
    ptx = as_ptx(getattr(specs, op), opkiln.device(), launch)
    assert all(each in ptx for each in ("cp.async.cg", "ldmatrix", "mma.sync"))
    if shutil.which("ptxas"):
        (tmp_path / "units.ptx").write_text(ptx)
        subprocess.run(["ptxas", "-arch=sm_80", "-c", "units.ptx"], cwd=tmp_path, check=True)


def test_the_bound_covers_a_unit_that_cuts_every_term_off():
    """Each term after a run's first is just too small to change that."""
    terms = np.full((4, 1024), 2.0**-23 * (1 - 2.0**-10))
    terms[:, 0] = 1
    error = 1 - 4 / terms.sum()
    assert blocked_depth(np.array(4096)) * 2.0**-24 < error < unit_depth(np.array(4096)) * 2.0**-24
