"""Constructs valid calls: draws a small one, repairs it until every `require` holds, then enlarges it.

A repair changes one choice that a failed condition depends on. It takes its candidates from the
values inside that condition, and so needs to know nothing about the operator.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any

from opkiln.ir.expressions import Apply, Expr, walk
from opkiln.testing.drawing import pools
from opkiln.testing.drawing.partial_calls import PartialCall, Problem
from opkiln.testing.drawing.unknowns import Choices, Statics, Unknowns

_RESTARTS = 6
_REPAIRS = 80
_NUDGES = 12
_HINTS = 24
# A kernel may be built for an axis of up to this length.
_SHORT = 4
_GROWTH = {
    "small": (),
    "least": (),
    "deep": (),
    "vector": (pools.VECTOR_EDGES,),
    "tile": (pools.TILE_EDGES,),
    "vectors": (pools.VECTOR_EDGES, pools.VECTOR_EDGES + pools.TILE_EDGES),
    "tiles": (pools.TILE_EDGES, pools.TILE_EDGES, pools.VECTOR_EDGES),
    "round": (pools.ROUND_SIZES, pools.ROUND_SIZES[:6], pools.ROUND_SIZES[:3]),
    "group": (pools.GROUP_EDGES,),
    "long": (pools.LONG_SIZES,),
    "longest": (pools.LONG_SIZES[-3:],),
    "empty": ((0,),),
}
# Sizes take turns in this order, so that even a few cases differ in kind.
SIZES = (
    *("tile", "vectors", "long", "tiles", "small", "group", "vector", "round"),
    *("tiles", "longest", "vectors", "group", "deep", "empty", "tile", "round"),
)


@dataclass(frozen=True)
class Limits:
    """The most work that a call may be, in elements, and the most turns of a sequential loop."""

    work: int
    turns: int = 64
    # No call of the op has fewer turns, so these are always allowed.
    needed_turns: int = 0
    # The most work-items that it may launch, and that all of a build's calls may. On a CPU, idle ones take time too.
    items: float = math.inf
    all_items: float = math.inf

    def admit(self, partial: PartialCall) -> bool:
        return partial.work <= self.work and partial.turns <= max(self.turns, self.needed_turns)


def construct(
    unknowns: Unknowns,
    statics: Statics,
    rng: Random,
    limits: Limits,
    size: str,
    start: Choices | None = None,
    restarts: int = _RESTARTS,
) -> PartialCall | None:
    """A valid call of one of the `SIZES` or "least", like `start` if that is given. None if none was found."""
    search = Random(rng.randrange(1 << 32))
    if start and size == "longest":
        same = PartialCall(unknowns, statics, start, search, True)
        if not same.problems and (stretched := _stretched(same, rng, search, limits)):
            return stretched
    if start and _GROWTH[size] and pools.happens(search, 40):
        # A kernel that takes few shapes is the likeliest to take one that differs on a single axis.
        same = PartialCall(unknowns, statics, start, search, size != "empty")
        grown = same if same.problems or not limits.admit(same) else _grow(same, _GROWTH[size][:1], rng, search, limits)
        if grown is not same:
            return grown
    for attempt in range(restarts):
        busy = size != "empty" and attempt < _RESTARTS - 1
        first = PartialCall(unknowns, statics, start or {}, search if attempt else rng, busy)
        if start:
            first = first.changed(_smaller(first, search), search)
        if size == "deep" and attempt < 2:
            first = _deepened(first, search, limits)
        if size == "least" and attempt < 2:
            first = first.changed(_ones(first), search)
        if any(_hopeless(first, problem) for problem in first.problems):
            return None
        partial = repair(first, search)
        partial = partial and _reduce(partial, search, limits)
        # A call on scalars has nothing to enlarge.
        if partial is not None and (lengths(partial) or not _GROWTH[size] or attempt > 2):
            return _grow(partial, _GROWTH[size], rng, search, limits)
    return None


def repair(
    partial: PartialCall, rng: Random, kept: Collection[str] = (), attempts: int = _REPAIRS
) -> PartialCall | None:
    """A valid call near this one. The `kept` choices move seldom, and then not far."""
    tried: Counter[tuple[Expr, ...]] = Counter()
    for attempt in range(attempts):
        if not partial.problems:
            return partial
        problem = partial.problems[0] if pools.happens(rng, 60) else rng.choice(partial.problems)
        names = [name for name in partial.unknowns.sources(*problem.culprits) if _movable(partial, name)]
        tried[problem.culprits] += 1
        # Nudges of the kept choices, and draws of real numbers, settle it soon or never.
        if not names or (tried[problem.culprits] > _NUDGES and (set(names) <= set(kept) or _is_real(partial, names))):
            return None
        (name,) = rng.choices(names, [1 if name in kept else 8 for name in names])
        value = _nudged(partial.value(name), rng) if name in kept else _moved(partial, name, problem, rng)
        if value == partial.value(name) or not _allowed(partial, name, value, attempt > attempts // 2):
            continue
        candidate = partial.changed({name: value}, rng)
        if candidate.distance < partial.distance or (candidate.distance == partial.distance and pools.happens(rng, 12)):
            partial = candidate
    return None if partial.problems else partial


def lengths(partial: PartialCall) -> list[tuple[str, int | None, int]]:
    """Each integer that sets the call's size, as (choice, position in it, value)."""
    found: list[tuple[str, int | None, int]] = []
    for name in (*partial.unknowns.sizes, *partial.unknowns.shaping):
        value = partial.value(name)
        if _movable(partial, name):
            found += [(name, *item) for item in enumerate(value)] if isinstance(value, tuple) else [(name, None, value)]
    return found


