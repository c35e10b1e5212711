"""The methods for few rows, for windows that overlap and for short integers. Every sum is exact."""

import random
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln_runtime.layouts import contiguous
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_contraction import SMALL_TILE, whole
from tests.targets.c.building import needs_c
from tests.targets.c.probing import Call, Probe
from tests.targets.c.test_planners import assert_as_in_python

SPECS = """
op rows<T: f32 | i8 | i16, U: f32 | i32>(x: T[B, L, I], w: T[B, O, I]) -> (y: U[B, L, O]) {
    for b in B, l in L, o in O { y[b, l, o] = U(sum(x[b, l, i] * w[b, o, i] for i in I)) }
}

# The padding is 1, so that it shows.
op filter<T: f32 | i8, U: f32 | i32>(x: T[N, G, C, D, H, W], w: T[G, M, C, KD, KH, KW],
    step: int[3] in 1.., gap: int[3] in 1..)
    -> (y: U[N, G, M, ceildiv(D, step[0]), ceildiv(H, step[1]), ceildiv(W, step[2])]) {
    for n in N, g in G, m in M, h in ceildiv(D, step[0]), i in ceildiv(H, step[1]), j in ceildiv(W, step[2]) {
        y[n, g, m, h, i, j] = U(sum(
            (x[n, g, c, h * step[0] + t * gap[0], i * step[1] + u * gap[1] - 1, j * step[2] + v * gap[2] - 1] ?? 1)
            * w[g, m, c, t, u, v]
            for c in C, t in KD, u in KH, v in KW
        ))
    }
}
"""
PLANAR, CHANNELS_LAST = (0, 1, 2, 3, 4, 5), (0, 3, 4, 5, 1, 2)


@pytest.fixture(scope="module")
def ops():
    return opkiln.compile(SPECS)


def pinned(op, gpu=False, **knobs):
    name = f"{op.definition.name}_contraction_{'gpu' if gpu else 'cpu'}"
    return steer(op, Steering(gpu, frozenset([name]), {(name, knob): value for knob, value in knobs.items()}))


def options_of(op, *arguments, **keywords):
    launch, *_ = op.plan(*arguments, **keywords).kernels
    pairs = (each[2:].split("=") for each in launch.options if launch.schedule == "contraction")
    return {name: int(value) for name, value in pairs if value.isdecimal()}


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 64, 5), (1, 16 * 300, 1030), (4, 40, 77), (300, 48, 1)])
def test_few_rows_have_vectors_along_the_sum(ops, rows, depth, columns):
    x, w = whole(2, rows, depth), whole(2, columns, depth)
    assert options_of(ops.rows, x, w, dtype="f32")["METHOD"] == 1
    assert_array_equal(ops.rows(x, w, dtype="f32"), x @ w.mT)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "options"),
    [
        (1, 1300, 70, np.float32, {"VEC": 4, "ROWS": 1, "STEPS": 1}),
        (7, 4112, 65, np.int8, {"VEC": 16, "ROWS": 4, "STEPS": 1}),
    ],
)
def test_a_gpu_s_teams_take_a_few_rows(ops, rows, depth, columns, dtype, options):
    x, w, result = whole(2, rows, depth, dtype=dtype), whole(2, columns, depth, dtype=dtype), f"{dtype(0).dtype.kind}32"
    op = pinned(ops.rows, True, CHAINS=2)
    assert options_of(op, x, w, dtype=result).items() >= {"METHOD": 1, **options}.items()
    assert_array_equal(op(x, w, dtype=result), np.float32(x) @ w.mT)
    shifted = opkiln.device().tensor(np.roll(w, 1, -1))[..., 1:-15]
    assert options_of(op, x[..., :-16], shifted, dtype=result)["STEPS"] == 3
    assert_array_equal(op(x[..., :-16], shifted, dtype=result), np.float32(x[..., :-16]) @ w[..., :-16].mT)


