import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opkiln import ArgumentError
from tests.runtime.specs import ramp

X = ramp(4, 6)


def spun(x, turns):
    return np.roll(x, -turns) + turns


def test_planning_touches_no_device_memory_and_builds_nothing(ops, backend_calls):
    plan = ops.add.plan(X, X[0])
    assert repr(plan) == "<Plan add(a: f32[4, 6], b: f32[6]) -> (y: f32[4, 6])>"
    assert (plan.window, plan.workspace_bytes) == ((slice(0, 4), slice(0, 6)), 0)
    (kernel,) = plan.kernels
    assert kernel.schedule in kernel.name
    assert all(option.startswith("-D") for option in kernel.options)
    assert backend_calls == []


def test_one_plan_runs_on_any_layout_and_holds_no_tensor(ops, dev):
    t = dev.tensor(X)
    plan = ops.add.plan(t, t, out=t)
    assert_array_equal(plan.run(t, t), 2 * X)
    assert_array_equal(plan.run(dev.tensor(X.T).T, b=t[::-1]), X + X[::-1])
    assert_array_equal(plan.run(X, X), 2 * X)
    memory = weakref.ref(t._memory)
    del t
    gc.collect()
    assert memory() is None


def test_a_plan_keeps_its_settings_through_a_pickle(ops):
    plan = pickle.loads(pickle.dumps(ops.shift.plan(X[0], lambda_=2, window=3, window_=slice(1, 3))))
    assert_array_equal(plan.run(X[1]), [0, 17, 19, 0, 0, 0])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X[0, :5],), {}, r"x has shape \(5,\), but the plan is for shape \(6,\)"),
        (([1.0],), {}, r"x has shape \(1,\), but the plan is for shape \(6,\)"),
        ((X[0].astype(np.float16),), {}, "x has type f16, but the plan is for f32"),
        ((), {}, "x is missing"),
        ((X[0], X[0]), {}, "bias is settled by plan"),
        ((X[0],), {"twice": True}, "twice is settled by plan"),
        ((X[0],), {"window_": slice(0, 6, 2)}, "step 1"),
        ((X[0],), {"window_": (slice(1), slice(1))}, "has 2 slices"),
    ],
)
def test_a_plan_refuses_other_calls(ops, args, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        ops.shift.plan(X[0]).run(*args, **kwargs)


def test_windows_tile_a_job(ops, dev):
    t, out = dev.tensor(X), dev.tensor(np.full_like(X, -1))
    plan, expected = ops.add.plan(t, t), np.full_like(X, -1)
    for window in np.s_[2:2], np.s_[:3, :4], np.s_[..., 4:8], np.s_[3:]:
        plan.run(t, t, out=out, window=window)
        expected[window] = 2 * X[window]
        assert_array_equal(out, expected)
    assert_array_equal(plan.run(t, t, window=np.s_[:1]), np.vstack([2 * X[:1], 0 * X[1:]]))


def test_some_ops_refuse_a_partial_window(ops):
    with pytest.raises(ArgumentError, match="outputs differ in shape"):
        ops.with_sums.plan(X, window=slice(1))
    with pytest.raises(ArgumentError, match="must be the whole output"):
        ops.spin.plan(X[0], 2, window=slice(1))
    plan = ops.spin.plan(X[0], 2)
    assert_array_equal(plan.run(X[0], window=plan.window), spun(X[0], 2))


def test_with_out_and_workspace_a_run_allocates_nothing(ops, dev, monkeypatch):
    t, out = dev.tensor(X[0]), dev.empty(6)
    plan = ops.spin.plan(t, 3)
    guarded = dev.tensor(np.full(plan.workspace_bytes + 64, 0xFF, np.uint8))
    workspace = dev.workspace(guarded[: plan.workspace_bytes])
    monkeypatch.setattr(dev._pool, "take", lambda size: pytest.fail("allocated"))
    for _ in range(2):
        assert_array_equal(plan.run(t, out=out, workspace=workspace), spun(X[0], 3))
    assert (guarded.numpy()[: plan.workspace_bytes] != 0xFF).any()
    assert (guarded.numpy()[plan.workspace_bytes :] == 0xFF).all()


def test_a_workspace_that_is_too_small_is_refused_with_both_sizes(ops, dev):
    t, out = dev.tensor(X[0]), dev.tensor(X[1])
    plan = ops.spin.plan(t, 3)
    needed = plan.workspace_bytes
    plan.run(t, out=dev.empty(6), workspace=dev.workspace(needed))
    with pytest.raises(ArgumentError, match=f"workspace has {needed - 1} bytes, but this call needs {needed}"):
        plan.run(t, out=out, workspace=dev.workspace(needed - 1))
    assert_array_equal(out, X[1])


@pytest.mark.parametrize("shared", [False, True])
def test_sixteen_threads_run_one_plan(ops, dev, shared):
    plan = ops.spin.plan(X[0], 5)
    workspace = dev.workspace(plan.workspace_bytes) if shared else None

    def work(number):
        for step in range(10):
            x = X[0] + 100 * number + step
            assert_array_equal(plan.run(dev.tensor(x) if step % 2 else x, workspace=workspace), spun(x, 5))

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))
