"""Gradients that run on the reference alone, in doubles, and so cost no kernels."""

import re
from functools import cache
from importlib import resources
from pathlib import Path

import numpy as np
import torch

from opkiln import reference
from opkiln.frontend.semantics import check_text
from opkiln.ir.program import TensorParameter, blocks
from opkiln.passes.narrowing import in_doubles
from opkiln.testing.checking.differences import Differences
from opkiln_runtime.dtypes import type_name

LIBRARY = {
    name: path.stem
    for path in sorted(Path(str(resources.files("opkiln.specs"))).glob("*.op"))
    for name in re.findall(r"(?m)^op (\w+)", path.read_text())
}


@cache
def derived(spec, times=1):
    """The gradient of a library op, or of the op `f` in a spec's text."""
    text, name = (f"import {LIBRARY[spec]}", f"{LIBRARY[spec]}.{spec}") if spec in LIBRARY else (spec, "f")
    for number in range(times):
        text, name = f"{text}\nop derived{number} = grad({name})", f"derived{number}"
    op = check_text(text).ops[-1]
    # This holds for the blocks that a test's call does not run, too.
    assert all(store.value.free <= set(block.indices) for block in blocks(op.body) for store in block.stores)
    return op


def types_for(op, arguments):
    types = {each.name: "f64" if "f64" in map(str, each.domain) else each.domain[0] for each in op.type_variables}
    for each in op.parameters:
        if isinstance(each, TensorParameter) and each.name in arguments and arguments[each.name].dtype.kind != "f":
            types |= {variable.name: type_name(arguments[each.name].dtype) for variable in each.tensor.type.variables}
    return types


def run(op, types=None, /, **arguments):
    evaluation = reference.evaluate(in_doubles(op), types or types_for(op, arguments), arguments, precision=None)
    if evaluation.fault:
        raise IndexError(evaluation.fault)
    return {name: output.array for name, output in evaluation.outputs.items()}


def seeded(op, arguments, rng):
    """A gradient's arguments: those of its op, and a random gradient for each output."""
    shapes = reference.infer(op.origin.forward, types_for(op, arguments), arguments).outputs
    return arguments | {name: rng.standard_normal(shapes[output].shape) for output, name in op.origin.seeds.items()}


def verdicts(op, arguments, rng):
    return Differences(op, op.origin).verdicts(types_for(op, arguments), arguments, rng)


def assert_like_autograd(op, peer, arguments, atol=1e-9):
    """`peer` takes the tensors among the arguments, and gives the op's float outputs."""
    given = seeded(op, arguments, np.random.default_rng(1))
    tensors = {name: torch.tensor(each) for name, each in arguments.items() if isinstance(each, np.ndarray)}
    wanted = [name for name in op.origin.results if name in tensors]
    leaves = [tensors[name].requires_grad_() for name in wanted]
    outputs = peer(*tensors.values())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeds = [torch.tensor(given[name]) for name in op.origin.seeds.values()]
    total = sum((output * seed).sum() for output, seed in zip(outputs, seeds, strict=True))
    ours = run(op, **given)
    for name, theirs in zip(wanted, torch.autograd.grad(total, leaves, materialize_grads=True), strict=True):
        np.testing.assert_allclose(ours[op.origin.results[name]], theirs, 1e-7, atol, equal_nan=False, err_msg=name)
