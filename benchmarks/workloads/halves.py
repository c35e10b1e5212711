"""Products, convolutions and attention in 16 and 8 bits, beside torch on an NVIDIA GPU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads.workload import FLOATS, Job, Workload, as_tensor, normal, specs
from opkiln import ops


@dataclass(frozen=True)
class Setting:
    type: str
    # Tests do not compile the peers, and divide long sizes by `shrink`.
    compile: Callable[[Any], Any] = torch.compile
    shrink: int = 1

    def data(self, *shapes: tuple[int, ...]) -> tuple[list[Any], list[torch.Tensor]]:
        """The same values as arrays and as tensors."""
        short = [[size // self.shrink if size > 128 else size for size in shape] for shape in shapes]
        arrays = [normal(*shape, seed=seed).astype(FLOATS[self.type][0]) for seed, shape in enumerate(short)]
        return arrays, list(map(as_tensor, arrays))

    def job(self, op: Any, arguments: dict[str, Any], name: str, peer: Callable[[], Any]) -> Job:
        return Job(op, arguments, {name: peer}, FLOATS[self.type][1])


def _matmul(setting: Setting, rows: int, depth: int, columns: int) -> Job:
    (a, b), tensors = setting.data((rows, depth), (depth, columns))
    return setting.job(ops.matmul, {"a": a, "b": b}, "torch", partial(torch.matmul, *tensors))


def _dense(setting: Setting, rows: int, outputs: int, inputs: int) -> Job:
    (x, w), tensors = setting.data((rows, inputs), (outputs, inputs))
    return setting.job(ops.dense, {"x": x, "w": w}, "torch", partial(functional.linear, *tensors))


def _gated(setting: Setting) -> Job:
    (x, w), tensors = setting.data((2048, 4096), (2, 8192, 4096))
    # Otherwise the product of the two sums overflows an f16.
    x, tensors[0] = (x / 64).astype(x.dtype), tensors[0] / 64
    gated = setting.compile(lambda x, w: functional.gelu(functional.linear(x, w[0])) * functional.linear(x, w[1]))
    return setting.job(specs("language_model").geglu, {"x": x, "w": w}, "torch.compile", partial(gated, *tensors))


def _bytes(setting: Setting) -> Job:
    a, b = np.random.default_rng(0).integers(-128, 128, (2, *[4096 // setting.shrink] * 2), np.int8)
    peer = partial(torch._int_mm, as_tensor(a), as_tensor(b).T)
    return Job(specs("contractions").byte_product, {"a": a, "b": b}, {"torch": peer})


def _convolution(
    setting: Setting, name: str, layout: str, image: tuple[int, ...], filters: tuple[int, ...], options: dict[str, int]
) -> Job:
    (x, w), tensors = setting.data((max(image[0] // setting.shrink, 1), *image[1:]), filters)
    if layout == "NHWC":
        x, tensors = np.moveaxis(x, 1, -1).copy(), [each.movedim(1, -1).contiguous().movedim(-1, 1) for each in tensors]

    def peer() -> torch.Tensor:
        y: torch.Tensor = getattr(functional, name)(*tensors, padding=1, **options)
        return y.movedim(1, -1) if layout == "NHWC" else y

    arguments = {"x": x, "w": w, "pad": (1,) * 2 * (len(image) - 2), "layout": layout, **options}
    return setting.job(getattr(ops, name), arguments, "torch", peer)


def _attention(setting: Setting, name: str, queries: int, keys: int, size: int, causal: bool) -> Job:
    batch, heads = max(16384 // keys // setting.shrink, 1), max(16 // setting.shrink, 1)
    (q, k, v), tensors = setting.data(*((batch, heads, length, size) for length in (queries, keys, keys)))

    def by_default() -> torch.Tensor:
        return functional.scaled_dot_product_attention(tensors[0], tensors[1], tensors[2], is_causal=causal)

    def by_flash() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return by_default()

    op = ops.attention if name == "attention" else getattr(specs("attention"), name)
    job = setting.job(op, {"q": q, "k": k, "v": v, "causal": causal}, "torch", by_default)
    return replace(job, peers={**job.peers, "FlashAttention-2": by_flash})


def _flexible(setting: Setting, cap: float, window: int) -> Job:
    (q, k, v), tensors = setting.data(*[(1, max(16 // setting.shrink, 1), 4096, 64)] * 3)
    window //= setting.shrink
    mask = create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j <= window), None, None, *[q.shape[2]] * 2, tensors[0].device
    )
    score = (lambda score, b, h, i, j: cap * torch.tanh(score / cap)) if cap else None
    peer = partial(setting.compile(flex_attention), *tensors, score_mod=score, block_mask=mask)
    arguments = {"q": q, "k": k, "v": v, "causal": True, "span": (window, -1), "cap": cap}
    return setting.job(ops.attention, arguments, "FlexAttention", peer)


def _as_written(setting: Setting, name: str, queries: int, keys: int, groups: int, size: int) -> Job:
    (q, k, v), tensors = setting.data((queries, 32, size), *[(keys, groups, size)] * 2)
    heads = [each.transpose(0, 1)[None] for each in tensors]

    def peer() -> torch.Tensor:
        return functional.scaled_dot_product_attention(*heads, is_causal=queries > 1, enable_gqa=True)[0].transpose(
            0, 1
        )

    return setting.job(getattr(specs("language_model"), name), {"q": q, "k": k, "v": v}, "torch", peer)


def _capped(setting: Setting) -> Job:
    (q, k, v), tensors = setting.data(*[(max(16 // setting.shrink, 1), 4096, 64)] * 3)
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, *[q.shape[1]] * 2, tensors[0].device)
    flexible = partial(setting.compile(flex_attention), *(each[None] for each in tensors), block_mask=mask)

    def peer() -> Any:
        return flexible(score_mod=_cap_at_30)[0]

    return setting.job(specs("language_model").capped, {"q": q, "k": k, "v": v}, "FlexAttention", peer)


def _cap_at_30(score: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return 30 * torch.tanh(score / 30)


_CONVOLUTIONS: list[tuple[Any, ...]] = [
    *(
        (f"3x3, {channels} channels", "conv2d", 0.7, (32, channels, side, side), (channels, channels, 3, 3), {})
        for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7))
    ),
    ("depthwise, 128 channels", "conv2d", 0.8, (64, 128, 56, 56), (128, 1, 3, 3), {"groups": 128}),
    ("4x4, stride 2", "conv_transpose2d", 0.8, (32, 128, 32, 32), (128, 64, 4, 4), {"stride": 2}),
    ("3x3x3", "conv3d", 0.8, (8, 32, 16, 32, 32), (32, 32, 3, 3, 3), {}),
]


def rows(setting: Setting) -> Iterator[Workload]:
    def row(label: str, goal: float, job: Callable[..., Job], *sizes: Any) -> Workload:
        return Workload(f"{label}, `{setting.type}`", partial(job, setting, *sizes), goal)

    yield row("`matmul`, 4,096 cubed", 0.9, _matmul, 4096, 4096, 4096)
    yield row("`matmul`, 4,001 x 4,003 x 3,997", 0.6, _matmul, 4001, 4003, 3997)
    for sizes in ((64, 1 << 20, 64), (768, 16384, 768)):
        yield row(f"`matmul`, a long sum, {' x '.join(f'{each:,}' for each in sizes)}", 0.9, _matmul, *sizes)
    for count in (1, 16, 64, 2048):
        yield row(f"`dense`, {count:,} against 14,336 x 4,096", 0.9, _dense, count, 14336, 4096)
    yield row("`geglu`, 2,048 rows against 2 x 8,192 x 4,096", 1.0, _gated)
    for layout in ("NCHW", "NHWC"):
        for label, name, goal, *shapes in _CONVOLUTIONS:
            yield row(f"`{name}`, {label}, {layout}", goal, _convolution, name, layout, *shapes)
    for name, length, size, causal in product(("attention", "rounded"), (1024, 4096, 16384), (64, 128), (False, True)):
        label = f"`{name}`, {length:,} x {size}{', causal' * causal}"
        yield row(label, 0.8, _attention, name, length, length, size, causal)
    yield row("`attention`, one token, 16,384 x 128", 1.0, _attention, "attention", 1, 16384, 128, False)
    yield row("`attention` with a cap, 4,096 x 64", 1.0, _flexible, 30.0, 4096)
    yield row("`attention` with a window, 4,096 x 64", 1.0, _flexible, 0.0, 1024)
    yield row("`capped`, 4,096 x 64", 1.0, _capped)
    for name in ("attend", "attend2"):
        yield row(f"`{name}`, 4,096 x 128", 0.8, _as_written, name, 4096, 4096, 8, 128)
        yield row(f"`{name}`, one token, 32,768 x 128", 1.0, _as_written, name, 1, 32768, 8, 128)
    if setting.type == "f16":
        yield Workload("`i8` product, 4,096 cubed", partial(_bytes, setting), 0.8)


def workloads(gpu: bool) -> list[Workload]:
    return [each for name in ("f16", "bf16") for each in rows(Setting(name))] if gpu else []
