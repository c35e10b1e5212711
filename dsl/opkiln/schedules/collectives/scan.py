"""The scan schedule: one walk along an axis gives every element the result of the terms up to its own.

A team walks a row with vectors along it, or a work-item walks a band of columns. Few long ones are cut into parts,
and take two launches. A fold can only go one step at a time, so it has columns alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from opkiln.host.descriptions import invoke, label
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, add, all_of, apply, convert, select, sub, substitute
from opkiln.ir.expressions import TRUE, Const, Expr, Fold, Index, integer, new_index
from opkiln.ir.polynomials import collected
from opkiln.ir.prover import Prover
from opkiln.ir.types import I32, I64, INT, TRUTH, Scalar, Type, fixed
from opkiln.passes.analysis.access import counters, mentions
from opkiln.passes.analysis.filters import Loop, neutral
from opkiln.passes.analysis.prefixes import Prefix, Scan, as_scan, cancelled
from opkiln.passes.analysis.shapes import domain
from opkiln.passes.editing import name_of, replacing, rewrite, unproved
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.collectives.hooks import Callback, Collective, Framed, Parts
from opkiln.schedules.description import Description, stage_record, truth
from opkiln.schedules.lowering.nodes import Given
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
    # What the loop gives, made of those.
    value: Expr

    @property
    def name(self) -> str:
        return "fold" if self.rule is None else f"float_{self.rule.name}" if self.blocked else self.rule.name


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
    def _states(self) -> dict[Loop, _State]:
        states: dict[Loop, _State] = {}
        for loop, prefix in self._scan.prefixes.items():
            states[loop] = self._state(prefix, 1 + sum(len(each.parts) for each in states.values()), loop)
        return states

    def _state(self, prefix: Prefix, number: int, loop: Loop) -> _State:
        (step, position), whole, name = self._walk, prefix.whole, name_of(loop, self.block, "running")
        count, limits = prefix.limits
        count = collected(substitute(count, {prefix.along: position}))
        taken = Prover().unproved(apply("le", ONE, count), *(apply("le", count, each) for each in limits))

        def newest(part: Expr) -> Expr:
            part = part if taken is TRUE else unproved(part, [prefix.index])
            return cancelled(substitute(part, {prefix.index: collected(sub(count, ONE))}), step)

        if isinstance(whole, Fold):
            type_ = _held(whole.type)
            state, result = Given(type_, whole.accumulator.name), Given(type_, f"{name}_{number}")
            following = substitute(newest(whole.step), {whole.accumulator: convert(state, whole.type)})
            hooks = (
                Callback(f"start_{number}", "The state before any step.", convert(whole.start, type_)),
                Callback(
                    f"step_{number}",
                    "The state after a step.",
                    select(taken, convert(following, type_), state),
                    (state,),
                ),
            )
            return _State(None, False, (number,), hooks, (result,), convert(result, whole.type))
        kind = {"any": "max", "all": "min"}.get(whole.kind, whole.kind)
        type_, counts = _held(whole.term.type), all_of((taken, newest(whole.condition)))
        term = select(counts, convert(newest(whole.term), type_), neutral(kind, type_))
        result = Given(type_, f"{name}_{number}")
        first = Callback(f"term_{number}", "The term that each point adds.", term)
        if RULES[kind].operation:
            value = apply("lt", Const(I32, 0), result) if whole.type == TRUTH else convert(result, whole.type)
            return _State(RULES[kind], kind == "sum" and type_.ever("float"), (number,), (first,), (result,), value)
        # Of equal terms, the one with the least label wins.
        labels = sub(prefix.index.extent, count) if prefix.backwards else sub(count, ONE)
        second = Callback(
            f"term_{number + 1}", "That term's label, or -1.", select(counts, collected(labels), integer(-1))
        )
        found = Given(INT, f"{name}_label")
        place = convert(convert(found, I64), INT)
        if prefix.backwards:
            before = sub(prefix.index.extent, substitute(prefix.count, {prefix.along: position}))
            place = select(apply("lt", place, ZERO), place, sub(place, before))
        return _State(RULES[kind], False, (number, number + 1), (first, second), (result, found), place)

    @cached_property
    def parts(self) -> Parts:
        scan, states, (step, position) = self._scan, self._states, self._walk
        start, extent = self.boxes[scan.along]
        if scan.slope > 0:
            skipped = add(scan.lead, start)
            box = self.box_with(scan.along, ZERO, add(skipped, extent))
        else:
            skipped = collected(sub(sub(step.extent, start), extent))
            box = self.box_with(scan.along, start, sub(step.extent, start))
        indices = tuple(step if each is scan.along else each for each in self.block.indices)
        values: dict[Expr, Expr] = {loop: state.value for loop, state in states.items()}
        block = rewrite(self.block, replacing(values | {scan.along: position}), indices)
        written = ", ".join(dict.fromkeys(store.tensor.name for store in block.stores))
        results = tuple(each for state in states.values() for each in state.results)
        last = Callback(
            "compute", f"Writes {written} for `live` points from p on, given the scan's results there.", None, results
        )
        hooks = [*(hook for state in states.values() for hook in state.hooks), last]
        return Parts(indices, box, block.stores, hooks, {"skipped": skipped})

    def workspace(self) -> Expr | None:
        """It is sized before any `repeat` runs."""
        states, indices, along = self._states.values(), self.block.indices, self._scan.along
        length = self._walk[0].extent
        if not all(each.rule for each in states) or mentions(
            build.join(domain(self.block), length), counters(self.op.body)
        ):
            return None
        sizes = length, self.size_without(along), self.size_without(*indices[: indices.index(along) + 1])
        slots = integer(sum(len(each.parts) for each in states))
        return label(f"{self.prefix}_split", invoke("scan_split", stage_record(self), *sizes, slots))

    def offer(self, block: Description) -> None:
        is_serial = not all(each.rule for each in self._states.values())
        axis, rounds = self.place(self._scan.along), self.rounds
        if self.split:
            kernel = self._kernel("column", "Few long columns, each scanned in parts.", split=True)
            block.offer(kernel, "scan_split_column", axis, *self.split, rounds=rounds)
        kernel = self._kernel("column", "A work-item scans each band of columns.")
        block.offer(kernel, "scan_column", axis, is_only=truth(is_serial), rounds=rounds)
        if self.split:
            kernel = self._kernel("row", "Few long rows, each scanned in parts.", split=True)
            block.offer(kernel, "scan_split_row", axis, *self.split, rounds=rounds)
        if not is_serial:
            block.offer(self._kernel("row", "A team scans each row."), "scan_row", axis, rounds=rounds)

    def _kernel(self, shape: str, purpose: str, split: bool = False) -> Framed:
        states, reverse = list(self._states.values()), self._scan.slope < 0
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
            types={f"STATE_{each.parts[0]}": each.results[0].type for each in states},
            operands=self.passed,
            local=(("scratch", fixed(Scalar.U64), "SCRATCH_LENGTH"),) * (shape == "row"),
            has_workspace=split,
        )


def _held(type_: Type) -> Type:
    """An `int` that comes from data would make all of a kernel's indices 64 bits wide."""
    return I32 if type_ == TRUTH else I64 if type_ == INT else type_
