"""`opkiln.grad`, and `op backward = grad(forward)` in a spec."""

import importlib
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln import ops
from opkiln.cli import main
from opkiln.editor.formatting import format_text
from opkiln.frontend.semantics import analyse
from opkiln_runtime import layouts
from tests.schedules.test_units import launches as on_a_gpu

SPEC = """\
op scaled<T: number>(x: T[*A, N @ axis, *B], w: T[N]?, axis: int = -1) -> (y: T[*A, N, *B], big: bool[*A, N, *B]) {
    for *a in A, n in N, *b in B {
        y[*a, n, *b] = x[*a, n, *b] ** 2 * (w[n] ?? 1)
        big[*a, n, *b] = x[*a, n, *b] > 1
    }
}

# Both gradients, the weights' first.
op scaled_backward = grad(scaled, wrt = (w, x))
"""
X, W, SEED = np.float32([[1, 2], [3, 4]]), np.float32([5, 7]), np.float32([[1, 0], [2, 1]])
GRAD_X, GRAD_W = (2 * X * W * SEED).tolist(), (X * X * SEED).sum(0).tolist()


@pytest.fixture(scope="module")
def module():
    return opkiln.compile(SPEC)


def test_the_signature_follows_the_ops(module):
    assert module.scaled_backward.definition.signature == (
        "scaled_backward<T: float>(x: T[*A, N @ axis, *B], w: T[N]?, axis: int = -1, grad_y: T[*A, N, *B])"
        " -> (grad_w: T[N], grad_x: T[*A, N, *B])"
    )
    assert module.scaled_backward.__doc__.startswith("Both gradients")


def test_a_gradient_is_an_op_like_any_other(module):
    backward = opkiln.grad(module.scaled)
    assert backward is opkiln.grad(module.scaled)
    for each in (backward, backward.reference, pickle.loads(pickle.dumps(backward))):
        assert [result.tolist() for result in each(X, W, grad_y=SEED)] == [GRAD_X, GRAD_W]
    assert [each.shape for each in backward.plan(X, W, -1, SEED).outputs] == [(2, 2), (2,)]


def test_an_absent_input_gets_zeros(module):
    assert module.scaled_backward.reference(X, grad_y=SEED)[0].tolist() == [0, 0]


def test_a_gradient_has_a_gradient(module):
    second = opkiln.grad(opkiln.grad(module.scaled, "x"), wrt=("x", "grad_y"))
    grad_x, grad_grad_y = second.reference(X, W, grad_y=SEED, grad_grad_x=np.ones_like(X))
    assert (grad_x.tolist(), grad_grad_y.tolist()) == ((2 * W * SEED).tolist(), (2 * X * W).tolist())


def test_bad_calls_name_their_cause(module):
    with pytest.raises(opkiln.ArgumentError, match=r"grad_y has shape \(2,\), but must have that of y, \(2, 2\)"):
        module.scaled_backward(X, W, grad_y=W)
    with pytest.raises(opkiln.ArgumentError, match="i32"):
        module.scaled_backward(np.int32(X), grad_y=np.int32(X))
    for wrt in ("axis", (), ("x", "x"), "x)\nop evil = grad(scaled"):
        with pytest.raises(opkiln.ArgumentError, match="must name float tensor inputs of scaled, each once: x, w"):
            opkiln.grad(module.scaled, wrt)
    with pytest.raises(opkiln.ArgumentError, match="needs an op"):
        opkiln.grad(np.add)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "op f(x: f32[N]) -> (y: f32[N]) {\n    y = x\n    y = y * bitcast(bitcast(x, u32) >> 1, f32)\n}",
            "3:21: .*bitcast",
        ),
        ("\nop f(inout x: f32[N]) -> (y: f32[N]) {\n    y = x\n    x = 0\n}", "2:4: .*changes x in place"),
    ],
)
def test_what_has_no_derivative_is_named_by_its_line(text, error):
    with pytest.raises(opkiln.SpecError, match=f"^spec.op:{error}"):
        opkiln.grad(opkiln.compile(text).f)


def test_a_spec_cannot_call_a_gradient():
    with pytest.raises(opkiln.SpecError, match="scaled_backward is derived from another op"):
        opkiln.compile(SPEC + "op g(x: f32[N]) -> (y: f32[N]) {\n    let w, y = scaled_backward(x)\n}")


def test_the_editor_knows_a_gradient():
    assert format_text(SPEC.replace(" = grad(scaled, wrt = (w, x))", "=grad( scaled,wrt=(w,x) )")) == SPEC
    meanings = {span.text: each for span, each in analyse(SPEC, Path("a.op")).symbols.items() if span.line == 9}
    assert meanings["scaled"].definition.line == meanings["w"].definition.line == 1
    assert meanings["scaled_backward"].description == "op scaled_backward = grad(scaled, wrt = (w, x))"


def test_a_generated_package_holds_gradients_for_c_too(tmp_path, monkeypatch):
    (tmp_path / "scaling.op").write_text(SPEC)
    assert not main(["gen", str(tmp_path / "scaling.op"), "-o", str(tmp_path / "scaling_ops"), "--host", "c"])
    (source,) = (tmp_path / "scaling_ops").rglob("opkiln.c")
    assert "scaled_backward" in source.with_suffix(".h").read_text()
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", source], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("scaling_ops")
    assert package.scaled_backward.reference(X, W, grad_y=SEED)[0].tolist() == GRAD_W
    assert opkiln.grad(package.scaled, "x").reference(X, W, grad_y=SEED).tolist() == GRAD_X


def test_a_gradient_runs_on_gles(module, gles):
    assert [each.tolist() for each in module.scaled_backward(X, W, grad_y=SEED, device=gles)] == [GRAD_W, GRAD_X]


def launches(op, **shapes):
    arguments = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
    return op.plan(**{name: np.empty_like(each) for name, each in arguments.items()})


def test_a_rows_statistics_are_computed_once():
    assert len(launches(opkiln.grad(ops.softmax), x=(64, 512), grad_y=(64, 512)).kernels) == 1
    for op in (ops.rms_norm, ops.layer_norm):
        assert len(launches(opkiln.grad(op, "x"), x=(64, 512), grad_y=(64, 512)).kernels) == 1
        plan = launches(opkiln.grad(op, ("x", "weight")), x=(64, 512), weight=(512,), grad_y=(64, 512))
        assert len(plan.kernels) == 2
        assert plan.workspace_bytes < 64 * 512


def test_attention_keeps_no_scores():
    backward = opkiln.grad(ops.attention, ("q", "k", "v"))
    short, long = (launches(backward, **dict.fromkeys(("q", "k", "v", "grad_y"), (1, 8, n, 64))) for n in (2048, 4096))
    assert long.workspace_bytes <= 2.01 * short.workspace_bytes
    assert len(long.kernels) == len(short.kernels) < 10


def test_a_weights_gradient_reads_vectors_beside_each_rows_statistics():
    """These rows are too long for one pass to sum their columns."""
    x, weight = ("bf16", (2048, 16384)), ("bf16", (16384,))
    found = on_a_gpu(opkiln.grad(ops.rms_norm), x, weight, grad_y=layouts.contiguous(*x))
    assert {"-DVEC=4", "-DSTEP=1"} <= set(found[-1].options)
