"""The scan schedule: one walk along an axis gives every element the result of the terms up to its own.

A team walks a row with vectors along it, or a work-item walks a band of columns. Few long ones are cut into parts,
and take two launches. A fold can only go one step at a time, so it has columns alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from opkiln.host.descriptions import invoke, label
from opkiln.host.intrinsics import intrinsic
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, add, all_of, apply, convert, select, sub, substitute
from opkiln.ir.expressions import TRUE, Const, Expr, Fold, Index, integer, new_index
from opkiln.ir.polynomials import collected
from opkiln.ir.prover import Prover
from opkiln.ir.types import I32, I64, INT, TRUTH, Scalar, Type, fixed
from opkiln.passes.analysis.access import counters, mentions
from opkiln.passes.analysis.cost import unrolls_well
from opkiln.passes.analysis.filters import Loop, neutral
from opkiln.passes.analysis.prefixes import Prefix, Scan, as_scan, cancelled
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import name_of, replacing, rewrite, unproved
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.collectives.hooks import Callback, Collective, Parts
from opkiln.schedules.description import Description, stage_record, truth
from opkiln.schedules.lowering.nodes import Given
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.stage import Framed
from opkiln.schedules.vectors import CPU_WIDTHS, STREAM, TILE_GROUP
from opkiln.tile.rules import RULES, Rule

_ROW_KNOBS: Knobs = {"cpu": {"VEC": CPU_WIDTHS, **STREAM}, "gpu": {"VEC": (1, 4), **TILE_GROUP}}
_COLUMN_KNOBS: Knobs = {"cpu": {"VEC": CPU_WIDTHS, **STREAM}, "gpu": {**TILE_GROUP}}
_TEAMS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class _State:
    """What a frame carries for one loop. A fold has no `rule`, and a float sum is `blocked`."""

    rule: Rule | None
    blocked: bool
    # The numbers of its parts, the hooks that feed them, and their values as the last hook gets them.
    parts: tuple[int, ...]
    hooks: tuple[Callback, ...]
    results: tuple[Given, ...]
    # What the loop gives, made of those; a fold gives one for each state.
    values: tuple[Expr, ...]

    @property
    def name(self) -> str:
        return "float_" * self.blocked + self.rule.name if self.rule else f"fold{len(self.parts)}"


class ScanStage(Collective):
    @cached_property
    def _scan(self) -> Scan:
        scan = as_scan(self.block)
        assert scan is not None
        return scan

    @cached_property
    def _walk(self) -> tuple[Index, Expr]:
        """The walk's index, and the value that the block's own has there."""
        along, lead = self._scan.along, self._scan.lead
        step = along if lead is ZERO else new_index(along.name, add(along.extent, lead))
        return step, sub(step, lead) if self._scan.slope > 0 else step

    @cached_property
    def _walked(self) -> tuple[list[_State], dict[Expr, Expr]]:
        """The states, and each loop's value in terms of their results."""
        states: list[_State] = []
        values: dict[object, Expr] = {}
        # The folds that give the states of one tuple walk together.
        for loop in sorted(self._scan.prefixes, key=lambda each: -len(each.binds)):
            keys = [(loop.index, each) for each in loop.states] if isinstance(loop, Fold) else [loop]
            if keys[0] not in values:
                states.append(self._state(self._scan.prefixes[loop], 1 + sum(len(each.parts) for each in states), loop))
                values |= zip(keys, states[-1].values, strict=True)
            values[loop] = values[keys[0]]
        return states, {loop: values[loop] for loop in self._scan.prefixes}

    def _state(self, prefix: Prefix, number: int, loop: Loop) -> _State:
        (step, position), whole, name = self._walk, prefix.whole, name_of(loop, self.block, "running")
        count, limits = prefix.limits
        count = collected(substitute(count, {prefix.along: position}))
        taken = Prover().unproved(apply("le", ONE, count), *(apply("le", count, each) for each in limits))

        def newest(part: Expr) -> Expr:
            part = part if taken is TRUE else unproved(part, [prefix.index])
            return cancelled(substitute(part, {prefix.index: collected(sub(count, ONE))}), step)

        if isinstance(whole, Fold):
            return _folded(whole, number, taken, newest)
        kind = {"any": "max", "all": "min"}.get(whole.kind, whole.kind)
        type_, counts = _held(whole.term.type), all_of((taken, newest(whole.condition)))
        term = select(counts, convert(newest(whole.term), type_), neutral(kind, type_))
        result = Given(type_, f"{name}_{number}")
        first = Callback(f"term_{number}", "The term that each point adds.", term)
        if RULES[kind].operation:
            value = apply("lt", Const(I32, 0), result) if whole.type == TRUTH else convert(result, whole.type)
            return _State(RULES[kind], kind == "sum" and type_.ever("float"), (number,), (first,), (result,), (value,))
        # Of equal terms, the one with the least label wins.
        labels = sub(prefix.index.extent, count) if prefix.backwards else sub(count, ONE)
        second = Callback(
            f"term_{number + 1}", "That term's label, or -1.", select(counts, collected(labels), integer(-1))
        )
        found = Given(INT, f"{name}_label")
        place: Expr = found
        if prefix.backwards:
            before = sub(prefix.index.extent, substitute(prefix.count, {prefix.along: position}))
            place = select(apply("lt", place, ZERO), place, sub(place, before))
        return _State(RULES[kind], False, (number, number + 1), (first, second), (result, found), (place,))

    @cached_property
    def parts(self) -> Parts:
        scan, (states, values), (step, position) = self._scan, self._walked, self._walk
        start, extent = self.boxes[scan.along]
        if scan.slope > 0:
            skipped = add(scan.lead, start)
            box = self.box_with(scan.along, ZERO, add(skipped, extent))
        else:
            skipped = collected(sub(sub(step.extent, start), extent))
            box = self.box_with(scan.along, start, sub(step.extent, start))
        indices = tuple(step if each is scan.along else each for each in self.block.indices)
        block = rewrite(self.block, replacing(values | {scan.along: position}), indices)
        written = ", ".join(dict.fromkeys(store.tensor.name for store in block.stores))
        results = tuple(each for state in states for each in state.results)
        last = Callback(
            "compute", f"Writes {written} for `live` points from p on, given the scan's results there.", None, results
        )
        hooks = [*(hook for state in states for hook in state.hooks), last]
        return Parts(indices, box, block.stores, hooks, {"skipped": skipped})

    def workspace(self) -> Expr | None:
        """It is sized before any `repeat` runs."""
        states, indices, along = self._walked[0], self.block.indices, self._scan.along
        length = self._walk[0].extent
        if not all(each.rule for each in states) or mentions(
            build.join(domain(self.block), length), counters(self.op.body)
        ):
            return None
        sizes = length, self.size_without(along), self.size_without(*indices[: indices.index(along) + 1])
        slots = integer(sum(len(each.parts) for each in states))
        return label(f"{self.prefix}_split", invoke("scan_split", stage_record(self), *sizes, slots))

    def offer(self, block: Description) -> None:
        is_serial = not all(each.rule for each in self._walked[0])
        if labels := {each for state in self._walked[0] for each in state.results if each.type == INT}:
            lengths = build.join(*(prefix.index.extent for prefix in self._scan.prefixes.values()))
            spans = _LabelledSpans(block.extent, labels, intrinsic("span", build.join(integer(-1), lengths)))
            block.spans = spans.computed_in(*self.fast.lowered.roots)
        axis, rounds = self.place(self._scan.along), self.rounds
        if self.split:
            kernel = self._kernel("column", "Few long columns, each scanned in parts.", split=True)
            block.offer(kernel, "scan_split_column", axis, *self.split, rounds=rounds)
        unrolls = is_serial and unrolls_well(*self.fast.lowered.roots)
        kernel = self._kernel("column", "A work-item scans each band of columns.")
        block.offer(kernel, "scan_column", axis, is_only=truth(is_serial), rounds=rounds, is_light=truth(unrolls))
        if self.split:
            kernel = self._kernel("row", "Few long rows, each scanned in parts.", split=True)
            block.offer(kernel, "scan_split_row", axis, *self.split, rounds=rounds)
        if not is_serial:
            block.offer(self._kernel("row", "A team scans each row."), "scan_row", axis, rounds=rounds)

    def _kernel(self, shape: str, purpose: str, split: bool = False) -> Framed:
        states, reverse = self._walked[0], self._scan.slope < 0
        knobs = _COLUMN_KNOBS if shape == "column" else _ROW_KNOBS
        if shape == "row" and not split:
            knobs = {**knobs, "gpu": {**knobs["gpu"], "TEAM": _TEAMS}}
        words = [f"scan_{shape}s", *(each.name for each in states), *["split"] * split, *["reverse"] * reverse]
        return Framed(
            self.name(f"scan_{'split_' * split}{shape}"),
            "scan",
            purpose,
            self.hooks,
            knobs,
            frame="_".join(words),
            template=words[0],
            variant={"scans": states, "split": split, "reverse": reverse},
            types={
                f"STATE_{n}": part.type
                for each in states
                for n, part in zip(each.parts, each.results, strict=True)
                if part.type != INT
            },
            operands=self.passed,
            local=(("scratch", fixed(Scalar.U64), "SCRATCH_LENGTH"),) * (shape == "row"),
            has_workspace=split,
        )


