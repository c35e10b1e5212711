"""Attention, in several spellings, beside torch's fused one."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.workloads.workload import Job, Workload, normal, specs


def _grouped(name: str, queries: int, keys: int, heads: int, groups: int, size: int) -> Job:
    q, k, v = normal(queries, heads, size), normal(keys, groups, size, seed=1), normal(keys, groups, size, seed=2)
    tensors = [torch.from_numpy(each).transpose(0, 1)[None] for each in (q, k, v)]

    def peer() -> torch.Tensor:
        return scaled_dot_product_attention(*tensors, is_causal=queries > 1, enable_gqa=True)[0].transpose(0, 1)

    return Job(getattr(specs("language_model"), name), {"q": q, "k": k, "v": v}, {"torch": peer}, 1e-4)


def workloads() -> list[Workload]:
    rows = []
    for name in ("attend", "attend2"):
        rows.append(Workload(f"`{name}`, 1,024 x 8 x 64", partial(_grouped, name, 1024, 1024, 8, 8, 64), 1.0))
        rows.append(
            Workload(f"`{name}`, one token, 8,192 x 32 x 128", partial(_grouped, name, 1, 8192, 32, 8, 128), 1.2)
        )
    return rows
