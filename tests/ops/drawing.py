"""Random arguments, and the matrix of types and options that an operator is tried on."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln import ops
from opkiln_runtime.host import HostTensor

FLOATS = ("f16", "bf16", "f32", "f64")
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
QUANTIZED = ("qu8", "qi8", "qi16")
NUMBERS = FLOATS + INTEGERS + QUANTIZED
TYPES = ("bool", *NUMBERS)
LAYOUTS = ("NCHW", "NHWC")

_STORED = (bool, "f2", ml_dtypes.bfloat16, "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "u1", "i1", "i2")
DTYPES = dict(zip(TYPES, map(np.dtype, _STORED), strict=True))

# These straddle a vector of 16 lanes.
LENGTHS = (3, 1, 2, 5, 16, 19, 37)
# A kernel gets whole vectors and a tail.
KERNEL_LENGTHS = (19, 37)


class Draw:
    """Hypothesis draws sizes and options, and a seed for the contents of tensors.

    Another shape may cost another build, so with a `key` the sizes and options depend on that alone.
    """

    def __init__(self, data, key=None):
        self._draw = data.draw
        self._fixed = random.Random(key) if key else None
        self.random = np.random.default_rng(data.draw(st.integers(0, 2**32), label="seed"))

    def integer(self, low, high):
        return self._fixed.randint(low, high) if self._fixed else self._draw(st.integers(low, high))

    def integers(self, count, low, high):
        return tuple(self.integer(low, high) for _ in range(count))

    def choice(self, *choices):
        return choices[self.integer(0, len(choices) - 1)]

    def length(self):
        return self.choice(*(KERNEL_LENGTHS if self._fixed else LENGTHS))

    def shape(self, fewest=1, most=3):
        rank = self.integer(fewest, most)
        return (*self.integers(rank - 1, 1, 4), self.length()) if rank else ()

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def broadcastable(self):
        shape = self.shape()
        other = tuple(self.choice(size, 1) for size in shape[self.integer(0, len(shape)) :])
        return self.choice((shape, other), (other, shape))

    def tensor(self, type_, shape, special=False, low=-4.0, high=4.0):
        """Integers span their type and favour its ends. `special` mixes infinities, NaN and zeros into floats."""
        dtype = DTYPES[type_]
        if type_ == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        if type_ in FLOATS:
            values = self.random.uniform(low, high, shape)
            return self._mixed(values, [np.inf, -np.inf, np.nan, 0.0, -0.0, 1.0] if special else []).astype(dtype)
        limits = np.iinfo(dtype)
        values = self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        values = np.asarray(values >> self.random.integers(0, limits.bits, shape, dtype) * int(self.random.integers(2)))
        values = self._mixed(values.astype(dtype), [limits.min, limits.max, 0, 1, -1 if limits.min else 2])
        if type_ in INTEGERS:
            return values
        scale = np.float32(self.random.uniform(0.5, 2) * (high - low) / 2**limits.bits)
        return HostTensor(values, type_, float(scale), int(self.random.integers(limits.min // 2, limits.max // 2)))

    def _mixed(self, values, extras):
        if not extras:
            return np.asarray(values)
        picked = self.random.choice(np.array(extras, values.dtype), values.shape)
        return np.where(self.random.random(values.shape) < 0.15, picked, values)


def by_reference(name, *arguments, **options):
    return getattr(ops, name).reference(*arguments, **options)


def by_kernel(name, *arguments, **options):
    return getattr(ops, name)(*arguments, **options)


both_ways = pytest.mark.parametrize("run", [by_reference, by_kernel], ids=["reference", "kernel"])


def matrix(kernels, examples=6, **axes):
    """Runs a test of `(run, draw, *axes)` on the specs' meaning for every combination of the axes.

    Kernels cost a driver build each, so they run only for the combinations in `kernels`, on one shape each.
    It is `opkiln check` that takes every kernel through many shapes.
    """
    rows = [(by_reference, *row) for row in itertools.product(*axes.values())]
    rows += [(by_kernel, *(row if isinstance(row, tuple) else (row,))) for row in kernels]

    def decorate(test):
        @pytest.mark.parametrize("row", rows, ids=lambda row: "-".join(map(str, (row[0].__name__[3:], *row[1:]))))
        @settings(max_examples=examples)
        @given(data=st.data())
        def drawn(row, data):
            with np.errstate(all="ignore"):
                run, *values = row
                test(run, Draw(data, f"{test.__name__}{values}" if run is by_kernel else None), *values)

        return drawn

    return decorate
