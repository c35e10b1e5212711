"""Measures a check by planting faults in an op's kernels, one at a time, and running its cases on them.

Ops share frames, primitives and other functions, so a fault in one of those is caught if any of their checks fails.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import unified_diff
from itertools import chain, islice, zip_longest
from random import Random

from opkiln.ir.expressions import Index, walk
from opkiln.ir.program import Op, blocks
from opkiln.testing.checking import campaign
from opkiln.testing.checking.campaign import Batch, Job
from opkiln.testing.mutation.mutants import Mutant
from opkiln.testing.mutation.sources import GEOMETRY, sources_of
from opkiln.testing.mutation.trials import Again, Control, Reached, Trial, Verdict, is_simulated
from opkiln.testing.running import oclgrind
from opkiln.testing.running.workers import Lost, Patience, Pool, Send
from opkiln_runtime import DeviceError, device

# Surveying an op costs as much as a few mutants, so a sample takes this many from each op that it draws.
_SAMPLE_PER_OP = 6
# How many of other ops' batches a second trial may look at, by whether they are simulated.
_BORROWED = {True: 72, False: 18}


@dataclass(frozen=True)
class Planted:
    """How many mutants of an op will be tried, and how many cannot be, since they could harm a GPU."""

    count: int
    left_out: int
    # For each mutant of a shared function, the op's batches that hold it.
    shared: Mapping[Mutant, tuple[Batch, ...]]


@dataclass(frozen=True, eq=False)
class Planting:
    """Sends a `Trial` for each of an op's mutants, or for a `sample` of them."""

    job: Job
    sample: int | None

    def __call__(self, send: Send) -> None:
        job = self.job
        send(Patience(campaign.SURVEY_SECONDS))
        simulated = _holding(replace(job, settings=job.settings.simulated())) if oclgrind.available() else {}
        real = _holding(job)
        everything = {*simulated, *real}
        if device(job.settings.device).kind == "gpu":
            real = {mutant: held for mutant, held in real.items() if _is_harmless(job.subject.checked, mutant)}
        batches = {
            mutant: (*simulated.get(mutant, ()), *real.get(mutant, ())) for mutant in sorted({*simulated, *real})
        }
        order = Random(f"{job.settings.seed} {job.subject.name}").sample(list(batches), len(batches))
        trials = (Trial(job, each, text, batches[each]) for each in order if (text := _described(each, batches[each])))
        chosen = list(islice(trials, self.sample))
        shared = {mutant: held for mutant, held in batches.items() if mutant.shared}
        send(Planted(len(chosen), len(everything) - len(batches), shared))
        for trial in reversed(chosen):
            send(trial)


def _holding(job: Job) -> dict[Mutant, list[Batch]]:
    found, sources = dict[Mutant, list[Batch]](), sources_of(job.op)
    for batch in campaign.batches(job, job.chooser()):
        for mutant in frozenset[Mutant]().union(*(sources.of(each, None).mutants for each in batch.variant.builds)):
            found.setdefault(mutant, []).append(batch)
    return found


def _is_harmless(op: Op, mutant: Mutant) -> bool:
    """On a GPU, a stray access or an endless loop can take other programs down too. Data may give a loop's length."""
    values = [store.value for block in blocks(op.body) for store in block.stores]
    return mutant.only_floats and not any(isinstance(node, Index) and node.extent.loads for node in walk(*values))


def _described(mutant: Mutant, batches: Sequence[Batch]) -> str | None:
    """What it does to the first build that it changes. None if there is none, or if that is then ill formed."""
    job = batches[0].job
    sources = sources_of(job.op)
    for build in dict.fromkeys(each for batch in batches for each in sorted(batch.variant.builds)):
        if mutant not in sources.of(build, None).mutants:
            continue
        try:
            original, mutated = (sources.of(build, each).text.split("\n") for each in (None, mutant))
        except DeviceError:
            return None
        if changes := [line for line in list(unified_diff(original, mutated, n=0))[2:] if line[0] in "+-"]:
            # Which numbers a kernel reads from its geometry only follows from the change.
            changes.sort(key=lambda line: GEOMETRY in line)
            firsts = (
                next((f"\n  {sign} {line[1:].strip()}" for line in changes if line[0] == sign), "") for sign in "-+"
            )
            place = f"{mutant.function} ({mutant.owner})" if mutant.shared else mutant.function
            return f"{job.subject.name}: {mutant.kind} in {place}, as in {build[0]}:{''.join(firsts)}"
    return None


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
            case Control(trial=trial, batch=batch), Lost() as lost:
                yield task, trial.lost(batch, lost)
            case _, Planted() | Verdict() | Trial() as event:
                reached.pop(task, None)
                yield task, event
