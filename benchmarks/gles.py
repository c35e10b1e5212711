"""Speed on OpenGL ES: `python -m benchmarks.gles`.

It times row softmax against the three launches that it is often written as, and some calls against plainer kernels.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np

import opkiln
from opkiln import timing
from opkiln_runtime.steering import Steering, steer

THREE_LAUNCHES = """
op row_maximum<T: float>(x: T[M, N]) -> (top: f32[M]) {
    for m in M {
        top[m] = f32(max(x[m, k] for k in N))
    }
}

fn raise(x, top, m, n, N) = exp(f32(x[m, n]) - top[m]) if n < N else 0.0

# Outputs of two shapes would take two launches, so each row's sum goes in one more column.
op exponentials<T: float>(x: T[M, N], top: f32[M]) -> (raised: f32[M, W]) {
    dim W = N + 1
    for m in M, n in W {
        let total = sum(raise(x, top, m, k, N) for k in W)
        raised[m, n] = raise(x, top, m, n, N) + (total if n == N else 0.0)
    }
}

op normalise<T: float>(raised: f32[M, N], total: f32[M]) -> (y: T[M, N]) {
    for m in M, n in N {
        y[m, n] = T(raised[m, n] / total[m])
    }
}
"""
SHAPES = [(16384, 30), (1024, 1000), (256, 4000), (32, 32000)]
GOAL = 1.0
# An op, its tensors' shapes, its other arguments, and the kernel that it is held against, with one lane.
CALLS: list[tuple[str, list[tuple[int, ...]], dict[str, object], str]] = [
    ("add", [(512, 1024), (512, 1024)], {}, "add_map_gpu"),
    ("softmax", [(512, 1000)], {}, "softmax_row_gpu"),
    ("softmax", [(50, 8192)], {"axis": 0}, "softmax_column_gpu"),
    ("softmax", [(32768, 7)], {}, "softmax_row_gpu"),
    ("reduce_sum", [(512, 1024)], {"axis": 0}, "reduce_sum_column_gpu"),
    ("permute", [(512, 1024)], {"order": (1, 0)}, "permute_transpose_gpu"),
    ("matmul", [(256, 256), (256, 256)], {}, "matmul_column_gpu"),
    ("conv2d", [(1, 32, 28, 28), (64, 32, 3, 3)], {"pad": (1, 1, 1, 1)}, "conv2d_1_row_gpu"),
]


def measure(device: opkiln.Device, shape: tuple[int, int], dtype: str) -> dict[str, timing.Timing]:
    steps, softmax, (rows, length) = opkiln.compile(THREE_LAUNCHES), opkiln.ops.softmax, shape
    values = np.random.default_rng(0).normal(size=shape).astype(dtype)
    x, y = device.tensor(values), device.empty(shape, dtype)
    top, with_sums = device.empty((rows,)), device.empty((rows, length + 1))
    contenders = {
        "row": [(softmax, (x,), y)],
        "three": [
            (steps.row_maximum, (x,), top),
            (steps.exponentials, (x, top), with_sums),
            (steps.normalise, (with_sums[:, :length], with_sums[:, length]), y),
        ],
    }
    stopwatches = {}
    for name, calls in contenders.items():
        planned = [(op.plan(*inputs, out=out), inputs, out) for op, inputs, out in calls]
        schedules = [launch.schedule for plan, _, _ in planned for launch in plan.kernels]
        assert schedules == (["row"] if name == "row" else ["row", "row", "map"]), schedules

        def run(planned: list = planned) -> None:
            for plan, inputs, out in planned:
                plan.run(*inputs, out=out)

        opkiln.ops.copy(x, out=y)
        run()
        np.testing.assert_allclose(y.numpy(), softmax.reference(values), rtol=max(np.finfo(dtype).eps, 1e-5), atol=1e-7)
        stopwatches[name] = timing.host_stopwatch(run, device.wait)
    return timing.interleave(stopwatches)


def gain(
    device: opkiln.Device, dtype: str, name: str, shapes: list[tuple[int, ...]], named: dict[str, object], plain: str
) -> float:
    """How many times as long a call takes on the `plain` kernel as on the planner's choice."""
    op, random = getattr(opkiln.ops, name), np.random.default_rng(0)
    inputs = [device.tensor(random.integers(-3, 4, shape).astype(dtype)) for shape in shapes]
    steered = steer(op, Steering(kernels=frozenset({plain}), knobs={(plain, "VEC"): 1}))
    assert [launch.name for launch in steered.plan(*inputs, **named).kernels] == [plain]
    outs = {each: each(*inputs, **named) for each in (op, steered)}
    np.testing.assert_allclose(outs[op].numpy(), outs[steered].numpy(), rtol=max(np.finfo(dtype).eps, 1e-5), atol=1e-7)
    runs = {each: partial(each.plan(*inputs, **named, out=out).run, *inputs, out=out) for each, out in outs.items()}
    times = timing.interleave({each: timing.host_stopwatch(run, device.wait) for each, run in runs.items()})
    return times[steered].median / times[op].median


def main() -> int:
    try:
        device = opkiln.device("gles")
    except opkiln.DeviceError as error:
        print(f"skipped: {error}")
        return 0
    print(f"softmax on {device.name}\n\n| input | row schedule | three launches | ratio | goal {GOAL} |\n{'|---' * 5}|")
    for dtype in ("float32", "float16"):
        for shape in SHAPES:
            times = measure(device, shape, dtype)
            ratio = times["three"].median / times["row"].median
            cells = [f"{dtype}{list(shape)}", str(times["row"]), str(times["three"]), f"{ratio:.2f}"]
            print("|", " | ".join([*cells, "met" if ratio >= GOAL else "MISSED"]), "|", flush=True)
    print(f"\n| call | against | gain in f32 | in f16 |\n{'|---' * 4}|")
    for name, shapes, named, plain in CALLS:
        gains = [f"{gain(device, dtype, name, shapes, named, plain):.2f}" for dtype in ("float32", "float16")]
        print("|", " | ".join([f"{name} {shapes} {named or ''}", plain, *gains]), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
