"""A gradient's work is of the order of its op's."""

import numpy as np
import pytest

import opkiln
from opkiln.cli import main
from opkiln.ir.program import Repeat, blocks
from tests.passes.gradients.deriving import derived
from tests.passes.gradients.test_constructs import SPECS, arguments, each_n, spec


def explained(path, capsys, text, *tensors):
    path.write_text(text)
    assert not main(["explain", str(path), "backward", *tensors])
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "value",
    [
        "sum(x[k] ** 2 for k in n + 1) + mean(exp(x[k]) for k in n..N)",
        "prod(x[k] + 1 for k in n + 1)",
        "max(x[k] for k in n + 1)",
        "sum(x[k] ** 2 for k in max(n - s, 0)..n + 1)",
        "sum(x[k] ** 2 for k in N if at[k] == n)",
        "x[at[n]] * x[clamp(n - 3, 0, N - 1)] * x[n // 2]",
        "x[n] / sum(exp(x[k] - mean(x[j] for j in N)) for k in N)",
    ],
)
def test_linear_work_has_a_linear_gradient(tmp_path, capsys, value):
    tensors = "x=f32[50000] w=f32[3] m=f32[4,50000] at=i32[50000] grad_y=f32[50000]".split()  # noqa: SIM905
    text = f"{each_n(value)}\nop backward = grad(f, wrt = x)"
    assert "quadratic" not in explained(tmp_path / "mine.op", capsys, text, *tensors)


def test_a_lookup_in_a_loop_is_scattered_once():
    (*_, loop) = (each for each in derived(SPECS["looked up in a loop"]).body if isinstance(each, Repeat))
    assert not any(block.indices for block in blocks(loop.body))


def test_a_sort_has_a_gradient_that_sorts(tmp_path, capsys):
    text = "import sorting\nop backward = grad(sort)"
    assert "quadratic" not in explained(tmp_path / "mine.op", capsys, text, "x=f32[50000]", "grad_y=f32[50000]")


def test_the_gradients_of_a_batched_product_are_tiled(tmp_path, capsys):
    text = "import contraction\nop backward = grad(matmul, wrt = (a, b))"
    tensors = "a=f32[4,256,256]", "b=f32[256,256]", "grad_y=f32[4,256,256]"
    assert explained(tmp_path / "mine.op", capsys, text, *tensors).count("schedule: contraction") == 2


def test_the_deepest_expression_has_a_gradient():
    lets = "".join(f"let v{n + 1} = v{n} / (1 + v{n} * v{n})\n" for n in range(35))
    backward = opkiln.grad(opkiln.compile(spec(f"for n in N {{\nlet v0 = x[n]\n{lets}y[n] = v35\n}}")).f, "x")
    value, slope = np.linspace(-2, 2, 7), np.ones(7)
    call = arguments(np.random.default_rng(0)) | {"x": value, "grad_y": slope}
    call = {name: np.float32(each) if each.dtype.kind == "f" else each for name, each in call.items()}
    for _ in range(35):
        value, slope = value / (1 + value**2), slope * (1 - value**2) / (1 + value**2) ** 2
    np.testing.assert_allclose(backward(**call), slope, 1e-4)
