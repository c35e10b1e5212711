"""An op's check, as tasks that can run in this process or in several.

A `Survey` tries earlier failures again, chooses the variants and does what needs no build. Each `Batch` that it
sends back runs one variant's cases. Both report in `Tally`s, and send back each call that fails as a `Failure`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from random import Random

from opkiln.testing.checking import database, examples, refusals
from opkiln.testing.checking.causes import Asking, Failure
from opkiln.testing.checking.differences import check_differences
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import Settings
from opkiln.testing.checking.shrinking import shrunk
from opkiln.testing.coverage.streams import LAW_EVERY, Stream, Variant
from opkiln.testing.coverage.variants import Chooser
from opkiln.testing.drawing import cases, solving
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.partial_calls import PartialCall
from opkiln.testing.drawing.statics import domains_among
from opkiln.testing.drawing.subject import Kernel, Subject, subject_of
from opkiln.testing.running import oclgrind
from opkiln.testing.running.findings import Finding, Outcome, Tally
from opkiln.testing.running.harness import Build, Harness, builds_of
from opkiln.testing.running.workers import DEFAULT_PATIENCE, Lost, Patience, Pool, Send
from opkiln_runtime import Op, device
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering, steer

_REFUSAL_ROUNDS = 3
SURVEY_SECONDS = 3600.0
_IN_EXAMPLE = "in the example, "


@dataclass(frozen=True, eq=False)
class Job:
    """An op to check."""

    op: Op
    origin: Origin
    settings: Settings

    @property
    def subject(self) -> Subject:
        return subject_of(self.op)

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that the settings ask for, in the order in which they get their builds."""
        chosen, kernels = self.settings.kernels, list(self.subject.kernels)
        if not self.settings.thorough:
            Random(f"{self.settings.seed} {self.subject.name}").shuffle(kernels)
        return [each for each in kernels if not chosen or each.name in chosen or each.schedule in chosen]

    @property
    def limits(self) -> solving.Limits:
        return self.settings.limits(self.subject)

    def chooser(self) -> Chooser:
        settings = self.settings
        return Chooser(self.subject, settings.device, settings.seed, self.limits, settings.types)

    def failure(self, steering: Steering, case: Case, finding: Finding, place: str = "") -> Failure:
        return Failure(self.op, self.origin, self.settings.device, steering, case, finding, place)

    @property
    def database(self) -> database.Database:
        """For the process that starts the check: a child does not have its Hypothesis settings."""
        where = self.settings.device
        return database.Database(self.op, where if where == oclgrind.NAME else device(where).name)

    def keep(self, failure: Failure) -> None:
        # An example is not drawn, and runs each time anyway.
        if not failure.place.endswith(_IN_EXAMPLE):
            self.database.save(database.Kept(failure.case, failure.steering).entry())


@dataclass(frozen=True)
class Running:
    """Sent before a case goes to the device, so that it is known if the process dies."""

    steering: Steering
    case: Case
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class Mended:
    """An entry of the database that fails no longer."""

    entry: bytes


@dataclass(frozen=True, eq=False)
class Batch:
    job: Job
    variant: Variant
    number: int
    count: int

    def __call__(self, send: Send) -> None:
        tally, harness = Tally(), self.harness()
        stream = self.stream(harness)
        for number, case in enumerate(stream.cases(self.count)):
            send(Running(self.variant.steering, case, tuple(sorted(name for name, _ in self.variant.builds))))
            outcome = harness.run(case, laws=number % LAW_EVERY == 0)
            tally.count(outcome)
            if outcome.finding:
                send(self._shrunk(harness, case, outcome.finding))
                break
            if number == 0 and (again := self._in_smaller_groups(harness)):
                send(again)
                break
            if outcome.inconclusive and stream.avoid(case):
                tally.notes = ["error bounds grow too wide over long sequences, so short ones are used"]
        send(tally)

    def _in_smaller_groups(self, harness: Harness) -> Batch | None:
        """Only a build shows that the driver cannot run a pinned group. Calls then pass the kernel over."""
        variant, steering = self.variant, self.variant.steering
        knobs = {key: value for key, value in steering.knobs.items() if key[1] not in ("GROUP", "TEAM")}
        if knobs == steering.knobs or variant.accepts(harness.plan(variant.witness).kernels):
            return None
        freed = replace(self, variant=replace(variant, steering=replace(steering, knobs=knobs)))
        builds = builds_of(freed.harness().plan(variant.witness).kernels)
        return replace(freed, variant=replace(freed.variant, builds=builds))

    def harness(self) -> Harness:
        return Harness(self.job.subject, steer(self.job.op, self.variant.steering), self.job.settings.device)

    def stream(self, harness: Harness) -> Stream:
        return Stream(
            harness, self.variant, f"{self.job.settings.seed} {harness.subject.name} {self.number}", self.job.limits
        )

    def _shrunk(self, harness: Harness, case: Case, finding: Finding) -> Failure:
        def test(candidate: Case) -> Finding | None:
            try:
                launches = harness.plan(candidate).kernels
            except UnsupportedError:
                return None
            except Exception:  # Running it gives the same error, as a finding.
                return harness.run(candidate).finding
            if not self.variant.accepts(launches):
                return None
            # A program that does not build fails on any call, and each try would wait for the compiler again.
            if "could not build" in finding.text:
                return finding if builds_of(launches) == builds_of(harness.plan(case).kernels) else None
            laws = finding.kind == "law" and cases.keeps_to_ranges(harness.subject, self.variant.statics, candidate)
            return harness.run(candidate, laws=laws).finding

        least, its_finding = shrunk(harness.subject, self.variant.statics, case, finding, test)
        return self.job.failure(self.variant.steering, least, its_finding)