class _LabelledSpans(Spans):
    def __init__(self, extent: Expr, labels: Collection[Expr], span: Expr) -> None:
        super().__init__(extent)
        self._labels, self._span = labels, span

    def of(self, node: Expr) -> Expr:
        return self._span if node in self._labels else super().of(node)


def _folded(fold: Fold, first: int, taken: Expr, newest: Callable[[Expr], Expr]) -> _State:
    """`newest` gives a step as it is at a point of the walk, where it is `taken`."""
    parts = tuple(range(first, first + len(fold.states)))
    held = tuple(
        Given(_held(each.type), f"{each.accumulator.name}_{n}") for n, each in zip(parts, fold.states, strict=True)
    )
    values = tuple(convert(given, each.type) for given, each in zip(held, fold.states, strict=True))
    before: dict[Expr, Expr] = {each.accumulator: value for each, value in zip(fold.states, values, strict=True)}
    hooks = []
    for number, given, state in zip(parts, held, fold.states, strict=True):
        following = select(taken, convert(substitute(newest(state.step), before), given.type), given)
        hooks.append(Callback(f"start_{number}", f"{given.name} before any step.", convert(state.start, given.type)))
        hooks.append(Callback(f"step_{number}", f"{given.name} after a step.", following, held))
    return _State(None, False, parts, tuple(hooks), held, values)


def _held(type_: Type) -> Type:
    """An `int` that comes from data would make all of a kernel's indices 64 bits wide."""
    return I32 if type_ == TRUTH else I64 if type_ == INT else type_
