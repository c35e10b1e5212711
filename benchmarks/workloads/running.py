"""Finds the workloads, and prints a table of their times."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

import benchmarks.workloads
from benchmarks.workloads.workload import OURS, Contest, Outcome, Workload, prepare
from opkiln import timing

_HEAD = "| work | ms | spread | beside | speed | goal | launches | workspace |\n|---|---|---|---|---|---|---|---|"
# So many rows for each process are in memory at once.
_ROWS_A_PROCESS = 4
_CACHES = ("OPKILN_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

_open_device = cache(timing.open_device)
_ready: dict[str, tuple[Workload, Contest]] = {}


def groups() -> list[str]:
    found = pkgutil.iter_modules(benchmarks.workloads.__path__)
    return [each.name for each in found if each.name not in ("__main__", "running", "workload")]


def rows_of(group: str, gpu: bool) -> list[Workload]:
    return import_module(f"benchmarks.workloads.{group}").workloads(gpu)


def _prepare(group: str, label: str, gpu: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    (workload,) = (each for each in rows_of(group, gpu) if each.label == label)
    _ready[label] = workload, prepare(workload, _open_device("gpu" if gpu else "cpu"))


def _timed(label: str, rounds: int, cpu_time: bool) -> str:
    workload, contest = _ready.pop(label)
    return _line(workload, contest.timed(rounds, cpu_time))


def _first(label: str) -> str:
    seconds = _ready.pop(label)[1].first_seconds
    return f"| {label} | {', '.join(f'{name} {each:.1f}' for name, each in seconds.items())} |"


def _line(workload: Workload, outcome: Outcome) -> str:
    ours, missed = outcome.timings[OURS], ", missed" if outcome.speed < workload.goal else ""
    milliseconds = np.format_float_positional(ours.median * 1e3, 3, fractional=False, trim="-")
    slower = sorted(outcome.timings.keys() - {OURS, outcome.rival})
    others = "".join(f" ({outcome.timings[name].median / ours.median:.2f} of {name})" for name in slower)
    cells = (workload.label, milliseconds, f"{ours.spread:.0%}", outcome.rival, f"{outcome.speed:.2f}{others}")
    return f"| {' | '.join(cells)} | {workload.goal:g}{missed} | {outcome.launches} | {outcome.workspace_bytes:,} |"


def time_runs(rows: list[tuple[str, str]], gpu: bool, jobs: int, rounds: int, cpu_time: bool) -> bool:
    return _run(rows, gpu, jobs, _HEAD, partial(_timed, rounds=rounds, cpu_time=cpu_time))


def time_first_calls(rows: list[tuple[str, str]], gpu: bool, jobs: int) -> bool:
    """The processes start with every compiler's cache empty."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({name: str(Path(folder, name)) for name in _CACHES})
        return _run(rows, gpu, jobs, "| work | seconds of the first call |\n|---|---|", _first)


def _run(rows: list[tuple[str, str]], gpu: bool, jobs: int, head: str, line: Callable[[str], str]) -> bool:
    """Processes make the data and build the kernels side by side. Nothing else runs while a row is timed."""
    print(f"{_open_device('gpu' if gpu else 'cpu').name}\n\n{head}", flush=True)
    context, all_right = multiprocessing.get_context("spawn"), True
    size = jobs * _ROWS_A_PROCESS if jobs > 1 else 1
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(min(jobs, len(rows)))]
        for start in range(0, len(rows), size):
            shares = [(workers[n % len(workers)], *row) for n, row in enumerate(rows[start : start + size])]
            preparing = [worker.submit(_prepare, group, label, gpu) for worker, group, label in shares]
            for error, (worker, _, label) in zip([each.exception() for each in preparing], shares, strict=True):
                if error:
                    all_right = False
                    print(f"{label} FAILED", *traceback.format_exception(error), file=sys.stderr, flush=True)
                else:
                    print(worker.submit(line, label).result(), flush=True)
    return all_right
