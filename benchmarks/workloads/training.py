"""A forward pass and its derived backward pass together, beside torch's autograd."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import opkiln
from benchmarks.workloads.workload import Job, Workload, normal, specs
from opkiln import ops

ROWS, WIDTH = 2048, 2048


def _both(op: opkiln.Op, arguments: Mapping[str, Any], wrt: tuple[str, ...], peer: Callable[..., Any]) -> Job:
    """`peer` takes the op's tensors, and gives its outputs."""
    tensors = {name: torch.from_numpy(each) for name, each in arguments.items() if isinstance(each, np.ndarray)}
    leaves = [tensors[name].requires_grad_() for name in wrt]
    names = op.definition.outputs
    seeds = [normal(*output.shape, seed=7 + n) for n, output in enumerate(op.plan(**arguments).outputs)]
    given = list(map(torch.from_numpy, seeds))

    def autograd() -> list[torch.Tensor]:
        outputs = peer(**tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, leaves, given)]

    backward = {**arguments, **{f"grad_{name}": seed for name, seed in zip(names, seeds, strict=True)}}
    return Job(op, arguments, {"torch": autograd}, 1e-4, then=[(opkiln.grad(op, wrt), backward)])


def _rms_norm() -> Job:
    arguments = {"x": normal(ROWS, WIDTH), "weight": normal(WIDTH)}
    return _both(
        ops.rms_norm, arguments, tuple(arguments), lambda x, weight: functional.rms_norm(x, (WIDTH,), weight, 1e-5)
    )


def _layer_norm() -> Job:
    arguments = {"x": normal(ROWS, WIDTH), "weight": normal(WIDTH), "bias": normal(WIDTH, seed=1)}
    return _both(
        ops.layer_norm, arguments, tuple(arguments), lambda x, **affine: functional.layer_norm(x, (WIDTH,), **affine)
    )


def _softmax() -> Job:
    return _both(ops.softmax, {"x": normal(ROWS, WIDTH)}, ("x",), lambda x: x.softmax(-1))


def _swiglu() -> Job:
    def peer(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.unbind(1)
        return functional.silu(gate) * up

    return _both(specs("language_model").swiglu, {"x": normal(ROWS, 2, WIDTH)}, ("x",), peer)


def _rotary() -> Job:
    def peer(x: torch.Tensor, c: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * c[:, None] + torch.cat((-high, low), -1) * s[:, None]

    arguments = {"x": normal(ROWS, 16, 128), "c": normal(ROWS, 128), "s": normal(ROWS, 128, seed=1)}
    return _both(specs("language_model").rope_table, arguments, ("x",), peer)


def _cross_entropy() -> Job:
    def peer(logits: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = functional.cross_entropy(logits, target, reduction="none")
        return loss, loss + logits.gather(1, target[:, None])[:, 0]

    arguments = {"logits": normal(128, 32000), "target": np.random.default_rng(0).integers(0, 32000, 128)}
    return _both(specs("training").xent, arguments, ("logits",), peer)


def _dense() -> Job:
    arguments = {"x": normal(512, 512), "w": normal(512, 512, seed=1), "bias": normal(512)}
    return _both(ops.dense, arguments, tuple(arguments), lambda x, w, bias: functional.linear(x, w, bias))


def _convolution() -> Job:
    arguments = {"x": normal(4, 64, 28, 28), "w": normal(64, 64, 3, 3), "pad": (1, 1, 1, 1)}
    return _both(ops.conv2d, arguments, ("x", "w"), lambda x, w: functional.conv2d(x, w, padding=1))


def _embedding() -> Job:
    arguments = {"x": normal(8192, 512), "indices": np.random.default_rng(0).integers(0, 8192, 4096)}
    return _both(ops.gather, arguments, ("x",), lambda x, indices: functional.embedding(indices, x))


def _attention(name: str) -> Job:
    def peer(**tensors: torch.Tensor) -> torch.Tensor:
        heads = (each.transpose(0, 1)[None] for each in tensors.values())
        return functional.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)

    arguments = {name: normal(512, 8, 64, seed=seed) for seed, name in enumerate("qkv")}
    return _both(getattr(specs("language_model"), name), arguments, tuple(arguments), peer)


def workloads() -> list[Workload]:
    rows = {
        "`rms_norm`, 2,048 x 2,048": (_rms_norm, 1.5),
        "`layer_norm`, 2,048 x 2,048": (_layer_norm, 1.0),
        "`softmax`, 2,048 x 2,048": (_softmax, 1.0),
        "`swiglu`, 2,048 x 2 x 2,048": (_swiglu, 1.5),
        "`rope_table`, 2,048 x 16 x 128": (_rotary, 1.5),
        "`xent`, 128 x 32,000": (_cross_entropy, 1.5),
        "`dense`, 512 x 512 x 512": (_dense, 0.8),
        "`conv2d`, 4 x 64 x 28 x 28, 3 x 3": (_convolution, 0.8),
        "`gather`, 4,096 of 8,192 x 512": (_embedding, 1.0),
        "`attend`, 512 x 8 x 64": (partial(_attention, "attend"), 0.8),
        "`attend2`, 512 x 8 x 64": (partial(_attention, "attend2"), 0.8),
    }
    return [Workload(f"{label}, with its gradient", job, goal) for label, (job, goal) in rows.items()]