def replaced(partial: PartialCall, name: str, position: int | None, value: int) -> Choices:
    if position is None:
        return {name: value}
    old = partial.value(name)
    return {name: (*old[:position], value, *old[position + 1 :])}


def _is_real(partial: PartialCall, names: list[str]) -> bool:
    return all(isinstance(partial.value(name), float) for name in names)


def _hopeless(partial: PartialCall, problem: Problem) -> bool:
    """Whether a problem lies in the statics alone."""
    return not any(_movable(partial, name) for name in partial.unknowns.sources(*problem.culprits))


def _movable(partial: PartialCall, name: str) -> bool:
    return name in partial.choices and name not in partial.statics.choices


def _allowed(partial: PartialCall, name: str, value: Any, may_be_empty: bool) -> bool:
    """Empty tensors satisfy most conditions, and so would be the answer to nearly every repair."""
    sizes = value if isinstance(value, tuple) else (value,)
    if name not in partial.unknowns.sizes:
        return all(abs(size) < 1 << 62 for size in sizes if isinstance(size, int))
    may_be_empty = may_be_empty or any(
        size == 0 for other, _, size in lengths(partial) if other in partial.unknowns.sizes
    )
    return len(sizes) <= pools.MAX_RANK and all((0 if may_be_empty else 1) <= size < 1 << 31 for size in sizes)


def _deepened(partial: PartialCall, rng: Random, limits: Limits) -> PartialCall:
    """With groups of short axes that bring each tensor up to the highest rank. A pinned axis may cut one short.

    Their lengths differ as far as the limits allow, or a kernel could take one axis for another and still be right.
    """
    ranks = {}
    for name, (tensor, _) in partial.unknowns.sizes.items():
        if isinstance(sizes := partial.value(name), tuple):
            groups = sum(axes.size.vector for axes in tensor.axes)
            ranks[name] = len(sizes) + (pools.MAX_RANK - len(partial.shape(tensor.name))) // groups
    for percent in (50, 25, 25, 0):
        # All groups end alike, so that they broadcast.
        axes = tuple(2 + pools.happens(rng, percent) for _ in range(pools.MAX_RANK))
        deep = partial.changed({name: axes[len(axes) - rank :] for name, rank in ranks.items()}, rng)
        if deep.problems or limits.admit(deep):
            break
    return deep


def _ones(partial: PartialCall) -> Choices:
    sizes = {name: partial.value(name) for name in partial.unknowns.sizes}
    return {name: (1,) * len(old) if isinstance(old, tuple) else 1 for name, old in sizes.items()}


def _smaller(partial: PartialCall, rng: Random) -> Choices:
    def reset(size: int) -> int:
        return size if 0 < size <= 3 else rng.choice(pools.SMALL_SIZES)

    sizes = {name: partial.value(name) for name in partial.unknowns.sizes}
    return {name: tuple(map(reset, old)) if isinstance(old, tuple) else reset(old) for name, old in sizes.items()}


