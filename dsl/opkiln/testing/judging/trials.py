"""The whole check of an implementation: drawn calls, the user's shapes, and the report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from opkiln.ir.types import Scalar
from opkiln.reference.precision import declared
from opkiln.testing.checking import database
from opkiln.testing.checking.settings import Settings
from opkiln.testing.checking.shrinking import shrunk
from opkiln.testing.drawing import arrangement, engine, solving, strategies, values
from opkiln.testing.drawing.arrangement import Arrangement, View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.judging import calls, libraries, shapes
from opkiln.testing.judging.calls import Call
from opkiln.testing.judging.harness import Harness, Verdict
from opkiln.testing.judging.scripts import Script
from opkiln.testing.running.findings import Finding, Outcome, Tally
from opkiln_runtime import Op

Filter = Callable[[Mapping[str, Any]], bool]
# Hears how to report each call should it never end, and None when it has.
Witness = Callable[["Unfinished | None"], None]

_STATICS = 40
_SHORT_SEQUENCE = 3
# A race seldom shows. A call that is large enough for several threads is made so many more times.
_REPEATS, _THREADED = 8, 2048
_STYLES = (*["plain"] * 6, *arrangement.STYLES)


@dataclass(frozen=True)
class Trial:
    """What to hold an implementation to. `settings.device` is torch's."""

    op: Op
    settings: Settings
    types: tuple[Scalar, ...] | None = None
    tensors: str = "numpy"
    precision: tuple[str, ...] = ()
    shapes: tuple[shapes.Shapes, ...] = ()
    # Whether a failure is shrunk, and kept for the next check to try first.
    shrinks: bool = True


@dataclass
class Report:
    """What a check of an implementation has tried, and found."""

    tally: Tally = field(default_factory=Tally)
    # For each float type of an output, the worst error as a share of its bound.
    shares: dict[str, float] = field(default_factory=dict)

    @property
    def cases(self) -> int:
        return self.tally.cases

    def summary(self) -> str:
        worst = ", ".join(f"{share:.2g} in {name}" for name, share in sorted(self.shares.items()))
        return self.tally.summary() + f"; worst error as a share of its bound: {worst}" * bool(worst)

    def __str__(self) -> str:
        return "\n".join([self.summary(), *(f"note: {note}" for note in self.tally.unreached + self.tally.notes)])


@dataclass(frozen=True)
class Unfinished:
    """A call that has started. `describe` gives its part of a report, which is seldom needed."""

    describe: Callable[[], str]
    cases: int
    # The failure that is being shrunk, if there is one.
    earlier: str | None


