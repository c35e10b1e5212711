"""How shaders spell types. GLSL ES has no token pasting, so its prelude tells types apart by overloading."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.ir.types import STORABLE, Scalar, TypeVariable
from opkiln.targets.type_names import TypeNames, option_of, tag

# A 64-bit integer is a pair of words, the low one first. f64 is only there so that code which never runs compiles.
_BUILT_IN = {
    Scalar.TRUTH: "bool", Scalar.I32: "int", Scalar.STRING: "int", Scalar.U32: "uint", Scalar.F32: "float",
    Scalar.F64: "float", Scalar.I64: "ivec2", Scalar.U64: "uvec2",
}  # fmt: skip


def glsl_name(scalar: Scalar) -> str:
    """A type of less than 32 bits is a struct."""
    return _BUILT_IN.get(scalar) or tag(scalar).upper()


@dataclass(frozen=True)
class Row:
    """What the prelude knows of a type."""

    tag: str
    name: str
    wide: str
    scalar: Scalar


def rows() -> list[Row]:
    return [Row(tag(each), glsl_name(each), glsl_name(each.wide), each) for each in STORABLE]


class GlslTypeNames(TypeNames):
    """A vector is an array, and so needs no name."""

    def fixed(self, scalar: Scalar, many: bool) -> str:
        return glsl_name(scalar)

    def _own(self, each: TypeVariable, wide: bool) -> str:
        return f"{'WIDE' if wide else 'STORED'}({option_of(each)})"

    def _derived(self, stem: str) -> list[str]:
        return []
