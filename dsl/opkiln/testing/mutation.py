"""Measures a check by planting faults in an op's kernels, one at a time, and running its cases on them.

A mutant meets the cases of `--oclgrind` first, where leaving a buffer does no harm and builds are quick. One
that survives goes on to those of the device. Both happen in child processes.
"""

from __future__ import annotations

import contextlib
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from random import Random
from typing import Literal

from opkiln import reference
from opkiln.testing import campaign, cases, harm, oclgrind
from opkiln.testing.campaign import Batch, Job
from opkiln.testing.cases import Case
from opkiln.testing.compilers import code
from opkiln.testing.findings import is_inconclusive
from opkiln.testing.mutants import Mutant
from opkiln.testing.rig import Rig
from opkiln.testing.sites import Sites, Words
from opkiln.testing.workers import Lost, Patience, Pool, Send
from opkiln_runtime import DeviceError, device

Fate = Literal["caught", "survived", "equivalent", "invalid", "unjudged"]

_SAME_CODE = "it compiles to the same code as the original, in every build that holds it"
# A mutant that has an excuse is still run, on this many builds for each device, in case the excuse is wrong.
_EXCUSED_BUILDS = 2
# Processor seconds for one case, after which a mutant is taken to loop forever; by whether the device is simulated.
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
    """How many mutants of an op will be tried, and how many cannot be, by their risk to a GPU."""

    count: int
    left_out: Counter[str]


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
        send(Patience(campaign.SURVEY_SECONDS))
        files = {path: job.op.files(path) for path in _parts(job)}
        sites, risks = Sites(files), dict[Mutant, str]()
        simulated = _holding(sites, replace(job, settings=job.settings.simulated())) if oclgrind.available() else {}
        real = _holding(sites, job)
        if device(job.settings.device).kind == "gpu":
            for mutant, held in real.items():
                if risk := harm.risk(job.subject.checked, mutant, files[mutant.file], held.functions):
                    risks[mutant] = risk
            real = {mutant: held for mutant, held in real.items() if mutant not in risks}
        chosen = [mutant for mutant in sites.mutants if mutant in simulated or mutant in real]
        if self.sample is not None:
            chosen = Random(f"{job.settings.seed} {job.subject.name}").sample(chosen, min(self.sample, len(chosen)))
        send(Planted(len(chosen), Counter(risk for mutant, risk in risks.items() if mutant not in simulated)))
        for mutant in reversed(chosen):
            send(Trial(job, mutant, (*simulated.get(mutant, _Held()).batches, *real.get(mutant, _Held()).batches)))


@dataclass(frozen=True)
class _Held:
    """Where a check compiles a mutant."""

    batches: list[Batch] = field(default_factory=list)
    functions: list[Words] = field(default_factory=list)


def _holding(sites: Sites, job: Job) -> dict[Mutant, _Held]:
    found, compiled = dict[Mutant, _Held](), cache(partial(sites.compiled, job.settings.device))
    for batch in campaign.batches(job, job.chooser()):
        for _, options in batch.variant.builds:
            for mutant, functions in compiled(options).items():
                held = found.setdefault(mutant, _Held())
                held.functions.extend(functions)
                if batch not in held.batches:
                    held.batches.append(batch)
    return found


