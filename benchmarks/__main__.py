"""Runs the suite: a table on the terminal, and the same as Markdown, JSON and a chart in a folder."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import opkiln
from benchmarks.suite import goals, report, scaling, torch_peer
from benchmarks.suite.measuring import OURS, PEERS, Result, measure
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
    conclude(results, device, peers, arguments)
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
    cores = "" if device.kind == "gpu" else f", {CORES} cores"
    return f"{device.name}{cores}, torch {torch.__version__}" + (
        "" if size == 1 else f", at {size:g} of the usual size"
    )


def conclude(results: list[Result], device: opkiln.Device, peers: list[str], arguments: argparse.Namespace) -> None:
    targets = goals.GPU_GOALS if device.kind == "gpu" else goals.CPU_GOALS
    verdicts = [goals.judge(goal, results) if set(goal.peers) <= set(peers) else None for goal in targets]
    summary = [*map(report.verdict_line, targets, verdicts), *report.failure_lines(results)]
    if general := [result.label for result in results if "general" in result.schedules]:
        summary.append(f"- on the general schedule: {'; '.join(general)}")
    print("", *summary, sep="\n")

    heading, stem = title(device, arguments.size), arguments.output / device.kind
    table = [report.table_head(peers), *(report.table_line(result, peers) for result in results)]
    stem.with_suffix(".md").write_text("\n".join([heading, "", *table, "", *summary, ""]), encoding="utf-8")
    setting = {"device": device.name, "cores": CORES, "size": arguments.size, "torch": torch.__version__}
    if onnxruntime := sys.modules.get("onnxruntime"):
        setting["onnxruntime"] = onnxruntime.__version__
    report.write_json(stem.with_suffix(".json"), setting, results, [verdict for verdict in verdicts if verdict])
    if peers:
        report.write_chart(stem.with_suffix(".png"), heading, results, peers)
    print(f"\nWritten to {stem}.*")


if __name__ == "__main__":
    sys.exit(main())
