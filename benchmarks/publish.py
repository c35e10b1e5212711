"""Puts the suite's saved results into the manual: each device's goals, rows and chart."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.suite import goals, report
from benchmarks.suite.report import Run
from benchmarks.suite.rows import all_rows

DOCS = Path(__file__).parents[1] / "docs"


def main(argv: Sequence[str] | None = None, docs: Path = DOCS) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a cpu.json or gpu.json of the suite")
    runs = {path: report.read_json(path) for path in parser.parse_args(argv).files}
    for path, run in runs.items():
        timed = [result.label for result in run.results if result.timings]
        if run.size != 1 or timed != [row.label for row in all_rows()]:
            parser.error(f"{path} does not have a time for every row at its usual size")
    for run in runs.values():
        _replace(docs / "performance.md", run.kind, [f"{run.title}:", "", *_goals(run)])
        _replace(docs / "benchmarks.md", run.kind, list(_rows(run)))
        report.write_chart(docs / "charts" / f"{run.kind}.png", run)


def _goals(run: Run) -> Iterator[str]:
    yield "| goal | rows | geometric mean | worst row | aim | verdict |"
    yield "|---|---:|---|---:|---|---|"
    for goal, verdict in goals.verdicts(run.kind, run.peers, run.results).items():
        if verdict is None:
            yield report.table_cells([goal.name, "", "", "", "", "not measured"])
            continue
        mean = f"{verdict.mean:.2f}"
        if verdict.float_mean not in (None, verdict.mean):
            mean += f" ({verdict.float_mean:.2f} without quantized rows)"
        aims = [f"{what} {least}" for what, least in (("mean", goal.least_mean), ("each", goal.least_row)) if least]
        misses = ["the mean"] if verdict.mean < (goal.least_mean or 0) else []
        misses += [f"{len(verdict.rows_below)} of the rows"] if verdict.rows_below else []
        said = f"**missed by {' and '.join(misses)}**" if misses else "met"
        yield report.table_cells([goal.name, str(verdict.rows), mean, f"{verdict.worst:.2f}", ", ".join(aims), said])


def _rows(run: Run) -> Iterator[str]:
    yield f"{run.title}: `{run.command}`.\n"
    yield f"![opkiln's speed over each peer's, row by row](charts/{run.kind}.png)\n"
    for line in (report.table_head(run.peers), *(report.table_line(result, run.peers) for result in run.results)):
        yield re.sub("-{4,}", "---", re.sub(" +", " ", line))


def _replace(page: Path, kind: str, lines: Sequence[str]) -> None:
    start, end = f"<!-- {kind}: python -m benchmarks.publish -->\n", f"<!-- end of {kind} -->"
    before, rest = page.read_text(encoding="utf-8").split(start)
    page.write_text(before + start + "\n" + "\n".join(lines) + "\n\n" + rest[rest.index(end) :], encoding="utf-8")


if __name__ == "__main__":
    main()