def test_a_gpu_s_teams_unpack_weights():
    x, w = whole(2, 250), np.random.default_rng(0).integers(0, 256, (70, 8, 16), np.uint8)
    call = x, w, whole(70, 8), w[:, :4, 0].copy()
    op = pinned(opkiln.ops.dense_4bit, True)
    assert options_of(op, *call)["METHOD"] == 1
    assert_array_equal(op(*call), opkiln.ops.dense_4bit.reference(*call))


@pytest.mark.parametrize(("order", "vec"), [((0, 1, 2, 3, 4, 5), 1), ((0, 3, 4, 5, 1, 2), 4)])
def test_a_gpu_takes_short_sums_side_by_side(ops, order, vec):
    op = pinned(ops.filter, True, CHAINS=4)
    for image, step in (((2, 72, 1, 1, 7, 70), (1, 1, 1)), ((3, 20, 1, 1, 13, 30), (1, 2, 2))):
        assert filtered(op, order, image, (1, 1, 3, 3), step).items() >= {"METHOD": 2, "VEC": vec}.items()


def test_a_lane_s_long_sum_is_blocked(ops):
    # Each term is lost when it is added to the first one.
    terms, tiny = 1 << 16, 2.0**-25
    x, w = np.ones((1, 1, terms), "f4"), np.full((1, 4, terms), tiny, "f4")
    w[..., :16] = 1
    assert options_of(ops.rows, x, w, dtype="f32")["METHOD"] == 1
    assert ops.rows(x, w, dtype="f32") - 16 == pytest.approx(terms * tiny, rel=0.05)


@pytest.mark.parametrize("depth", [2, 30, 770, 31])
def test_short_integers_share_a_lane(ops, depth):
    x, w = (np.random.default_rng(n).choice(np.int16([-32768, 32767, -1, 77]), (1, n, depth)) for n in (13, 35))
    op = pinned(ops.rows)
    assert options_of(op, x, w, dtype="i32")["PAIRED"] == (0 if depth % 2 else 3)
    assert_array_equal(op(x, w, dtype="i32"), x.astype("i4") @ w.astype("i4").mT)


