"""Each activation in torch, as a function of `f64` values and of its two scalars."""

import torch
from torch.nn import functional

_TORCH = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "clip": lambda x, low=-torch.inf, high=torch.inf: torch.clamp(x, low, high),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "hard_swish": functional.hardswish,
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "linear": lambda x, a=1.0, b=0.0: a * x + b,
}
ACTIVATIONS = tuple(_TORCH)
SCALARS = {"leaky_relu": (0.3,), "elu": (0.7,), "clip": (-0.7, 1.3), "linear": (0.3, -1.1)}


def activated(values, name, *scalars):
    return _TORCH[name](torch.tensor(values, dtype=torch.float64), *scalars).numpy()
