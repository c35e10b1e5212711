"""Row softmax on OpenGL ES, against the three launches that it is often written as: `python -m benchmarks.gles`."""

from __future__ import annotations

import sys

import numpy as np

import opkiln
from opkiln import timing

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
    return 0


if __name__ == "__main__":
    sys.exit(main())
