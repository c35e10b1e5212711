"""What a gradient remembers of the op that it is derived from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opkiln.ir.program import Op


class Origin:
    """`seeds` names the gradient's input for each output of `forward`, and `results` its output for each input.

    If the gradient reads saved results, `saving` is the op that gives them, under the names of those inputs.
    It is no dataclass, so that what rewrites all parts of an op leaves it alone.
    """

    def __init__(self, forward: Op, seeds: Mapping[str, str], results: Mapping[str, str], saving: Op | None) -> None:
        self.forward, self.seeds, self.results, self.saving = forward, seeds, results, saving


@dataclass(frozen=True)
class Gradient(Op):
    origin: Origin | None = field(default=None, compare=False)
