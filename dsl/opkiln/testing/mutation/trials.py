"""Runs one mutant on the cases of some checks.

It meets those of `--oclgrind` first, where leaving a buffer does no harm and builds are quick, and then those of
the device. Both happen in a child process.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from opkiln import reference
from opkiln.testing.checking.campaign import Batch, Job
from opkiln.testing.drawing import cases
from opkiln.testing.drawing.cases import Case
from opkiln.testing.mutation.compilers import code
from opkiln.testing.mutation.mutants import Mutant
from opkiln.testing.mutation.sources import sources_of
from opkiln.testing.running import oclgrind
from opkiln.testing.running.findings import is_inconclusive
from opkiln.testing.running.harness import Harness
from opkiln.testing.running.workers import Lost, Send
from opkiln_runtime import DeviceError, device

# The last two say that the original is too slow to tell, and that it fails too.
Fate = Literal["caught", "survived", "equivalent", "invalid", "unjudged", "faulty"]

_SAME_CODE = "it compiles to the same code as the original, in every build of this op's check that holds it"
# These are by whether the device is simulated. First, how many builds a mutant gets in a first and a second trial.
_FIRST_BUILDS, _FURTHER_BUILDS = {True: 8, False: 3}, {True: 36, False: 8}
# Processor seconds for one case, after which a mutant is taken to loop forever.
_SECONDS = {True: 10.0, False: 30.0}
# That counts only if the original is this many times as quick.
_MARGIN = 3


@dataclass(frozen=True)
class Verdict:
    fate: Fate
    kind: str
    description: str
    # Whether the check that caught it was that of another op, which shares the function.
    elsewhere: bool = False


@dataclass(frozen=True)
class Reached:
    """Which batch a trial is at, by its position, in case its process dies."""

    position: int


def is_simulated(batch: Batch) -> bool:
    return batch.job.settings.device == oclgrind.NAME


@dataclass(frozen=True, eq=False)
class Trial:
    """Sends a `Verdict`; or, if the mutant survives a first trial, a second one with the batches that are left."""

    job: Job
    mutant: Mutant
    description: str
    # The parts of the checks whose builds hold the mutant, the simulated ones first.
    batches: tuple[Batch, ...]
    is_second: bool = False
    # The processor seconds that the original has been seen to need for a case.
    slowest: float = 0.0

    def __call__(self, send: Send) -> None:
        fate, batches, why = self._fate(send, _FURTHER_BUILDS if self.is_second else _FIRST_BUILDS)
        if fate == "survived" and not self.is_second:
            send(replace(self, batches=tuple(batches), is_second=True))
        else:
            send(self.verdict(fate, batches[0] if fate in ("caught", "faulty") else None, why))

    def verdict(self, fate: Fate, catcher: Batch | None = None, why: str = "") -> Verdict:
        other = catcher.job.op.definition.name if catcher else self.job.op.definition.name
        elsewhere = other != self.job.op.definition.name
        text = self.description + f"\n  by {other}" * elsewhere + f"\n  because {why}" * bool(why)
        return Verdict(fate, self.mutant.kind, text, elsewhere and fate == "caught")

    def lost(self, batch: Batch, lost: Lost) -> Verdict:
        """The verdict if the original ends its process too. A simulator may just be slow."""
        fate: Fate = "unjudged" if lost.hung and is_simulated(batch) else "faulty"
        return self.verdict(fate, batch, _unmutated(batch, lost.reason))

    def seconds(self, batch: Batch) -> float:
        return max(_SECONDS[is_simulated(batch)], 2 * _MARGIN * self.slowest)

    def _fate(self, send: Send, most: Mapping[bool, int]) -> tuple[Fate, list[Batch], str]:
        """With the batch that decided it or those that were left out, and a reason if it needs one."""
        passed, left_out = Counter[bool](), list[Batch]()
        for position, batch in enumerate(self.batches):
            simulated = is_simulated(batch)
            if passed[simulated] == most[simulated]:
                left_out.append(batch)
                continue
            send(Reached(position))
            try:
                fate, why = self._run(batch) if self._changes_code(batch) else (None, "")
            except DeviceError:
                fate, why = "invalid", ""
            if fate in ("caught", "faulty") or (fate == "invalid" and not self.is_second):
                return fate, [batch], why
            passed[simulated] += fate is not None
        return ("survived", left_out, "") if passed.total() or self.is_second else ("equivalent", left_out, _SAME_CODE)

    def _changes_code(self, batch: Batch) -> bool:
        """A CPU driver's binaries differ whenever the sources do, so Oclgrind's compiler speaks for it if it can."""
        where, sources = batch.job.settings.device, sources_of(batch.job.op)
        holding = (each for each in sorted(batch.variant.builds) if self.mutant in sources.of(each, None).mutants)
        pairs = ((sources.of(each, None).text, sources.of(each, self.mutant).text) for each in holding)
        changed = (pair for pair in pairs if pair[0] != pair[1])
        if not is_simulated(batch) and device(where).kind != "gpu":
            if not oclgrind.available():
                return any(changed)
            where = oclgrind.NAME
        return any(code(where, original) != code(where, mutated) for original, mutated in changed)

    def _run(self, batch: Batch) -> tuple[Fate, str]:
        """What becomes of the mutant in one batch."""
        job = batch.job
        workload = _workload(_Keyed(batch, (job.op, job.settings, batch.number)))
        harness = _harness(batch, self.mutant)
        for case, evaluation in workload:
            with _time_limit(self.seconds(batch)):
                finding = harness.run(case, evaluation=evaluation).finding
            if finding is not None:
                if "could not build" in finding.text:
                    return "invalid", ""
                own = workload.control.run(case, evaluation=evaluation).finding
                return ("faulty", _unmutated(batch, own.text)) if own else ("caught", "")
        return "survived", ""


def _unmutated(batch: Batch, what: str) -> str:
    return f"with no fault planted{', under Oclgrind' * is_simulated(batch)}: {' '.join(what.splitlines()[:2])}"


def _harness(batch: Batch, mutant: Mutant | None) -> Harness:
    job = batch.job
    return Harness(job.subject, sources_of(job.op).op(batch.variant.steering, mutant), job.settings.device)


@dataclass(frozen=True)
class Again:
    """A trial that may only have run out of time, with more of it."""

    trial: Trial


@dataclass(frozen=True, eq=False)
class Control:
    """A mutant has ended its process, in this batch. That counts only if the original gets through."""

    trial: Trial
    batch: Batch

    def __call__(self, send: Send) -> None:
        workload, slowest = _Workload(self.batch), 0.0
        for case, evaluation in workload:
            started = time.process_time()
            if finding := workload.control.run(case, evaluation=evaluation).finding:
                send(self.trial.verdict("faulty", self.batch, _unmutated(self.batch, finding.text)))
                return
            slowest = max(slowest, time.process_time() - started)
            send(Reached(0))
        in_time = _MARGIN * slowest <= self.trial.seconds(self.batch)
        send(self.trial.verdict("caught", self.batch) if in_time else Again(replace(self.trial, slowest=slowest)))


@dataclass(frozen=True)
class _Keyed:
    """A batch that is equal to its copies from other tasks."""

    batch: Batch = field(compare=False)
    key: object


class _Workload:
    """A batch's cases with their reference results, each made when a mutant first gets that far."""

    def __init__(self, batch: Batch) -> None:
        # The same plain source as a mutant's, without the fault.
        self.control = _harness(batch, None)
        self._made: list[tuple[Case, reference.Evaluation]] = []
        self._rest = self._make(batch)

    def __iter__(self) -> Iterator[tuple[Case, reference.Evaluation]]:
        yield from list(self._made)
        for pair in self._rest:
            self._made.append(pair)
            yield pair

    def _make(self, batch: Batch) -> Iterator[tuple[Case, reference.Evaluation]]:
        stream = batch.stream(self.control)
        for case in stream.cases(batch.count):
            evaluation = cases.evaluate(self.control.subject, case, self.control.precision)
            if is_inconclusive(evaluation):
                stream.avoid(case)
            yield case, evaluation


@lru_cache(maxsize=128)
def _workload(keyed: _Keyed) -> _Workload:
    return _Workload(keyed.batch)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends the process once it has used this much processor time, which a busy machine does not hasten."""
    if not hasattr(signal, "setitimer"):
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