@dataclass(frozen=True, eq=False)
class Survey:
    job: Job
    # The op's entries in the database.
    entries: Sequence[bytes]

    def __call__(self, send: Send) -> None:
        job, settings = self.job, self.job.settings
        for entry in self.entries:
            if outcome := self._tried_again(entry, send):
                tally = Tally(notes=["this call failed in an earlier check, and still does, so no other was tried"])
                tally.count(outcome)
                send(tally)
                return
        harness = Harness(job.subject, steer(job.op, Steering()), settings.device)
        # An op of many stages takes long to survey, and no kernel runs meanwhile that could hang.
        send(Patience(SURVEY_SECONDS))
        chooser = job.chooser()
        found = list[Batch]()
        for batch in batches(job, chooser):
            send(batch)
            found.append(batch)
        tally = Tally(builds=len(chooser.builds))
        if not found and chooser.found_calls and not chooser.unplannable:
            tally.failures.append("no call reaches the kernels that were asked for")
        tally.unreached = [f"no case reached {each.name}, whose guard is: {each.guard}" for each in chooser.unreached]
        if chooser.refusal and found:
            tally.notes.append(f"calls that the device refuses are left out, such as {chooser.refusal}")
        elif chooser.refusal:
            tally.failures.append(chooser.refusal)
        if chooser.unplannable:
            send(self._unplannable(chooser.unplannable))
        rng = Random(f"{settings.seed} {job.subject.name} refusals")
        for batch in found[: _REFUSAL_ROUNDS if settings.thorough else 1]:
            partial = solving.construct(job.subject.unknowns, batch.variant.statics, rng, job.limits, "small")
            if partial and (case := cases.outline(job.subject, partial)):
                tally.add(refusals.check_refusals(job.subject, job.origin, harness.device, case, rng))
        if found:
            tally.add(check_differences(job.subject, 2 * settings.builds, settings.seed, job.limits))
        send(Patience(DEFAULT_PATIENCE))
        tally.add(self._examples(harness, send))
        send(tally)

    def _tried_again(self, entry: bytes, send: Send) -> Outcome | None:
        """The outcome, if it still fails. An entry of other types or kernels than were asked for is left alone."""
        job, subject = self.job, self.job.subject
        if kept := database.read(subject, entry):
            case, steering = kept.case, kept.steering
            domains = domains_among(subject, job.settings.types)
            typed = domains is not None and all(case.types[name] in allowed for name, allowed in domains.items())
            elsewhere = job.settings.kernels and all(each.name not in (steering.kernels or ()) for each in job.kernels)
            if elsewhere or not typed:
                return None
            harness = Harness(subject, steer(job.op, steering), job.settings.device)
            if harness.supports(case):
                send(Running(steering, case, ()))
                outcome = harness.run(case, laws=cases.keeps_to_ranges(subject, kept.statics(subject), case))
                if outcome.finding:
                    send(job.failure(steering, case, outcome.finding))
                    return outcome
        send(Mended(entry))
        return None

    def _unplannable(self, variant: Variant) -> Failure:
        job, rng = self.job, Random(0)
        batch = Batch(job, variant, 0, 0)
        harness = batch.harness()
        partial = PartialCall(job.subject.unknowns, variant.statics, variant.witness.choices, rng)
        case = cases.filled(job.subject, partial, variant.witness, rng, "ties")
        finding = harness.run(case).finding
        assert finding is not None
        return batch._shrunk(harness, case, finding)

    def _examples(self, harness: Harness, send: Send) -> Tally:
        job, tally, built = self.job, Tally(), set[Build]()
        for example in job.subject.checked.examples:
            problem, case = examples.check_example(job.subject, example)
            tally.examples += 1
            if problem:
                tally.failures.append(problem)
            elif case and job.settings.thorough and not job.settings.kernels and harness.supports(case):
                case = case.arranged(replace(case.arrangement, guard=harness.guard))
                send(Running(Steering(), case, ()))
                if finding := harness.run(case).finding:
                    send(job.failure(Steering(), case, finding, f"{example.where}: {_IN_EXAMPLE}"))
                else:
                    built |= builds_of(harness.plan(case).kernels)
        tally.builds = len(built)
        return tally


