"""Trains a small transformer on bytes of text. Its norm, rotary, attention, gate and loss are specs.

Needs the `torch` extra. The same model in plain torch is trained beside it from the same seed, eager and compiled.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import opkiln
from opkiln.torch import wrap

BYTES = 256
OURS, EAGER, COMPILED = "opkiln", "torch eager", "torch.compile"
# Rounding differs, and training feeds that back.
TOLERANCE = 1e-3


class Operators(NamedTuple):
    norm: Callable[..., Tensor]
    rotary: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    gate: Callable[..., Tensor]
    loss: Callable[..., Tensor]


def from_specs() -> Operators:
    specs = opkiln.load(Path(__file__).with_suffix(".op"))
    return Operators(*(wrap(getattr(specs, name)) for name in Operators._fields))


def in_torch() -> Operators:
    def rotary(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cosine + torch.cat([-high, low], -1) * sine

    return Operators(
        norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-5),
        rotary=rotary,
        attention=lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        gate=lambda a, b: functional.silu(a) * b,
        loss=lambda logits, target: functional.cross_entropy(logits, target, reduction="none"),
    )


@dataclass(frozen=True)
class Settings:
    steps: int = 50
    batch: int = 8
    length: int = 256
    layers: int = 4
    heads: int = 4
    head_size: int = 64


class Block(nn.Module):
    def __init__(self, operators: Operators, heads: int, width: int) -> None:
        super().__init__()
        self.operators, self.heads = operators, heads
        self.before_attention, self.before_gate = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.qkv, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
        norm, rotary, attention, gate, _ = self.operators
        q, k, v = self.qkv(norm(x, self.before_attention)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = attention(rotary(q, cosine, sine), rotary(k, cosine, sine), v)
        x = x + self.merge(seen.transpose(1, 2).flatten(2))
        return x + self.down(gate(*self.up(norm(x, self.before_gate)).chunk(2, -1)))


class Transformer(nn.Module):
    def __init__(self, operators: Operators, settings: Settings) -> None:
        super().__init__()
        size, width = settings.head_size, settings.heads * settings.head_size
        self.operators = operators
        self.embed = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(operators, settings.heads, width) for _ in range(settings.layers))
        self.before_head, self.head = nn.Parameter(torch.ones(width)), nn.Linear(width, BYTES, bias=False)
        angles = torch.outer(torch.arange(settings.length), 1e4 ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)
        self.cosine, self.sine = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of guessing each byte from those before it."""
        x = self.embed(text[:, :-1])
        for block in self.blocks:
            x = block(x, self.cosine, self.sine)
        logits = self.head(self.operators.norm(x, self.before_head))
        return self.operators.loss(logits.flatten(0, 1), text[:, 1:].flatten()).mean()


class Run(NamedTuple):
    losses: list[float]
    seconds_per_step: float
    # What autograd keeps for the backward pass, weights included.
    saved_bytes: int
    # Of the whole process, with its compilers; or on a GPU, of its tensors.
    peak_bytes: int


def train(kind: str, text: bytes, settings: Settings, device: str = "cpu") -> Run:
    operators = from_specs() if kind == OURS else in_torch()
    torch.manual_seed(0)
    model = Transformer(operators, settings).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    forward = torch.compile(model, fullgraph=True) if kind == COMPILED else model
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, settings.length + 1, 1)
    losses, times, saved = [], [], {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for starts in torch.randint(len(windows), (settings.steps, settings.batch)):
        batch, start = windows[starts].to(device, torch.long), time.perf_counter()
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = forward(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak
    return Run(losses, statistics.median(times), sum(saved.values()), peak)


def report(runs: Mapping[str, Run]) -> bool:
    """Prints the runs side by side, and says whether our loss follows eager torch's."""

    def row(label: str, cells: Sequence[str]) -> None:
        print(f"{label:22}{''.join(f'{cell:>15}' for cell in cells)}")

    row("", list(runs))
    steps = len(runs[OURS].losses)
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        row(f"loss at step {step + 1}", [f"{run.losses[step]:.5f}" for run in runs.values()])
    row("ms per step", [f"{run.seconds_per_step * 1e3:.1f}" for run in runs.values()])
    row("MB saved for backward", [f"{run.saved_bytes / 1e6:.1f}" for run in runs.values()])
    row("MB at the peak", [f"{run.peak_bytes / 1e6:.0f}" for run in runs.values()])
    difference = (torch.tensor(runs[OURS].losses) - torch.tensor(runs[EAGER].losses)).abs().max().item()
    print(f"the losses differ from eager torch's by at most {difference:.1e}, where {TOLERANCE:.0e} is allowed")
    return difference <= TOLERANCE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn from (default: Python's help topics)")
    for each in fields(Settings):
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=int, default=each.default)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which needs a C++ compiler")
    options = parser.parse_args(arguments)
    sizes = {each.name: getattr(options, each.name) for each in fields(Settings)}
    if min(sizes.values()) < 1 or options.head_size % 2:
        parser.error("each size must be at least 1, and the size of a head must be even")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
        if len(text) <= options.length:
            parser.error(f"the text has {len(text)} bytes, and must have more than {options.length}")
        # A process for each run, so that each has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            kinds = (OURS, EAGER) if options.no_compile else (OURS, EAGER, COMPILED)
            runs = {kind: pool.submit(train, kind, text, Settings(**sizes), options.device).result() for kind in kinds}
    except (OSError, opkiln.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
