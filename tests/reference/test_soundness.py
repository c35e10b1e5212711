"""On random specs, the bounds hold the result of rounding every operation, and of rounding none."""

import numpy as np
import pytest

from opkiln.frontend.semantics import check_text
from opkiln.ir.program import TensorParameter
from opkiln.reference import Operand, evaluate, host_value
from opkiln.reference.formats import dtype_of, encode
from opkiln.reference.host import Host
from opkiln.reference.outputs import Output
from opkiln.reference.precision import Rules
from opkiln.reference.statements import Machine
from opkiln.testing.random_specs.specs import random_spec

VALUES = {"scalar": 0.7, "int": 2, "bool": True}
SPECIAL = [0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40]


def random_call(op, rng, special):
    types = {each.name: each.domain[rng.integers(len(each.domain))] for each in op.type_variables}
    sizes = {axes.size.name: rng.integers(1, 7, size=2 if axes.size.vector else None) for axes in op.parameters[0].axes}
    arguments = {}
    for parameter in op.parameters:
        if not isinstance(parameter, TensorParameter):
            arguments[parameter.name] = VALUES[parameter.kind]
            continue
        shape = np.hstack([host_value(op, axes.size, types, sizes) for axes in parameter.axes] + [[]]).astype(int)
        scalar, data = parameter.tensor.type.at(types), np.round(rng.standard_normal(shape) * 3, rng.integers(5))
        if scalar.kind == "float":
            data = encode(np.where(rng.random(shape) < special, rng.choice(SPECIAL, shape), data), scalar)
        else:
            data = np.asarray(data).astype(np.int64).astype(dtype_of(scalar))
        arguments[parameter.name] = Operand(data, 0.25, 3) if scalar.kind == "quantized" else data
    return types, arguments


def rounded_at_every_step(op, types, arguments):
    host = Host(op, types, arguments)
    host.start()
    machine = Machine(host, arguments, Rules(None, stepwise=True))
    machine.run(op.body)
    for tensor in op.outputs:
        yield Output(tensor.name, tensor.type.at(types), host.outputs[tensor.name], machine.contents(tensor).elements)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold(seed):
    op, rng = check_text(str(random_spec(seed))).ops[-1], np.random.default_rng(seed)
    for special in (0, 0, 0.1, 0.5):
        with np.errstate(all="ignore"):
            types, arguments = random_call(op, rng, special)
            bounds = evaluate(op, types, arguments).outputs
            for rounded in rounded_at_every_step(op, types, arguments):
                assert bounds[rounded.name].compare(rounded.array) is None
                assert bounds[rounded.name].compare(bounds[rounded.name].array) is None
