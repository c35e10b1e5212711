"""Runs the `example`s of a spec."""

from __future__ import annotations

from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.program import Example, TensorLiteral
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.reference.formats import dtype_of, encode
from opkiln.testing.drawing import cases
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.values import Array
from opkiln_runtime import ArgumentError
from opkiln_runtime.calls import binding
from opkiln_runtime.host import HostTensor


def check_example(subject: Subject, example: Example) -> tuple[str | None, Case | None]:
    """Holds an example against the reference. Gives what is wrong, and the call if it is valid."""
    case = None
    try:
        case = _case(subject, example)
        evaluation = cases.evaluate(subject, case)
        error = evaluation.fault
    except ArgumentError as refusal:
        error = str(refusal)
    if example.fails is not None:
        outcome = "the call succeeds" if error is None else f"it fails with: {error}"
        problem = (
            None if example.fails in (error or "") and error else f'should fail with "{example.fails}", but {outcome}'
        )
    elif error is not None:
        problem = f"fails: {error}"
    else:
        found = (_difference(evaluation.outputs[name], literal) for name, literal in example.outputs)
        problem = next(filter(None, found), None)
    return problem and f"{example.where}: the example {problem}", case


def _case(subject: Subject, example: Example) -> Case:
    bound = binding.bind(subject.op.definition, (), {name: _argument(value) for name, value in example.arguments})
    tensors = {name: each for name, each in bound.tensors.items() if isinstance(each, HostTensor)}
    case = Case(
        types={name: BY_NAME[each] for name, each in bound.types.items()},
        choices={},
        inputs={name: each.layout for name, each in tensors.items()},
        outputs={},
        settings={name: each for name, each in bound.arguments.items() if name not in tensors and each is not None},
        options=bound.options,
        data={name: each.array for name, each in tensors.items()},
    )
    subject.op.plan(**case.keywords(subject, case.inputs))
    return cases.with_outputs(subject, case)


def _argument(value: Any) -> Any:
    if not isinstance(value, TensorLiteral):
        return str(value) if isinstance(value, Scalar) else value
    if value.dtype is None:
        return value.values
    return HostTensor(_array(value, BY_NAME[value.dtype]), value.dtype, value.scale or 1.0, value.zero_point or 0)


def _array(literal: TensorLiteral, type_: Scalar) -> Array:
    if type_.kind == "float":
        with np.errstate(all="ignore"):
            return np.asarray(encode(np.array(literal.values, np.float64), type_))
    return np.array(literal.values, dtype_of(type_))


def _difference(output: reference.Output, literal: TensorLiteral) -> str | None:
    name, written = output.name, np.array(literal.values, object)
    if literal.dtype not in (None, str(output.type)):
        return f"has {name} as {literal.dtype}, but the spec gives {output.type}"
    # Nested lists cannot spell the axes behind an empty one.
    if written.shape != output.array.shape and (written.size or output.array.size):
        return f"has {name} in shape {written.shape}, but the spec gives {output.array.shape}"
    scale = output.scale if literal.scale is None else float(np.float32(literal.scale))
    if scale != output.scale or literal.zero_point not in (None, output.zero_point):
        return f"has another scale or zero point for {name} than the spec's, {output.scale} and {output.zero_point}"
    if output.type.kind != "float":
        wrong = ~((output.low <= written) & (written <= output.high)) if written.size else np.zeros((), bool)
    else:
        # An example cannot spell a NaN's bits, and `~=` does not tell the zeros apart.
        numbers = _array(literal, output.type).astype(np.float64).reshape(output.array.shape)
        wrong = ~(((output.low <= numbers) & (numbers <= output.high)) | (output.nan & np.isnan(numbers)))
    if not np.any(wrong):
        return None
    at = np.unravel_index(np.argmax(wrong), np.shape(wrong))
    return f"has {name}[{', '.join(map(str, at)) or '()'}] = {written[at]}, but the spec gives {output.array[at]}"
