"""The kernels of scans, sorts and histograms, in each form, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.reference.precision import blocked_depth
from opkiln.targets import manifest
from opkiln_runtime import layouts
from opkiln_runtime.steering import Steering, steer
from tests.targets.c.building import needs_c
from tests.targets.c.probing import CPU, GPU, Call, Probe
from tests.targets.c.test_planners import assert_as_in_python

specs = opkiln.compile("""
op later(x: i32[M, N]) -> (total: i32[M, N], leader: i32[M, N]) {
    for m in M, n in N {
        let best = argmax(x[m, k] for k in N if k >= n)
        total[m, n] = sum(x[m, k] for k in n - 2..N if k >= 0) + best
        leader[m, n] = best
    }
}

op decayed(a: f32[L, D], ids: i32[L]) -> (h: f32[L, D]) {
    for t in L, d in D { h[t, d] = fold(a[ids[k], d] - acc for k in 0..t + 1 with acc = 0.5) }
}

op rotated(x: i32[M, N]) -> (p: i32[M, N], q: f32[M, N]) {
    for m in M, n in N {
        let a, b = fold((x[m, k] - i32(b), f32(a)) for k in n with a, b = (i32(1), f32(2)))
        p[m, n] = a + i32(b)
        q[m, n] = b - a
    }
}

fn rank(x, n) = count(x[k] < x[n] or x[k] == x[n] and k < n for k in shape(x)[0])

op of_nothing(x: i32[N], size: int in 0..) -> (second: i32[size], where: i32[size]) {
    for r in size {
        second[r] = sum(x[n] for n in N if rank(x, n) == r + 1)
        where[r] = argmax(x[n] for n in N if x[n] % 3 == r)
    }
}

