"""Whole layers: where fft_conv2d overtakes conv2d, how fft, top_k and nms scale, and what a workspace saves.

python -m benchmarks.layers [crossover] [scaling] [workspace]
"""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np

import opkiln
from opkiln import ops, timing
from opkiln.calling import ReadyCall
from opkiln_ops import _planning as planning

Arrays = Mapping[str, Any]

_RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return _RANDOM.standard_normal(shape, np.float32)


def ready(device: opkiln.Device, op: opkiln.Op, arrays: Arrays, **options: Any) -> ReadyCall:
    call = ReadyCall(op, device, {name: device.tensor(array) for name, array in arrays.items()}, options)
    call.run()
    return call


def seconds(device: opkiln.Device, calls: list[ReadyCall], rounds: int) -> list[float]:
    stopwatches = {number: timing.device_stopwatch(device, call.run) for number, call in enumerate(calls)}
    return [each.median for each in timing.interleave(stopwatches, rounds).values()]


def crossover(device: opkiln.Device, rounds: int) -> Iterator[str]:
    shape = (4, 32, 64, 64) if device.kind == "gpu" else (4, 16, 48, 48)
    yield f"x is f32{list(shape)}, with as many filters as channels, and padding that keeps its size.\n"
    yield "| kernel | conv2d ms | fft_conv2d ms | conv2d / fft_conv2d |\n|---|---|---|---|"
    first = None
    for side in (3, 5, 7, 11, 15, 21, 31):
        arrays = {"x": normal(*shape), "w": normal(shape[1], shape[1], side, side) / side}
        calls = [ready(device, op, arrays, pad=(side // 2,) * 4) for op in (ops.conv2d, ops.fft_conv2d)]
        np.testing.assert_allclose(*(call.outputs[0].numpy() for call in calls), atol=1e-3)
        direct, spectral = seconds(device, calls, rounds)
        first = (first or side) if spectral < direct else None
        yield f"| {side} x {side} | {direct * 1e3:.2f} | {spectral * 1e3:.2f} | {direct / spectral:.2f} |"
    yield f"\nfft_conv2d is faster from {first} x {first} on." if first else "\nMISSED: fft_conv2d does not overtake."


def scored_boxes(count: int) -> Arrays:
    corners = _RANDOM.uniform(0, 1000, (count, 2))
    boxes = np.hstack([corners, corners + _RANDOM.uniform(16, 200, (count, 2))])
    return {"boxes": boxes.astype(np.float32), "scores": normal(count)}


def scaling(device: opkiln.Device, rounds: int) -> Iterator[str]:
    rows: dict[str, Callable[[int], ReadyCall]] = {
        "fft": lambda n: ready(device, ops.fft, {"re": normal(n), "im": normal(n)}),
        "top_k, k = 6000": lambda n: ready(device, ops.top_k, {"x": normal(n)}, k=6000),
        "nms, 6000 candidates, limit 1000": lambda n: ready(
            device, ops.nms, scored_boxes(n), threshold=0.7, limit=1000, candidates=6000
        ),
        "nms, all candidates, limit 1000": lambda n: ready(device, ops.nms, scored_boxes(n), threshold=0.7, limit=1000),
    }
    yield "Time grows as the length to the power shown: 1 is linear, and 2 quadratic.\n"
    yield "| | 20,000: ms | 200,000: ms | power | launches |\n|---|---|---|---|---|"
    for label, make in rows.items():
        calls = [make(20_000), make(200_000)]
        short, long = seconds(device, calls, rounds)
        growth = f"{math.log10(long / short):.2f}"
        yield f"| {label} | {short * 1e3:.2f} | {long * 1e3:.2f} | {growth} | {len(calls[1].plan.kernels)} |"


def workspace(device: opkiln.Device, rounds: int) -> Iterator[str]:
    def like(*shape: int) -> Any:
        return np.broadcast_to(np.float32(0), shape)

    rows: dict[str, Callable[[], opkiln.Plan]] = {
        "lstm: 100 steps, batch 32, 512 cells": lambda: ops.lstm.plan(
            like(100, 32, 512), like(2048, 512), like(2048, 512), device=device
        ),
        "fft_conv2d: [4, 16, 48, 48], 15 x 15": lambda: ops.fft_conv2d.plan(
            like(4, 16, 48, 48), like(16, 16, 15, 15), pad=(7,) * 4, device=device
        ),
        "generate_proposals: 15 anchors at 100 x 134": lambda: ops.generate_proposals.plan(
            like(1, 15, 100, 134), like(1, 60, 100, 134), like(15, 4), (1600, 2144), device=device
        ),
    }
    yield "| | workspace_bytes | plain sum | share |\n|---|---|---|---|"
    for label, plan in rows.items():
        # Only the planner knows each intermediate's size, and it tells them to the function that packs them.
        with mock.patch.object(planning, "pack_temps", wraps=planning.pack_temps) as packing:
            packed = plan().workspace_bytes
        plain = sum(packing.call_args.args[0])
        yield f"| {label} | {packed:,} | {plain:,} | {packed / plain:.0%} |"


PARTS = {part.__name__: part for part in (crossover, scaling, workspace)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="turns for each contender")
    parser.add_argument("--device", help="as opkiln.device takes it")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}")
    device = timing.open_device(arguments.device)
    print(device.name)
    for name in arguments.parts or PARTS:
        print(f"\n## {name}\n")
        for line in PARTS[name](device, arguments.rounds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
