"""Measures a check by planting faults in an op's kernels, one at a time, and running its cases on them.

A mutant runs under Oclgrind first, where leaving a buffer does no harm and builds are quick. One that
survives goes on to the device, for the cases that are too large to simulate. Both happen in child processes.
"""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from random import Random
from typing import Literal

from opkiln import reference
from opkiln.testing import campaign, cases, oclgrind
from opkiln.testing.campaign import Batch, Job
from opkiln.testing.cases import Case
from opkiln.testing.drafts import Draft
from opkiln.testing.mutants import Mutant, Sites
from opkiln.testing.rig import Rig
from opkiln.testing.workers import Lost, Pool, Send
from opkiln_runtime import DeviceError
from opkiln_runtime.steering import steer

Fate = Literal["caught", "survived", "equivalent", "invalid", "unjudged"]

_SAME_CODE = "it compiles to the same code as the original, in every build that holds it"
# A mutant that gets through this many builds is counted as a survivor, though a later one might catch it.
_MOST_BUILDS = {True: 8, False: 5}
# Processor seconds for one case, after which a mutant is taken to loop forever.
_SECONDS = {True: 10.0, False: 30.0}
# Surveying an op costs as much as a few mutants, so a sample takes this many from each op that it draws.
_SAMPLE_PER_OP = 6


@dataclass(frozen=True)
class Verdict:
    fate: Fate
    kind: str
    description: str


@dataclass(frozen=True)
class Planted:
    """How many mutants of an op will be tried."""

    count: int


@dataclass(frozen=True)
class _Edited:
    """A package's files, with a mutant in one of them."""

    files: Callable[[str], str]
    mutant: Mutant

    def __call__(self, path: str) -> str:
        return self.mutant.applied(self.files(path)) if path == self.mutant.file else self.files(path)


def _parts(job: Job) -> tuple[str, str]:
    return "prelude.cl", f"{job.op.definition.module}.cl"


@dataclass(frozen=True, eq=False)
class Planting:
    """Sends a `Trial` for each of an op's mutants, or for a `sample` of them."""

    job: Job
    sample: int | None

    def __call__(self, send: Send) -> None:
        job = self.job
        sites = Sites({path: job.op.files(path) for path in _parts(job)})
        holders: dict[Mutant, list[Batch]] = {}
        for batch in campaign.batches(job, job.chooser()):
            for mutant in set().union(*(sites.compiled(options) for _, options in batch.variant.builds)):
                holders.setdefault(mutant, []).append(batch)
        rng, chosen = Random(f"{job.settings.seed} {job.subject.name}"), [m for m in sites.mutants if m in holders]
        if self.sample is not None:
            chosen = rng.sample(chosen, min(self.sample, len(chosen)))
        send(Planted(len(chosen)))
        for mutant in reversed(chosen):
            send(Trial(job, mutant, tuple(holders[mutant])))


