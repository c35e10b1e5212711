"""`saving(f)` gives the sums of its regions too, and its gradient reads them."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_text
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln_runtime.steering import Steering, steer
from tests.passes.gradients.deriving import run, seeded, verdicts
from tests.passes.gradients.test_regions import DOT, HALF, SPELLINGS, assert_close, autograd, call, one_block
from tests.schedules.test_choice import schedules
from tests.schedules.test_units import launches
from tests.targets.opencl.clang import assembled, needs_clang

PAIR = "\nop s = saving(f)\nop g = grad(s)"
LAYER = f"""{DOT}op layer(q: f64[L, E], k: f64[S, E], v: f64[S, D]) -> (y: f64[L, D]) {{
    for i in L, d in D {{
        let top = max(dot(q, k, i, j) for j in S)
        y[i, d] = sum(exp(dot(q, k, i, j) - top) * v[j, d] for j in S) / sum(exp(dot(q, k, i, j) - top) for j in S)
    }}
}}
op f(q: f64[L, E], k: f64[S, E], saved_top: f64[S, E]) -> (y: f64[L, E]) {{
    let first = layer(q, k, saved_top)
    let second = layer(first, k, k)
    y = tanh(second) * first
}}"""


def pair(text):
    return check_text(text + PAIR).ops[-2:]


def regions(op, *arguments, **named):
    return schedules(op.plan(*arguments, **named)).count("one_pass")


@pytest.fixture(scope="module")
def module():
    return opkiln.compile(one_block() + PAIR.replace("(s)", "(s, wrt = (q, k, v))"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_saves_what_its_gradient_needs(name):
    (text, peer), given = SPELLINGS[name], call(9, 12, 4, 5, np.float64)
    seed = given.pop("grad_y")
    given |= {"lead": 2, "z": seed + 1}
    forward, backward = pair(text)
    saved = {name: each for name, each in run(forward, **given).items() if name != "y"}
    assert sorted(each.shape for each in saved.values()) == [(9,), (9,), (9, 5)]
    found = run(backward, **given, grad_y=seed, **saved)
    for own, expected in zip("qkvz", autograd(**given, grad_y=seed, **peer), strict=True):
        assert_allclose(found[f"grad_{own}"], expected + np.zeros_like(given[own]), atol=1e-12)


def test_a_region_that_feeds_others_is_not_computed_again():
    random = np.random.default_rng(0)
    given = {name: random.standard_normal((7, 3)) for name in ("q", "k", "saved_top")}
    _, backward = pair(LAYER)
    saved = {each.name: np.ones(1) for each in backward.parameters[4:]}
    assert len(saved) == 6
    assert verdicts(backward, seeded(backward, given, random) | saved, random) == dict.fromkeys(given, True)

    module, x = opkiln.compile(LAYER + PAIR), np.zeros((512, 16))
    kept = [np.zeros(each.shape) for each in module.s.plan(x, x, x).outputs]
    assert regions(module.s, x, x, x) == 2
    # The plain gradient runs both layers again.
    assert regions(module.g, x, x, x, *kept) == regions(opkiln.grad(module.f), x, x, x, x) - 2


@pytest.mark.parametrize(("gpu", "dtype"), [(False, np.float32), (True, np.float32), (True, HALF)])
def test_the_kernels_give_the_same_output_and_torchs_gradient(module, gpu, dtype):
    plain, forward, backward = (steer(each, Steering(gpu=gpu)) for each in (module.f, module.s, module.g))
    q, k, v, seed = call(150, 200, 24, 40, dtype).values()
    y, *saved = forward(q, k, v, 20)
    assert_array_equal(y, plain(q, k, v, 20))
    assert (regions(forward, q, k, v, 20), regions(backward, q, k, v, 20, None, seed, *saved)) == (1, 3)
    assert_close(map(np.float64, backward(q, k, v, 20, None, seed, *saved)), autograd(q, k, v, seed, 20), dtype)


def test_the_region_stores_its_outputs_where_they_stay(module):
    q, k, v, _ = call(512, 512, 16, 64).values()
    assert schedules(module.s.plan(q, k, v, 0)) == ["one_pass"]


@needs_clang
def test_saving_leaves_attention_on_its_matrix_units():
    op, heads = opkiln.saving(ops.attention), [("bf16", (4, 16, 4096, 64))] * 3
    (plain,), (first, *_) = (launches(each, *heads, causal=True) for each in (ops.attention, op))
    assert first.options[1:] == plain.options[1:]
    assert "mma.sync" in assembled(op, opkiln.device(), first)


def test_no_columns_save_zeros(module):
    q, k, v, _ = call(40, 50, 24, 0).values()
    assert [each.tolist() for each in module.s(q, k, v, 5)[1:3]] == [[0] * 40] * 2


def test_saved_results_of_another_call_are_refused(module):
    q, k, v, seed = call(40, 50, 24, 8).values()
    _, *saved = module.s.reference(q[:9], k, v, 5)
    with pytest.raises(opkiln.ArgumentError, match=r"saved_top has shape \(9,\), but must have the one that it was"):
        module.g(q, k, v, 5, None, seed, *saved)


def test_a_sum_that_may_raise_is_saved_only_if_the_op_always_needs_it():
    spec = one_block(result="RESULT").replace("v[j, d]", "v[at[j], d]").replace("lead: int,", "lead: int, at: i32[S],")
    for result, count in ("weighted / total", 4), ("weighted / total if lead > 0 else 0", 1):
        assert len(pair(spec.replace("RESULT", result))[0].outputs) == count
        assert len(pair(one_block(result=result))[0].outputs) == 4


def test_an_op_with_nothing_worth_saving_stays_as_it_is():
    assert opkiln.saving(ops.softmax) is ops.softmax
    forward, backward = pair("op f(x: f32[N]) -> (y: f32[N]) {\n    y = x * x\n}")
    assert forward.signature == "s(x: f32[N]) -> (y: f32[N])"
    assert backward.signature == "g(x: f32[N], grad_y: f32[N]) -> (grad_x: f32[N])"


def test_the_signatures_name_what_is_saved(module):
    assert module.s.definition.signature.endswith(
        "-> (y: T[L, D], saved_top: wide(T)[L], saved_total: wide(T)[L], saved_weighted: wide(T)[L, D])"
    )
    assert module.g.definition.signature.startswith("g<T: float, Saved: f32 | f64>(")
    assert "grad_y: T[L, D], saved_top: Saved[L], saved_total: Saved[L]," in module.g.definition.signature
    assert opkiln.saving(module.s) is module.s


@pytest.mark.parametrize(
    ("line", "message"),
    [("saving(f, wrt = x)", "saving takes one op"), ("saving(3)", "saving needs an op"), ("saving(n)", "no gradient")],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(opkiln.SpecError, match=message):
        check_text(f"{one_block()}\nop n(x: i32[N]) -> (y: i32[N]) {{\n    y = x\n}}\nop s = {line}")
    with pytest.raises(opkiln.ArgumentError, match="saving needs an op"):
        opkiln.saving(np.add)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["s", "g"])
def test_both_pass_their_checks(module, name):
    op, settings = getattr(module, name), replace(PROFILES["quick"], device="cpu")
    tally = campaign.run_here(campaign.Job(op, repro.origin_of(op, "cpu"), settings))
    assert not tally.failures, tally.failures[0]
    assert name == "s" or any("agree with finite differences of f" in each for each in tally.notes)


def test_grouped_heads_add_up_their_keys_and_values_in_one_launch():
    score = "sum(q[i, h, e] * k[j, h // R, e] for e in D)"
    module = opkiln.compile(f"""op f(q: f32[L, H, D], k: f32[S, G, D], v: f32[S, G, D]) -> (y: f32[L, H, D]) {{
        require G > 0 and H % G == 0, "bad heads"
        for i in L, h in H, d in D {{
            let R = H // G
            let top = max({score} for j in S)
            y[i, h, d] = sum(exp({score} - top) * v[j, h // R, d] for j in S) / sum(exp({score} - top) for j in S)
        }}
    }}{PAIR}""")
    random = np.random.default_rng(0)
    q, k, v, seed = (random.standard_normal((40, heads, 16), np.float32) / 2 for heads in (4, 2, 2, 4))
    _, *saved = module.s(q, k, v)
    assert len(module.g.plan(q, k, v, seed, *saved).kernels) == 5
    heads = [autograd(q[:, h], k[:, h // 2], v[:, h // 2], seed[:, h], 40) for h in range(4)]
    for n, found in enumerate(module.g(q, k, v, seed, *saved)):
        each = np.stack([head[n] for head in heads], 1)
        assert_allclose(found, each.reshape(40, found.shape[1], -1, 16).sum(2), atol=1e-5)
