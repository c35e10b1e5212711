"""Runs the suite: a table on the terminal, and the same as Markdown, JSON and a chart in a folder."""

import argparse
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import opkiln
from benchmarks.suite import goals, report, scaling, torch_peer
from benchmarks.suite.measuring import OURS, PEERS, measure
from benchmarks.suite.rows import all_rows
from benchmarks.suite.work import Work
from opkiln import timing

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="only rows that match one of these regexes")
    parser.add_argument("--list", action="store_true", help="name the rows and stop")
    parser.add_argument("--peers", help=f"some of {','.join(PEERS)} (default: copy,torch, and onnx on a CPU)")
    parser.add_argument("--compile", action="store_true", help="add torch.compile to the peers")
    parser.add_argument("--scaling", action="store_true", help="compare each row with itself at ten times the size")
    parser.add_argument("--size", type=float, default=1.0, help="multiplies every row's size; goals hold at 1")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="turns for each contender")
    parser.add_argument("--device", help="as opkiln.device takes it")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 1 if a row of ours fails or is wrong. A missed goal is only reported."""
    arguments = parser().parse_intermixed_args(argv)
    rows = [row for row in all_rows() if any(re.search(pattern, row.label) for pattern in arguments.patterns or [""])]
    if not rows:
        parser().error("no row matches; --list names them")
    if arguments.list:
        print("\n".join(row.label for row in rows))
        return 0
    device = timing.open_device(arguments.device)
    gpu = device.kind == "gpu"
    place = "cuda" if gpu and torch.cuda.is_available() else "cpu"
    peers = choose_peers(arguments, gpu, place)
    torch_peer.configure(CORES)
    sizes = [row.usual_size(gpu) * arguments.size for row in rows]
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.scaling:
        return scaling.run(rows, sizes, place, device, arguments.rounds, arguments.output)

    results = []
    with tempfile.TemporaryDirectory() as cache:
        if "compile" in peers:
            print("Compiling the rows with torch.compile...", file=sys.stderr, flush=True)
            labelled = [(row.label, size) for row, size in zip(rows, sizes, strict=True)]
            torch_peer.compile_ahead(labelled, place, Path(cache), CORES)
        print(f"{title(device, arguments.size)}\n\n{report.table_head(peers)}", flush=True)
        for row, size in zip(rows, sizes, strict=True):
            results.append(measure(Work(row, size, place), device, peers, arguments.rounds))
            print(report.table_line(results[-1], peers), flush=True)
    command = shlex.join(["python", "-m", "benchmarks", *(sys.argv[1:] if argv is None else argv)])
    command = re.sub(r" --output[ =]('[^']*'|\S+)", "", command)
    run = report.Run(device.kind, title(device, arguments.size), command, arguments.size, peers, results)
    conclude(run, arguments.output / device.kind)
    return int(any(OURS in result.failures for result in results))


def choose_peers(arguments: argparse.Namespace, gpu: bool, place: str) -> list[str]:
    """Only those that run on the same hardware as we do."""
    possible = ["copy", "torch", "compile"] if place == "cuda" else ["copy"] if gpu else list(PEERS)
    usual = [peer for peer in possible if peer != "compile"]
    peers = usual if arguments.peers is None else [peer for peer in arguments.peers.split(",") if peer]
    peers = list(dict.fromkeys([*peers, "compile"] if arguments.compile else peers))
    if impossible := [peer for peer in peers if peer not in possible]:
        parser().error(f"no peer {impossible[0]!r} on this device; there are: {', '.join(possible)}")
    return peers


def title(device: opkiln.Device, size: float) -> str:
    parts = [device.name.strip(), *([] if device.kind == "gpu" else [f"{CORES} cores"])]
    if device.queue is not None:
        parts.append(f"{device.queue.device.platform.name} {device.queue.device.driver_version}")
    parts += [f"{name} {sys.modules[name].__version__}" for name in ("torch", "onnxruntime") if name in sys.modules]
    return ", ".join(parts if size == 1 else [*parts, f"at {size:g} of the usual size"])


def conclude(run: report.Run, stem: Path) -> None:
    verdicts = goals.verdicts(run.kind, run.peers, run.results)
    summary = [*map(report.verdict_line, verdicts, verdicts.values()), *report.failure_lines(run.results)]
    if general := [result.label for result in run.results if "general" in result.schedules]:
        summary.append(f"- on the general schedule: {'; '.join(general)}")
    print("", *summary, sep="\n")

    table = [report.table_head(run.peers), *(report.table_line(result, run.peers) for result in run.results)]
    stem.with_suffix(".md").write_text("\n".join([run.title, "", *table, "", *summary, ""]), encoding="utf-8")
    report.write_json(stem.with_suffix(".json"), run, [verdict for verdict in verdicts.values() if verdict])
    if run.peers:
        report.write_chart(stem.with_suffix(".png"), run)
    print(f"\nWritten to {stem}.*")


if __name__ == "__main__":
    sys.exit(main())
