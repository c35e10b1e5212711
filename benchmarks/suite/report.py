"""The suite's results as a Markdown table, as JSON and as a chart."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.suite.goals import Goal, Verdict
from benchmarks.suite.measuring import OURS, Result
from opkiln.timing import Timing

FORMAT = 1
_PEER_NAMES = {"copy": "device copy", "torch": "torch eager", "onnx": "ONNX Runtime", "compile": "torch.compile"}
_PEER_STYLES = {
    "copy": ("|", "#555555"),
    "torch": ("o", "#d95f02"),
    "onnx": ("s", "#1f78b4"),
    "compile": ("D", "#1b9e77"),
}


@dataclass(frozen=True)
class Run:
    """One run of the suite. Its `title` names the device, its driver and the peers' versions."""

    kind: str
    title: str
    command: str
    size: float
    peers: Sequence[str]
    results: Sequence[Result]


def table_head(peers: Sequence[str]) -> str:
    cells = [f"{'row':<40}", f"{'schedule':<14}", f"{'ms':>9}", "spread", *(f"{'vs ' + peer:>10}" for peer in peers)]
    rule = ["-" * len(cell) if column < 2 else "-" * (len(cell) - 1) + ":" for column, cell in enumerate(cells)]
    return f"{table_cells(cells)}\n{table_cells(rule)}"


def table_line(result: Result, peers: Sequence[str]) -> str:
    cells = [f"{result.label:<40}", f"{'+'.join(result.schedules):<14}"]
    if ours := result.timings.get(OURS):
        cells += [f"{ours.median * 1000:9.3f}", f"{ours.spread:6.0%}"]
    else:
        cells += [f"{'FAILED':>9}", " " * 6]
    for peer in peers:
        speedup = result.speedup(peer)
        cells.append(f"{speedup:10.2f}" if speedup else f"{'failed' if peer in result.failures else '':>10}")
    return table_cells(cells)


def table_cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def verdict_line(goal: Goal, verdict: Verdict | None) -> str:
    if verdict is None:
        return f"- not measured: {goal.name}"
    mean = f"geometric mean {verdict.mean:.2f} over {verdict.rows} rows"
    if verdict.float_mean not in (None, verdict.mean):
        mean += f", {verdict.float_mean:.2f} without the quantized ones"
    if goal.least_mean:
        mean += f" (goal {goal.least_mean})"
    worst = f"worst {verdict.worst:.2f}, {verdict.worst_label}"
    if goal.least_row:
        worst += f" (goal {goal.least_row}; rows that miss it: {len(verdict.rows_below)})"
    return f"- {'met' if verdict.met else 'MISSED'}: {goal.name}: {mean}; {worst}"


def failure_lines(results: Sequence[Result]) -> list[str]:
    return [
        f"- {result.label}: {name} failed: {reason.splitlines()[0][:300]}"
        for result in results
        for name, reason in result.failures.items()
    ]


def write_json(path: Path, run: Run, verdicts: Sequence[Verdict]) -> None:
    """Times are in seconds."""
    document = {"format": FORMAT, "goals": list(map(asdict, verdicts)), **asdict(run)}
    document["rows"] = document.pop("results")
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Run:
    document = json.loads(path.read_text(encoding="utf-8"))
    results = [
        Result(**{**row, "timings": {name: Timing(**timing) for name, timing in row["timings"].items()}})
        for row in document["rows"]
    ]
    return Run(*(document[name] for name in ("kind", "title", "command", "size", "peers")), results)


def write_chart(path: Path, run: Run) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullLocator

    results, peers = run.results, run.peers
    figure = Figure(figsize=(9, 1.6 + 0.17 * len(results)), layout="constrained")
    axes = figure.subplots()
    for peer in peers:
        points = [(speedup, line) for line, result in enumerate(results) if (speedup := result.speedup(peer))]
        if points:
            marker, color = _PEER_STYLES[peer]
            axes.scatter(
                *zip(*points, strict=True), s=22, marker=marker, color=color, label=_PEER_NAMES[peer], zorder=3
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x" if value >= 1 else f"1/{1 / value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("opkiln's speed over the peer's (right of 1x: opkiln is faster)")
    axes.set_yticks(range(len(results)), [result.label for result in results], fontsize=7)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.grid(color="#e6e6e6")
    axes.set_title(run.title, fontsize=9, wrap=True)
    figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
    figure.savefig(path, dpi=110)
