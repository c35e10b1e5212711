"""Long sums with small results are cut into parts. Inputs are small whole numbers, so that every sum is exact."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ops
from opkiln_runtime.steering import Steering, steer
from tests.schedules.test_contraction import whole
from tests.schedules.test_units import launches
from tests.targets.c.probing import CPU, GPU

specs = opkiln.compile("""
op gated<T: f16 | f32 | f64>(x: T[B, L, I], w: T[O, I], v: T[O, I]) -> (y: f32[B, O, L]) {
    for b in B, l in L, o in O {
        y[b, o, l] = sum(x[b, l, i] * w[o, i] for i in I) - max(sum(v[o, k] * x[b, l, k] for k in I), 1)
    }
}
op bytes(a: i8[B, M, K], b: u8[B, N, K]) -> (y: i32[B, M, N]) {
    for n in B, i in M, j in N { y[n, i, j] = sum(a[n, i, k] * b[n, j, k] for k in K) }
}
""")


def in_parts(op, kernel, *arguments, knobs=None, **named):
    name = f"{op.definition.name}_{kernel}"
    settings = {(name, knob): value for knob, value in {"CUTS": 1, **(knobs or {})}.items()}
    op = steer(op, Steering(kernel.endswith("gpu"), frozenset([name]), settings, options={"LEVEL_SIZE": 4}))
    cuts = [[each for each in launch.options if "-DCUT=" in each] for launch in op.plan(*arguments, **named).kernels]
    assert cuts[-2:] == [["-DCUT=1"], ["-DCUT=2"]]
    return np.asarray(op(*arguments, **named))


@pytest.mark.parametrize(
    ("kernel", "dtype", "knobs"),
    [("contraction_cpu", "f8", {}), ("contraction_gpu", "f4", {}), ("units_gpu", "f2", {"PACKS": 3})],
)
def test_the_parts_of_several_sums_are_added_before_their_results_meet(kernel, dtype, knobs):
    x, w, v = whole(2, 19, 803, dtype=dtype), whole(21, 803, dtype=dtype), whole(22, 803, dtype=dtype)[1:]
    first, second = (np.einsum("bli,oi->bol", x.astype(float), each.astype(float)) for each in (w, v))
    expected = first - np.maximum(second, 1)
    assert_array_equal(in_parts(specs.gated, kernel, x, w, v, knobs=knobs), expected)
    box = np.s_[1:, 2:19, 3:]
    assert_array_equal(in_parts(specs.gated, kernel, x, w, v, knobs=knobs, window=box)[box], expected[box])


@pytest.mark.parametrize("kernel", ["contraction_cpu", "units_gpu"])
def test_a_batch_of_integer_sums(kernel):
    random = np.random.default_rng(0)
    a, b = random.integers(-128, 128, (3, 20, 1200), np.int8), random.integers(0, 256, (3, 17, 1200), np.uint8)
    assert_array_equal(in_parts(specs.bytes, kernel, a, b), a.astype(int) @ b.astype(int).transpose(0, 2, 1))


def test_a_patch_serves_a_part_of_the_sum():
    x, w = whole(1, 70, 6, 7), whole(9, 70, 3, 3)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(w), padding=1)
    assert_array_equal(in_parts(ops.conv2d, "1_contraction_cpu", x, w, pad=(1, 1, 1, 1), knobs={"PATCH": 1}), expected)


@pytest.mark.parametrize(
    ("target", "type_", "schedule"), [(CPU, "f32", "contraction"), (GPU, "f32", "contraction"), (GPU, "f16", "units")]
)
def test_only_a_small_result_of_long_sums_is_cut(target, type_, schedule):
    def plan(rows, depth, columns):
        return launches(ops.matmul, (type_, (rows, depth)), (type_, (depth, columns)), target=target)

    parts, joining = plan(64, 1 << 20, 64)
    assert parts.schedule == joining.schedule == schedule
    assert parts.groups >= target.compute_units * 0.9
    assert len(plan(2048, 4096, 2048)) == len(plan(16, 4096, 14336)) == len(plan(64, 256, 64)) == 1
