"""Holds a call on the GLES device to the reference's bounds."""

import numpy as np

from opkiln import reference
from opkiln.reference.hook import checked_spec
from opkiln_runtime.calls import binding


def assert_within_bounds(op, device, *args, **kwargs):
    """Gives the evaluation, so that a test can see how much its bounds said."""
    definition = op.definition
    bound = binding.bind(definition, args, kwargs)
    checked = next(each for each in checked_spec(op.files, definition.spec).ops if each.name == definition.name)
    arguments = {**bound.arguments, **bound.tensors}
    evaluation = reference.evaluate(checked, bound.types, arguments, precision=reference.BY_LANGUAGE["gles"])
    results = op(*args, **kwargs, device=device)
    results = [results] if isinstance(results, np.ndarray) else results
    for output, result in zip(evaluation.outputs.values(), results, strict=True):
        mismatch = output.compare(result)
        assert mismatch is None, (
            f"{mismatch}, from {[each[mismatch.index] for each in args if np.shape(each) == result.shape]}"
        )
    return evaluation


def schedules(op, device, *args, **kwargs):
    return {launch.schedule for launch in op.plan(*args, **kwargs, device=device).kernels}
