"""Short ways to run a spec on the reference."""

from functools import cache

import numpy as np

from opkiln.frontend.semantics import check_text
from opkiln.reference import evaluate

SOFTMAX = """
op softmax<T: float>(x: T[*A, N @ axis, *B], axis: int = -1) -> (y: T[*A, N, *B]) {
    for *a in A, n in N, *b in B {
        let top = max(x[*a, k, *b] for k in N)
        y[*a, n, *b] = exp(x[*a, n, *b] - top) / sum(exp(x[*a, k, *b] - top) for k in N)
    }

    law "rows sum to one" if N > 0: all(sum(y[*a, k, *b] for k in N) ~= 1 for *a in A, *b in B)
    law "rows sum to more" if N > 0: all(sum(y[*a, k, *b] for k in N) ~= 1.01 for *a in A, *b in B)
}
"""


@cache
def op_of(text):
    return check_text(text).ops[-1]


def run(text, types=None, **arguments):
    return evaluate(op_of(text), types or {}, arguments)


def output(text, types=None, **arguments):
    """The first output."""
    return next(iter(run(text, types, **arguments).outputs.values()))


def row_op(expression, result="T"):
    """An op that makes one value of each row of `x`."""
    return f"op f<T: number>(x: T[M, N]) -> (y: {result}[M]) {{\n for m in M {{\n y[m] = {expression}\n }}\n}}"


def map_op(expression, result="f32"):
    return f"op f(x: f32[N]) -> (y: {result}[N]) {{\n for n in N {{\n y[n] = {expression}\n }}\n}}"


def f32(values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)
