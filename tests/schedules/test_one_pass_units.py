"""The one-pass schedule on matrix units. Outputs are f32, so that they show what the weights lose."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.ir.types import Scalar
from opkiln.reference import evaluate
from opkiln.reference.precision import OPENCL, for_launches
from opkiln.targets.opencl.plain import plain_source
from opkiln.targets.package import Generator, environment, generate
from opkiln_runtime.package import from_files
from opkiln_runtime.steering import Steering, steer
from tests.schedules.emulation import with_emulation
from tests.schedules.test_units import launches
from tests.targets.c.probing import GPU
from tests.targets.opencl.clang import assembled, needs_clang
from tests.targets.opencl.test_plain import launched

SPECS = """
fn dot(q, k, i, j) = sum(q[i, e] * k[j, e] for e in shape(q)[1])

op ranged<T: float>(q: T[L, E], k: T[S, E], v: T[S, D], lead: int) -> (y: f32[L, D]) {
    for i in L, d in D {
        let top = max(dot(q, k, i, j) for j in S if j <= i + lead)
        let total = sum(exp(dot(q, k, i, j) - top) for j in S if j <= i + lead)
        y[i, d] = sum(exp(dot(q, k, i, j) - top) / total * v[j, d] for j in S if j <= i + lead)
    }
}

fn masked(q, k, i, j, lead) = dot(q, k, i, j) if j <= i + lead else -inf

