"""Evaluates a spec's laws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from opkiln.ir.expressions import Apply, walk
from opkiln.ir.program import Law, Op, blocks
from opkiln.reference.hazards import NotFinite
from opkiln.reference.host import Arguments, Host, Quantization, Types, array_of
from opkiln.reference.memory import Contents
from opkiln.reference.precision import OPENCL, Precision, Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.statements import Machine
from opkiln.reference.values import decided

Verdict = Literal["holds", "fails", "skipped"]


def check_law(
    op: Op,
    law: Law,
    types: Types,
    arguments: Arguments,
    quantization: Quantization | None = None,
    *,
    outputs: Mapping[str, Any] | None = None,
    precision: Precision = OPENCL,
    unrounded: bool = False,
) -> Verdict:
    """Whether a law holds for one call, on the reference's outputs or on the given ones.

    It fails only if no rounding that a correct kernel is allowed makes it true. It is skipped where its
    condition is false, where an input or intermediate can be infinite or NaN, and where a read may fail.
    If it is `unrounded`, a code stands for any value that is stored as it, as under `~=`.
    Raises `ArgumentError` if the op refuses the call, or an op that the law calls refuses its own.
    """
    host = Host(op, types, arguments, quantization)
    host.start()
    if law.when.on_host and not host.value(law.when):
        return "skipped"
    stored = [store.value for block in blocks(law.body) for store in block.stores]
    ideal = any(isinstance(node, Apply) and node.operation == "close" for node in walk(law.claim, *stored))
    ideal = ideal or unrounded
    with np.errstate(all="ignore"):
        machine = Machine(host, arguments, Rules(precision, ideal))
        machine.hazards.append(NotFinite(machine.evaluator))
        machine.watch_checks(op.body + law.body, law.when, law.claim)
        machine.run(op.body)
        if any(hazard.possible for hazard in machine.hazards):
            return "skipped"
        for name, array in (outputs or {}).items():
            tensor = next(tensor for tensor in (*op.outputs, *op.inout) if tensor.name == name)
            given = Contents.of(array_of(array), tensor.type.at(host.types), machine.evaluator.rules)
            if not given.finite:
                return "fails"
            machine.tensors[tensor] = given.as_uncertain_as(machine.contents(tensor)) if ideal else given
        if not decided(machine.evaluator.value(law.when, Scope())):
            return "skipped"
        host.run(law.steps)
        machine.run(law.body)
        scope = Scope()
        if any(hazard.possible or hazard.met(law.claim, scope).high.any() for hazard in machine.hazards):
            return "skipped"
        if machine.evaluator.value(law.claim, scope).high.all():
            return "holds"
        # Unclamped codes have 32 bits, so the interval of one near those ends may have lost its value.
        codes = [each.elements for own, each in machine.tensors.items() if own.type.at(host.types).kind == "quantized"]
        is_lost = any((each.low < -(1 << 30)).any() or (each.high > 1 << 30).any() for each in codes)
        return "skipped" if is_lost else "fails"
