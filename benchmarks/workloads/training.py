"""A forward pass and its derived backward pass together, beside torch's autograd."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkiln
from benchmarks.workloads.workload import FLOATS, Job, Workload, as_tensor, normal, specs
from opkiln import ops

WIDTH = 2048


@dataclass(frozen=True)
class Setting:
    type: str
    rows: int
    compiles: bool

    def normal(self, *shape: int, seed: int = 0) -> Any:
        return normal(*shape, seed=seed).astype(FLOATS[self.type][0], copy=False)

    def both(self, op: opkiln.Op, arguments: Mapping[str, Any], wrt: tuple[str, ...], peer: Callable[..., Any]) -> Job:
        """`peer` takes the op's tensors, and gives its outputs."""
        tensors = {name: as_tensor(each) for name, each in arguments.items() if isinstance(each, np.ndarray)}
        leaves = [tensors[name].requires_grad_() for name in wrt]
        outputs = op.plan(**arguments).outputs
        seeds = [normal(*each.shape, seed=7 + n).astype(each.dtype) for n, each in enumerate(outputs)]
        given = list(map(as_tensor, seeds))

        def autograd(forward: Callable[..., Any]) -> list[torch.Tensor]:
            outputs = forward(**tensors)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, leaves, given)]

        peers = {"torch": partial(autograd, peer)}
        if self.compiles:
            peers["torch.compile"] = partial(autograd, torch.compile(peer, dynamic=False))
        backward = {
            **arguments,
            **{f"grad_{name}": seed for name, seed in zip(op.definition.outputs, seeds, strict=True)},
        }
        saving = opkiln.saving(op)
        return Job(saving, arguments, peers, FLOATS[self.type][1], then=[(opkiln.grad(saving, wrt), backward)])


def _rms_norm(setting: Setting) -> Job:
    def peer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, (WIDTH,), weight, 1e-5)

    arguments = {"x": setting.normal(setting.rows, WIDTH), "weight": setting.normal(WIDTH)}
    return setting.both(ops.rms_norm, arguments, tuple(arguments), peer)


def _layer_norm(setting: Setting) -> Job:
    def peer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, (WIDTH,), weight, bias)

    affine = {"weight": setting.normal(WIDTH), "bias": setting.normal(WIDTH, seed=1)}
    arguments = {"x": setting.normal(setting.rows, WIDTH), **affine}
    return setting.both(ops.layer_norm, arguments, tuple(arguments), peer)


def _softmax(setting: Setting) -> Job:
    return setting.both(ops.softmax, {"x": setting.normal(setting.rows, WIDTH)}, ("x",), lambda x: x.softmax(-1))


def _swiglu(setting: Setting) -> Job:
    def peer(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.unbind(1)
        return functional.silu(gate) * up

    return setting.both(specs("language_model").swiglu, {"x": setting.normal(setting.rows, 2, WIDTH)}, ("x",), peer)


def _rotary(setting: Setting) -> Job:
    def peer(x: torch.Tensor, c: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return (x * c[:, None] + torch.cat((-high, low), -1) * s[:, None]).to(x.dtype)

    tables = {"c": normal(setting.rows, 128), "s": normal(setting.rows, 128, seed=1)}
    arguments = {"x": setting.normal(setting.rows, 16, 128), **tables}
    return setting.both(specs("language_model").rope_table, arguments, ("x",), peer)


def _cross_entropy(setting: Setting) -> Job:
    def peer(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = functional.cross_entropy(logits.float(), target, reduction="none")
        return loss, loss + logits.gather(1, target[:, None])[:, 0]

    rows = setting.rows // 16
    arguments = {"logits": setting.normal(rows, 32000), "target": np.random.default_rng(0).integers(0, 32000, rows)}
    return setting.both(specs("training").xent, arguments, ("logits",), peer)


def _dense(setting: Setting) -> Job:
    arguments = {"x": normal(512, 512), "w": normal(512, 512, seed=1), "bias": normal(512)}
    return setting.both(ops.dense, arguments, tuple(arguments), lambda x, w, bias: functional.linear(x, w, bias))


def _convolution(setting: Setting) -> Job:
    arguments = {"x": normal(4, 64, 28, 28), "w": normal(64, 64, 3, 3), "pad": (1, 1, 1, 1)}
    return setting.both(ops.conv2d, arguments, ("x", "w"), lambda x, w: functional.conv2d(x, w, padding=1))


def _embedding(setting: Setting) -> Job:
    arguments = {"x": normal(8192, 512), "indices": np.random.default_rng(0).integers(0, 8192, 4096)}
    return setting.both(ops.gather, arguments, ("x",), lambda x, indices: functional.embedding(indices, x))


def _attention(name: str, setting: Setting) -> Job:
    def peer(**tensors: torch.Tensor) -> torch.Tensor:
        heads = (each.transpose(0, 1)[None] for each in tensors.values())
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return functional.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)

    arguments = {name: setting.normal(setting.rows // 4, 8, 64, seed=seed) for seed, name in enumerate("qkv")}
    return setting.both(getattr(specs("language_model"), name), arguments, tuple(arguments), peer)


def _rows(setting: Setting) -> list[Workload]:
    """The goals are a CPU's, beside eager torch. A GPU's is 0.8 of the faster of that and `torch.compile`."""
    count = setting.rows
    jobs = {
        f"`rms_norm`, {count:,} x 2,048": (_rms_norm, 1.5),
        f"`layer_norm`, {count:,} x 2,048": (_layer_norm, 1.0),
        f"`softmax`, {count:,} x 2,048": (_softmax, 1.0),
        f"`swiglu`, {count:,} x 2 x 2,048": (_swiglu, 1.5),
        f"`rope_table`, {count:,} x 16 x 128": (_rotary, 1.5),
        f"`xent`, {count // 16:,} x 32,000": (_cross_entropy, 1.5),
    }
    if not setting.compiles:
        jobs["`dense`, 512 x 512 x 512"] = _dense, 0.8
        jobs["`conv2d`, 4 x 64 x 28 x 28, 3 x 3"] = _convolution, 0.8
        jobs["`gather`, 4,096 of 8,192 x 512"] = _embedding, 1.0
    suffix = f", with its gradient{f', `{setting.type}`' * setting.compiles}"
    rows = [
        Workload(label + suffix, partial(job, setting), 0.8 if setting.compiles else goal)
        for label, (job, goal) in jobs.items()
    ]
    # On a GPU, FlashAttention-2 takes only 16 bits.
    for name in () if setting.compiles and setting.type == "f32" else ("attend", "attend2"):
        job = partial(_attention, name, replace(setting, compiles=False))
        rows.append(Workload(f"`{name}`, {count // 4:,} x 8 x 64{suffix}", job, 0.8))
    return rows


def workloads(gpu: bool) -> list[Workload]:
    settings = [Setting(name, 16384, True) for name in ("f32", "bf16")] if gpu else [Setting("f32", 2048, False)]
    return [each for setting in settings for each in _rows(setting)]
