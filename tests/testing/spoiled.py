"""Packages with a fault written into them."""

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln_runtime.package import from_files

DOUBLE = "op double(x: f32[*S]) -> (y: f32[*S]) {\n    y = x * 2\n}\n"
SOFTMAX = """
op softmax<T: float>(x: T[*A, N @ axis, *B], axis: int = -1) -> (y: T[*A, N, *B]) {
    for *a in A, n in N, *b in B {
        let top = max(x[*a, k, *b] for k in N)
        let total = sum(exp(x[*a, k, *b] - top) for k in N)
        y[*a, n, *b] = exp(x[*a, n, *b] - top) / total
    }
}
"""


def only_op(package):
    (name,) = package.__all__
    return getattr(package, name)


def compiled(spec):
    return only_op(opkiln.compile(spec))


def edited(spec, edits):
    """A spec's op, with (old, new) replaced in some generated files."""
    files = generate([check_text(spec)])
    for path, (old, new) in edits.items():
        assert old in files[path], f"{path} no longer holds {old!r}"
        files[path] = files[path].replace(old, new)
    return only_op(from_files(files))


def doubling_after(statement):
    """`DOUBLE`, with a statement before each result. It sees `g`, `data` and the point `p`."""
    return edited(DOUBLE, {"_double.cl": ("    return x_read", f"    {statement}\n    return x_read")})


def impostor(spec, actual):
    """An op that claims one spec, and has the planner and the kernels of another."""
    files = generate([check_text(actual)])
    files["specs/spec.op"] = spec
    return only_op(from_files(files))
