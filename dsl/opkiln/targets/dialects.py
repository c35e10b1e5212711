"""The kernel languages. Passes, lowering, schedules, planners and the tile IR are the same for all of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jinja2 import Environment

from opkiln.ir.types import Scalar
from opkiln.schedules.abilities import Abilities
from opkiln.targets.files import Packager
from opkiln.targets.gles import package as gles
from opkiln.targets.gles.lanes import LANES
from opkiln.targets.opencl import package as opencl


@dataclass(frozen=True)
class Dialect:
    # The target's name, which is also that of its folder of templates.
    name: str
    suffix: str
    abilities: Abilities
    # It takes the templates, and the one form that a package has, if it has not both.
    packager: Callable[[Environment, str | None], Packager]


# A shader's loops over a tile of sums are written out, so it has one tile. This one fits the least that OpenGL ES
# promises: groups of 128 work-items, and 16 KB of local memory.
_GLES_PRODUCT_TILE = {"ROWS": 64, "COLUMNS": 64, "SLAB": 8}

OPENCL = Dialect("opencl", ".cl", Abilities(), opencl.Packager)
GLES = Dialect(
    "gles",
    ".glsl",
    Abilities(
        cpu_forms=False,
        pinned={"ACROSS": 0, "COARSENING": 1, "RAGGED": 0, "RANK": 4, "TILE": 32, "INDEX": 32} | _GLES_PRODUCT_TILE,
        widths=(1, LANES),
        missing_types=frozenset({Scalar.F64}),
        counts_rounds=True,
    ),
    gles.Packager,
)

DIALECTS = {each.name: each for each in (OPENCL, GLES)}
