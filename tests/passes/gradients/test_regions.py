"""A region's gradient is more regions. Each form of their kernels is held to torch's autograd."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.ir.types import Scalar
from opkiln.reference import evaluate
from opkiln.reference.precision import OPENCL, for_launches
from opkiln.targets.package import generate
from opkiln_runtime.package import from_files
from opkiln_runtime.steering import Steering, steer
from tests.passes.gradients.deriving import derived, run
from tests.schedules.emulation import with_emulation
from tests.schedules.test_units import launches

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
DOT = "fn dot(q, k, i, j) = sum(q[i, e] * k[j, e] for e in shape(q)[1])\n"
SIGNATURE = "op f<T: float>(q: T[L, E], k: T[S, E], v: T[S, D], lead: int, z: T[L, D]?) -> (y: T[L, D])"


def one_block(score="dot(q, k, i, j)", keys="S if j <= i + lead", exp="exp(s - top)", result="weighted / total"):
    weight = exp.replace("s - ", f"({score}) - ")
    return f"""{DOT}{SIGNATURE} {{
    for i in L, d in D {{
        let top = max(({score}) for j in {keys})
        let total = sum({weight} for j in {keys})
        let weighted = sum({weight} * v[j, d] for j in {keys})
        y[i, d] = {result}
    }}
}}"""


WITH_TEMPS = f"""import softmax\n{DOT}{SIGNATURE} {{
    temp score: f64[L, S]
    for i in L, j in S {{
        score[i, j] = dot(q, k, i, j) if j <= i + lead else -inf
    }}
    let p = softmax(score)
    for i in L, d in D {{
        y[i, d] = sum(p[i, j] * v[j, d] for j in S)
    }}
}}""".replace("<T: float>", "").replace("T[", "f64[")


def autograd(q, k, v, grad_y, lead, score=lambda s: s, result=lambda y, z, scores: y, z=0.0):
    q, k, v, z = (torch.tensor(np.float64(each), requires_grad=True) for each in (q, k, v, z))
    scores = score(q @ k.T).masked_fill(~torch.ones(len(q), len(k)).tril(lead).bool(), -np.inf)
    y = result(scores.softmax(1) @ v, z, scores)
    found = torch.autograd.grad(y, (q, k, v, z), torch.tensor(np.float64(grad_y)), materialize_grads=True)
    return [each.numpy() for each in found]


def call(rows, keys, depth, columns, dtype=np.float32):
    random = np.random.default_rng([rows, keys])
    shapes = {"q": (rows, depth), "k": (keys, depth), "v": (keys, columns), "grad_y": (rows, columns)}
    return {name: (random.standard_normal(shape) / 2).astype(dtype) for name, shape in shapes.items()}


@cache
def files_of(text, wrt="q, k, v"):
    module = check_text(f"{text}\nop g = grad(f, wrt = ({wrt}))")
    return generate([module])


@pytest.fixture(scope="module")
def backward():
    return from_files(files_of(one_block())).g


SPELLINGS = {
    "temps": (WITH_TEMPS, {}),
    "a range": (one_block(keys="min(i + lead + 1, S)").replace("lead: int", "lead: int in 0..99"), {}),
    "a cap": (one_block(score="2 * tanh(dot(q, k, i, j))"), {"score": lambda s: 2 * s.tanh()}),
    "a kink": (one_block(score="max(dot(q, k, i, j), 0)"), {"score": torch.relu}),
    "base 2": (one_block(exp="exp2(3 * (s - top))"), {"score": lambda s: s * 3 * np.log(2)}),
    "a gate": (
        one_block(result="tanh(weighted / total) * (z[i, d] ?? 1)"),
        {"result": lambda y, z, scores: y.tanh() * z},
    ),
    "its logarithm too": (
        one_block(result="weighted / total + top + log(total)"),
        {"result": lambda y, z, scores: y + scores.logsumexp(1, keepdim=True)},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_keeps_no_scores(name):
    text, peer = SPELLINGS[name]
    given = call(9, 12, 4, 5, np.float64)
    given |= {"lead": 2, "z": given["grad_y"] + 1}
    found = run(derived(text), **given)
    for own, expected in zip("qkvz", autograd(**given, **peer), strict=True):
        assert_allclose(found[f"grad_{own}"], expected + np.zeros_like(given[own]), atol=1e-12)
    plan = from_files(files_of(text)).g.plan(**call(2048, 2048, 4, 4, np.float64), lead=0)
    assert [each.schedule for each in plan.kernels].count("one_pass") == 4
    assert plan.workspace_bytes < 2048 * 4 * 8 * 10


def test_one_launch_comes_between_its_regions_and_none_after(backward):
    kernels = backward.plan(**call(2048, 2048, 64, 64), lead=0).kernels
    assert [each.schedule for each in kernels] == ["one_pass", "row", *["one_pass"] * 3]


def test_a_cap_that_is_not_asked_for_is_in_no_regions_build():
    backward, heads = opkiln.grad(ops.attention, ("q", "k", "v")), np.ones((1, 2, 64, 8), np.float32)
    plans = (backward.plan(heads, heads, heads, cap=cap, grad_y=heads) for cap in (0.0, 30.0))
    plain, capped = ({each.options for each in plan.kernels if each.schedule == "one_pass"} for plan in plans)
    assert len(plain) == 4
    assert plain.isdisjoint(capped)


def test_a_maximum_that_counts_for_itself_gets_its_gradient():
    given = call(9, 12, 4, 5, np.float64)
    found = run(derived(one_block(result="weighted / total + top")), **given, lead=2)
    expected = autograd(**given, lead=2, result=lambda y, z, scores: y + scores.amax(1, keepdim=True))
    assert_allclose(found["grad_q"], expected[0], atol=1e-12)


def steered(op, schedule, gpu, given, **knobs):
    """Short levels let a few hundred keys fill several runs and levels."""
    names = [each.name for each in op.plan(**given).kernels if each.schedule == "one_pass"]
    names = [f"{each.partition('_one_pass')[0]}_{schedule}_{'gpu' if gpu else 'cpu'}" for each in names]
    settings = {(name, knob): value for name in names for knob, value in knobs.items()}
    op = steer(op, Steering(gpu, frozenset(names), settings, options={"LEVEL_SIZE": 4}))
    assert len({each.name for each in op.plan(**given).kernels} & set(names)) == 4
    return [np.float64(each) for each in op(**given)]


FORMS = {
    "cpu": ("one_pass", False, np.float32, {}),
    "cpu in parts": ("split_one_pass", False, np.float32, {}),
    "gpu": ("one_pass", True, np.float32, {}),
    "units f16": ("one_pass_units", True, HALF, {}),
    "units bf16": ("one_pass_units", True, BRAIN, {"WARP_GROUPS": 1, "GROUP": 256, "SLAB": 32, "STAGES": 3}),
}


def assert_close(found, expected, dtype):
    for own, wanted in zip(found, expected, strict=False):
        assert_allclose(own, wanted, rtol=max(float(ml_dtypes.finfo(dtype).eps), 1e-5), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_tiles_may_hang_over_every_edge_and_leave_out_nans(backward, form):
    schedule, gpu, dtype, knobs = FORMS[form]
    given = call(150, 200, 24, 40, dtype) | {"lead": 20}
    expected = autograd(**given)
    assert_close(steered(backward, schedule, gpu, given, **knobs), expected, dtype)

    # No query sees the last keys, and the first query sees none after its lead.
    given["k"][170:], given["v"][170:], given["grad_y"][0], given["q"][1] = np.nan, np.inf, np.nan, np.nan
    expected[0][:2], expected[1][:22], expected[2][:22] = np.nan, np.nan, np.nan
    assert_close(steered(backward, schedule, gpu, given, **knobs), expected, dtype)


@pytest.mark.parametrize("size", [2.0**-13, 2.0**13])
def test_f16_units_take_weights_that_f16_cannot_hold(backward, size):
    given = call(150, 200, 24, 40, HALF)
    for name, scale in {"q": size, "k": 1 / size, "v": size, "grad_y": size}.items():
        given[name] *= HALF(scale)
    expected = autograd(**given, lead=20)[0]
    found = steered(backward, "one_pass_units", True, given | {"lead": 20})[0]
    assert_allclose(found, expected, rtol=2.0**-10, atol=max(1e-5 * abs(expected).max(), 2.0**-24))


def test_the_bounds_allow_for_a_weight_that_is_lost_beside_the_largest(backward):
    given = {"q": HALF([[1, 0]]), "k": HALF([[0, 0], [0, 0], [-30, 1e4]]), "v": HALF([[6e4], [-6e4], [6e4]])}
    given |= {"grad_y": HALF([[6e4]]), "lead": 2}
    found = HALF(steered(backward, "one_pass_units", True, given)[0])
    checked = check_text(f"{one_block()}\nop g = grad(f, wrt = q)").ops[1]
    on_units = for_launches(OPENCL, launches(ops.attention, *[("f16", (8, 8, 512, 64))] * 3))
    usual, wider = (
        evaluate(checked, {"T": Scalar.F16}, given, precision=each).outputs["grad_q"] for each in (OPENCL, on_units)
    )
    assert usual.compare(found) is not None
    assert wider.compare(found) is None
    assert wider.compare(found + HALF([0, 100])) is not None


@pytest.mark.sweep
def test_the_instructions_get_the_registers_that_they_need():
    given = call(70, 40, 24, 16, HALF) | {"lead": 5}
    backward = with_emulation(files_of(one_block())).g
    assert_close(steered(backward, "one_pass_units", True, given), autograd(**given), HALF)


def test_huge_scores_overflow_no_weight(backward):
    given = call(40, 50, 24, 8)
    given["q"] *= 1e15
    assert all(np.isfinite(each).all() for each in backward(**given, lead=5))


def test_rows_with_no_keys_get_zeros_whatever_the_scale():
    heads = np.ones((1, 2, 40, 8), np.float32)
    for scale in np.inf, np.nan:
        found = opkiln.grad(ops.attention, ("q", "k", "v"))(*[heads] * 3, lengths=[0], scale=scale, grad_y=heads)
        assert not np.any(found)


def test_no_columns_give_gradients_of_zero(backward):
    assert not np.any(backward(**call(40, 50, 24, 0), lead=5)[0])


def test_only_a_learned_bias_is_taken_in_bands():
    given = dict.fromkeys(("q", "k", "v", "grad_y"), np.ones((1, 2, 1024, 8), np.float32))
    bias = np.ones((1024, 1024), np.float32)
    for wrt, options, regions in (("q", {"bias": bias}, 2), (("q", "bias"), {}, 2), (("q", "bias"), {"bias": bias}, 0)):
        kernels = opkiln.grad(ops.attention, wrt).plan(**given, **options).kernels
        assert [each.schedule for each in kernels].count("one_pass") == regions
