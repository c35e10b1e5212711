"""Valid calls are constructed from a spec's conditions alone, and are varied."""

import math
from random import Random

import pytest

from opkiln import ops, reference
from opkiln.frontend.semantics import check_text
from opkiln.ir.types import STORABLE
from opkiln.testing.drawing import solving
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.drawing.unknowns import Statics, Unknowns

LIMITS = solving.Limits(20_000)


def drawn(spec, rounds=3):
    """Each call's dimensions and parameters, as the reference sees them. It raises if one is invalid."""
    (op,) = check_text(spec).ops
    unknowns, rng, found = Unknowns(op), Random(0), []
    for size in solving.SIZES * rounds:
        partial = solving.construct(unknowns, Statics({}, {}), rng, LIMITS, size)
        assert partial is not None and partial.work <= LIMITS.work
        tensors = {name: reference.Shaped(partial.shape(name)) for name in unknowns.tensors}
        settings = {name: partial.choices[name] for name in unknowns.parameters}
        found.append(reference.infer(op, {}, tensors | settings).values)
    return found


def spec(signature, *lines):
    return f"op subject({signature}) -> (y: f32[]) {{\n" + "\n".join(lines) + "\n y = 0\n}\n"


def test_sizes_lie_around_vectors_tiles_and_groups_on_any_axis():
    calls = drawn(spec("x: f32[*A, N @ axis, *B], axis: int = -1"), rounds=20)
    assert {0, 1, 15, 16, 17, 31, 33, 64, 255, 256, 257} <= {size for c in calls for size in (*c["A"], c["N"], *c["B"])}
    assert max(call["N"] for call in calls) > 4000
    assert {-3, -2, -1, 0, 1, 2} <= {call["axis"] for call in calls}


def test_shapes_broadcast_in_every_way():
    calls = drawn("op both(a: f32[*A], b: f32[*B]) -> (y: f32[*broadcast(A, B)]) {\n y = a + b\n}\n")
    pairs = [pair for call in calls for pair in zip(call["A"][::-1], call["B"][::-1], strict=False)]
    assert any(a == b > 9 for a, b in pairs) and any(a == 1 < b for a, b in pairs) and any(b == 1 < a for a, b in pairs)
    assert any(len(call["A"]) != len(call["B"]) for call in calls)


def test_groups_divide_the_channels():
    signature = "x: f32[C, H], w: f32[M, G, K], groups: int in 1.."
    calls = drawn(spec(signature, 'require C == G * groups and M % groups == 0 and K <= H, "no"'))
    assert sum(call["groups"] > 1 and call["G"] > 0 for call in calls) >= 5


def test_a_length_keeps_to_its_factors():
    without = "fn without(n, p) = fold(m // p if m % p == 0 else m for k in 16 with m = n)\n"
    condition = 'require without(without(without(without(N, 2), 3), 5), 7) == 1, "no"'
    assert max(call["N"] for call in drawn(without + spec("x: f32[N]", condition), rounds=1)) > 200


def test_one_dimension_may_be_a_multiple_of_another():
    calls = drawn(spec("w: f32[G, I], h: f32[B, H], r: f32[4 * H, H]", 'require G == 4 * H, "no"'))
    assert len({call["H"] for call in calls}) > 6


def test_a_new_shape_holds_as_many_elements_and_may_have_a_wildcard():
    calls = drawn(
        spec(
            "x: f32[*S], shape: int[*] in -1..",
            'require count(shape[d] == -1 for d in rank(shape)) <= 1, "one"',
            "let known = abs(size(shape))",
            "dim *R = [size(S) // known if shape[d] == -1 else shape[d] for d in rank(shape)]",
            'require size(R) == size(S), "no"',
        )
    )
    large = [call for call in calls if math.prod(call["S"]) > 30 and call["S"] != call["shape"]]
    assert any(-1 in call["shape"] for call in large) and any(-1 not in call["shape"] for call in large)


@pytest.mark.parametrize("term", ["x[k] for k in 0..n + 1", "x[k] * x[n] for k in N"])
def test_work_counts_what_the_reference_goes_through(term):
    calls = drawn(f"op total(x: f32[N]) -> (y: f32[N]) {{\n for n in N {{\n y[n] = sum({term})\n }}\n}}\n")
    longest = max(call["N"] for call in calls)
    assert longest > 1000 if "0.." in term else longest**2 <= LIMITS.work


def test_a_fold_of_constant_length_does_not_limit_the_call():
    fold = "fold(s + x[n] for k in 100 with s = 0.0)"
    calls = drawn(f"op total(x: f32[N]) -> (y: f32[N]) {{\n for n in N {{\n y[n] = {fold}\n }}\n}}\n", rounds=1)
    assert max(call["N"] for call in calls) > 200


def test_some_calls_have_the_highest_rank_with_no_axis_of_one():
    calls = drawn("op both(a: f32[*A], b: f32[*B]) -> (y: f32[*broadcast(A, B)]) {\n y = a + b\n}\n")
    deep = [call["A"] for call in calls if len(call["A"]) == 8 and min(call["A"]) > 1]
    assert len(deep) == 3
    assert any(len(set(shape)) > 1 for shape in deep)


@pytest.mark.parametrize("name", ["conv2d", "softmax", "permute", "reshape", "add", "max_pool2d", "fft", "pad"])
def test_a_changed_partial_is_as_one_made_afresh_and_as_the_reference_has_it(name):
    subject, rng = subject_of(getattr(ops, name)), Random(0)
    unknowns, coverage = subject.unknowns, Coverage(rng)
    for _ in range(12):
        partial = valid_statics(subject, coverage, STORABLE, LIMITS, {})
        coverage.note(partial.statics)
        other = solving.construct(unknowns, partial.statics, rng, LIMITS, "vector") or partial
        for choice in partial.choices.keys() - partial.statics.choices.keys():
            changes = {choice: other.choices.get(choice, partial.choices[choice])}
            changed = partial.changed(changes, Random(0))
            fresh = PartialCall(unknowns, partial.statics, partial.choices | changes, Random(0), partial.busy)
            assert (changed.choices, changed.problems) == (fresh.choices, fresh.problems)
            for condition in () if changed._unfit else unknowns.conditions:
                assert changed.evaluate(condition) == fresh._host_value(condition)
