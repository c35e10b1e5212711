"""The plain source of a planned call."""

from __future__ import annotations

from opkiln.reference.hook import checked_spec
from opkiln.targets.opencl.plain import Plain, plain_source
from opkiln.targets.package import Generator
from opkiln.targets.text import environment
from opkiln_runtime import Error, Op, Plan


def source_of(op: Op, plan: Plan) -> Plain:
    """The op's package must come from this release, whose kernels its planner then names."""
    target = plan.device._traits.target
    if target.language != "opencl":
        raise Error(f"plain source is OpenCL C, and {plan.device.name} runs shaders: name an OpenCL device")
    (checked,) = (each for each in checked_spec(op.files, op.definition.spec).ops if each.name == op.definition.name)
    return plain_source(environment(None), Generator().scheduled(checked), plan.kernels, target.local_bytes)
