"""Scatters, scans and sorts, in several spellings, beside torch. Each kind is also there at ten times the size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.workloads.workload import Job, Workload, as_tensor, normal, specs
from opkiln import ops


def _integers(high: int, *shape: int, dtype: str = "i8") -> Any:
    return np.random.default_rng([high, *shape]).integers(0, high, shape).astype(dtype)


def _deterministic(peer: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            return peer()
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def _embed_back(op: Callable[[], Any], tokens: int, words: int, width: int) -> Job:
    g, ids = normal(tokens, width), np.random.default_rng(0).zipf(1.2, tokens) % words
    gradient, indices = as_tensor(g), as_tensor(ids)
    peers = {"torch": _deterministic(lambda: gradient.new_zeros(words, width).index_add_(0, indices, gradient))}
    return Job(op(), {"g": g, "ids": ids, "V": words}, peers, 1e-4)


def _scatter_add(count: int, bins: int) -> Job:
    x, indices, updates = normal(bins), _integers(bins, count), normal(count)
    tensors = list(map(as_tensor, (x, indices, updates)))
    peers = {"torch": _deterministic(lambda: tensors[0].index_add(0, tensors[1], tensors[2]))}
    return Job(ops.scatter_add, {"x": x, "indices": indices, "updates": updates}, peers, 1e-4)


def _weighted(count: int, bins: int) -> Job:
    keys, weights = _integers(bins, count), normal(count)
    tensors = list(map(as_tensor, (keys, weights)))
    peers = {"torch": lambda: torch.bincount(*tensors, minlength=bins)}
    if tensors[0].is_cuda:
        # There `bincount` has no deterministic form for weights.
        peers = {"torch": _deterministic(lambda: tensors[1].new_zeros(bins).index_add_(0, *tensors))}
    return Job(specs("scans").weighted_histogram, {"keys": keys, "weights": weights, "bins": bins}, peers, 1e-4)


def _bincount(count: int, bins: int, dtype: str) -> Job:
    x = _integers(bins, count, dtype=dtype)
    return Job(ops.bincount, {"x": x, "bins": bins}, {"torch": partial(torch.bincount, as_tensor(x), None, bins)})


def _equalize(height: int, width: int) -> Job:
    x = np.clip(normal(height, width) * 30 + 120, 0, 255).astype(np.uint8)
    image = as_tensor(x)

    def peer() -> torch.Tensor:
        cdf = torch.bincount(image.view(-1), minlength=256).cumsum(0)
        low = cdf[cdf > 0].min()
        table = ((cdf - low) * 255.0 / max(x.size - int(low), 1)).round().clamp(0, 255).to(torch.uint8)
        return table[image.int()]

    # A quotient may round to either side of a half.
    return Job(specs("vision").equalize, {"x": x}, {"torch": peer}, 1 / 255)


def _cumsum(axis: int, *shape: int) -> Job:
    x = normal(*shape)
    return Job(ops.cumsum, {"x": x, "axis": axis}, {"torch": partial(torch.cumsum, as_tensor(x), axis)}, 1e-4)


def _spelled(name: str, peer: Callable[[torch.Tensor], Any], *shape: int) -> Job:
    x = normal(*shape)
    return Job(getattr(specs("scans"), name), {"x": x}, {"torch": partial(peer, as_tensor(x))}, 1e-4)


def _scan_fold(*shape: int) -> Job:
    a, b = np.random.default_rng(0).random(shape, np.float32), normal(*shape)

    def expected() -> Any:
        h = b.astype(np.float64)
        for t in range(1, shape[1]):
            h[:, t] += a[:, t] * h[:, t - 1]
        return h

    return Job(specs("training").scan_fold, {"a": a, "b": b}, {}, 1e-5, expected)


def _sort(*shape: int) -> Job:
    x = normal(*shape)
    values = as_tensor(x)
    return Job(ops.sort, {"x": x}, {"torch": lambda: torch.sort(values, stable=True).values})


def _argsort(*shape: int) -> Job:
    x = normal(*shape)
    return Job(ops.argsort, {"x": x}, {"torch": partial(torch.argsort, as_tensor(x), stable=True)})


def _top_k(k: int, *shape: int) -> Job:
    x = normal(*shape)
    order = np.argsort(-x, kind="stable")[..., :k]
    peers = {"torch": partial(torch.topk, as_tensor(x), k)}
    return Job(ops.top_k, {"x": x, "k": k}, peers, expected=lambda: (np.take_along_axis(x, order, -1), order))


def _ranks(x: torch.Tensor) -> torch.Tensor:
    order = torch.argsort(x, stable=True)
    return torch.empty_like(order).scatter_(1, order, torch.arange(x.shape[1], device=x.device).expand_as(order))


def workloads(gpu: bool) -> list[Workload]:
    rows: list[Workload] = []

    def add(name: str, goal: float, job: Callable[..., Job], *sizes: tuple[int, ...], of_copy: bool = False) -> None:
        for size in sizes:
            rows.append(Workload(f"{name}, {' x '.join(f'{n:,}' for n in size)}", partial(job, *size), goal, of_copy))

    embed_back = partial(_embed_back, lambda: specs("training").embed_back)
    add("`embed_back`", 0.8, embed_back, (2048, 5000, 768), (20480, 50257, 768))
    add("conditional terms", 0.8, partial(_embed_back, lambda: specs("scans").embed_back), (2048, 5000, 768))
    add("`scatter_add`", 0.8, _scatter_add, (400_000, 1000), (4_000_000, 1000), (1_000_000, 1_000_000))
    add("weighted histogram", 0.8, _weighted, (4_000_000, 256))
    add("`bincount`, u8", 0.8, partial(_bincount, dtype="u1"), (2_000_000, 256), (20_000_000, 256))
    add("`bincount`, i64", 0.8, partial(_bincount, dtype="i8"), (2_000_000, 50257), (2_000_000, 1_000_000))
    add("`equalize`", 0.8, _equalize, (1080, 1920), (3416, 6072))
    add("`cumsum` of rows", 1.0, partial(_cumsum, -1), (256, 4096), (2560, 4096), (100_000, 10))
    add("`cumsum` of columns", 1.0, partial(_cumsum, 0), (1024, 1024), (10240, 1024))
    add("`cumsum`", 1.0, partial(_cumsum, 0), (1_000_000,), (10_000_000,))
    add("suffix sums", 1.0, partial(_spelled, "suffix_sums", lambda x: x.flip(1).cumsum(1).flip(1)), (256, 4096))
    add("running `argmax`", 1.0, partial(_spelled, "leaders", lambda x: x.cummax(1).indices), (256, 4096))
    add("`scan_fold`", 0.7, _scan_fold, (8, 200, 1024), (8, 2000, 1024), of_copy=True)
    add("`top_k` of 50", 1.0, partial(_top_k, 50), (1, 50257), (32, 50257), (32, 502570))
    add("`sort`", 0.7, _sort, (64, 4096), (640, 4096), (20_000, 16), (4000, 64))
    add("`argsort`", 0.7, _argsort, (200_000,), (2_000_000,))
    add("ranks", 0.7, partial(_spelled, "ranks", _ranks), (64, 4096))
    if gpu:
        # These are larger than its cache.
        add("`cumsum` of rows", 1.0, partial(_cumsum, -1), (8192, 4096))
        add("`cumsum`", 1.0, partial(_cumsum, 0), (50_000_000,))
        add("`scan_fold`", 0.7, _scan_fold, (16, 1024, 2048), of_copy=True)
    return rows
