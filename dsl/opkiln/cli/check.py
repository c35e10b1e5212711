"""`opkiln check`: tests ops against their specs."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Any

from tqdm import tqdm

from opkiln.cli import against
from opkiln.cli.failures import CommandError, UsageError
from opkiln.cli.sources import SPECS_HELP, check_all, spec_paths, suggestion
from opkiln.ir.program import Module
from opkiln.ir.types import BY_NAME
from opkiln.targets.package import generate
from opkiln.testing.checking import campaign
from opkiln.testing.checking.campaign import Job
from opkiln.testing.checking.repro import Origin, attribute
from opkiln.testing.checking.settings import PROFILES, Settings
from opkiln.testing.drawing.statics import domains_among
from opkiln.testing.drawing.subject import kernels_of, subject_of
from opkiln.testing.mutation import planting
from opkiln.testing.mutation.trials import Verdict
from opkiln.testing.running import oclgrind
from opkiln.testing.running.findings import Tally
from opkiln_runtime import device
from opkiln_runtime.package import from_files

_SHOWN_FAILURES = 3
_FATES = {"survived": "survived", "equivalent": "set aside", "unjudged": "not judged", "faulty": "fails unmutated"}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("specs", nargs="+", metavar="SPECS", help=SPECS_HELP)
    add("--op", action="append", metavar="NAME", help="check only this op; may be repeated")
    add("--kernel", action="append", metavar="NAME", help="check only this kernel or schedule; may be repeated")
    add("--type", action="append", choices=BY_NAME, metavar="TYPE", help="check only this type; may be repeated")
    add("--profile", choices=PROFILES, default="default", help="how hard to try")
    add("--examples", type=_whole, metavar="N", help="cases for each op, in place of the profile's")
    add("--builds", type=_positive, metavar="N", help="driver builds for each op, in place of the profile's")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same cases (default: 0)")
    add("--jobs", type=_positive, default=_cores(), metavar="N", help="processes to use (default: one for each core)")
    add("--device", metavar="NAME", help='"cpu", "gpu" or part of a name')
    add("--oclgrind", action="store_true", help="run under Oclgrind, which finds stray accesses and races")
    add("--mutate", action="store_true", help="plant faults in the kernels, and count how many are caught")
    add("--sample", type=_positive, metavar="N", help="with --mutate: try only N of the faults, drawn by the seed")
    against.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    paths = spec_paths(arguments.specs)
    chosen = _chosen(dict(zip(paths, check_all(paths), strict=True)), arguments.op or [])
    if arguments.against:
        return against.run(arguments, [module for _, module in chosen], settings)
    name = device(settings.device).name
    print(f"checking {len(chosen)} op{'s' * (len(chosen) != 1)} on {name}, with seed {settings.seed}", flush=True)
    if arguments.mutate and _language(settings) != "opencl":
        raise UsageError("--mutate plants its faults in OpenCL kernels, so it needs an OpenCL device")
    if arguments.mutate:
        return _mutate(chosen, settings, arguments.sample, arguments.jobs)
    return _check(_jobs(chosen, settings), len(chosen), arguments.jobs, settings)


def _language(settings: Settings) -> str:
    return device(settings.device)._traits.target.language


def _cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each process holds a compiler and a device context.
    return min(available, 8)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _settings(arguments: argparse.Namespace) -> Settings:
    against.validate(arguments)
    if arguments.sample and not arguments.mutate:
        raise UsageError("--sample goes with --mutate")
    if arguments.oclgrind and arguments.device:
        raise UsageError("--oclgrind is a device of its own, so it does not go with --device")
    if arguments.oclgrind and arguments.mutate:
        raise UsageError("--mutate uses Oclgrind by itself, where it is installed")
    settings = replace(PROFILES[arguments.profile], seed=arguments.seed, device=arguments.device)
    if arguments.oclgrind or arguments.device == oclgrind.NAME:
        settings = settings.simulated()
    return replace(
        settings.counted(arguments.examples),
        builds=arguments.builds or settings.builds,
        kernels=tuple(arguments.kernel or ()),
        types=tuple(BY_NAME[name] for name in arguments.type or ()) or settings.types,
    )


def _chosen(modules: dict[Path, Module], names: list[str]) -> list[tuple[Path, Module]]:
    """Each op to check, as a module of its own."""
    known = [op.name for module in modules.values() for op in module.ops]
    for name in names:
        if name not in known:
            raise CommandError(f"there is no op {name!r}{suggestion(name, known)}")
    if not known:
        raise CommandError("there is no op to check")
    ops = [(path, module, op) for path, module in modules.items() for op in module.ops]
    return [(path, replace(module, ops=(op,))) for path, module, op in ops if not names or op.name in names]


def _jobs(chosen: list[tuple[Path, Module]], settings: Settings) -> Iterator[Job]:
    """Leaves out the ops that have none of the kernels or types that were asked for."""
    count = 0
    for path, module in chosen:
        name = module.ops[0].name
        op = getattr(from_files(generate([module], target=_language(settings))), name)
        names = {word for kernel in kernels_of(op) for word in (kernel.name, kernel.schedule)}
        typed = domains_among(subject_of(op), settings.types) is not None
        if typed and (not settings.kernels or names.intersection(settings.kernels)):
            count += 1
            yield Job(op, Origin(attribute(f"opkiln.load({str(path)!r})", name), settings.device), settings)
    if not count:
        raise CommandError("no op has the kernels and types that were asked for")


def _bar(total: int, unit: str) -> "tqdm[Any]":
    """Shows only on a terminal."""
    shape = "{percentage:3.0f}%|{bar}| {n:.0f}/{total} " + unit + " [{elapsed}<{remaining}] {desc}"
    return tqdm(total=total, disable=None, leave=False, bar_format=shape, smoothing=0)


def _say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def _check(jobs: Iterator[Job], count: int, processes: int, settings: Settings) -> int:
    started, total, failed, shares = time.monotonic(), Tally(), [], dict[Job, float]()
    with _bar(count, "ops") as bar:
        # Oclgrind's compiler counts its warnings aloud.
        for state in campaign.run_in_children(jobs, processes, quiet=settings.device == oclgrind.NAME):
            name = state.job.op.definition.name
            shares[state.job] = state.finished / state.tasks
            bar.set_description_str(name, refresh=False)
            bar.update(sum(shares.values()) - bar.n)
            if state.done:
                _say(_described(name, state.tally))
                total.add(state.tally)
                failed += [name] * bool(state.tally.failures)
    verdict = f"{len(failed)} of {len(shares)} failed: {', '.join(failed)}" if failed else f"{len(shares)} passed"
    unreached = f", {len(total.unreached)} kernels not reached" * bool(total.unreached)
    print(f"{verdict} ({total.cases} cases, {total.builds} builds{unreached}, {time.monotonic() - started:.0f} s)")
    return int(bool(failed))


def _described(name: str, tally: Tally) -> str:
    lines = [f"{name}: {'FAILED' if tally.failures else 'ok'} ({tally.summary()})"]
    lines += [f"  note: {note}" for note in sorted(tally.unreached + tally.notes)]
    # Many builds of one kernel often show the same fault, and the shortest report shows it best.
    failures = sorted(tally.failures, key=lambda text: (len(text), text))
    distinct = list({text.partition(":")[0]: text for text in reversed(failures)}.values())
    shown = sorted(distinct, key=failures.index)[:_SHOWN_FAILURES]
    lines += [indent(text, "  ") + "\n" for text in shown]
    return "\n".join(lines + [f"  and {len(failures) - len(shown)} more"] * (len(failures) > len(shown)))


def _mutate(chosen: list[tuple[Path, Module]], settings: Settings, sample: int | None, processes: int) -> int:
    shares = planting.sampled(len(chosen), sample, settings.seed)
    by_name = {chosen[place][1].ops[0].name: share for place, share in shares.items()}
    jobs = _jobs([chosen[place] for place in shares], settings)
    plantings = (planting.Planting(job, by_name[job.op.definition.name]) for job in jobs)
    verdicts: list[Verdict] = []
    left_out = 0
    with _bar(sample or 1, "mutants") as bar:
        planted = 0
        for event in planting.run(plantings, processes):
            if isinstance(event, planting.Planted):
                planted += event.count
                left_out += event.left_out
                bar.total = max(planted, sample or 1)
                continue
            verdicts.append(event)
            bar.update()
            if event.fate in _FATES or event.elsewhere:
                _say(f"{_FATES.get(event.fate, 'caught elsewhere')}: {event.description}")
    if left_out:
        print(f"left out {left_out} of these ops' mutants, which could harm a GPU")
    return _score(verdicts)


def _score(verdicts: list[Verdict]) -> int:
    def figure(among: list[Verdict], *fates: str) -> str:
        caught, tried = (sum(each.fate in wanted for each in among) for wanted in (["caught"], ["caught", *fates]))
        return f"{caught} of {tried} ({caught / tried:.1%})" if tried else "0 of 0"

    for kind in sorted({each.kind for each in verdicts}):
        print(f"  {kind}: {figure([each for each in verdicts if each.kind == kind], 'survived')}")
    counts = Counter(each.fate for each in verdicts)
    print(f"caught {figure(verdicts, 'survived', 'equivalent')} of all mutants")
    print(f"caught {figure(verdicts, 'survived')} with {counts['equivalent']} set aside as equivalent")
    if elsewhere := sum(each.elsewhere for each in verdicts):
        print(f"of those caught, {elsewhere} lay in shared code and failed another op's check, not that of their own")
    if counts["invalid"]:
        print(f"{counts['invalid']} more did not compile, and are not counted")
    if counts["unjudged"]:
        print(f"{counts['unjudged']} more lie in kernels that are too slow to simulate, and are not counted")
    if counts["faulty"]:
        raise CommandError("some kernels fail their check with no fault planted: run it without --mutate")
    return 0
