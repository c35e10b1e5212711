"""The device layer: limits, refusals, threads, and packages that come without the compiler."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import DeviceError, ops
from opkiln.cli import main
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.steering import Steering, steer
from tests.runtime.specs import run_python

SPECS = """
op look_up(x: f32[N], at: i32[M]) -> (y: f32[M]) {
    for m in M {
        y[m] = x[at[m]]
    }
}

op through_f64(x: f32[N]) -> (y: f32[N]) {
    y = f32(f64(x) + 0.1)
}

op hashed(x: i32[N], by: int) -> (y: i32[N]) {
    for n in N {
        y[n] = x[n * by % N]
    }
}

op in_order(x: i32[N]) -> (y: i32[]) {
    y[] = fold(total * 3 + x[n] for n in N with total = 0)
}
"""
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def mine():
    return opkiln.compile(SPECS)


def limit(monkeypatch, device, **limits):
    monkeypatch.setattr(device._backend, "limits", replace(device._backend.limits, **limits))


def test_tensors_views_and_overlap(gles):
    assert gles is opkiln.device("GLES") is pickle.loads(pickle.dumps(gles))
    t = gles.tensor(X)
    assert_array_equal(t[1:, ::-2].T.numpy(), X[1:, ::-2].T)
    ops.add(t[:, :3], t[:, :3], out=t[:, 1:])
    assert_array_equal(t.numpy()[:, 1:], 2 * X[:, :3])
    assert ops.add(gles.tensor(X[:0]), 1).shape == (0, 4)


def test_a_plan_runs_in_the_callers_workspace(gles):
    x = np.arange(3000, dtype=np.int32).reshape(3, 1000)
    plan = ops.argsort.plan(gles.tensor(-x.ravel()))
    assert plan.workspace_bytes > 0
    assert_array_equal(plan.run(-x.ravel(), workspace=gles.workspace(plan.workspace_bytes)), x.ravel()[::-1])


def test_a_checked_read_raises_once(gles, mine):
    with pytest.raises(IndexError, match="look_up: .*x"):
        mine.look_up(X[0], np.int32([1, 4]), device=gles)
    assert mine.look_up(X[0], np.int32([3, 0]), device=gles).tolist() == [3, 0]


def test_f64_is_refused_by_plan(gles, mine):
    with pytest.raises(DeviceError, match="relu: .* does not support f64"):
        ops.relu.plan(X.astype(np.float64), device=gles)
    with pytest.raises(DeviceError, match="through_f64: .* computes in f64"):
        mine.through_f64.plan(gles.tensor(X[0]))


def test_indices_of_64_bits_are_refused_by_plan(gles, mine):
    x = np.arange(7, dtype=np.int32)
    assert_array_equal(mine.hashed(x, -3, device=gles), x * -3 % 7)
    with pytest.raises(DeviceError, match="hashed: .* 64 bits"):
        mine.hashed.plan(x, 1 << 31, device=gles)


def test_the_longest_loop_that_is_planned_runs_to_its_end(gles, mine):
    most = gles._traits.target.loop_rounds
    x = np.random.default_rng(0).integers(-99, 99, (most or 70_000) - 3, dtype=np.int32)
    powers = np.cumprod(np.concatenate([[1], np.full(x.size - 1, 3)]), dtype=np.int32)
    assert mine.in_order(x, device=gles) == (x[::-1] * powers).sum(dtype=np.int32)
    if most:
        with pytest.raises(DeviceError, match=f"in_order: .* stops it after {most}"):
            mine.in_order.plan(np.zeros(most + 1, np.int32), device=gles)


def test_each_launch_of_a_split_kernel_has_the_whole_allowance_of_rounds(gles):
    kernel = "softmax_split_column_gpu"
    op = steer(ops.softmax, Steering(kernels=frozenset({kernel}), knobs={(kernel, "TEAM"): 1, (kernel, "GROUP"): 64}))
    # In 32 parts, the three passes together are longer than llvmpipe lets one work-item run.
    x = np.zeros((32 * 23_000, 1), np.float32)
    assert {launch.name for launch in op.plan(x, axis=0, device=gles).kernels} == {kernel}
    np.testing.assert_allclose(op(x, axis=0, device=gles), 1 / x.size, rtol=1e-6)


def test_more_groups_than_one_dispatch_may_have(gles, monkeypatch):
    limit(monkeypatch, gles, groups_per_dispatch=3)
    x = np.arange(-2000, 2001, dtype=np.float32)
    assert ops.relu.plan(x, device=gles).kernels[0].groups > 6
    assert_array_equal(ops.relu(x, device=gles), np.maximum(x, 0))


def test_too_many_blocks_and_too_large_a_block_are_refused(gles, monkeypatch):
    limit(monkeypatch, gles, storage_blocks=2)
    with pytest.raises(DeviceError, match="add: .* needs 3 storage blocks, and the driver allows 2"):
        ops.add.plan(X, X, device=gles)
    with pytest.raises(DeviceError, match="allocates at most"):
        gles.empty((gles._traits.largest_allocation + 1,), "u8")


def test_any_thread_may_call(gles):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: ops.add(gles.tensor(X), n).numpy(), range(40)))
    assert_array_equal(results, [X + n for n in range(40)])


def test_a_dropped_tensor_frees_its_buffer(gles):
    context, t = gles._backend._context, gles.tensor(X)
    name = t._memory.buffer.name
    assert context.call(lambda: context.gl.glIsBuffer(name))
    del t
    gc.collect()
    assert not context.call(lambda: context.gl.glIsBuffer(name))


def test_a_package_for_gles_needs_only_the_runtime_and_pyopengl(gles, tmp_path):
    assert main(["gen", "dsl/ops/softmax.op", "-o", str(tmp_path / "shaders"), "--target", "gles"]) == 0
    assert not list(tmp_path.glob("**/*.cl"))
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys(["opkiln", "pyopencl", "lark", "jinja2", "hypothesis", "ml_dtypes"]))
        sys.path.insert(0, {str(tmp_path)!r})
        import shaders
        print(shaders.softmax([[3.0, 3.0]]).tolist())
    """
    assert run_python(script, OPKILN_DEVICE="") == "[[0.5, 0.5]]"


@pytest.mark.parametrize(
    "breakage", ["sys.modules['OpenGL'] = None", "os.environ['__EGL_VENDOR_LIBRARY_FILENAMES'] = ''"]
)
def test_without_egl_the_error_says_what_to_install(breakage):
    script = f"""
        import os, sys, opkiln
        {breakage}
        try:
            opkiln.device("gles")
        except opkiln.DeviceError as error:
            print(error)
    """
    printed = run_python(script)
    assert "pip install PyOpenGL" in printed
    assert "libegl-mesa0" in printed


def test_opencl_drivers_still_build_after_mesa_has_loaded_its_own_llvm(gles):
    names = ["gles", *["oclgrind"] * bool(drivers.oclgrind()), ""]
    script = f"""
        import opkiln
        print([opkiln.ops.relu(opkiln.device(name).tensor([-1.0, 2.0])).numpy().tolist() for name in {names}])
    """
    assert run_python(script) == str([[0.0, 2.0]] * len(names))
