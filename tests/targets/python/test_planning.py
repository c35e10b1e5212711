"""The integer helpers that generated planners call, against brute force."""

import itertools
import math
import re
from types import ModuleType

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln.targets.python.modules import planning_module
from opkiln.targets.text import environment

planning = ModuleType("planning")
exec(planning_module(environment(None)), vars(planning))

extents = st.lists(st.integers(1, 4), max_size=4).map(tuple)


def affines_over(extent):
    dense = st.permutations(range(len(extent))).map(
        lambda order: planning.spread(planning.row_major(planning.take(extent, order)), order, len(extent))
    )
    steps = dense | st.tuples(*[st.integers(-3, 3)] * len(extent))
    return st.builds(lambda base, steps: (base, *steps), st.integers(-6, 6), steps)


def value(affine, position):
    return affine[0] + planning.dot(affine[1:], position)


def in_box(box, position):
    rank = len(position)
    return not box[1] and all(box[2 + d] <= position[d] < box[2 + rank + d] for d in range(rank))


@given(st.data(), extents)
def test_a_limited_box_holds_only_points_that_pass(data, extent):
    affines = data.draw(st.lists(affines_over(extent), min_size=1, max_size=3))
    box = planning.whole_box(extent)
    for affine in affines:
        box = planning.limit(box, affine)
    for position in planning.positions(extent):
        passes = all(value(affine, position) >= 0 for affine in affines)
        assert in_box(box, position) == passes if planning.is_exact(box) else in_box(box, position) <= passes


@given(st.data(), extents)
def test_merged_axes_visit_the_same_addresses_and_box(data, extent):
    first, second, bound = (data.draw(affines_over(extent)) for _ in range(3))
    box = planning.limit(planning.whole_box(extent), bound)
    axes = planning.collapse(extent, first + second, box)
    words, ends = planning.place_affines(axes, extent, first + second), planning.place_boxes(axes, extent, box)
    merged = [
        (value(words[:9], at), value(words[9:], at), all(ends[d] <= at[d] < ends[8 + d] for d in range(8)))
        for at in planning.positions(axes[:8])
    ]
    plain = [(value(first, at), value(second, at), in_box(box, at)) for at in planning.positions(extent)]
    assert sorted(merged) == sorted(plain)


def test_dense_axes_merge_in_any_order():
    fortran = (0, 1, 2, 6)
    assert planning.collapse((2, 3, 4), fortran + fortran, ())[:2] == (24, 1)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_multiplier_stands_in_for_its_divisor(divisor, dividend):
    _, multiplier, shift = planning.divisor(divisor)
    assert multiplier < 2**32
    for n in (dividend, 2**31 - 1, dividend // divisor * divisor, max(dividend // divisor * divisor - 1, 0)):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=7))
def test_temps_that_live_together_share_no_byte(temps):
    sizes, first, lengths = zip(*temps, strict=True)
    last = planning.add(first, lengths)
    *offsets, total = planning.pack_temps(sizes, first, last)
    assert all(offset % 128 == 0 and offset + size <= total for offset, size in zip(offsets, sizes, strict=True))
    for a, b in itertools.combinations(range(len(temps)), 2):
        if sizes[a] and sizes[b] and first[a] <= last[b] and first[b] <= last[a]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


def test_temps_that_take_turns_share_their_bytes():
    assert planning.pack_temps((1024, 1024, 1024), (0, 1, 2), (1, 2, 3)) == (0, 1024, 0, 2048)


spans = st.tuples(st.integers(-9, 9), st.integers(0, 6)).map(lambda pair: (pair[0], sum(pair)))
RULES = {
    planning.Span.__add__: ["add"],
    planning.Span.__sub__: ["sub"],
    planning.Span.__mul__: ["mul"],
    planning.Span.__floordiv__: ["floordiv"],
    planning.Span.__mod__: ["mod"],
    planning.span_min: ["min"],
    planning.span_max: ["max"],
    planning.span_bits: ["bit_and", "bit_or", "bit_xor", "shr"],
    planning.span_shl: ["shl"],
}


@given(st.sampled_from(list(RULES)), spans, spans)
def test_a_span_holds_every_result(rule, a, b):
    low, high = rule(planning.Span(a), b)
    for operation, x, y in itertools.product(RULES[rule], range(a[0], a[1] + 1), range(b[0], b[1] + 1)):
        assert low <= planning.compute(operation, "int", x, y) <= high


def test_an_overflow_on_the_way_is_not_forgotten():
    product = planning.between(0, 1 << 20) * (0, 1 << 20)
    assert not planning.fits_32_bits(planning.span_min(product, (5, 5)))


@given(st.data(), extents)
def test_flat_weights_are_the_ordinal_times_a_step(data, extent):
    weights = data.draw(affines_over(extent))[1:]
    step = planning.flat_step(extent, weights)
    is_so = all(planning.dot(weights, at) == n * step for n, at in enumerate(planning.positions(extent)))
    assert planning.is_flat(extent, weights) == is_so


def test_host_numbers_follow_the_language():
    assert planning.convert(2.5, "u8", saturate=True) == 2
    assert planning.convert(-1e10, "i32") == -(2**31)
    assert planning.convert(math.nan, "i64") == 0
    assert planning.convert(300, "u8") == 44
    assert planning.convert(1.00390625, "bf16") == 1.0
    assert planning.compute("add", "f32", 0.1, 0.2) == np.float32(0.1 + 0.2)
    assert planning.position_of("argmax", enumerate([1.0, math.nan, 7.0, math.nan])) == 1


def test_a_package_has_only_the_helpers_that_it_calls():
    files = generate([check_text("op twice(x: f32[N]) -> (y: f32[N]) { y = 2 * x }")])
    for name in re.findall(r"(?m)^def (\w+)", files["_planning.py"] + files["_schedules.py"]):
        assert sum(len(re.findall(rf"\b{name}\b", text)) for path, text in files.items() if path.endswith(".py")) > 1
