"""The kernel languages. Passes, lowering, schedules and planners are the same for all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opkiln.emit import c_types, glsl_expressions, glsl_types, opencl_expressions
from opkiln.emit.c_like import CLikePrinter
from opkiln.emit.c_types import TypeNames
from opkiln.ir.types import Scalar
from opkiln.kernel.geometry import Geometry
from opkiln.schedules.abilities import Abilities


@dataclass(frozen=True)
class Dialect:
    # The target's name, which is also that of its folder of templates.
    name: str
    suffix: str
    abilities: Abilities
    type_names: Callable[[], TypeNames]
    printer: Callable[[TypeNames, str, Geometry], CLikePrinter]
    # What the prelude's template is rendered with.
    tables: Mapping[str, object]
    # The words that no variable may be named, beside the prelude's functions and macros.
    keywords: str

    def template(self, stem: str) -> str:
        return f"{self.name}/{stem}{self.suffix}.j2"


_C_KEYWORDS = """
    asm break case const continue default do double else enum extern float for goto if inline int long return short
    sizeof static struct switch typedef union unsigned void volatile while restrict uniform true false defined main
"""

OPENCL = Dialect(
    "opencl",
    ".cl",
    Abilities(),
    TypeNames,
    opencl_expressions.Printer,
    {
        "types": c_types.rows(),
        "kinds": c_types.kind_tests(),
        "typed_operations": opencl_expressions.TYPED_OPERATIONS,
        "own_functions": opencl_expressions.OWN_FUNCTIONS,
    },
    f"""{_C_KEYWORDS}
    auto char register signed typeof global local constant private generic kernel read_only write_only read_write pipe
    complex imaginary vec_step linux unix
    """,
)

_TEXTURES = " ".join(
    f"{sign}{kind}{shape}"
    for sign in ("", "i", "u")
    for kind in ("sampler", "image")
    for base in ("1D", "2D", "3D", "Cube", "2DRect", "3DRect", "2DMS", "Buffer", "ExternalOES")
    for shape in (base, f"{base}Array", f"{base}Shadow", f"{base}ArrayShadow")
)

GLES = Dialect(
    "gles",
    ".glsl",
    Abilities(
        schedules=frozenset({"general", "map", "stencil", "transpose", "row", "column", "split"}),
        cpu_forms=False,
        pinned={"VEC": 1, "STEP": 0, "ACROSS": 0, "LAYERS": 1, "RAGGED": 0, "RANK": 4, "TILE": 32, "INDEX": 32},
        missing_types=frozenset({Scalar.F64}),
        counts_rounds=True,
    ),
    glsl_types.GlslTypeNames,
    glsl_expressions.Printer,
    {"types": glsl_types.rows(), "kinds": c_types.kind_tests()},
    f"""{_C_KEYWORDS} {_TEXTURES}
    active attribute buffer cast centroid class coherent common discard external filter fixed flat highp in inout input
    interface invariant layout lowp mediump namespace noinline noperspective out output packed partition patch precise
    precision public readonly resource row_major sample shared smooth subroutine superp template this using varying
    writeonly hvec2 hvec3 hvec4 fvec2 fvec3 fvec4 length
    compute words launch scratch address Axes Words Ladder Nest Form Box Divisor Slot Reach
    """,
)

DIALECTS = {each.name: each for each in (OPENCL, GLES)}
