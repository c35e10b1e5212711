"""A window of an output has the bounds that evaluating the whole call gives."""

from random import Random

import numpy as np
import pytest

import opkiln
from opkiln import ops, reference
from opkiln.reference.windows import Sampler, TooCostlyError
from opkiln.testing.drawing import cases, solving, strategies
from opkiln.testing.drawing.subject import subject_of

MINE = opkiln.compile(
    """
    op staged(x: f32[M, N]) -> (y: f32[N, 2 * M]) {
        temp t: f32[M, N]
        for i in M, j in N { t[i, j] = x[i, j] - max(x[i, k] for k in N) }
        for i in M, j in N { t[i, j] = t[i, j] + t[M - 1 - i, (3 * j) % N] }
        for j in N, i in M { y[j, i] = sum(t[i, k] for k in j + 1) }
        for j in N, i in M { y[j, M + i] = y[j, i] * t[i, j] }
    }
    """
)
LIBRARY = "softmax matmul conv2d group_norm concat gather cumsum pad top_k max_pool2d_with_indices lstm argmax"


def sampler(subject, case):
    shaped = {name: reference.Shaped(each.shape, each.scale, each.zero_point) for name, each in case.inputs.items()}
    runs = {name: array.reshape(-1) for name, array in case.data.items()}
    return Sampler(subject.checked, case.types, shaped | dict(case.settings), runs, case.quantization, reference.OPENCL)


def drawn(subject, count):
    limits, rng = solving.Limits(3000, turns=3), Random(0)
    for statics in strategies.host_statics(subject, None, count, 0, limits, {}):
        for size in ("small", "vectors"):
            if case := strategies.host_case(subject, statics, rng, limits, size, "ordinary", "plain"):
                yield case


@pytest.mark.parametrize("name", ["staged", *LIBRARY.split()])
def test_windows_agree_with_the_whole(name):
    subject, rng, compared = subject_of(getattr(MINE if name == "staged" else ops, name)), np.random.default_rng(0), 0
    for case in drawn(subject, 2):
        whole, windows = cases.evaluate(subject, case).outputs, sampler(subject, case)
        for tensor in subject.checked.outputs:
            expected = whole[tensor.name]
            if expected.array.size:
                window = tuple(tuple(np.unique(rng.integers(size, size=3)).tolist()) for size in expected.array.shape)
                windows.budget = 1 << 24
                found, at = windows.output(tensor, window), np.ix_(*window)
                for field in ("array", "low", "high"):
                    ours, theirs = (np.asarray(getattr(each, field), np.float64) for each in (found, expected))
                    np.testing.assert_allclose(ours, theirs[at], rtol=1e-11, atol=1e-13)
                compared += 1
    assert compared


def test_a_window_of_a_huge_call_costs_only_its_own_rows():
    subject, run = subject_of(ops.softmax), np.arange(7, dtype=np.float32)
    arguments = {"x": reference.Shaped((1 << 40, 1000))}
    windows = Sampler(subject.checked, {"T": "f32"}, arguments, {"x": run}, {}, reference.OPENCL)
    row, (y,) = (1 << 40) - 1, subject.checked.outputs
    windows.budget = 3000
    powers = np.exp(run[(row * 1000 + np.arange(1000)) % 7].astype(np.float64))
    found = windows.output(y, ((row,), (0, 999))).array
    np.testing.assert_allclose(found, [powers[[0, 999]] / powers.sum()], rtol=1e-6)
    with pytest.raises(TooCostlyError):
        windows.output(y, ((0, 1), (0,)))
