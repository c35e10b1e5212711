"""Calls an op whose signature is not known beforehand, as the command line and the benchmarks must."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opkiln_runtime import Device, Op, Tensor
from opkiln_runtime.calls.binding import spellings
from opkiln_runtime.memory.views import TensorInfo

_POISON = 0xA5


def options(op: Op, **values: Any) -> dict[str, Any]:
    """Run options as this op spells them: one whose name the spec has taken ends in an underscore."""
    keywords = {meaning: keyword for keyword, meaning in spellings(op.definition).items()}
    return {keywords[f"${name}"]: value for name, value in values.items()}


class ReadyCall:
    """A call whose plan, outputs and workspace are made beforehand, so that a run only launches.

    Outputs and workspace start poisoned: recycled memory might hold the right result already.
    """

    def __init__(self, op: Op, device: Device, tensors: Mapping[str, Tensor], others: Mapping[str, Any]) -> None:
        self.plan = op.plan(**tensors, **others, **options(op, device=device))
        self.outputs = tuple(_poisoned(device, output) for output in self.plan.outputs)
        workspace = device.workspace(device.tensor(np.full(max(self.plan.workspace_bytes, 1), _POISON, np.uint8)))
        out = self.outputs[0] if len(self.outputs) == 1 else self.outputs
        self._arguments = {**tensors, **options(op, out=out, workspace=workspace)}

    def run(self) -> None:
        self.plan.run(**self._arguments)


def _poisoned(device: Device, like: TensorInfo) -> Tensor:
    array = np.full(like.nbytes, _POISON, np.uint8).view(like.dtype).reshape(like.shape)
    return device.tensor(array, scale=like.scale, zero_point=like.zero_point)
