"""Holds twenty of torch's own operators to the library's specs, and prints where they disagree.

python -m benchmarks.judging.torch_operators [-k TEXT] [--type TYPE] [--device DEVICE] [--examples N]

Each is judged twice: on moderate values, and on all that a check draws.
"""

import argparse
from collections.abc import Callable, Mapping
from textwrap import indent
from typing import Any

import numpy as np
import torch
from hypothesis import settings
from torch.nn import functional

from opkiln import ops
from opkiln.testing import check

MODERATE = 100.0


def _conv2d(x, w, bias, stride, pad, dilation, groups):
    padded = functional.pad(x, (pad[1], pad[3], pad[0], pad[2]))
    return functional.conv2d(padded, w, bias, stride, 0, dilation, groups)


def _max_pool2d(x, kernel, stride, dilation):
    images = functional.max_pool2d(x.reshape(-1, 1, *x.shape[-2:]), kernel, stride, 0, dilation)
    return images.reshape(*x.shape[:-2], *images.shape[-2:])


# A parameter that one of these lacks stays at the spec's default.
OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "add": lambda a, b: a + b,
    "div": lambda a, b: a / b,
    "relu": lambda x: x.relu(),
    "sigmoid": lambda x: x.sigmoid(),
    "tanh": lambda x: x.tanh(),
    "silu": lambda x: functional.silu(x),
    "gelu": lambda x, approximate: functional.gelu(x, approximate="tanh" if approximate else "none"),
    "softplus": lambda x: functional.softplus(x),
    "softmax": lambda x, axis: x.softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, x.shape[-1:], weight, eps),
    "reduce_sum": lambda x, axis, keepdims: x.sum(axis, keepdims),
    "reduce_mean": lambda x, axis, keepdims: x.mean(axis, keepdims),
    "argmax": lambda x, axis, keepdims: x.argmax(axis, keepdims),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "matmul": lambda a, b: a @ b,
    "dense": lambda x, w, bias: functional.linear(x, w, bias),
    "conv2d": _conv2d,
    "max_pool2d": _max_pool2d,
}


def _arrays(call: Mapping[str, Any]) -> list[np.ndarray]:
    return [each for each in call.values() if isinstance(each, np.ndarray)]


def filled(call: Mapping[str, Any]) -> bool:
    """Torch refuses many empty tensors, which would hide all else."""
    return all(each.size for each in _arrays(call))


def moderate(call: Mapping[str, Any]) -> bool:
    sizes = [np.abs(each.astype(np.float64)) for each in _arrays(call)]
    return filled(call) and all(((size == 0) | ((size > MODERATE**-3) & (size < MODERATE))).all() for size in sizes)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="texts", action="append", help="only operators whose name has this text")
    parser.add_argument("--type", default="f32")
    parser.add_argument("--device", default="cpu", help="torch's name for it")
    parser.add_argument("--examples", type=int, default=200)
    arguments = parser.parse_args(words)
    print(f"torch {torch.__version__} on {arguments.device}, in {arguments.type}\n")
    options = {
        "tensors": "torch",
        "device": arguments.device,
        "types": [arguments.type],
        "examples": arguments.examples,
    }
    for name, function in OPERATORS.items():
        for label, where in (("moderate", moderate), ("all", filled)):
            if any(text in name for text in arguments.texts or [""]):
                try:
                    report = check(getattr(ops, name), implementation=function, where=where, **options)
                    print(f"{name}, {label} values: agrees ({report})", flush=True)
                except AssertionError as error:
                    print(f"{name}, {label} values: DISAGREES\n{indent(str(error), '    ')}\n", flush=True)
                    break


if __name__ == "__main__":
    # A failure of one run is not to be the first case of the next.
    settings.register_profile("forgetful", database=None)
    settings.load_profile("forgetful")
    main()