def _reduce(partial: PartialCall, rng: Random, limits: Limits, kept: Collection[str] = ()) -> PartialCall | None:
    """Shortens axes, the `kept` ones last, until the call is within the limits."""
    for attempt in range(16):
        if limits.admit(partial):
            return partial
        long = [each for each in lengths(partial) if abs(each[2]) > 1]
        if not long:
            return None
        longest = max(long, key=lambda each: abs(each[2]))
        others = [each for each in long if each[0] not in kept or abs(each[2]) < abs(longest[2])]
        name, position, value = rng.choice(others) if kept and others and attempt < 8 else longest
        shorter = partial.changed(replaced(partial, name, position, value // 3 + 1 if 2 < abs(value) < 1e6 else 1), rng)
        partial = repair(shorter, rng, (name,), _REPAIRS // 3) or partial
    return None


def _grow(partial: PartialCall, growth: pools.Pools[int], rng: Random, search: Random, limits: Limits) -> PartialCall:
    grown: set[tuple[str, int | None]] = set()
    for pool in growth:
        for _ in range(3):
            places = [place for place in _weighted_places(partial) if place not in grown]
            # Only a reduction does anything new at such lengths.
            if pool[0] > pools.GROUP_EDGES[-1] and pools.happens(rng, 60):
                places = [place for place in places if place[0] in partial.unknowns.reduced] or places
            if not places:
                return partial
            name, position = place = rng.choice(places)
            size = rng.choice([size for size in pool if size <= limits.work] or pools.GROUP_EDGES)
            # This is how Hypothesis shrinks an axis that has grown.
            size = size if pools.happens(rng, 99) else min(size, 3)
            larger = repair(partial.changed(replaced(partial, name, position, size), search), search, (name,), 60)
            larger = larger and _reduce(larger, search, limits, (name,))
            # A longer stride makes a call smaller.
            if larger is not None and (name in partial.unknowns.sizes or larger.work > partial.work):
                partial = larger
                grown.add(place)
                break
    return partial


def _stretched(partial: PartialCall, rng: Random, search: Random, limits: Limits) -> PartialCall | None:
    """With one axis as long as the limits allow, and the short ones as they are, since a build may count on those.

    Axes of the same length are taken to go together.
    """
    axes = [each for each in lengths(partial) if each[0] in partial.unknowns.sizes]
    if not axes:
        return None
    sizes = [size for *_, size in axes]
    chosen = rng.choice([size for size in sizes if size > _SHORT] or [max(sizes)])

    def with_length(length: int) -> PartialCall:
        call = partial
        for name, position, size in axes:
            if size == chosen or size > _SHORT:
                call = call.changed(replaced(call, name, position, length if size == chosen else 1), search)
        return call

    longest = next(filter(limits.admit, map(with_length, pools.LONG_SIZES[::-1])), None)
    longest = longest and repair(longest, search, [name for name, _, size in axes if size == chosen], _REPAIRS // 3)
    return longest if longest and limits.admit(longest) else None


def _weighted_places(partial: PartialCall) -> list[tuple[str, int | None]]:
    """Where a call can grow. Innermost and pinned axes, which kernels vectorise or reduce, come up more often."""
    places: list[tuple[str, int | None]] = []
    for name, position, _ in lengths(partial):
        last = position is None or position == len(partial.value(name)) - 1
        weight = 2 if last else 1
        if name in partial.unknowns.sizes:
            tensor, item = partial.unknowns.sizes[name]
            weight = 6 if tensor.axes[item].pin is not None else 5 if last else 3
        places += [(name, position)] * weight
    return places


def _nudged(value: Any, rng: Random) -> Any:
    if isinstance(value, tuple) and value:
        position = rng.randrange(len(value))
        return (*value[:position], _nudged(value[position], rng), *value[position + 1 :])
    if isinstance(value, int) and not isinstance(value, bool):
        step = rng.choice((1, 2, 3, 4, 8, 16, 64))
        return rng.choice((value + rng.randint(-3, 3), value - value % step, value + -value % step))
    return value


def _moved(partial: PartialCall, name: str, problem: Problem, rng: Random) -> Any:
    value, parameter = partial.value(name), partial.unknowns.parameters.get(name)
    if name.endswith(".present"):
        return not value
    if name.endswith(".scale"):
        return pools.pick(rng, pools.SCALES)
    if parameter is not None and name in partial.unknowns.defaults and pools.happens(rng, 10):
        return partial.evaluate(partial.unknowns.defaults[name])
    hints = _hints(partial, problem, rng)
    if name.endswith(".zero_point"):
        low, high = partial.unknowns.tensor(name.rpartition(".")[0]).type.at(partial.statics.types).limits
        return rng.choice([0, *(hint for hint in hints if isinstance(hint, int) and low <= hint <= high)])
    if parameter is not None and (parameter.kind not in ("int", "ints") or pools.happens(rng, 25)):
        reals = [hint for hint in hints if isinstance(hint, float)] if isinstance(value, float) else []
        return rng.choice(reals) if reals and pools.happens(rng, 30) else partial.draw(parameter, rng)
    numbers = [hint for hint in hints if isinstance(hint, int)]
    vectors = [hint for hint in hints if isinstance(hint, tuple) and hint != value]
    if not isinstance(value, tuple):
        return _moved_integer(value, numbers, rng)
    if not value or pools.happens(rng, 45):
        return _moved_vector(value, vectors, numbers + partial.unknowns.wildcards, rng)
    position = rng.randrange(len(value))
    beside = [vector[position - len(value)] for vector in vectors if len(vector) >= len(value) - position]
    return (*value[:position], _moved_integer(value[position], beside * 3 + numbers, rng), *value[position + 1 :])


def _hints(partial: PartialCall, problem: Problem, rng: Random) -> list[Any]:
    """The values that appear in a problem, and the gap between the two sides of each comparison in it."""
    nodes = _plain_parts(problem.culprits)
    hints: list[Any] = []
    for node in nodes if len(nodes) <= _HINTS else rng.sample(nodes, _HINTS):
        hints.append(partial.evaluate(node))
        if isinstance(node, Apply) and node.operation in ("eq", "le", "lt") and not node.vector:
            a, b = map(partial.evaluate, node.operands)
            hints += [a - b] * 2 if type(a) is type(b) is int else []
    hints += [partial.value(name) for name in partial.unknowns.sources(*problem.culprits)]
    return [hint for hint in hints if type(hint[0] if type(hint) is tuple and hint else hint) not in (bool, str)]


@lru_cache(maxsize=1024)
def _plain_parts(exprs: tuple[Expr, ...]) -> list[Expr]:
    return [node for node in walk(*exprs) if not node.free]


def _moved_integer(value: int, hints: list[int], rng: Random) -> int:
    hint = rng.choice(hints) if hints else 1
    unit = abs(hint) or 1
    divisor = math.prod(_factors(rng, unit, 2)[:1])
    small = rng.choice(pools.SMALL_SIZES)
    steps = (value + hint, value - hint, value + 1, value - 1, value // 2, value + -value % unit)
    return rng.choice((hint, hint, hint + 1, hint - 1, *steps, unit * small, divisor, small, 1, -1))


def _moved_vector(value: tuple[int, ...], hints: list[tuple[int, ...]], numbers: list[int], rng: Random) -> Any:
    """A whole new vector: another's copy, a shape that broadcasts to it or has its size, or another length."""
    other = rng.choice(hints) if hints else value
    kind = rng.choice(("copy", "broadcast", "factors", "factors", "length"))
    if kind == "copy":
        return other
    if kind == "broadcast":
        return tuple(1 if pools.happens(rng, 30) else size for size in other[rng.randint(0, len(other)) // 2 :])
    if kind == "length":
        return rng.choice((value[1:], (rng.choice(pools.SMALL_SIZES), *value)))
    product = rng.choice(numbers) if numbers and pools.happens(rng, 30) else math.prod(other)
    sizes = list(_factors(rng, abs(product), rng.choice((len(value), rng.randint(1, 4)))))
    if sizes and (wildcards := [number for number in numbers if -2 <= number < 0]) and pools.happens(rng, 35):
        sizes[rng.randrange(len(sizes))] = rng.choice(wildcards)
    return tuple(sizes)


def _factors(rng: Random, product: int, count: int) -> tuple[int, ...]:
    """`count` sizes that multiply to `product`, unless there are none."""
    sizes = [1] * count
    if count and product == 0:
        sizes = [rng.choice(pools.SMALL_SIZES) for _ in sizes]
        sizes[rng.randrange(count)] = 0
    prime = 2
    while count and product > 1:
        if prime * prime > product or prime > 1000:
            prime = product
        if product % prime:
            prime += 1
        else:
            sizes[rng.randrange(count)] *= prime
            product //= prime
    return tuple(sizes)