@dataclass(frozen=True, eq=False)
class Trial:
    job: Job
    mutant: Mutant
    # The parts of the check whose builds hold the mutated text.
    batches: tuple[Batch, ...]

    def __call__(self, send: Send) -> None:
        send(self.verdict(self._fate()))

    def verdict(self, fate: Fate) -> Verdict:
        text = self.job.op.files(self.mutant.file)
        reason = _SAME_CODE if fate == "equivalent" else self.mutant.excuse(text) if fate == "survived" else None
        description = f"{self.job.op.definition.name}: {self.mutant.describe(text)}"
        if reason is None:
            return Verdict(fate, self.mutant.kind, description)
        return Verdict("equivalent", self.mutant.kind, f"{description}\n  because {reason}")

    def _fate(self) -> Fate:
        affected = list(self.batches)
        if oclgrind.available():
            affected = []
            for batch in self.batches:
                try:
                    if not self._changes_code(batch):
                        continue
                except DeviceError:
                    return "invalid"
                affected.append(batch)
                if fate := self._run(batch, simulated=True):
                    return fate
                if len(affected) == _MOST_BUILDS[True]:
                    break
        for batch in affected[: _MOST_BUILDS[False]]:
            if fate := self._run(batch, simulated=False):
                return fate
        return "survived" if affected else "equivalent"

    def _changes_code(self, batch: Batch) -> bool:
        files = self.job.op.files
        original, mutated = ("\n".join(map(each, _parts(self.job))) for each in (files, _Edited(files, self.mutant)))
        builds = sorted(batch.variant.builds)
        return any(oclgrind.code(original, options) != oclgrind.code(mutated, options) for _, options in builds)

    def _run(self, batch: Batch, simulated: bool) -> Fate | None:
        """None if the mutant passes all of a batch's cases."""
        job = self.job
        original, workload = _workload(_Keyed(batch, (job.op, job.settings, batch.number, simulated)), simulated)
        mutated = type(job.op)(_Edited(job.op.files, self.mutant), batch.variant.steering)
        rig = Rig(job.subject, mutated, oclgrind.NAME if simulated else job.settings.device, trusting=True)
        for case, evaluation in workload:
            with _time_limit(_SECONDS[simulated]):
                fault = rig.run(case, evaluation=evaluation).fault
            if fault is not None:
                if "could not build" in fault.text:
                    return "invalid"
                if original.run(case, evaluation=evaluation).fault is None:
                    return "caught"
                # The simulator may be the one at fault, and the device still gets its turn.
                return None if simulated else "unjudged"
        return None


@dataclass(frozen=True)
class _Keyed:
    """A batch that is equal to its copies from other tasks."""

    batch: Batch = field(compare=False)
    key: object


class _Workload:
    """A batch's cases with their reference results, each made when a mutant first gets that far."""

    def __init__(self, batch: Batch, rig: Rig) -> None:
        self._made: list[tuple[Case, reference.Evaluation]] = []
        self._rest = self._make(batch, rig)

    def __iter__(self) -> Iterator[tuple[Case, reference.Evaluation]]:
        yield from list(self._made)
        for pair in iter(lambda: next(self._rest, None), None):
            self._made.append(pair)
            yield pair

    @staticmethod
    def _make(batch: Batch, rig: Rig) -> Iterator[tuple[Case, reference.Evaluation]]:
        stream = batch.stream(rig)
        for case in map(stream.case, range(batch.count)):
            # Where no call within the limits suits a variant, its stream repeats a larger one.
            if stream.limits.admit(Draft(rig.subject.unknowns, batch.variant.statics, case.choices, Random(0))):
                yield case, cases.evaluate(rig.subject, case, rig.precision)


@lru_cache(maxsize=64)
def _workload(keyed: _Keyed, simulated: bool) -> tuple[Rig, _Workload]:
    batch, job = keyed.batch, keyed.batch.job
    if simulated:
        settings = job.settings.simulated()
        count = max(batch.count * settings.examples // job.settings.examples, 1)
        batch = replace(batch, job=replace(job, settings=settings), count=count)
    rig = Rig(job.subject, steer(job.op, batch.variant.steering), batch.job.settings.device, trusting=True)
    return rig, _Workload(batch, rig)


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


def sampled(count: int, sample: int | None, seed: int) -> dict[int, int | None]:
    """Of `count` ops, those to mutate, each with its share of the sample."""
    if sample is None:
        return dict.fromkeys(range(count))
    chosen = sorted(Random(seed).sample(range(count), min(count, max(sample // _SAMPLE_PER_OP, 1))))
    return {op: sample // len(chosen) + (place < sample % len(chosen)) for place, op in enumerate(chosen)}


def run(plantings: Iterable[Planting], processes: int) -> Iterator[Planted | Verdict]:
    pool = Pool[Planting | Trial](processes, quiet=True)
    for task, message in pool.run(plantings):
        if isinstance(message, Trial):
            pool.add(message)
        elif isinstance(message, Lost):
            if isinstance(task, Planting):
                raise DeviceError(f"{task.job.op.definition.name}: {message.reason}, before any mutant ran")
            yield task.verdict("caught")
        elif isinstance(message, Planted | Verdict):
            yield message