class Judge:
    def __init__(
        self, trial: Trial, function: Callable[..., Any], where: Filter | None = None, witness: Witness | None = None
    ) -> None:
        self._trial, self._subject, self._where, self._witness = trial, subject_of(trial.op), where, witness
        self._precision = declared(trial.precision)
        self._library = libraries.library(trial.tensors, trial.settings.device)
        self._harness = Harness(self._subject, function, self._library, self._hear)
        self._signature = self._harness.signature
        self._report, self._refusals = Report(), Counter[str]()
        self._unshrunk: str | None = None
        name = (getattr(function, each, type(function).__name__) for each in ("__module__", "__qualname__"))
        self._database = database.Database(trial.op, repr((*name, trial.types, self._signature.fixed)))

    def run(self) -> Report:
        subject, settings, tally = self._subject, self._trial.settings, self._report.tally
        limits, fixed = settings.limits(subject), self._signature.fixed
        choices = strategies.host_statics(subject, self._trial.types, _STATICS, settings.seed, limits, fixed)
        outlines = [case for each in self._trial.shapes for case in self._outlines(each, choices)]
        self._kept()
        self._drawn(choices, limits)
        for outline in outlines:
            if not tally.failures:
                self._sized(outline)
        if self._where is not None and not tally.cases:
            raise ValueError(f"{subject.name}: where= left out every call")
        for text, count in self._refusals.most_common(1):
            count = self._refusals.total()
            tally.notes.append(f"it took {count} call{'s' * (count > 1)} only on plain tensors, after {text}")
        tally.conclude()
        return self._report

    def _hear(self, call: Call | None) -> None:
        if self._witness:
            self._witness(Unfinished(self._description(call), self._report.cases, self._unshrunk) if call else None)

    def _description(self, call: Call) -> Callable[[], str]:
        if isinstance(call, shapes.SampledCall):
            return partial(str, f"\nin the call {shapes.described(call.case)}, with {call.kind} values")
        return Script.of(self._signature, [call.case], self._library.device).text

    def _count(self, verdict: Verdict) -> None:
        self._report.tally.count(Outcome(verdict.finding, verdict.inconclusive))
        for name, share in verdict.shares.items():
            self._report.shares[name] = max(share, self._report.shares.get(name, 0.0))

    def _wanted(self, case: Case, inputs: Mapping[str, Any] | None = None) -> bool:
        return self._signature.suits(case) and (not self._where or self._where(self._signature.keywords(case, inputs)))

    def _tried(self, statics: Statics, case: Case) -> Verdict | None:
        largest = max(math.prod(each.shape) for each in (*case.inputs.values(), *case.outputs.values()))
        if verdict := self._tested(case, _REPEATS * (largest >= _THREADED)):
            self._count(verdict)
            self._report.tally.failures += [self._failure(statics, case, verdict)] if verdict.finding else []
        return verdict

    def _kept(self) -> None:
        for entry in self._database.fetch() if self._trial.shrinks and self._trial.settings.examples else ():
            # If it still fails, it is saved again.
            self._database.delete(entry)
            if kept := database.read(self._subject, entry):
                self._tried(kept.statics(self._subject), kept.case)
            if self._report.tally.failures:
                return

    def _drawn(self, choices: list[Statics], limits: solving.Limits) -> None:
        subject, settings = self._subject, self._trial.settings
        rng = Random(f"{settings.seed} {subject.name}")
        for number in range(settings.examples):
            if self._report.tally.failures:
                return
            statics, size, kind = choices[number % len(choices)], rng.choice(solving.SIZES), rng.choice(values.KINDS)
            make = partial(strategies.host_case, subject, statics, limits=limits, size=size, kind=kind)
            case = engine.drawn(partial(make, style=rng.choice(_STYLES)), f"{settings.seed} {subject.name} {number}")
            if case and (verdict := self._tried(statics, self._forward(case))) and verdict.inconclusive:
                turns = PartialCall(subject.unknowns, statics, case.choices, rng).turns
                limits = replace(limits, turns=_SHORT_SEQUENCE) if turns > _SHORT_SEQUENCE else limits

    def _forward(self, case: Case) -> Case:
        """Torch has no negative strides, and many other libraries take none."""
        views = {
            name: replace(view, steps=tuple(map(abs, view.steps))) for name, view in case.arrangement.views.items()
        }
        return case.arranged(replace(case.arrangement, views=views))

    def _calls(self, cases: Sequence[Case], repeats: int = 0) -> Iterator[Call]:
        for case in cases:
            call = Call(self._subject, case, self._precision)
            if not self._wanted(case) or call.evaluation.faults:
                return
            yield call
        yield from [call] * repeats

    def _tested(self, case: Case, repeats: int = 0) -> Verdict | None:
        """A case, and then other values in the same memory. None if it is left out.

        It may refuse a layout by raising, and a compiler that it calls may refuse the stand-ins for `empty`.
        """
        verdict = self._harness.run(self._calls((case, calls.follower(case)), repeats))
        if verdict.finding and verdict.finding.kind == "error":
            plain = _contiguous(case)
            for guarding in (True, False):
                again = self._harness.run(self._calls((plain, calls.follower(plain)), repeats), guarding=guarding)
                if again.made and not (again.finding and again.finding.kind == "error"):
                    self._refusals[verdict.finding.text.removeprefix("a valid call raised ").partition("\n")[0]] += 1
                    return again
            verdict = again if again.made else verdict
        return verdict if verdict.made else None

    def _failure(self, statics: Statics, case: Case, verdict: Verdict) -> str:
        assert verdict.finding
        if verdict.repeated:
            cause = "It had just passed this very call, so it has a race or keeps some state."
            return self._written(replace(verdict, made=verdict.made[-1:]), cause)
        self._unshrunk = self._written(verdict) if self._witness else None
        verdicts = {id(verdict.finding): verdict}

        def test(candidate: Case) -> Finding | None:
            tested = self._tested(candidate)
            if tested and tested.finding:
                verdicts[id(tested.finding)] = tested
            return tested.finding if tested else None

        if self._trial.shrinks:
            case, finding = shrunk(self._subject, statics, case, verdict.finding, test)
            verdict = verdicts[id(finding)]
            self._database.save(database.Kept(case).entry())
        return self._written(*self._diagnosed(verdict))

    def _diagnosed(self, verdict: Verdict) -> tuple[Verdict, str]:
        """The fewest calls that fail, and what the failure depends on."""
        assert verdict.finding
        if len(verdict.made) > 1:
            # What it has kept from the first call, it still has when the second is made alone.
            alone = verdict if verdict.follows else self._harness.run(self._calls(verdict.made[1:]))
            if alone is verdict or not alone.finding:
                return verdict, "It fails in the second of two calls on the same tensors."
            verdict = alone
        case = verdict.made[0]
        if any(view != View() for view in case.arrangement.views.values()):
            again, plain = (self._harness.run(self._calls([each])) for each in (case, _contiguous(case)))
            if again.finding and plain.made and not plain.finding:
                return verdict, "It passes on contiguous, aligned tensors: look at how it takes strides and offsets."
        return verdict, ""

    def _written(self, verdict: Verdict, cause: str = "") -> str:
        assert verdict.finding
        heading = "\n".join(filter(None, [f"the implementation: {verdict.finding.text}", cause]))
        return heading + Script.of(self._signature, verdict.made, self._library.device).text(verdict.finding.mismatch)

    def _outlines(self, given: shapes.Shapes, choices: list[Statics]) -> list[Case]:
        found = shapes.outlines(self._subject, given, [each.types for each in choices], self._signature.fixed)
        for case in found:
            if self._library.room is not None and shapes.size_of(case) > self._library.room:
                raise ValueError(
                    f"{self._subject.name}: the tensors of {shapes.described(case)} take {shapes.size_of(case):,} "
                    f"bytes, and this machine has {self._library.room:,}"
                )
        return list(filter(self._signature.suits, found))

    def _sized(self, outline: Case) -> None:
        subject, latest = self._subject, list[Call]()

        def sequence() -> Iterator[Call]:
            for call in shapes.sequence(subject, outline, self._precision, self._trial.settings.seed):
                if self._wanted(call.case, call.stand_ins() if self._where else call.case.inputs):
                    latest[:] = [call]
                    yield call

        try:
            verdict = self._harness.run(sequence())
            if verdict.finding and verdict.finding.kind == "error":
                verdict = self._harness.run(sequence(), guarding=False)
        except IndexError as error:
            raise ValueError(f"{subject.name}: shapes= needs a range for each tensor of subscripts: {error}") from None
        tally, text = self._report.tally, shapes.described(outline)
        if not verdict.made:
            tally.unreached.append(f"where= left out {text}")
            return
        self._count(verdict)
        if verdict.finding:
            failure = f"the implementation: {verdict.finding.text}{self._description(latest[0])()}"
            tally.failures.append(failure)
        elif verdict.inconclusive:
            tally.unreached.append(f"{text}: the bounds are too wide to tell a right result from a wrong one")
        else:
            tally.notes.append(f"{text}: {verdict.elements:,} elements were judged, in {len(verdict.made)} calls")


def _contiguous(case: Case) -> Case:
    return replace(case, arrangement=Arrangement(poison=case.arrangement.poison))
