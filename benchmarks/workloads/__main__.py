"""Times whole jobs beside their peers, and says which miss their goals.

python -m benchmarks.workloads [GROUP ...] [-k TEXT]

The group `halves` needs an NVIDIA GPU, and runs only if it is named. The others run on the CPU.
"""

import argparse
import pkgutil
from importlib import import_module

import numpy as np

import benchmarks.workloads
from benchmarks.workloads.workload import OURS, measure
from opkiln import timing

_FOR_GPUS = "halves"


def groups() -> list[str]:
    found = pkgutil.iter_modules(benchmarks.workloads.__path__)
    return [each.name for each in found if each.name not in ("__main__", "workload")]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(groups())}")
    parser.add_argument("-k", dest="text", default="", help="only workloads whose label has this text")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="turns for each contender")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for tuning on a busy machine")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.groups) - set(groups()):
        parser.error(f"no group {unknown.pop()!r}")
    chosen = arguments.groups or [each for each in groups() if each != _FOR_GPUS]
    if _FOR_GPUS in chosen and len(set(chosen)) > 1:
        parser.error(f"the group {_FOR_GPUS} runs on a GPU, and so by itself")
    device = timing.open_device("gpu" if _FOR_GPUS in chosen else "cpu")
    print(f"{device.name}\n")
    print("| work | ms | spread | beside | speed | goal | launches | workspace |\n|---|---|---|---|---|---|---|---|")
    for group in chosen:
        for workload in import_module(f"benchmarks.workloads.{group}").workloads():
            if arguments.text in workload.label:
                outcome = measure(workload, device, arguments.rounds, arguments.cpu_time)
                ours, missed = outcome.timings[OURS], ", missed" if outcome.speed < workload.goal else ""
                milliseconds = np.format_float_positional(ours.median * 1e3, 3, fractional=False, trim="-")
                cells = (workload.label, milliseconds, f"{ours.spread:.0%}", outcome.rival)
                cells += (f"{outcome.speed:.2f}", f"{workload.goal:g}{missed}", str(outcome.launches))
                print(f"| {' | '.join(cells)} | {outcome.workspace_bytes:,} |", flush=True)


if __name__ == "__main__":
    main()
