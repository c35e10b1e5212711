"""Products on matrix units. Inputs are small whole numbers, so that every sum is exact."""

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
from tests.schedules.emulation import with_emulation
from tests.schedules.test_contraction import whole
from tests.targets.c.probing import GPU
from tests.targets.opencl.clang import assembled, needs_clang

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


@pytest.fixture(scope="module")
def files():
    return generate([check_text(SPECS)])


@pytest.fixture(scope="module")
def specs(files):
    return from_files(files)


@pytest.fixture(scope="module")
def emulated(files):
    return with_emulation(files)


def on_units(op, *arguments, stage="", options=(), knobs=None, levels=64, **named):
    name = f"{op.definition.name}{stage}_units_gpu"
    settings = {
        (name, knob): value for knob, value in ({"ROWS": 32, "COLUMNS": 64, "STAGES": 2} | (knobs or {})).items()
    }
    op = steer(op, Steering(True, frozenset([name]), settings, options={"LEVEL_SIZE": levels}))
    launch = op.plan(*arguments, **named).kernels[1 if (knobs or {}).get("PACKS") else 0]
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
        (150, 136, 136, (1, 2), {"WARP_GROUPS": 1, "ROWS": 128, "COLUMNS": 128, "STAGES": 3}),
        (300, 75, 69, (3, 3), {"PACKS": 3}),
        (70, 72, 21, (3, 1), {"PACKS": 3, "SWAP": 1, "WARP_GROUPS": 1, "ROWS": 64, "STAGES": 3}),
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


@pytest.mark.parametrize(
    ("layout", "channels", "stage", "packs"), [("NHWC", 16, "_2", 2), ("NCHW", 3, "_1", 0), ("NCHW", 3, "_1", 3)]
)
def test_a_convolution_has_zeros_beyond_its_border(layout, channels, stage, packs):
    x, w, bias = halves(2, channels, 7, 5), halves(20, channels, 3, 3), halves(20)
    expected = torch.nn.functional.conv2d(*(torch.tensor(each).float() for each in (x, w, bias)), padding=1).numpy()
    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    found = on_units(
        ops.conv2d, x.transpose(order).copy(), w, bias, stage=stage, knobs={"PACKS": packs}, pad=1, layout=layout
    )
    assert_array_equal(found, expected.transpose(order))


def test_only_what_would_be_computed_for_many_tiles_is_packed():
    def packed(op, *shapes, **named):
        first = launches(op, *(("f16", each) for each in shapes), **named)[0]
        return next((int(each[-1]) for each in first.options if each.startswith("-DPACKING=")), 0)

    assert packed(ops.matmul, (4096, 4096), (4096, 4096)) == packed(ops.matmul, (31, 33), (33, 35)) == 0
    assert packed(ops.matmul, (4001, 4003), (4003, 3997)) == 3
    assert packed(ops.conv2d, (32, 14, 14, 256), (256, 256, 3, 3), layout="NHWC") == 2
    # An image would take nine times its size.
    assert packed(ops.conv2d, (512, 256, 56, 56), (256, 256, 3, 3)) == 1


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
def test_the_instructions_assemble(specs, op, type_):
    (launch,) = launches(getattr(specs, op), *[(type_, (4096, 4096))] * 2)
    ptx = assembled(getattr(specs, op), opkiln.device(), launch)
    assert all(each in ptx for each in ("cp.async.cg", "ldmatrix", "mma.sync"))


def test_the_bound_covers_a_unit_that_cuts_every_term_off():
    """Each term after a run's first is just too small to change that."""
    terms = np.full((4, 1024), 2.0**-23 * (1 - 2.0**-10))
    terms[:, 0] = 1
    error = 1 - 4 / terms.sum()
    assert blocked_depth(np.array(4096)) * 2.0**-24 < error < unit_depth(np.array(4096)) * 2.0**-24


@pytest.mark.parametrize("first", [np.int8, np.uint8])
@pytest.mark.parametrize("second", [np.int8, np.uint8])
def test_dot_products_of_four_bytes_take_either_sign(specs, first, second):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, (rows, 208)).astype(each) for rows, each in ((70, first), (150, second)))
    knobs = {"BYTE_DOTS": 1, "ROWS": 64 if first is second else 16, "COLUMNS": 128}
    assert_array_equal(
        on_units(specs.bytes, a, b, knobs=knobs, options=["BYTE_DOTS=1"]), a.astype(int) @ b.astype(int).T
    )


@needs_clang
def test_a_gpu_without_matrix_units_takes_dot_products_of_bytes(specs):
    older, shapes = GPU._replace(matrix_units=False, byte_dots=True), [("i8", (2048, 2048))] * 2
    (launch,) = launches(specs.bytes, *shapes, target=older)
    ptx = assembled(specs.bytes, opkiln.device(), launch)
    assert "dp4a.s32.s32" in ptx
    assert "mma.sync" not in ptx
    assert launches(specs.bytes, *shapes, target=older._replace(byte_dots=False))[0].schedule == "contraction"
    assert launches(specs.product, *[("f16", (2048, 2048))] * 2, target=older)[0].schedule == "contraction"