op cast<T: f16 | bf16 | f32>(q: T[L, E], k: T[S, E], v: T[S, D], lead: int) -> (y: f32[L, D]) {
    for i in L, d in D {
        let top = max(masked(q, k, i, j, lead) for j in S)
        let total = sum(exp(masked(q, k, i, j, lead) - top) for j in S)
        y[i, d] = sum(T(exp(masked(q, k, i, j, lead) - top) / total) * v[j, d] for j in S)
    }
}
"""
HALF, BRAIN = np.float16, ml_dtypes.bfloat16


@pytest.fixture(scope="module")
def files():
    return generate([check_text(SPECS)])


@pytest.fixture(scope="module")
def specs(files):
    return from_files(files)


def on_units(op, *arguments, options=(), **knobs):
    """Short levels let a few hundred keys fill several runs and levels."""
    name = f"{op.definition.name}_one_pass_units_gpu"
    settings = {(name, knob): value for knob, value in knobs.items()}
    op = steer(op, Steering(True, frozenset([name]), settings, options={"LEVEL_SIZE": 4}))
    (launch,) = op.plan(*arguments).kernels
    assert launch.name == name
    assert {f"-D{each}" for each in options} <= set(launch.options)
    return np.asarray(op(*arguments))


def call(rows, keys, depth, columns, dtype=HALF):
    random = np.random.default_rng([rows, keys])
    return [
        (random.standard_normal(shape) / 2).astype(dtype) for shape in ((rows, depth), (keys, depth), (keys, columns))
    ]


def plain(q, k, v, lead):
    q, k, v = (each.astype(float) for each in (q, k, v))
    found = np.zeros((len(q), v.shape[1]))
    with np.errstate(all="ignore"):
        for row in range(max(-lead, 0), len(q)):
            scores = k[: row + lead + 1] @ q[row]
            weights = np.exp(scores - scores.max())
            found[row] = (weights[:, None] / weights.sum() * v[: row + lead + 1]).sum(axis=0)
    return found


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize(
    ("sizes", "lead", "dtype", "options"),
    [
        ((140, 330, 40, 56), 200, HALF, ("ROWS=4", "ROW_COPY=1", "COLUMN_COPY=1")),
        ((70, 150, 72, 136), -3, BRAIN, ("ROWS=2", "CHUNKS=16", "COLUMNS=128", "ROW_COPY=1")),
        ((20, 67, 13, 5), 100, HALF, ("ROW_COPY=0", "COLUMN_COPY=0")),
    ],
)
def test_tiles_may_hang_over_every_edge_and_no_weight_is_narrowed(specs, sizes, lead, dtype, options):
    arguments = *call(*sizes, dtype), lead
    assert_close(on_units(specs.ranged, *arguments, options=options), plain(*arguments))


def test_warp_groups_have_a_portable_form(specs):
    arguments = *call(140, 330, 40, 56), 200
    assert_close(on_units(specs.ranged, *arguments, WARP_GROUPS=1, GROUP=256, SLAB=64, STAGES=3), plain(*arguments))


def test_few_tiles_are_cut_along_their_keys(specs):
    arguments, kernels = (*call(5, 2100, 64, 64), 2000), ["ranged_one_pass_units_gpu", "ranged_split_one_pass_gpu"]
    op = steer(specs.ranged, Steering(True, frozenset(kernels)))
    assert [each.name for each in op.plan(*arguments).kernels] == kernels[:1] * 2
    assert_close(op(*arguments), plain(*arguments))


def test_nothing_of_a_key_that_a_row_leaves_out_reaches_it(specs):
    q, k, v = call(20, 150, 13, 5)
    k[145], v[141, 0], v[138, 1] = np.nan, np.nan, np.inf
    found = on_units(specs.ranged, q, k, v, 130)
    assert np.isfinite(found[:8]).all()
    assert_close(found, plain(q, k, v, 130))


def test_a_maximum_may_rise_with_every_tile_or_be_minus_infinity(specs):
    q, k, v = call(20, 300, 13, 5)
    q[:, 0], k[:, 0] = 1, np.arange(300) / 8
    k[:135, 0] = -np.inf
    found = on_units(specs.ranged, q, k, v, 130), on_units(specs.ranged, q, k, v, 280)
    assert np.isnan(found[0][:5]).all()
    assert_close(found, [plain(q, k, v, 130), plain(q, k, v, 280)])


def test_an_average_of_huge_values_does_not_overflow(specs):
    q, k, v = call(70, 150, 72, 136, BRAIN)
    q[:], v[:] = 0, 3e38
    assert_close(on_units(specs.ranged, q, k, v, 200), plain(q, k, v, 200))


@pytest.mark.parametrize(("dtype", "unit", "ulp"), [(HALF, 1, 2.0**-11), (BRAIN, 2, 2.0**-8)])
def test_a_cast_rounds_the_weights_once(specs, dtype, unit, ulp):
    q, k, v = call(20, 200, 16, 8, dtype)
    v[190, 3] = np.inf
    found, expected = on_units(specs.cast, q, k, v, 40, options=[f"ROUNDED={unit}"]), plain(q, k, v, 40)
    # The weight of a key that is skipped is 0, and not left out.
    assert np.isnan(found[:, 3]).all()
    errors = np.delete(abs(found - expected) / plain(q, k, abs(v), 40), 3, axis=1)
    assert ulp / 64 < errors.max() < ulp


def test_the_bounds_allow_for_what_these_kernels_do_to_weights(specs):
    """They lose a weight of 2^-43, and round a weight that is cast before they divide it."""
    for checked, score in zip(check_text(SPECS).ops, (-30, -0.4033), strict=True):
        q, k, v = np.ones((16, 1), HALF), HALF([[0], [score]]), HALF([[0], [1]])
        found = on_units(op := getattr(specs, checked.name), q, k, v, 1)
        precision = for_launches(OPENCL, launches(op, *(("f16", each.shape) for each in (q, k, v)), lead=1))
        usual, wider = (
            evaluate(checked, {"T": Scalar.F16}, {"q": q, "k": k, "v": v, "lead": 1}, precision=each).outputs["y"]
            for each in (OPENCL, precision)
        )
        assert usual.compare(found) is not None
        assert wider.compare(found) is None
        assert wider.compare(found * np.float32(1.002) + np.float32(2.0**-38)) is not None


def test_only_short_factors_go_to_the_units(specs):
    def schedule(type_, rows=512, depth=64, target=GPU):
        q, k = (type_, (8, 8, rows, depth)), (type_, (8, 8, 512, depth))
        return launches(ops.attention, q, k, k, target=target)[0].schedule

    assert schedule("f16") == schedule("bf16", depth=128) == "one_pass_units"
    assert schedule("f32") == schedule("f16", depth=256) == schedule("f16", rows=8) == "one_pass"
    assert schedule("f16", target=GPU._replace(warp_groups=True)) == "one_pass_units"
    assert schedule("f16", target=GPU._replace(matrix_units=False)) == "one_pass"


def test_a_short_second_wave_of_long_rows_gets_larger_groups():
    def group(heads, length):
        target = GPU._replace(warp_groups=True, compute_units=132)
        return launches(ops.attention, *[("bf16", (1, heads, length, 64))] * 3, target=target)[0].group_size

    assert (group(8, 4096), group(64, 4096), group(32, 1024)) == (256, 128, 128)


@pytest.mark.parametrize(("sizes", "dtype"), [((130, 70, 24, 24), HALF), ((20, 40, 72, 16), BRAIN)])
def test_the_instructions_get_the_registers_that_they_need(files, sizes, dtype):
    arguments = *call(*sizes, dtype), 50
    assert_close(on_units(with_emulation(files).ranged, *arguments), plain(*arguments))


@needs_clang
@pytest.mark.parametrize(("type_", "depth"), [("f16", 64), ("bf16", 128)])
def test_the_instructions_assemble(type_, depth):
    (launch,) = launches(ops.attention, *[(type_, (4, 16, 4096, depth))] * 3, causal=True)
    ptx = assembled(ops.attention, opkiln.device(), launch)
    assert all(each in ptx for each in ("cp.async.cg", "ldmatrix", "mma.sync"))


@pytest.mark.parametrize(("first", "copies"), [(8, 1), (4, 0)])
def test_grouped_heads_are_copied_out_of_a_cache_where_that_is_aligned(first, copies):
    random, device = np.random.default_rng(0), opkiln.device()
    q, cache = random.standard_normal((2, 6, 9, 16)).astype(HALF), np.full((2, 2, 2, 80, 32), np.nan, HALF)
    held = np.s_[:, :, :, :70, first : first + 16]
    cache[held] = random.standard_normal(cache[held].shape)
    k, v = (device.tensor(each)[held[1:]] for each in cache)
    found = on_units(ops.attention, q, k, v, options=[f"ROW_COPY={copies}", f"COLUMN_COPY={copies}"])
    for b, h in np.ndindex(2, 6):
        assert_allclose(found[b, h], plain(q[b, h] / 4, *cache[held][:, b, h // 3], 70), rtol=2.0**-10, atol=1e-5)


def test_the_plain_source_fits_a_gpus_local_memory_and_runs_by_itself(specs):
    tensors = dict(zip("qkv", call(20, 70, 128, 128), strict=True))
    op = steer(specs.ranged, Steering(True, frozenset(["ranged_one_pass_units_gpu"])))
    plan, scheduled = op.plan(**tensors, lead=60), Generator().scheduled(check_text(SPECS).ops[0])
    source = plain_source(environment(None), scheduled, plan.kernels, 48 << 10)
    assert [each.kernel for each in source.runs] == ["ranged_one_pass_units_gpu"]
    assert_close(launched(source, plan, tensors, ["y"])["y"], plain(*tensors.values(), 60))
