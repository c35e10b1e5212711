"""A few small ops that between them use every feature of the runtime, and so need few builds."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import opkiln
from opkiln_runtime.steering import Steering, steer

TEXT = """
op add<T: number>(a: T[*A], b: T[*B]) -> (y: T[*broadcast(A, B)]) {
    y = a + b
}

op fill<T: any>(shape: int[*] in 0.., value: T) -> (y: T[*shape]) {
    y = value
}

op convert<T: float, U: float | quantized = T>(x: T[*S]) -> (y: U[*S]) {
    y = x
}

op shift<T: float>(
    x: T[N], bias: T[N]?, lambda: f32 = 1.0, window: int = 0, way: "up" | "down" = "up", twice: bool = false,
) -> (y: T[N]) {
    for n in N {
        let moved = lambda * x[n] + (bias[n] ?? 0) + (window if way == "up" else -window)
        y[n] = 2 * moved if twice else moved
    }
}

op both(a: f32[M, N], b: f32[M, N]) -> (total: f32[M, N], difference: f32[M, N]) {
    total = a + b
    difference = a - b
}

op with_sums(x: f32[M, N]) -> (y: f32[M, N], sums: f32[M]) {
    y = x
    for m in M {
        sums[m] = sum(x[m, k] for k in N)
    }
}

op look_up(table: f32[V], ids: i32[N]) -> (y: f32[N]) {
    for n in N {
        y[n] = table[ids[n]]
    }
}

op spin(x: f32[N], turns: int in 0..) -> (y: f32[N]) {
    temp held: f32[N]
    y = x
    repeat t in turns {
        for n in N {
            held[n] = y[(n + 1) % N]
        }
        for n in N {
            y[n] = held[n] + 1
        }
    }
}
"""


@functools.cache
def compiled():
    ops = opkiln.compile(TEXT)
    # With only its general kernels, it is sure to need a workspace and several launches.
    ops.spin = steer(ops.spin, Steering(kernels=frozenset()))
    return ops


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def start_python(script, **environment):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | {name: str(v) for name, v in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What a process printed. It must succeed, and say nothing on standard error."""
    try:
        printed, complaints = process.communicate(timeout=240)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, "")
    return printed.strip()


def run_python(script, **environment):
    return output_of(start_python(script, **environment))
