"""Reverse mode: from a checked op to the checked op that computes its gradients.

The result runs the forward blocks that it needs, and then every block backwards (`sweep`). For one block, `adjoints`
takes the gradient down to the loads, and `gathers` from there to the tensors' elements. The passes see none of this.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace

from opkiln.ir.build import apply, items
from opkiln.ir.expressions import Attribute, Expr, Tensor
from opkiln.ir.program import Axes, Block, Declare, Op, Require, Step, TensorParameter
from opkiln.ir.types import INT, Scalar, Type, TypeVariable, variable
from opkiln.passes.analysis.access import writers
from opkiln.passes.editing import each_block, redirect_loads, redirect_stores, replacing, rewrite
from opkiln.passes.gradients.activity import NoDerivative, active_tensors
from opkiln.passes.gradients.checks import unchecked
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.folds import unfolded
from opkiln.passes.gradients.kinks import choices_at_kinks
from opkiln.passes.gradients.lookups import with_lookups_ahead
from opkiln.passes.gradients.origins import Gradient, Origin
from opkiln.passes.gradients.prefixes import with_terms_apart
from opkiln.passes.gradients.saved import Saving, fused, saving
from opkiln.passes.gradients.sweep import Sweep
from opkiln.passes.narrowing import with_domains
from opkiln.passes.pruning import drop_dead_stores

__all__ = ["NoDerivative", "Saving", "for_floats", "gradient", "saving"]

_WIDE = Scalar.F32, Scalar.F64


def for_floats(op: Op, tensors: set[str]) -> Op:
    """The op for the types in which the named tensors hold floats."""
    inputs = [each.tensor for each in op.parameters if isinstance(each, TensorParameter)]
    types = [tensor.type for tensor in (*inputs, *op.outputs) if tensor.name in tensors]
    varying = {variable for type_ in types if not type_.always("float") for variable in type_.variables}

    def narrowed(variable: TypeVariable) -> TypeVariable:
        floats = tuple(scalar for scalar in variable.domain if scalar.kind == "float")
        return TypeVariable(variable.name, floats) if variable in varying and floats else variable

    return with_domains(op, {variable: narrowed(variable) for variable in op.type_variables})


def gradient(op: Op, seeds: Mapping[str, str], results: Mapping[str, str], saves: Saving | None = None) -> Op:
    """`seeds` names the new input for each output, and `results` the new output for each input. All hold floats.

    Further inputs take what the op `saves`. It keeps the op's name, docstring and signature, for the caller to replace.
    """
    inputs = {each.name: each.tensor for each in op.parameters if isinstance(each, TensorParameter)}
    given = {
        each: Tensor(seeds[each.name], each.type, each.shape, "input") for each in op.outputs if each.name in seeds
    }
    outputs = {
        inputs[name]: Tensor(own, inputs[name].type, inputs[name].shape, "output") for name, own in results.items()
    }
    variables = list(op.type_variables)
    saved = {
        each.name: Tensor(each.name, _given_type(each.type, variables), each.shape, "input")
        for each in (saves.outputs if saves else ())
    }
    added = [
        TensorParameter(each, tuple(Axes(size, False) for size in items(each.shape)))
        for each in (*given.values(), *saved.values())
    ]
    signed = replace(op, parameters=(*op.parameters, *added), outputs=tuple(outputs.values()), laws=(), examples=())
    signed = replace(signed, type_variables=tuple(variables))
    forward = saves.plain_body if saves else fused(op)

    # The op's own outputs are temps from here on, with the scales that they have by default.
    scales = {
        Attribute(value.type, step.tensor.name, name): value  # type: ignore[arg-type]
        for step in op.steps
        if isinstance(step, Declare)
        for name, value in zip(("scale", "zero_point"), step.quantization, strict=False)
    }
    default = replacing(dict(scales.items()))
    facts = Facts(replace(signed, body=()))
    facts.add_counters(op.body)
    temps = {each: facts.temps.new(each.name, each.type, each.shape) for each in writers(forward)}
    kinks = choices_at_kinks()

    def prepared(block: Block) -> list[Block]:
        *checks, block = unchecked(redirect_stores(redirect_loads(rewrite(block, default), temps), temps), facts)
        return [*checks, *with_terms_apart(rewrite(block, kinks, block.indices), facts)]

    body = each_block(forward, prepared)
    ends = {temps[output]: seed for output, seed in given.items() if output in temps}
    body = unfolded(body, active_tensors(body, outputs, ends), facts)
    body = with_lookups_ahead(body, active_tensors(body, outputs, ends), facts)
    sums = {
        temp: {kind: saved[name] for kind, name in saves.sums[each.name].items()}
        for each, temp in temps.items()
        if saves and each.name in saves.sums
    }
    sweep = Sweep(body, active_tensors(body, outputs, ends), ends, sums, facts)
    for tensor, output in outputs.items():
        sweep.result(tensor, output)

    steps: list[Step] = [
        replace(step, condition=default(step.condition)) if isinstance(step, Require) else step
        for step in op.steps
        if not isinstance(step, Declare)
    ]
    steps += [_same_shape(seed, f"that of {output.name}") for output, seed in given.items()]
    steps += [*(_same_shape(each, "the one that it was saved with") for each in saved.values()), *facts.steps]
    steps += map(Declare, outputs.values())
    derived = drop_dead_stores(replace(signed, steps=tuple(steps), body=(*sweep.forward, *sweep.backward)))
    origin = Origin(op, seeds, results, saves.op if saves else None)
    return Gradient(**{each.name: getattr(derived, each.name) for each in fields(Op)}, origin=origin)


def _given_type(type_: Type, variables: list[TypeVariable]) -> Type:
    """An input's type is fixed or a variable, so one such as `wide(T)` adds a variable of its own."""
    if not type_.variables or type_ in map(variable, variables):
        return type_
    name = "Saved"
    while any(each.name == name and each.domain != _WIDE for each in variables):
        name += "_"
    variables += {TypeVariable(name, _WIDE)} - {*variables}
    return variable(TypeVariable(name, _WIDE))


def _same_shape(seed: Tensor, model: str) -> Require:
    actual: Expr = Attribute(INT, seed.name, "shape")
    message = f"{seed.name} has shape ", actual, f", but must have {model}, ", seed.shape
    return Require(apply("same", actual, seed.shape), message)
