"""Recurrences beside a copy or a torch loop, and Fourier transforms beside torch's."""

from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.workloads.workload import Job, Workload, as_tensor, normal, specs
from opkiln import ops


def _fraction(*shape: int) -> Any:
    return np.random.default_rng(shape).random(shape, np.float32)


def _scanned(a: Any, b: Any) -> Any:
    h = b.copy()
    for t in range(1, a.shape[1]):
        h[:, t] += a[:, t] * h[:, t - 1]
    return h


def _scan(*shape: int) -> Job:
    a, b = _fraction(*shape), normal(*shape)
    return Job(specs("training").scan, {"a": a, "b": b}, {"NumPy": partial(_scanned, a, b)}, 1e-5)


def _scan_back(*shape: int) -> Job:
    a, h, g = _fraction(*shape), normal(*shape), normal(*shape, seed=1)

    def peer() -> tuple[Any, Any]:
        db = _scanned(np.roll(a, -1, 1)[:, ::-1], g[:, ::-1])[:, ::-1]
        return db * np.concatenate([np.zeros_like(h[:, :1]), h[:, :-1]], 1), db

    return Job(specs("training").scan_back, {"a": a, "h": h, "g": g}, {"NumPy": peer}, 1e-5)


def _selective_scan(batch: int, length: int, width: int, states: int) -> Job:
    arguments = {
        "u": normal(batch, length, width),
        "dt": _fraction(batch, length, width),
        "A": -4 * _fraction(width, states),
        "Bm": normal(batch, length, states),
        "C": normal(batch, length, states, seed=1),
    }
    u, dt, a, b, c = map(as_tensor, arguments.values())

    def peer() -> torch.Tensor:
        h, rows = u.new_zeros(batch, width, states), []
        for t in range(length):
            h = torch.exp(dt[:, t, :, None] * a) * h + (dt[:, t] * u[:, t])[:, :, None] * b[:, t, None]
            rows.append((h * c[:, t, None]).sum(-1))
        return torch.stack(rows, 1)

    return Job(specs("training").selective_scan, arguments, {"torch loop": peer}, 1e-5)


def _fft(rows: int, length: int) -> Job:
    re, im = normal(rows, length), normal(rows, length, seed=1)
    signal = as_tensor(re + 1j * im)

    def expected() -> tuple[Any, Any]:
        spectrum = np.fft.fft((re + 1j * im).astype(np.complex128))
        return spectrum.real, spectrum.imag

    return Job(ops.fft, {"re": re, "im": im}, {"torch": partial(torch.fft.fft, signal)}, 1e-5, expected)


def workloads(gpu: bool) -> list[Workload]:
    rows = []
    for shape in ((4, 2048, 768), (1, 20_000, 256), (8, 1000, 1000), *[(16, 1024, 2048)] * gpu):
        sizes = " x ".join(f"{size:,}" for size in shape)
        rows.append(Workload(f"`scan`, {sizes}", partial(_scan, *shape), 0.7, against_copy=True))
        rows.append(Workload(f"`scan_back`, {sizes}", partial(_scan_back, *shape), 0.7, against_copy=True))
    for length in (512,) if gpu else (512, 5120):
        label = f"`selective_scan`, 2 x {length:,} x 768 x 16"
        rows.append(Workload(label, partial(_selective_scan, 2, length, 768, 16), 10.0))
    for length in (256, 512, 1000, 1024, 2048, 4096):
        count = (1 << (24 if gpu else 21)) // length
        rows.append(Workload(f"`fft`, {count:,} rows of {length:,}", partial(_fft, count, length), 0.7))
    return rows
