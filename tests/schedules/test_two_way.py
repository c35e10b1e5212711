"""Rows and the sums down their columns share one pass over their matrix."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing.subject import kernels_of
from opkiln.testing.running import oclgrind
from opkiln_runtime.abi import Layout
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_choice import dense, planned, schedules
from tests.targets.opencl.clang import assembled, needs_clang

NAMES = ("rms_backward", "layer_backward", "by_hand", "route", "columns_first", "through_temps", "windowed")
either_form = pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])


@pytest.fixture(scope="module")
def specs():
    return opkiln.load(Path(__file__).parent / "specs" / "two_way.op")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def run(op, gpu, *arguments, **named):
    op = steer(op, Steering(gpu=gpu))
    assert schedules(op.plan(*arguments, **named)).count("two_way") == 2
    return op(*arguments, **named)


def assert_close_in_each_row(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        scale = theirs.abs().amax(-1, keepdim=True).numpy()
        assert_allclose(ours / scale, theirs.numpy() / scale, atol=2e-6)


@either_form
def test_a_layer_norms_gradient_is_torchs(specs, gpu):
    x, seed, weight, bias = normal(3, 67, 200) * 3 + 5, normal(3, 67, 200, seed=1), normal(200), normal(200, seed=2)
    # These rows take the spec's rare way.
    x[1, 5] *= 1e30
    x[2, 66] *= 1e20
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, weight, bias)]
    y = torch.nn.functional.layer_norm(leaves[0], (200,), *leaves[1:])
    found = run(specs.layer_backward, gpu, x, weight, bias, grad_y=seed)
    assert_close_in_each_row(found, torch.autograd.grad(y, leaves, torch.tensor(seed).double()))


@either_form
def test_an_rms_norms_gradient_is_torchs_for_tiny_and_huge_rows(specs, gpu):
    x, seed, weight = normal(70, 256), normal(70, 256, seed=1), normal(256)
    x[3] *= 1e30
    x[69] *= 1e-25
    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, weight)]
    y = torch.nn.functional.rms_norm(leaves[0], (256,), leaves[1], 0.0)
    found = run(specs.rms_backward, gpu, x, weight, 0.0, grad_y=seed)
    assert_close_in_each_row(found, torch.autograd.grad(y, leaves, torch.tensor(seed).double()))


@either_form
def test_an_absent_weight_gets_zeros(specs, gpu):
    x, seed = normal(2, 40, 96)
    _, weight, bias = run(specs.layer_backward, gpu, x, bias=x[0], grad_y=seed)
    assert_array_equal(weight, np.zeros(96))
    assert_allclose(bias, seed.sum(0, float), atol=1e-5)


@either_form
def test_sums_of_many_rows_keep_their_small_terms(specs, gpu):
    rows = np.broadcast_to(np.full(64, 0.1, np.float32), (1, 1 << 17, 64))
    ones = np.ones(64, np.float32)
    _, total = run(specs.by_hand, gpu, rows, np.broadcast_to(ones, rows.shape), ones, np.ones(rows.shape[:2], "f4"))
    assert_allclose(total, float(np.float32(0.1)) * (1 << 17), rtol=2e-6)


@either_form
def test_the_blocks_keep_their_own_kernels_for_other_calls(specs, gpu):
    def taken(x, **options):
        return "two_way" in schedules(planned(specs.windowed, gpu, x, **options))

    assert taken(dense(4096, 256))
    assert not taken(dense(4096, 256), window=(slice(0, 100), slice(None)))
    assert not taken(Layout("f32", (4096, 256), (1, 4096)))
    assert not any(taken(dense(*shape)) for shape in [(4096, 8), (1, 256), (0, 256), (256, 0), (256, 1 << 17)])


def test_the_workspace_is_a_small_share_of_the_matrix(specs):
    for rows in 1 << 14, 1 << 18:
        plan = specs.rms_backward.plan(dense(rows, 2048), dense(2048), grad_y=dense(rows, 2048))
        assert schedules(plan) == ["two_way"] * 2
        assert plan.workspace_bytes < rows * 2048 * 4 / 20


@pytest.mark.parametrize(
    "columns",
    [
        "max(x[m, n] for m in M)",
        "sum(x[m, n] for m in M - 1)",
        "sum((x[m, n] - mean(x[j, n] for j in M)) ** 2 for m in M)",
        "sum(other[m, n] for m in M)",
        "sum(x[at[m], n] for m in M)",
    ],
)
def test_other_columns_stay_apart(columns):
    spec = f"""op f(x: f32[M, N], other: f32[M, N], at: i32[M]) -> (y: f32[M, N], z: f32[N]) {{
        for m in M, n in N {{ y[m, n] = x[m, n] - max(x[m, k] for k in N) }}
        for n in N {{ z[n] = {columns} }}
    }}"""
    assert "two_way" not in {each.schedule for each in kernels_of(opkiln.compile(spec).f)}


def test_rows_that_need_the_sums_wait_for_them():
    op = opkiln.compile("""op f(x: f32[M, N]) -> (y: f32[M, N]) {
        temp total: f32[N]
        for n in N { total[n] = sum(x[m, n] for m in M) }
        for m in M, n in N { y[m, n] = x[m, n] - max(x[m, k] * total[k] for k in N) }
    }""").f
    x = np.random.default_rng(0).integers(-3, 4, (64, 128)).astype(np.float32)
    assert_array_equal(op(x), x - (x * x.sum(0)).max(1, keepdims=True))


def job(op, settings, builds=4):
    settings = replace(settings, kernels=("two_way",), builds=builds, thorough=True, examples=4 * builds)
    return campaign.Job(op, repro.origin_of(op, settings.device), settings)


def checked(op):
    return campaign.run_here(job(op, replace(PROFILES["quick"], device="cpu")))


def assert_right_in_both_forms(tally):
    assert not tally.failures, tally.failures[0]
    assert {name[-3:] for name in tally.kernels if "two_way" in name} == {"cpu", "gpu"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_the_reference(specs, name):
    assert_right_in_both_forms(checked(getattr(specs, name)))


# CI gives these to its second driver, which takes minutes to build the GPU form of a norm with a rare way.
@pytest.mark.sweep
def test_a_form_of_it_is_right_on_any_driver(specs):
    assert_right_in_both_forms(checked(specs.by_hand))


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", ["1_to_2_two_way", "1_column"])
def test_a_form_keeps_two_sums_of_a_small_team_apart(specs, kernel):
    x, name = np.random.default_rng(0).integers(-3, 4, (160, 64)).astype(np.float32), f"moments_{kernel}_gpu"
    op = steer(specs.moments, Steering(True, frozenset([name]), {("moments_1_column_gpu", "TEAM"): 2}))
    assert any(each.name == name and "-DTEAM=2" in each.options for each in op.plan(x).kernels)
    assert_array_equal(op(x)[:2], [x.sum(0), (x * x).sum(0)])


@pytest.mark.sweep
@pytest.mark.skipif(not oclgrind.available(), reason="Oclgrind is not installed")
def test_it_has_no_race_and_no_stray_access(specs):
    *_, last = campaign.run_in_children([job(specs.by_hand, PROFILES["quick"].simulated(), 2)], 1, quiet=True)
    assert_right_in_both_forms(last.tally)


@needs_clang
def test_it_compiles_with_its_inline_ptx(specs):
    op = steer(specs.rms_backward, Steering(gpu=True))
    first, _ = op.plan(dense(4096, 2048), dense(2048), grad_y=dense(4096, 2048)).kernels
    ptx = assembled(op, opkiln.device(), first)
    assert "shfl.sync" in ptx
    assert "prefetch.global.L2" in ptx
