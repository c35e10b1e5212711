"""The templates in `templates/tile/`: what all kernels share, and the frames that schedules put around an op's work."""

from __future__ import annotations

from collections.abc import Mapping

from jinja2 import Environment

from opkiln.ir.operations import ELEMENTWISE
from opkiln.tile.build import BINARY, UNARY
from opkiln.tile.nodes import Function
from opkiln.tile.reading import Module
from opkiln.tile.rules import RULES

# Each sees those before it.
_SHARED = ("options", "primitives", "nest", "memory", "reductions", "scans", "products", "units", "recurrences")
# Integers wrap and no divisor traps, where C's own operators promise neither.
_SPELLED_OUT = ("add", "sub", "mul", "neg", "mod", "shl", "shr")
OPERATIONS = {
    name: each for name, each in ELEMENTWISE.items() if name in _SPELLED_OUT or name not in (*BINARY, *UNARY, "close")
}

# What a build option is where a planner leaves it out.
DEFAULTS = {"GROUP": 1, "INDEX": 64, "RANK": 8, "VEC": 1, "COARSENING": 1, "TEAM": 1, "LEVEL_SIZE": 64, "STACKED": 1}
_OFF = "GPU STEP ACROSS RAGGED STREAM AHEAD HELD STATE SPLIT STAGED TILE INTERLEAVED ROWS COLUMNS SLAB PANEL SWAP"
_OFF += " MERGING METHOD STEPS PAIRED PATCH DEEP UNITS FLAT ROW_COPY COLUMN_COPY ROW_STEPS COLUMN_STEPS ROUNDED"
_OFF += " WARP_GROUPS PACKING ROUGH_EXP WHOLE_ROWS ONLINE RESIDENT CUT BYTE_DOTS"
DEFAULTS |= dict.fromkeys(_OFF.split(), 0)
DEFAULTS |= {"CHAINS": 1, "CHUNKS": 4, "STAGES": 2}


class Library:
    """Options that are `fixed` have that value in every kernel. Kernels are `to_fold`, or to print as they are."""

    def __init__(self, templates: Environment, fixed: Mapping[str, int], *, to_fold: bool) -> None:
        self._templates, self._fixed, self._to_fold = templates, fixed, to_fold
        self.modules: list[Module] = []
        for name in _SHARED:
            values = {"operations": OPERATIONS, "rules": RULES.values()}
            self.modules.append(self._read(name, values, self.shared if self.modules else None))
        self.frames: dict[str, Module] = {}

    @property
    def shared(self) -> Module:
        return self.modules[-1]

    def has(self, function: Function) -> bool:
        """Whether all kernels share it, as opposed to a frame's or an op's own."""
        return self.shared.owner(function.name) is not None and self.shared[function.name] is function

    def is_generic(self, name: str) -> bool:
        return self.shared.is_generic(name)

    def frame(self, name: str, template: str, **variant: object) -> Module:
        """One `name` always stands for the same template and variant.

        A name of two words is that of a frame which stands within another, and sees its names: the second word's.
        """
        if name not in self.frames:
            outer = self.frames.get(name.partition(" ")[2], self.shared)
            self.frames[name] = self._read(f"frames/{template}", variant, outer)
        return self.frames[name]

    def _read(self, template: str, values: Mapping[str, object], outer: Module | None) -> Module:
        path = f"tile/{template}.tile.j2"
        text = self._templates.get_template(path).render(values)
        return Module(path, text, outer, self._fixed, self._to_fold)
