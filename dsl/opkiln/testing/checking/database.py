"""Keeps failing calls in Hypothesis's example database, for the next check to try first.

An entry is the call itself with what it pins, so it means the same under another seed and after the spec has changed.
It is JSON, since a database may be shared.
"""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from hypothesis import settings

from opkiln.ir.types import BY_NAME
from opkiln.testing.drawing import cases
from opkiln.testing.drawing.arrangement import Arrangement, View
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln_runtime import ArgumentError, Op
from opkiln_runtime.abi import Layout
from opkiln_runtime.steering import Steering

_FORMAT = 1


class Database:
    """One op's entries, in the database that Hypothesis's settings name. `tested` is a device's or callable's name."""

    def __init__(self, op: Op, tested: str) -> None:
        own = op.definition
        signature = [(each.name, each.kind, each.type, each.choices, each.name in own.inout) for each in own.parameters]
        self._key = repr(("opkiln", _FORMAT, own.spec, own.name, signature, own.type_variables, tested)).encode()
        self._database = settings().database

    def fetch(self) -> list[bytes]:
        """The shortest first."""
        found = () if self._database is None else self._database.fetch(self._key)
        return sorted(found, key=lambda entry: (len(entry), entry))

    def save(self, entry: bytes) -> None:
        if self._database is not None:
            self._database.save(self._key, entry)

    def delete(self, entry: bytes) -> None:
        if self._database is not None:
            self._database.delete(self._key, entry)


@dataclass(frozen=True, eq=False)
class Kept:
    case: Case
    steering: Steering = field(default_factory=Steering)

    def statics(self, subject: Subject) -> Statics:
        static = {name: value for name, value in self.case.choices.items() if name in subject.unknowns.static}
        return Statics(self.case.types, static)

    def entry(self) -> bytes:
        case, steering = self.case, self.steering
        kernels = None if steering.kernels is None else sorted(steering.kernels)
        parts = {
            "types": {name: str(each) for name, each in case.types.items()},
            **{name: getattr(case, name) for name in ("choices", "inputs", "settings", "options")},
            "data": {name: base64.b64encode(each.tobytes()).decode() for name, each in case.data.items()},
            "arrangement": asdict(case.arrangement),
            "steering": (steering.gpu, kernels, list(steering.knobs.items()), steering.options),
        }
        return json.dumps(parts, default=np.generic.item).encode()


def read(subject: Subject, entry: bytes) -> Kept | None:
    """None if the entry is damaged, or if the spec no longer takes its call."""
    try:
        parts = _with_tuples(json.loads(entry))
        inputs = {name: Layout(*each) for name, each in parts["inputs"].items()}
        data = {
            name: np.frombuffer(base64.b64decode(parts["data"][name]), Memory.held(each)).reshape(each.shape).copy()
            for name, each in inputs.items()
        }
        views = {name: View(**each) for name, each in parts["arrangement"]["views"].items()}
        arrangement = Arrangement(**parts["arrangement"] | {"views": views})
        types = {name: BY_NAME[each] for name, each in parts["types"].items()}
        case = Case(types, parts["choices"], inputs, {}, parts["settings"], parts["options"], data, arrangement)
        case = cases.with_outputs(subject, case)
        gpu, kernels, knobs, options = parts["steering"]
        steering = Steering(gpu, None if kernels is None else frozenset(kernels), dict(knobs), options=options)
    except (ArgumentError, AttributeError, KeyError, TypeError, ValueError):
        return None
    return Kept(case, steering) if _fits(subject, case) else None


def _fits(subject: Subject, case: Case) -> bool:
    """Whether the outputs that the spec has now can lie where the entry puts them."""
    first, shared = next(iter(case.written.values())), case.arrangement.shared
    windows = subject.op.definition.windows and len({each.shape for each in case.outputs.values()}) == 1
    return (windows or not case.arrangement.margins) and (shared is None or case.inputs[shared].dtype == first.dtype)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
