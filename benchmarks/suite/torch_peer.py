"""torch, eager and compiled."""

import ctypes
import multiprocessing
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.suite.row import takes_out
from benchmarks.suite.rows import all_rows
from benchmarks.suite.work import TORCH_TYPES, Work, as_tuple
from opkiln.timing import Stopwatch, host_stopwatch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Cycles of a GPU's clock in which the host may queue one run: about 0.1, 1 and 4 ms.
_HEAD_STARTS = (200_000, 2_000_000, 8_000_000)


def configure(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # Some ops take no `out`. If freed memory stays in the process, their outputs cost no page faults either.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def eager(work: Work) -> Stopwatch:
    function, inputs = on_stored_values(work), list(work.inputs.values())
    if takes_out(function):
        out = torch.empty(work.expected[0].shape, dtype=TORCH_TYPES[work.outputs[0].type], device=work.place)
        return _checked(work, lambda: function(*inputs, out=out))
    return _checked(work, lambda: function(*inputs))


def compiled(work: Work) -> Stopwatch:
    return _checked(work, _compile(work))


def compile_ahead(sizes: Sequence[tuple[str, float]], place: str, cache: Path, jobs: int) -> None:
    """Fills torch.compile's disk cache for these (label, size) pairs, on several cores."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    threads = torch.get_num_threads()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(sizes)), context, configure, (threads,)) as pool:
        for label, size in sizes:
            pool.submit(_compile_row, label, size, place)
    # The workers tuned their kernels while they shared the GPU. The timed process tunes them again, alone.
    for choice in cache.rglob("*.best_config"):
        choice.unlink()


def _compile_row(label: str, size: float, place: str) -> None:
    # A row that fails here fails again when it is timed, and is reported then.
    with suppress(Exception):
        _compile(Work(next(row for row in all_rows() if row.label == label), size, place))()
    torch.cuda.empty_cache()


def _compile(work: Work) -> Callable[[], Any]:
    # Rows share their functions' code, and torch gives up on code that it has compiled too often.
    torch.compiler.reset()
    function, inputs = on_stored_values(work), list(work.inputs.values())
    dtypes = [TORCH_TYPES[output.type] for output in work.outputs]

    def typed(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.to(dtype) for result, dtype in zip(as_tuple(function(*inputs)), dtypes, strict=True))

    fast = torch.compile(typed, dynamic=False)
    return lambda: fast(*inputs)


def on_stored_values(work: Work) -> Callable[..., Any]:
    """The row's function, between conversions if it cannot work on a quantized row's codes."""
    function = work.row.torch
    if work.row.type != "qu8" or work.row.on_codes:
        return function
    scale, zero_point = work.outputs[0].scale, work.outputs[0].zero_point

    def converting(*inputs: Tensor) -> Tensor:
        result = function(*work.real_inputs(inputs, torch.float32))
        return result if scale is None else (result / scale + zero_point).round_().clamp_(0, 255).byte()

    return converting


def _checked(work: Work, run: Callable[[], Any]) -> Stopwatch:
    work.check(as_tuple(run()), peer=True)
    return cuda_stopwatch(run) if work.place == "cuda" else host_stopwatch(run)


def cuda_stopwatch(run: Callable[[], Any]) -> Stopwatch:
    def seconds_each(count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # While the GPU is kept busy the host queues the runs, so that its own time does not count.
        for cycles in _HEAD_STARTS:
            torch.cuda._sleep(cycles * (count + 1))
            run()
            start.record()
            for _ in range(count):
                run()
            end.record()
            caught_up = start.query()
            end.synchronize()
            if not caught_up:
                break
        return start.elapsed_time(end) / 1000 / count

    return seconds_each