@dataclass(frozen=True, eq=False)
class Trial:
    job: Job
    mutant: Mutant
    # The parts of the checks whose builds hold the mutated text, the simulated ones first.
    batches: tuple[Batch, ...]

    def __call__(self, send: Send) -> None:
        send(self.verdict(self._fate(send)))

    def verdict(self, fate: Fate) -> Verdict:
        text = self.job.op.files(self.mutant.file)
        reason = _SAME_CODE if fate == "equivalent" else self.mutant.excuse(text) if fate == "survived" else None
        description = f"{self.job.op.definition.name}: {self.mutant.describe(text)}"
        if reason is None:
            return Verdict(fate, self.mutant.kind, description)
        return Verdict("equivalent", self.mutant.kind, f"{description}\n  because {reason}")

    def _fate(self, send: Send) -> Fate:
        passed, sound = Counter[bool](), True
        most = _EXCUSED_BUILDS if self.mutant.excuse(self.job.op.files(self.mutant.file)) else None
        for position, batch in enumerate(self.batches):
            simulated = batch.job is not self.job
            send(_Reached(position))
            try:
                if passed[simulated] == most or not self._changes_code(batch):
                    continue
            except DeviceError:
                return "invalid"
            fate = self._run(batch, _SECONDS[simulated])
            if fate in ("caught", "invalid"):
                return fate
            passed[simulated] += 1
            sound = sound and fate == "survived"
        return "unjudged" if not sound else "survived" if passed else "equivalent"

    def _changes_code(self, batch: Batch) -> bool:
        """A CPU driver's binaries differ whenever the sources do, so Oclgrind's compiler speaks for it if it can."""
        where, builds = batch.job.settings.device, sorted(batch.variant.builds)
        if batch.job is self.job and device(where).kind != "gpu":
            if all(each.job is self.job for each in self.batches):
                return True
            where = oclgrind.NAME
        files = self.job.op.files
        original, mutated = ("\n".join(map(each, _parts(self.job))) for each in (files, _Edited(files, self.mutant)))
        return any(code(where, original, options) != code(where, mutated, options) for _, options in builds)

    def _run(self, batch: Batch, seconds: float) -> Fate:
        """What becomes of the mutant in one batch."""
        job = batch.job
        workload = _workload(_Keyed(batch, (job.op, job.settings, batch.number)))
        mutated = type(job.op)(_Edited(job.op.files, self.mutant), batch.variant.steering)
        rig = Rig(job.subject, mutated, job.settings.device)
        for case, evaluation in workload:
            with _time_limit(seconds):
                fault = rig.run(case, evaluation=evaluation).fault
            if fault is not None:
                if "could not build" in fault.text:
                    return "invalid"
                return "unjudged" if workload.rig.run(case, evaluation=evaluation).fault else "caught"
        return "survived"


@dataclass(frozen=True)
class _Reached:
    """Which of its batches a trial is at, in case its process dies."""

    position: int


@dataclass(frozen=True, eq=False)
class _Control:
    """A mutant has ended its process, in this batch. That counts only if the original gets through."""

    trial: Trial
    batch: Batch

    def __call__(self, send: Send) -> None:
        workload = _Workload(self.batch)
        for case, evaluation in workload:
            with _time_limit(_SECONDS[self.batch.job is not self.trial.job]):
                workload.rig.run(case, evaluation=evaluation)
        send(self.trial.verdict("caught"))


@dataclass(frozen=True)
class _Keyed:
    """A batch that is equal to its copies from other tasks."""

    batch: Batch = field(compare=False)
    key: object


class _Workload:
    """A batch's cases with their reference results, each made when a mutant first gets that far."""

    def __init__(self, batch: Batch) -> None:
        self.rig = batch.rig()
        self._made: list[tuple[Case, reference.Evaluation]] = []
        self._rest = self._make(batch)

    def __iter__(self) -> Iterator[tuple[Case, reference.Evaluation]]:
        yield from list(self._made)
        for pair in self._rest:
            self._made.append(pair)
            yield pair

    def _make(self, batch: Batch) -> Iterator[tuple[Case, reference.Evaluation]]:
        stream = batch.stream(self.rig)
        for case in stream.cases(batch.count):
            evaluation = cases.evaluate(self.rig.subject, case, self.rig.precision)
            if is_inconclusive(evaluation):
                stream.shorten(case)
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


def sampled(count: int, sample: int | None, seed: int) -> dict[int, int | None]:
    """Of `count` ops, those to mutate, each with its share of the sample."""
    if sample is None:
        return dict.fromkeys(range(count))
    chosen = sorted(Random(seed).sample(range(count), min(count, max(sample // _SAMPLE_PER_OP, 1))))
    return {op: sample // len(chosen) + (place < sample % len(chosen)) for place, op in enumerate(chosen)}


def run(plantings: Iterable[Planting], processes: int) -> Iterator[Planted | Verdict]:
    pool, reached = Pool[Planting | Trial | _Control](processes, quiet=True), dict[object, int]()
    for task, message in pool.run(plantings):
        match task, message:
            case _, Trial() as trial:
                pool.add(trial)
            case _, _Reached(position=position):
                reached[task] = position
            case Planting(job=job), Lost(reason=reason):
                raise DeviceError(f"{job.op.definition.name}: {reason}, before any mutant ran")
            case Trial() as trial, Lost():
                pool.add(_Control(trial, trial.batches[reached.pop(task, 0)]))
            case _Control(trial=trial), Lost():
                yield trial.verdict("unjudged")
            case _, Planted() | Verdict() as event:
                reached.pop(task, None)
                yield event
