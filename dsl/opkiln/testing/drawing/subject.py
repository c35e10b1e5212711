"""An op under test: what runs, what it means, and which kernels it has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from opkiln.reference.hook import checked_spec
from opkiln.targets import manifest
from opkiln.testing.drawing.unknowns import Unknowns
from opkiln_runtime import Error, Op
from opkiln_runtime.calls.binding import spellings


@dataclass(frozen=True, eq=False)
class Kernel:
    """One entry of the manifest. Its `form` is "cpu", "gpu" or "any"."""

    name: str
    stage: object
    schedule: str
    form: str
    guard: str
    knobs: Mapping[str, Sequence[int]]


class Subject:
    def __init__(self, op: Op) -> None:
        self.op, self.name = op, op.definition.name
        if op.definition.left_out:
            raise Error(f"{self.name}: a check draws all types that the spec allows; generate it without --type")
        self.checked = next(each for each in checked_spec(op.files, op.definition.spec).ops if each.name == self.name)
        self.unknowns = Unknowns(self.checked)
        # A parameter of the spec may have taken a run option's name.
        self.keywords = {name[1:]: word for word, name in spellings(op.definition).items() if name[0] == "$"}

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return kernels_of(self.op)


def kernels_of(op: Op) -> tuple[Kernel, ...]:
    entries = manifest.read(op.files("manifest.json"))["ops"][op.definition.name]["kernels"]
    return tuple(Kernel(*(each[key] for key in Kernel.__match_args__)) for each in entries)


@lru_cache(maxsize=16)
def subject_of(op: Op) -> Subject:
    if not isinstance(op, Op):
        raise TypeError(f"expected an op, such as opkiln.ops.softmax or opkiln.load(path).name, not {op!r}")
    return Subject(op)
