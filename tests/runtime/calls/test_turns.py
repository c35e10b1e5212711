"""A long loop of launches is planned in stretches, which give the very launches that planning each turn does."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opkiln
from opkiln import ops
from opkiln_runtime import layouts
from opkiln_runtime.calls import binding, planning
from opkiln_runtime.calls.turns import Moving, Repeats
from tests.targets.c.probing import CPU, GPU

small = st.integers(-40, 40)
OPERATIONS = "add sub mul floordiv mod lt le gt ge eq ne and_ or_ xor"
specs = opkiln.compile("""
op mixed(x: f32[L, B, H], r: f32[H, H], every: int in 1..9) -> (y: f32[L, B, H]) {
    repeat t in L {
        for b in B, j in H {
            let fed = x[min(2 * t, L - 1), b, j] + (x[t - 300, b, j] ?? 1) + (1 if t % every == 0 else 0)
            y[t, b, j] = fed + sum((y[t - 1, b, k] ?? 0) * r[k, j] for k in H)
        }
    }
}
""")


@given(small, small.filter(bool), small, small, st.sampled_from(OPERATIONS.split()), st.booleans())
def test_an_answer_holds_for_every_repeat_that_is_left(first, step, other, other_step, name, swapped):
    def answer(a, b):
        try:
            return getattr(operator, name)(*((b, a) if swapped else (a, b)))
        except ZeroDivisionError:
            return None

    repeats = Repeats(50)
    found = answer(Moving(first, step, repeats), Moving(other, other_step, repeats) if other_step else other)
    start, rate = (found.first, found.step) if type(found) is Moving else (found, 0)
    assert repeats.count >= 1
    for n in range(repeats.count):
        assert answer(first + n * step, other + n * other_step) == (start + n * rate if rate else start)


def planned(op, shapes, target, **named):
    bound = binding.bind(op.definition, [layouts.contiguous("f32", each) for each in shapes], named, data=False)
    return planning.plan_launches(op.definition, bound, None, target)


CALLS = {
    "rnn": (ops.rnn, lambda steps: [(steps, 3, 5), (7, 5), (7, 7)], {"reverse": True}),
    "lstm": (ops.lstm, lambda steps: [(steps, 16, 32), (256, 32), (256, 64)], {}),
    "mixed": (specs.mixed, lambda steps: [(steps, 2, 9), (9, 9)], {"every": 4}),
}


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("name", CALLS)
def test_a_plan_does_not_grow_with_its_steps(name, target, monkeypatch):
    op, shapes, named = CALLS[name]
    short, long = (planned(op, shapes(steps), target, **named) for steps in (701, 2_000_000))
    assert sum(len(each.launches) for each in long.stretches) < 200
    monkeypatch.setattr(planning, "LEAST_REPEATED_TURNS", 1000)
    assert short.launches == planned(op, shapes(701), target, **named).launches


@pytest.mark.parametrize("every", [4, 7])
def test_the_stretches_run_and_are_recorded(every):
    x, r = np.random.default_rng(0).integers(-3, 4, (701, 2, 9)).astype("f4"), np.eye(9, k=1, dtype="f4")
    expected = specs.mixed.reference(x, r, every)
    np.testing.assert_array_equal(specs.mixed(x, r, every), expected)
    device = opkiln.device()
    x, r = device.tensor(x), device.tensor(r)
    with device.record() as step:
        y = specs.mixed(x, r, every)
    step.run()
    np.testing.assert_array_equal(y.numpy(), expected)
