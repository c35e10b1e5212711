"""Valid calls on NumPy arrays, for Hypothesis and for Python implementations of a spec."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from opkiln.ir.expressions import Checked, walk
from opkiln.ir.program import blocks
from opkiln.ir.types import BY_NAME, STORABLE, Scalar
from opkiln.reference.formats import dtype_of
from opkiln.testing.drawing import arrangement, cases, solving
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Choices, Statics
from opkiln_runtime.dtypes import CODES, type_name
from opkiln_runtime.host import HostTensor

# The types that a plain NumPy array can hold.
PLAIN_TYPES = tuple(scalar for scalar in STORABLE if scalar.kind != "quantized" and scalar is not Scalar.BF16)
_ATTEMPTS = 8


def named_types(types: Collection[Any]) -> tuple[Scalar, ...]:
    """Types from their names in a spec, in NumPy or in torch."""
    return tuple(BY_NAME[type_name(each)] for each in ([types] if isinstance(types, str) else types))


def host_statics(
    subject: Subject, types: Collection[Scalar] | None, count: int, seed: int, limits: Limits, fixed: Choices
) -> list[Statics]:
    """Up to `count` different statics that have a valid call. By default they keep to NumPy's own types if they can."""
    found: dict[str, Statics] = {}
    for among in (PLAIN_TYPES, STORABLE) if types is None else (types,):
        coverage = Coverage(Random(f"{seed} {subject.name}"))
        for _ in range(count):
            partial = valid_statics(subject, coverage, among, limits, fixed)
            if partial is None:
                break
            coverage.note(partial.statics)
            found.setdefault(repr(partial.statics), partial.statics)
        if found:
            return list(found.values())
    wanted = "" if types is None else f" in the types {', '.join(map(str, types))}"
    raise ValueError(f"{subject.name}: no valid call was found{wanted}")


def host_case(
    subject: Subject, statics: Statics, rng: Random, limits: Limits, size: str, kind: str, style: str
) -> Case | None:
    """A valid call in which no read is out of range."""
    for attempt in range(_ATTEMPTS):
        partial = solving.construct(subject.unknowns, statics, rng, limits, "small" if attempt > 3 else size)
        case = cases.outline(subject, partial) if partial else None
        if partial is None or case is None:
            continue
        views = arrangement.draw_views(rng, style, case.unwritten, list(case.written))
        case = cases.filled(
            subject, partial, replace(case, arrangement=arrangement.Arrangement(views, guard=0)), rng, kind
        )
        if not may_fault(subject, case):
            return case
    return None


def may_fault(subject: Subject, case: Case) -> bool:
    stored = [store.value for block in blocks(subject.checked.body) for store in block.stores]
    return any(isinstance(node, Checked) for node in walk(*stored)) and bool(cases.evaluate(subject, case).faults)


def host_keywords(subject: Subject, case: Case, tensors: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A case's arguments, with its inputs as fresh NumPy views, or as the given stand-ins."""
    if tensors is None:
        memory = Memory(case)
        buffers, tensors = memory.initial(), {}
        for name, layout in case.inputs.items():
            view = memory.places[name].within(buffers[name])
            tensors[name] = HostTensor(view, layout.dtype, *layout[4:]) if layout.dtype in CODES else view
    dtype: str | np.dtype[Any] | None = case.options.get("dtype")
    if isinstance(dtype, str) and dtype not in CODES:
        dtype = dtype_of(BY_NAME[dtype])
    return case.keywords(subject, tensors, dtype=dtype)
