"""A concrete type as OpenCL C spells it, for the templates of primitives."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.ir.types import BY_NAME, STORABLE, Scalar
from opkiln.targets.type_names import tag
from opkiln.tile.types import size_of, unsigned

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
ALL = (*STORABLE, Scalar.TRUTH)


def integer_literal(value: int, scalar: Scalar) -> str:
    suffix = ("" if scalar.signed or scalar.bits < 32 else "u") + ("L" if scalar.bits == 64 else "")
    if value == scalar.limits[0] < 0 and scalar.bits >= 32:
        # The lowest value has no literal: its magnitude does not fit.
        return "INT_MIN" if scalar.bits == 32 else "LONG_MIN"
    return f"{value}{suffix}"


@dataclass(frozen=True)
class Spelled:
    """A scalar, or a vector if `many`. In a package a vector has VEC lanes; in plain source, `count` of them."""

    scalar: Scalar
    many: bool = False
    count: int | None = None

    def __str__(self) -> str:
        if self.count is None:
            return self.tag + "_v" * self.many
        return self.sized(self.c) if self._has_lanes or self.scalar is not Scalar.TRUTH else "bool"

    @property
    def _has_lanes(self) -> bool:
        return self.many and self.count != 1

    @property
    def tag(self) -> str:
        return tag(self.scalar)

    @property
    def number(self) -> int:
        return ALL.index(self.scalar) + 1

    @property
    def kind(self) -> str:
        return self.scalar.kind

    @property
    def bits(self) -> int:
        return 8 * size_of(self.scalar)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.scalar.signed

    @property
    def c(self) -> str:
        """The C type of one lane."""
        if self.is_float:
            return {16: "ushort", 32: "float", 64: "double"}[self.bits]
        return ("" if self.is_signed or self.scalar is Scalar.TRUTH else "u") + _INTEGERS[self.bits]

    @property
    def limits(self) -> tuple[int, int]:
        return self.scalar.limits

    @property
    def low(self) -> str:
        text = "-INFINITY" if self.is_float else integer_literal(self.limits[0], self.scalar)
        return f"({text})" if text[0] == "-" else text

    @property
    def high(self) -> str:
        return "INFINITY" if self.is_float else integer_literal(self.limits[1], self.scalar)

    @property
    def one(self) -> Spelled:
        return replace(self, many=False)

    @property
    def lanes(self) -> Spelled:
        return replace(self, many=True)

    @property
    def wide(self) -> Spelled:
        return replace(self, scalar=self.scalar.wide)

    @property
    def signed(self) -> Spelled:
        """The signed integer of the same size."""
        return self.like(f"i{self.bits}")

    @property
    def unsigned(self) -> Spelled:
        return replace(self, scalar=unsigned(self.scalar))

    def like(self, name: str) -> Spelled:
        """Another type, of this width."""
        return replace(self, scalar=BY_NAME.get(name, Scalar.TRUTH))

    @property
    def by_lane(self) -> str:
        """A union of the vector, `all`, and its array `lane`."""
        if self.count is None:
            return f"BY_LANE({self.one})"
        return f"union {{ {self} all; {self.c} lane[{self.count}]; }}"

    def sized(self, name: str, suffix: str = "") -> str:
        """A built-in's name for this width, such as `vload4`."""
        if not self._has_lanes:
            return name + suffix
        if self.count is None:
            return f"CAT(VECTOR({name}), {suffix})" if suffix else f"VECTOR({name})"
        return f"{name}{self.count}{suffix}"

    def cast(self, value: str) -> str:
        if not self._has_lanes:
            return f"({self})({value})"
        return f"CAST({self}, {value})" if self.count is None else f"convert_{self}({value})"

    def from_bits(self, value: str) -> str:
        return f"{self.sized(f'as_{self.c}')}({value})"

    def mask(self, comparison: str) -> str:
        """A comparison of such values as a truth. Its lanes are as wide as theirs, where a truth's have 32 bits."""
        return self.like("truth").cast(comparison) if self._has_lanes and self.bits != 32 else comparison

    def lane_by_lane(self, function: str, *operands: Spelled) -> str:
        """The definition of a function to this type that calls a scalar one for each lane."""
        named = dict(zip("abc", operands, strict=False))
        lines = [
            f"INLINE {self} NAME({', '.join(f'{type_} {name}' for name, type_ in named.items())}) {{",
            *(f"    const {type_.by_lane} {name}_lanes = {{{name}}};" for name, type_ in named.items()),
            f"    {self.by_lane} made;",
            "    UNROLL for (int lane = 0; lane < VEC; lane++) "
            f"made.lane[lane] = {function}({', '.join(f'{name}_lanes.lane[lane]' for name in named)});",
            "    return made.all;",
            "}",
        ]
        return "\n".join(lines)
