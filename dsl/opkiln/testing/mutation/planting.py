"""Measures a check by planting faults in an op's kernels, one at a time, and running its cases on them.

All ops of a package share one prelude, so a fault in it is caught if any of their checks fails.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, zip_longest
from random import Random

from opkiln.testing.checking import campaign
from opkiln.testing.checking.campaign import Batch, Job
from opkiln.testing.mutation import harm
from opkiln.testing.mutation.mutants import Mutant
from opkiln.testing.mutation.sites import Sites, Words
from opkiln.testing.mutation.trials import PRELUDE, Again, Control, Reached, Trial, Verdict, is_simulated, parts
from opkiln.testing.running import oclgrind
from opkiln.testing.running.workers import Lost, Patience, Pool, Send
from opkiln_runtime import DeviceError, device

# Surveying an op costs as much as a few mutants, so a sample takes this many from each op that it draws.
_SAMPLE_PER_OP = 6
# How many of other ops' batches a second trial may look at, by whether they are simulated.
_BORROWED = {True: 72, False: 18}


@dataclass(frozen=True)
class Planted:
    """How many mutants of an op will be tried, and how many cannot be, by their risk to a GPU."""

    count: int
    left_out: Counter[str]
    # For each mutant of the prelude, the op's batches that hold it.
    shared: Mapping[Mutant, tuple[Batch, ...]]


@dataclass(frozen=True, eq=False)
class Planting:
    """Sends a `Trial` for each of an op's mutants, or for a `sample` of them."""

    job: Job
    sample: int | None

    def __call__(self, send: Send) -> None:
        job = self.job
        send(Patience(campaign.SURVEY_SECONDS))
        files = {path: job.op.files(path) for path in parts(job)}
        sites, risks = Sites(files), dict[Mutant, str]()
        simulated = _holding(sites, replace(job, settings=job.settings.simulated())) if oclgrind.available() else {}
        real = _holding(sites, job)
        if device(job.settings.device).kind == "gpu":
            for mutant, held in real.items():
                if risk := harm.risk(job.subject.checked, mutant, files[mutant.file], held.functions):
                    risks[mutant] = risk
            real = {mutant: held for mutant, held in real.items() if mutant not in risks}
        batches = {
            mutant: (*simulated.get(mutant, _Held()).batches, *real.get(mutant, _Held()).batches)
            for mutant in sites.mutants
            if mutant in simulated or mutant in real
        }
        chosen = list(batches)
        if self.sample is not None:
            chosen = Random(f"{job.settings.seed} {job.subject.name}").sample(chosen, min(self.sample, len(chosen)))
        left_out = Counter(risk for mutant, risk in risks.items() if mutant not in simulated)
        send(Planted(len(chosen), left_out, {each: held for each, held in batches.items() if each.file == PRELUDE}))
        for mutant in reversed(chosen):
            send(Trial(job, mutant, batches[mutant]))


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


def sampled(count: int, sample: int | None, seed: int) -> dict[int, int | None]:
    """Of `count` ops, those to mutate, each with its share of the sample."""
    if sample is None:
        return dict.fromkeys(range(count))
    chosen = sorted(Random(seed).sample(range(count), min(count, max(sample // _SAMPLE_PER_OP, 1))))
    return {op: sample // len(chosen) + (place < sample % len(chosen)) for place, op in enumerate(chosen)}


def run(plantings: Iterable[Planting], processes: int) -> Iterator[Planted | Verdict]:
    """Second trials wait until every op has been surveyed."""
    planted, waiting = dict[str, Planted](), list[Trial]()
    for task, event in _events(plantings, processes):
        if isinstance(event, Trial):
            waiting.append(event)
            continue
        if isinstance(task, Planting) and isinstance(event, Planted):
            planted[task.job.op.definition.name] = event
        yield event
    for _, event in _events((_widened(trial, planted) for trial in waiting), processes):
        assert isinstance(event, Verdict)
        yield event


def _widened(trial: Trial, planted: Mapping[str, Planted]) -> Trial:
    """The op's own batches first, and then one of each other op in turn. Those of one build are the quickest."""
    own, rng = trial.job.op.definition.name, Random(f"{trial.job.settings.seed} {trial.mutant}")
    lenders = [each.shared.get(trial.mutant, ()) for name, each in sorted(planted.items()) if name != own]
    rng.shuffle(lenders)
    batches = list[Batch]()
    for simulated, most in _BORROWED.items():
        offers = [[each for each in held if is_simulated(each) == simulated] for held in lenders]
        in_turn = filter(None, chain(*zip_longest(*(rng.sample(each, len(each)) for each in offers))))
        borrowed = sorted(in_turn, key=lambda each: len(each.variant.builds) > 1)[:most]
        left = [each for each in trial.batches if is_simulated(each) == simulated]
        kept = most // 6 if borrowed else len(left)
        batches += [*left[:kept], *borrowed, *left[kept:]]
    return replace(trial, batches=tuple(batches))


def _events(tasks: Iterable[Planting | Trial], processes: int) -> Iterator[tuple[object, Planted | Verdict | Trial]]:
    """Runs the tasks and the first trials that they send. The trials that it yields are second ones."""
    pool, reached = Pool[Planting | Trial | Control](processes, quiet=True), dict[object, int]()
    for task, message in pool.run(tasks):
        match task, message:
            case (Planting(), Trial() as trial) | (_, Again(trial=trial)):
                pool.add(trial)
            case _, Reached(position=position):
                reached[task] = position
            case Planting(job=job), Lost(reason=reason):
                raise DeviceError(f"{job.op.definition.name}: {reason}, before any mutant ran")
            case Trial() as trial, Lost():
                pool.add(Control(trial, trial.batches[reached.pop(task, 0)]))
            case Control(trial=trial, batch=batch), Lost():
                yield task, trial.verdict("unjudged", batch)
            case _, Planted() | Verdict() | Trial() as event:
                reached.pop(task, None)
                yield task, event