def batches(job: Job, chooser: Chooser) -> Iterator[Batch]:
    """They come as their variants are found, so others can run them meanwhile. Cases left over come last."""
    settings, kernels = job.settings, job.kernels
    expected = max(settings.builds, len(chooser.runnable(kernels)) * settings.thorough)
    count, variants = max(math.ceil(settings.examples / expected), settings.fewest), list[Variant]()
    chosen = chooser.variants(kernels, settings.builds, every_kernel=settings.thorough)
    for variant in chain(chosen, chooser.for_bystanders(kernels if settings.kernels and settings.fewest else ())):
        yield Batch(job, variant, len(variants), count)
        variants.append(variant)
    if variants and (missing := settings.examples - count * len(variants)) > 0:
        for number, variant in enumerate(variants, len(variants)):
            yield Batch(job, variant, number, math.ceil(missing / len(variants)))


def run_here(job: Job) -> Tally:
    """Checks one op in this process, up to its first failure."""
    total, tasks = Tally(), list[Survey | Batch]([Survey(job, job.database.fetch())])

    def receive(message: object) -> None:
        if isinstance(message, Batch):
            tasks.append(message)
        elif isinstance(message, Tally):
            total.add(message)
        elif isinstance(message, Mended):
            job.database.delete(message.entry)
        elif isinstance(message, Failure):
            job.keep(message)
            total.add(message.tally())

    while tasks and not total.failures:
        tasks.pop(0)(receive)
    total.conclude()
    return total


@dataclass
class Progress:
    """Where one op's check stands."""

    job: Job
    tally: Tally = field(default_factory=Tally)
    tasks: int = 1
    finished: int = 0

    @property
    def done(self) -> bool:
        return self.finished == self.tasks


def run_in_children(jobs: Iterable[Job], processes: int, *, quiet: bool = False) -> Iterator[Progress]:
    """Checks ops in child processes, and yields an op's progress whenever one of its tasks ends.

    Each failure's report names its likely cause.
    """
    pool = Pool[Survey | Batch | Failure](processes, quiet=quiet)
    states: dict[Job, Progress] = {}
    running: dict[Survey | Batch, Running] = {}
    failed: dict[Failure, Progress] = {}
    asking: dict[Failure, Asking] = {}

    def follow_up(state: Progress, failure: Failure) -> None:
        state.job.keep(failure)
        state.tasks += 1
        failed[failure] = state
        pool.add(failure)

    for task, message in pool.run(Survey(job, job.database.fetch()) for job in jobs):
        if isinstance(task, Failure):
            state = failed[task]
            if isinstance(message, Asking):
                asking[task] = message
            elif isinstance(message, Lost):
                message = task.lost(asking.get(task), message)
        else:
            state = states.setdefault(task.job, Progress(task.job))
            if isinstance(message, Running):
                running[task] = message
            elif isinstance(message, Batch):
                state.tasks += 1
                pool.add(replace(message, job=task.job))
            elif isinstance(message, Mended):
                running.pop(task, None)
                task.job.database.delete(message.entry)
            elif isinstance(message, Failure):
                follow_up(state, message)
            elif isinstance(message, Tally):
                running.pop(task, None)
            elif isinstance(message, Lost) and task in running:
                follow_up(state, _crash(task.job, running.pop(task), message))
                message = Tally()
            elif isinstance(message, Lost):
                message = Tally(failures=[f"{message.reason}, before any case ran"])
        if isinstance(message, Tally):
            state.tally.add(message)
            state.finished += 1
            if state.done:
                states.pop(state.job).tally.conclude()
            yield state


def _crash(job: Job, last: Running, lost: Lost) -> Failure:
    finding = Finding("crash", f"{lost.reason} at or before this call, which is not shrunk", last.kernels)
    return job.failure(last.steering, last.case, finding)
