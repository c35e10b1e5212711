"""What a row of the suite is made of."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Kind = Literal["aligned", "awkward", "matmul", "convolution"]

# Quantized inputs cover the same -4..4 as the others.
SCALE, ZERO_POINT = 1 / 32, 128
ITEM_BYTES = {"f32": 4, "f16": 2, "qu8": 1}


@dataclass(frozen=True)
class Random:
    """A tensor of uniform random values, of the row's type unless it has its own."""

    shape: tuple[int, ...]
    low: float = -4.0
    high: float = 4.0
    type: Literal["f32", "i32"] | None = None
    # The axis that gets longer when the row is enlarged. A tensor with none is a weight to ONNX Runtime.
    grows: int | None = 0
    # How many elements into its buffer a 1-D tensor starts.
    offset: int = 0

    def shape_at(self, size: float) -> tuple[int, ...]:
        return tuple(max(1, round(n * size)) if axis == self.grows else n for axis, n in enumerate(self.shape))


@dataclass(frozen=True)
class Row:
    """One piece of work, as each library spells it.

    `torch` takes the tensors in order, and `out` too if torch can write that op to a ready output.
    `onnx` is a graph's body in ONNX's text form, from the tensors' names to `y`, and `h` for a second output.
    Both see real values: those of a quantized row are converted on the way in and out.
    """

    name: str
    op: str
    tensors: Mapping[str, Random]
    torch: Callable[..., Any]
    onnx: str
    # The op's other arguments, or a function from the first tensor's shape to them.
    arguments: Mapping[str, Any] | Callable[[tuple[int, ...]], Mapping[str, Any]] = field(default_factory=dict)
    kind: Kind = "aligned"
    type: str = "f32"
    # Whether torch can run the function on quantized codes as they are.
    on_codes: bool = False
    # Whether the op reads no more elements of a tensor than it writes.
    gathers: bool = False
    # Whether the size is part of the row's name, and so is the same on a GPU.
    fixed: bool = False
    # The error allowed in an f32 result, as a share of its value plus the results' root mean square.
    tolerance: float = 1e-4
    opset: int = 21

    @property
    def label(self) -> str:
        return f"{self.name} {self.type}"

    @property
    def memory_bound(self) -> bool:
        return self.kind in ("aligned", "awkward")

    def also(self, *types: str) -> list["Row"]:
        """This row, and the same in other types."""
        return [self, *(replace(self, type=name) for name in types)]

    def usual_size(self, gpu: bool) -> int:
        """On a GPU, tensors grow to about 256 MB whatever their type: well past its L2 cache."""
        return 16 // ITEM_BYTES[self.type] if gpu and not self.fixed else 1


def takes_out(function: Callable[..., Any]) -> bool:
    return "out" in inspect.signature(function).parameters
