"""Whether time and memory grow with the data and no faster: each row against itself at ten times the size."""

from collections.abc import Sequence
from pathlib import Path

import opkiln
from benchmarks.suite import report
from benchmarks.suite.measuring import OURS, Result, measure
from benchmarks.suite.row import Row
from benchmarks.suite.work import Work

FACTOR = 10


def run(
    rows: Sequence[Row], sizes: Sequence[float], place: str, device: opkiln.Device, rounds: int, output: Path
) -> int:
    """A copy's growth is shown too: it passes ten when the smaller size fits a cache."""
    heads = ["time", "copy's time", "memory", "workspace MB"]
    lines = [
        f"{device.name}: growth at {FACTOR} times the size\n",
        report.table_cells([f"{'row':<40}", *(f"{head:>12}" for head in heads)]),
        report.table_cells(["-" * 40, *["-" * 11 + ":"] * len(heads)]),
    ]
    print(*lines, sep="\n", flush=True)
    results: list[Result] = []
    for row, size in zip(rows, sizes, strict=True):
        small, large = (measure(Work(row, n, place), device, ["copy"], rounds) for n in (size, FACTOR * size))
        results += [small, large]
        lines.append(report.table_cells([f"{row.label:<40}", *(f"{cell:>12}" for cell in _growth(small, large))]))
        print(lines[-1], flush=True)
    failures = report.failure_lines(results)
    print("", *failures, sep="\n")
    stem = output / f"{device.kind}-scaling"
    stem.with_suffix(".md").write_text("\n".join([*lines, "", *failures]), encoding="utf-8")
    saved = report.Run(device.kind, device.name, "python -m benchmarks --scaling", FACTOR, ["copy"], results)
    report.write_json(stem.with_suffix(".json"), saved, [])
    return int(any(OURS in result.failures for result in results))


def _growth(small: Result, large: Result) -> list[str]:
    if not (small.timings and large.timings):
        return ["FAILED", "", "", ""]
    both = small.timings.keys() & large.timings.keys()
    times = [
        f"{large.timings[who].median / small.timings[who].median:.1f}" if who in both else "" for who in (OURS, "copy")
    ]
    memory = (large.bytes_moved + large.workspace_bytes) / (small.bytes_moved + small.workspace_bytes)
    return [*times, f"{memory:.1f}", f"{large.workspace_bytes / 1e6:.1f}"]
