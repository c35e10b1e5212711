"""Rotary embedding in several spellings, and other interleaved stores, beside a copy."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.workloads.workload import Job, Workload, normal, specs

_HEADS, _SIZE = 32, 128


def _turned(x: Any, angle: Any, in_pairs: bool) -> Any:
    first, second = (x[..., ::2], x[..., 1::2]) if in_pairs else np.split(x, 2, -1)
    cos, sin = np.cos(angle[:, None]), np.sin(angle[:, None])
    both = first * cos - second * sin, second * cos + first * sin
    return np.stack(both, -1 if in_pairs else -2).reshape(x.shape)


def _rotary(name: str, length: int) -> Job:
    x = normal(length, _HEADS, _SIZE)
    angle = np.arange(length)[:, None] * 1e5 ** (-np.arange(0, _SIZE, 2) / _SIZE)
    peers = {"NumPy": partial(_turned, x, angle, name in ("pairs", "partners"))}
    if name == "rope":
        # An f32 angle of some thousands is off by 1e-4 or so.
        return Job(specs("language_model").rope, {"x": x, "pos": 0}, peers, 1e-3)
    file, columns = ("language_model", np.tile(angle, 2)) if name == "rope_table" else ("rotary", angle)
    tables = {"c": np.cos(columns).astype(np.float32), "s": np.sin(columns).astype(np.float32)}
    return Job(getattr(specs(file), name), {"x": x, **tables}, peers, 1e-6)


def _swap_channels(height: int, width: int) -> Job:
    x = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return Job(specs("rotary").swap_channels, {"x": x}, {"NumPy": lambda: x[..., ::-1]})


def workloads(gpu: bool) -> list[Workload]:
    goal = 0.9 if gpu else 0.7
    rows = [
        Workload(f"`{name}`, {length:,} x {_HEADS} x {_SIZE}", partial(_rotary, name, length), goal, against_copy=True)
        for length in ((8000,) if gpu else (400, 4000))
        for name in ("rope", "rope_table", "halves", "pairs", "partners")
    ]
    height, width = (4320, 7680) if gpu else (2160, 3840)
    return [
        *rows,
        Workload(f"`swap_channels`, {height:,} x {width:,}", partial(_swap_channels, height, width), 0.7, True),
    ]
