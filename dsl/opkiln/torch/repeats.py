"""The hot path: an eager call on CUDA that is like an earlier one goes straight to its launches.

torch's dispatcher costs a Python op several times what a launch does. It is left out where it would only pass the call
on: for plain tensors that need no gradient, while no mode, transform, tracer or profiler is watching.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad, profiler

from opkiln_runtime.host import ALIGNMENT

# Takes the addresses that `keyed` gives, and gives the outputs.
Repeat = Callable[[list[int]], list[torch.Tensor]]
Key = tuple[object, ...]

PLAIN = (torch.Tensor, torch.nn.Parameter)
_OWN_TOKENS = frozenset({int, str, type(None), torch.dtype})


def is_watched() -> bool:
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def keyed(values: Iterable[Any], tracks: bool) -> tuple[Key, list[int]] | None:
    """All that a call's plan depends on, and where its tensors' buffers start. None if it needs the dispatcher.

    If autograd `tracks` the call, a tensor that requires grad does.
    """
    key: list[object] = []
    addresses = []
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            try:
                address, strides = value.data_ptr(), value.stride()
            except RuntimeError:  # It is sparse or nested, or left over from a transform.
                return None
            if not address or value.is_neg() or (tracks and value.requires_grad):
                return None
            # Kernels count on the alignment of a buffer's start. They read nothing before the tensor's own elements.
            skew = address % ALIGNMENT
            addresses.append(address - skew)
            key.append((value.dtype, value.shape, strides, value.device, skew))
        elif kind in _OWN_TOKENS:
            key.append(value)
        elif kind is float or kind is bool:
            # Python holds 1, 1.0 and True equal, and 0.0 and -0.0.
            key.append((kind, value, math.copysign(1.0, value)))
        elif (kind is list or kind is tuple) and all(type(each) is int for each in value):
            key.append((list, *value))
        else:
            return None
    return tuple(key), addresses