op tallies(x: i32[M, N], bins: int in 0..) -> (y: i32[M, bins]) {
    for m in M, b in bins { y[m, b] = sum(x[m, n] - n for n in N if x[m, n] == b) }
}
""")
either_form = pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])
SCANS = ("scan_row", "scan_column", "scan_split_row", "scan_split_column")


def steered(op, gpu, kernel=None, **knobs):
    name = f"{op.definition.name}_{kernel}_{'gpu' if gpu else 'cpu'}"
    knobs = {(name, knob): value for knob, value in knobs.items()}
    return steer(op, Steering(gpu, frozenset([name]) if kernel else None, knobs))


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, np.int32)


@either_form
@pytest.mark.parametrize("kernel", SCANS)
def test_suffixes_of_two_kinds_share_a_walk_and_keep_to_a_window(gpu, kernel):
    op, x = steered(specs.later, gpu, kernel), integers(-40, 40, 5, 3001)
    assert {each.name for each in op.plan(x).kernels} == {f"later_{kernel}_{'gpu' if gpu else 'cpu'}"}
    leader = np.stack([n + x[:, n:].argmax(1) for n in range(3001)], 1)
    total = x[:, ::-1].cumsum(1)[:, ::-1][:, np.maximum(np.arange(3001) - 2, 0)] + leader
    assert_array_equal(op(x), (total, leader))
    out, window = [opkiln.device().tensor(np.zeros_like(x)) for _ in range(2)], (slice(1, 4), slice(7, 2990))
    op(x, out=tuple(out), window=window)
    expected = np.zeros_like(x)
    expected[window] = total[window]
    assert_array_equal(out[0].numpy(), expected)


@pytest.mark.sweep
@either_form
@pytest.mark.parametrize("kernel", SCANS)
def test_a_long_float_scan_keeps_its_error_bound(gpu, kernel):
    """One running total of these terms would be off by a thousand times as much."""
    x = np.full((300_000, 2), 0.1, np.float32)
    exact = x.astype(np.float64).cumsum(0)
    bound = blocked_depth(np.arange(1, len(x) + 1))[:, None] * 2.0**-24 * exact
    assert (np.abs(steered(ops.cumsum, gpu, kernel)(x, axis=0) - exact) <= bound).all()


@either_form
def test_a_scan_takes_one_launch_and_a_long_one_two(gpu):
    def launches(*shape):
        return len(steered(ops.cumsum, gpu).plan(np.broadcast_to(np.float32(0), shape)).kernels)

    assert (launches(4096, 4096), launches(1, 1000)) == (1, 1)
    assert launches(10**8) <= 2


@either_form
def test_a_fold_is_one_walk_that_reports_a_failed_read(gpu):
    op, a, ids = steered(specs.decayed, gpu), integers(-9, 9, 50, 37).astype("f4"), integers(0, 50, 50)
    assert [each.schedule for each in op.plan(a, ids).kernels] == ["scan"]
    signs = (-1.0) ** np.arange(50)[:, None]
    assert_array_equal(op(a, ids), signs * ((signs * a[ids]).cumsum(0) - 0.5))
    ids[20] = 50
    with pytest.raises(IndexError, match="outside"):
        op(a, ids)


@either_form
def test_the_states_of_a_fold_walk_together(gpu):
    op, x = steered(specs.rotated, gpu), integers(-9, 9, 7, 30)
    assert len(op.plan(x).kernels) == 1
    assert_array_equal(op(x), specs.rotated.reference(x))


@either_form
@pytest.mark.parametrize("columns", [1, 3, 20])
def test_crowded_bins_keep_their_error_bound_and_their_infinities(gpu, columns):
    op, count = steered(ops.scatter_add, gpu), 200_000 // columns
    indices, updates = np.arange(count) % 64 // 31, np.full((count, columns), 0.1, "f4")
    updates[62] = np.inf
    assert ("tables" in {each.schedule for each in op.plan(updates[:4], indices, updates).kernels}) == (
        not gpu and columns < 20
    )
    exact = np.bincount(indices, updates[:, 0], 4)[:, None].repeat(columns, 1)
    np.testing.assert_allclose(op(np.zeros((4, columns), "f4"), indices, updates), exact, rtol=288 * 2.0**-24)


def test_a_stage_for_one_kind_of_device_has_no_form_for_the_other():
    op = opkiln.compile("""op f(x: f32[N], ids: i32[N], V: int in 0..) -> (y: f32[V]) {
        for v in V { y[v] = sum(x[n] for n in N if ids[n] == v) }
    }""").f
    kernels = manifest.read(op.files("manifest.json"))["ops"]["f"]["kernels"]
    assert {each["form"] for each in kernels if each["schedule"] == "tables"} == {"cpu"}
    assert {each["form"] for each in kernels if each["schedule"] == "sort"} == {"gpu"}
    x, ids = np.float32([1, 2, 4]), np.int32([5, 0, 5])
    for gpu in (False, True):
        assert_array_equal(steered(op, gpu)(x, ids, 6), [2, 0, 0, 0, 0, 5])


@either_form
@pytest.mark.parametrize(("rows", "length", "bins"), [(3, 9000, 70), (300, 5, 9), (1, 20_000, 70_000), (2, 3, 5000)])
def test_histograms_within_and_beyond_a_groups_own_bins(gpu, rows, length, bins):
    x, expected = integers(-2, bins + 2, rows, length), np.zeros((rows, bins + 4), np.int32)
    np.add.at(expected, (np.arange(rows)[:, None], x), x - np.arange(length))
    assert_array_equal(steered(specs.tallies, gpu)(x, bins), expected[:, :bins])


@either_form
@pytest.mark.parametrize(
    ("rows", "length", "k"), [(70, 5, 5), (3, 33, 7), (2, 3000, 20), (2, 3000, 50), (2, 3001, 3001), (1, 1, 1)]
)
def test_selection_is_stable_through_every_launch(gpu, rows, length, k):
    x = integers(-300, 300, rows, length).astype("f4")
    x[x == 7], x[x == 8], x[x == 9], x[x == 10] = np.nan, -0.0, np.inf, -np.nan
    op = steered(ops.top_k, gpu, "sort", GROUP=64, HELD=1)
    assert_array_equal(op(x, k, largest=False).indices, np.argsort(x, kind="stable")[:, :k])


@pytest.mark.parametrize("held", [4, 16])
def test_a_gpu_s_work_items_sort_their_own_entries_too(held):
    op = steered(ops.top_k, True, "sort", GROUP=64, HELD=held)
    for length in (2, 3, 9, 100, 2500):
        x = integers(-30, 30, 3, length).astype("f4")
        assert_array_equal(op(x, length, largest=False).indices, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length", [0, 2])
def test_ranks_and_bins_beyond_the_elements_read_none(length):
    x = integers(0, 9, length)
    assert_array_equal(specs.of_nothing(x, 20), specs.of_nothing.reference(x, 20))


def test_a_cpu_selects_from_a_row_that_keeps_getting_better():
    x = np.arange(5000, dtype="f4") // 2
    assert_array_equal(steered(ops.top_k, False)(x, 9).indices, np.argsort(-x, kind="stable")[:9])


@either_form
def test_selection_needs_little_workspace(gpu):
    x = np.broadcast_to(np.float32(0), (8, 50257))
    assert steered(ops.top_k, gpu).plan(x, 50).workspace_bytes < x.size * 4 // 4


@pytest.mark.sweep
def test_they_run_on_gles(gles):
    x = integers(0, 300, 2, 70_001)
    assert_array_equal(ops.cumsum(x, device=gles), x.cumsum(1))
    assert_array_equal(ops.cumsum(x[:, :90], axis=0, device=gles), x[:, :90].cumsum(0))
    assert_array_equal(ops.bincount(x, 300, device=gles), np.bincount(x.ravel()))
    assert_array_equal(ops.argsort(x[:, :3000].astype("f4"), device=gles), np.argsort(x[:, :3000], kind="stable"))
    added = ops.scatter_add(np.zeros(3, "f4"), x[0] % 3, x[1].astype("f4"), device=gles)
    assert_array_equal(added, np.bincount(x[0] % 3, x[1]))


@needs_c
@pytest.mark.sweep
def test_c_plans_long_calls_as_python_does(tmp_path):
    text = """
    import reduction
    import detection
    op all_three(x: i32[M, N], k: int in 0..N + 1) -> (
        rows: i32[M, N], columns: i32[M, N], best: i32[M, k], counts: i64[k + 1],
    ) {
        rows = cumsum(x)
        columns = cumsum(x, axis = 0)
        let values, places = top_k(x, k)
        best = values
        counts = bincount(x, k + 1)
    }"""
    probe, calls = Probe(tmp_path, [check_text(text)]), []
    for rows, length, k in ((1, 900_000, 50), (900_000, 9, 9), (3, 70_000, 70_000), (2000, 2000, 600)):
        x = layouts.contiguous("i32", (rows, length))
        out = {"rows": x, "columns": x, "best": layouts.contiguous("i32", (rows, k))}
        out["counts"] = layouts.contiguous("i64", (k + 1,))
        calls += [Call(probe.package.all_three, {"x": x, "k": k}, target, out) for target in (CPU, GPU)]
    answers = probe.answers(calls)
    assert_as_in_python(calls, answers)
    assert all(word in "".join(answers) for word in ("scan_split_row", "scan_split_column", "-DMERGING=1", "histogram"))


def test_a_stepped_scan_takes_eight_axes_that_do_not_merge():
    op = opkiln.compile("""op f(x: i32[*A, N]) -> (y: i32[*A, N]) {
        for *a in A, n in N { y[*a, n] = sum(x[*a, k] for k in 0..n + 1 by 2) + sum(x[*a, k] for k in n..N by 3) }
    }""").f
    whole, part = np.arange(3**7 * 9, dtype=np.int32).reshape(*[3] * 7, 9), (slice(2),) * 7
    assert_array_equal(np.asarray(op(opkiln.device().tensor(whole)[part])), op.reference(whole[part]))
    assert "scan" in [each.schedule for each in op.plan(whole[0]).kernels]


def test_a_sort_builds_in_a_package_of_its_own():
    """Its frame names a constant of the reductions, and calls none of them."""
    spec = """op ranks(x: i32[N]) -> (y: i32[N]) {
        for n in N { y[n] = count(x[m] < x[n] or m < n and not x[n] < x[m] for m in N) }
    }"""
    op, x = steer(opkiln.compile(spec).ranks, Steering(gpu=True)), integers(0, 9, 50).astype("i4")
    assert "sort" in [launch.schedule for launch in op.plan(x).kernels]
    assert_array_equal(op(x), np.argsort(np.argsort(x, kind="stable")))
