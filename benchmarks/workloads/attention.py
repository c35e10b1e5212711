"""Attention, in several spellings, beside torch's fused one."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.workloads.workload import Job, Workload, normal, specs
from opkiln import ops


def _grouped(name: str, queries: int, keys: int, heads: int, groups: int, size: int) -> Job:
    q, k, v = normal(queries, heads, size), normal(keys, groups, size, seed=1), normal(keys, groups, size, seed=2)
    tensors = [torch.from_numpy(each).transpose(0, 1)[None] for each in (q, k, v)]

    def peer() -> torch.Tensor:
        return scaled_dot_product_attention(*tensors, is_causal=queries > 1, enable_gqa=True)[0].transpose(0, 1)

    return Job(getattr(specs("language_model"), name), {"q": q, "k": k, "v": v}, {"torch": peer}, 1e-4)


def _library(length: int, size: int, causal: bool) -> Job:
    heads = max(16384 // length // 2, 1)
    arrays = {name: normal(1, heads, length, size, seed=n) for n, name in enumerate("qkv")}
    peer = partial(scaled_dot_product_attention, *map(torch.from_numpy, arrays.values()), is_causal=causal)
    return Job(ops.attention, arrays | {"causal": causal}, {"torch": peer}, 1e-4)


def _capped(length: int) -> Job:
    arrays = {name: normal(8, length, 64, seed=n) for n, name in enumerate("qkv")}
    q, k, v = map(torch.from_numpy, arrays.values())
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)

    def peer() -> torch.Tensor:
        return (30 * torch.tanh(q @ k.mT / (30 * 8))).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return Job(specs("language_model").capped, arrays, {"torch": peer}, 1e-4)


def workloads(gpu: bool) -> list[Workload]:
    if gpu:
        return []  # They are in `halves`.
    rows = [
        Workload(f"`attention`, {length:,} x {size}{', causal' * causal}", partial(_library, length, size, causal), 1.0)
        for length in (1024, 4096, 16384)
        for size in (64, 128)
        for causal in (False, True)
    ]
    for name in ("attend", "attend2"):
        rows.append(Workload(f"`{name}`, 1,024 x 64", partial(_grouped, name, 1024, 1024, 8, 8, 64), 1.0))
        rows.append(Workload(f"`{name}`, one token, 8,192 x 128", partial(_grouped, name, 1, 8192, 32, 8, 128), 1.2))
    return [*rows, Workload("`capped`, 1,024 x 64", partial(_capped, 1024), 1.0)]
