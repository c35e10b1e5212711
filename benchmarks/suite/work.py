"""A row at one size, with its data: what every contender is given, and the result that it is held to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import opkiln
from benchmarks.suite.row import SCALE, ZERO_POINT, Random, Row

USER_SPEC = Path(__file__).resolve().parents[2] / "examples" / "user.op"
TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "qu8": torch.uint8, "i32": torch.int32, "i64": torch.int64}

# Four roundings to f16.
_F16_TOLERANCE = 2e-3
# A value halfway between two codes may go to either.
_CODE_TOLERANCE = 0.51
# Peers need only show that they compute the same function: some sum in f16, or round twice.
_PEER_TOLERANCE, _PEER_CODE_TOLERANCE = 2e-2, 1.51


class WrongResult(Exception):
    """A contender's result is not the reference's."""


@dataclass
class Work:
    row: Row
    size: float
    # Where torch keeps the data: "cpu" or "cuda".
    place: str

    @cached_property
    def op(self) -> Any:
        return getattr(opkiln.ops, self.row.op, None) or getattr(_user_ops(), self.row.op)

    @cached_property
    def types(self) -> dict[str, str]:
        return {name: random.type or self.row.type for name, random in self.row.tensors.items()}

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        """Each input, with the elements before its offset."""
        generator = torch.Generator(self.place).manual_seed(0)
        return {name: self._draw(random, self.types[name], generator) for name, random in self.row.tensors.items()}

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return {name: self.buffers[name][random.offset :] for name, random in self.row.tensors.items()}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        given, first = self.row.arguments, next(iter(self.inputs.values()))
        return dict(given(tuple(first.shape)) if callable(given) else given)

    @cached_property
    def outputs(self) -> Sequence[Any]:
        """The outputs' shapes, types, scales and zero points."""
        shapes = {
            name: SimpleNamespace(shape=tuple(tensor.shape), dtype=self.types[name], **self.quantization(name))
            for name, tensor in self.inputs.items()
        }
        return list(self.op.plan(**shapes, **self.arguments).outputs)

    @cached_property
    def bytes_moved(self) -> int:
        """The least traffic that the op needs: each element read or written once."""
        most = math.prod(self.outputs[0].shape) if self.row.gathers else math.inf
        read = sum(min(tensor.numel(), most) * tensor.element_size() for tensor in self.inputs.values())
        return int(read) + sum(math.prod(output.shape) * output.dtype.itemsize for output in self.outputs)

    def quantization(self, name: str) -> dict[str, Any]:
        return {"scale": SCALE, "zero_point": ZERO_POINT} if self.types[name] == "qu8" else {}

    def real_inputs(self, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The values that a quantized row's codes stand for."""
        return [(x.to(dtype) - ZERO_POINT) * SCALE if x.dtype == torch.uint8 else x for x in inputs]

    @cached_property
    def expected(self) -> tuple[Tensor, ...]:
        """The reference: torch's function in f64, unrounded."""
        inputs = [x.double() if x.is_floating_point() else x for x in self.inputs.values()]
        return as_tuple(self.row.torch(*self.real_inputs(inputs, torch.float64)))

    def check(self, results: Sequence[Tensor], *, peer: bool) -> None:
        """Raises `WrongResult` unless every element is close to the reference's."""
        for result, exact, output in zip(results, self.expected, self.outputs, strict=True):
            if result.dtype != TORCH_TYPES[output.type] or result.squeeze().shape != exact.squeeze().shape:
                raise WrongResult(f"gave {result.dtype}{list(result.shape)} for {output.type}{list(exact.shape)}")
            actual = result.to(self.place).reshape(exact.shape).double()
            wanted, allowed = self._bounds(exact, output, peer)
            # Written so that NaN counts as wrong.
            wrong = ~(actual.sub(wanted).abs_() <= allowed)
            if wrong.any():
                first = int(wrong.flatten().byte().argmax())
                raise WrongResult(
                    f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; element {first} is "
                    f"{float(actual.flatten()[first]):.7g}, not {float(wanted.flatten()[first]):.7g}"
                )

    def _bounds(self, exact: Tensor, output: Any, peer: bool) -> tuple[Tensor, Tensor | float]:
        if output.type == "qu8":
            codes = (exact / output.scale + output.zero_point).clamp_(0, 255)
            return codes, _PEER_CODE_TOLERANCE if peer else _CODE_TOLERANCE
        if not exact.is_floating_point():
            return exact, 0
        tolerance = _PEER_TOLERANCE if peer else _F16_TOLERANCE if output.type == "f16" else self.row.tolerance
        return exact, exact.abs().add_(exact.norm() / math.sqrt(exact.numel())).mul_(tolerance)

    def _draw(self, random: Random, type_name: str, generator: torch.Generator) -> Tensor:
        first, *others = random.shape_at(self.size)
        values = torch.empty((first + random.offset, *others), device=self.place)
        values.uniform_(random.low, random.high, generator=generator)
        if type_name == "qu8":
            values = values.div_(SCALE).add_(ZERO_POINT).clamp_(0, 255)
        elif type_name == "i32":
            values = values.clamp_(max=random.high - 1)
        return values.to(TORCH_TYPES[type_name])


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


@cache
def _user_ops() -> ModuleType:
    return opkiln.load(USER_SPEC)