def filtered(op, order, image, filters, step=(1, 1, 1), gap=(1, 1, 1), dtype=np.float32):
    """Checks one call, whose tensors lie in an `order` of their axes, and gives its options."""
    device, (n, groups, channels, *sizes) = opkiln.device(), image
    x, w = whole(*image, dtype=dtype), whole(groups, filters[0], channels, *filters[1:], dtype=dtype)
    after = [(size - 1) * each for size, each in zip(filters[1:], gap, strict=True)]
    padded = np.pad(
        x.reshape(n, -1, *sizes), ((0, 0), (0, 0), (0, after[0]), (1, after[1]), (1, after[2])), constant_values=1
    )
    operands = (torch.from_numpy(each.astype("f4")) for each in (padded, w.reshape(-1, *w.shape[2:])))
    extents = [-(-size // each) for size, each in zip(sizes, step, strict=True)]
    expected = torch.nn.functional.conv3d(*operands, None, step, 0, gap, groups)[
        ..., : extents[1], : extents[2]
    ].numpy()
    expected = expected.reshape(n, groups, -1, *extents).astype("f4" if dtype is np.float32 else "i4")
    x, out = (
        device.tensor(each.transpose(order).copy()).transpose(*np.argsort(order).tolist()) for each in (x, expected + 1)
    )
    op(x, w, step, gap, out=out)
    assert_array_equal(out.numpy(), expected, f"{image}, {filters}, {step}, {gap}")
    return options_of(op, x, w, step, gap, out=out)


@pytest.mark.parametrize("order", [PLANAR, CHANNELS_LAST], ids=["planar", "channels last"])
@pytest.mark.parametrize(
    ("knobs", "dtype"),
    [
        ({"METHOD": 0, "VEC": 8, "ROWS": 6, "COLUMNS": 16}, np.float32),
        ({"METHOD": 0, "VEC": 16, "ROWS": 4, "COLUMNS": 16, "PANEL": 24}, np.int8),
        ({"METHOD": 2, "VEC": 4, "CHAINS": 2, "PANEL": 24}, np.float32),
    ],
    ids=["tiles", "pairs", "along the output"],
)
def test_windows_read_one_patch(ops, order, knobs, dtype):
    draw, patches, op = random.Random(0), 0, pinned(ops.filter, **knobs)
    for _ in range(40):
        groups, channels, filters = (
            (draw.randint(4, 40), 1, 1) if knobs["METHOD"] else (draw.randint(1, 2), 2 * draw.randint(2, 9), 9)
        )
        image = (draw.randint(1, 3), groups, channels, 1, draw.randint(2, 12), draw.choice([9, 17, 40, 400]))
        step, gap = ((1, draw.randint(1, 2), draw.randint(1, 2)) for _ in range(2))
        patches += filtered(op, order, image, (filters, 1, draw.randint(2, 3), 3), step, gap, dtype)["PATCH"] > 0
    assert patches > 20


@pytest.mark.sweep
@pytest.mark.parametrize("order", [PLANAR, CHANNELS_LAST], ids=["planar", "channels last"])
@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 20, 1, 1, 30, 70), (1, 1, 3, 3), {"METHOD": 2, "PATCH": 1}),
        ((2, 1, 300, 1, 9, 9), (20, 1, 3, 3), {"METHOD": 0, "PATCH": 1, "DEEP": 0}),
        ((1, 1, 3, 1, 40, 50), (20, 1, 5, 5), {"METHOD": 0, "PATCH": 1}),
        ((2, 1, 6, 4, 9, 11), (20, 2, 3, 3), {"METHOD": 0, "PATCH": 1, "DEEP": 1}),
    ],
    ids=["depthwise", "many planes", "few planes", "four axes"],
)
def test_the_sizes_choose_the_method(ops, order, image, filters, options):
    assert filtered(ops.filter, order, image, filters).items() >= options.items()


def test_a_ninth_axis_takes_a_launch_for_each_value(ops):
    assert filtered(ops.filter, PLANAR, (3, 2, 4, 4, 9, 11), (10, 2, 3, 3))["DEEP"] == 1


def test_a_gpu_takes_a_sum_of_four_axes_too(ops):
    assert filtered(pinned(ops.filter, True, **SMALL_TILE), PLANAR, (2, 3, 3, 4, 5, 6), (5, 2, 3, 2))["DEEP"] == 1


@pytest.mark.sweep
@needs_c
def test_a_c_host_chooses_as_python_does(tmp_path):
    probe, draw, calls = Probe(tmp_path, [check_text(SPECS)]), random.Random(0), []
    for _ in range(150):
        type_, result = draw.choice([("f32", "f32"), ("i8", "i32")])
        n, groups, channels, filters = (draw.choice([1, 1, 2, 8, 70]) for _ in range(4))
        image, window = (draw.choice([1, 5]), 30, draw.choice([7, 900])), [draw.choice([1, 3]) for _ in range(3)]
        shapes = {"x": (n, groups, channels, *image), "w": (groups, filters, channels, *window)}
        given = {name: contiguous(type_, shape) for name, shape in shapes.items()}
        given |= {"step": (1, 1, draw.randint(1, 2)), "gap": (1, 1, 1)}
        out = contiguous(result, (n, groups, filters, *image[:2], -(-image[2] // given["step"][2])))
        calls.append(Call(probe.package.filter, given, out={"y": out}))
    answers = probe.answers(calls)
    assert_as_in_python(calls, answers)
    for option in ("METHOD=2", "PATCH=1", "PAIRED=[3-6]", "DEEP=1"):
        assert re.search(option, "".join(answers)), option
