"""What a check finds, and how much it has tried."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from opkiln.reference import Evaluation, Mismatch
from opkiln.testing.drawing.fitting import LARGEST

# A case says too little once this share of its elements has bounds too wide to judge by.
INCONCLUSIVE_ELEMENTS = 0.5
# A check says too little once this share of its cases does.
INCONCLUSIVE_CASES = 0.5


def is_inconclusive(evaluation: Evaluation) -> bool:
    return any(output.inconclusive_share > INCONCLUSIVE_ELEMENTS for output in evaluation.outputs.values())


@dataclass(frozen=True)
class Finding:
    """What went wrong in one case. Shrinking keeps its `kind`."""

    kind: Literal["value", "stray", "inference", "error", "unchecked", "law", "oclgrind", "crash"]
    text: str
    kernels: tuple[str, ...] = ()
    mismatch: Mismatch | None = None
    # For a stray write: the buffer, and the element in it.
    place: tuple[str, int] | None = None


@dataclass(frozen=True)
class Outcome:
    finding: Finding | None = None
    inconclusive: bool = False
    kernels: tuple[str, ...] = ()
    laws_held: tuple[str, ...] = ()


@dataclass
class Tally:
    """The results of any part of an op's check. Parts add up."""

    cases: int = 0
    inconclusive: int = 0
    refusals: int = 0
    examples: int = 0
    builds: int = 0
    # How many cases ran each kernel, and how many upheld each law.
    kernels: Counter[str] = field(default_factory=Counter)
    laws: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    # A line for each kernel that no case could reach, and other remarks.
    unreached: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def count(self, outcome: Outcome) -> None:
        self.cases += 1
        self.inconclusive += outcome.inconclusive
        self.kernels.update(set(outcome.kernels))
        self.laws.update(outcome.laws_held)

    def add(self, other: Tally) -> None:
        self.cases += other.cases
        self.inconclusive += other.inconclusive
        self.refusals += other.refusals
        self.examples += other.examples
        self.builds += other.builds
        self.kernels += other.kernels
        self.laws += other.laws
        self.failures += [text for text in other.failures if text not in self.failures]
        self.unreached += other.unreached
        self.notes += [text for text in other.notes if text not in self.notes]

    def conclude(self) -> None:
        """Fails a check that has shown too little."""
        if self.failures:
            return
        if not self.cases:
            self.unreached.clear()
            self.failures.append(
                "no valid call was found: can all of its `require`s hold at once, "
                f"in a call that goes through at most {LARGEST.work:,} elements?"
            )
        elif self.inconclusive > INCONCLUSIVE_CASES * self.cases:
            self.failures.append(
                f"{self.inconclusive} of {self.cases} cases are inconclusive: their error bounds are too wide to tell "
                "a right result from a wrong one.\nGive the tensors ranges (`x: T[N] in -1.0..1.0`), or rewrite the "
                "spec so that it does not cancel or magnify its own rounding errors."
            )

    def summary(self) -> str:
        counts = {
            "case": self.cases,
            "build": self.builds,
            "kernel": len(self.kernels),
            "refusal": self.refusals,
            "example": self.examples,
            "law": len(self.laws),
        }
        parts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items() if count]
        return ", ".join(parts + [f"{self.inconclusive} inconclusive"] * bool(self.inconclusive))
