"""What a planner can compute beyond the operations of the language.

Every value is an integer, a truth or a vector of integers. `templates/python/planning.py.j2` defines
each intrinsic, and says what its vectors mean.
"""

from __future__ import annotations

from functools import reduce

from opkiln.ir import build
from opkiln.ir.expressions import Attribute, Expr, Tensor, integer
from opkiln.ir.types import INT, STRING, TRUTH, Scalar, Type, derive

_VECTORS = (
    "row_major embed spread unalign padded table affine whole_box limit collapse lead_with tiles place_affines "
    "place_boxes reach divisor divisors still stack_axes pack_temps "
    "span span_add span_sub span_mul span_div span_mod span_min span_max span_join span_bits span_shl unbounded"
)
_INTEGERS = "dot flat_step ceildiv power_of_two step unit_axis steady_axis tile_count"
_TRUTHS = "is_flat covers is_exact is_steady aligned fits_32_bits"
INTRINSICS: dict[str, tuple[Type, bool]] = {
    **dict.fromkeys(_VECTORS.split(), (INT, True)),
    **dict.fromkeys(_INTEGERS.split(), (INT, False)),
    **dict.fromkeys(_TRUTHS.split(), (TRUTH, False)),
}


class Intrinsic(Expr):
    name: str
    operands: tuple[Expr, ...]

    @property
    def vector(self) -> bool:
        return INTRINSICS[self.name][1]


class TargetFact(Expr):
    """A field of `opkiln_runtime.abi.Target`."""

    name: str


class ItemSize(Expr):
    """How many bytes a type takes."""

    subject: Type


class TypeName(Expr):
    subject: Type


class Window(Expr):
    """The start or the extent of the box that the call writes in an output, once `ReadWindow` has run."""

    tensor: str
    part: str

    @property
    def vector(self) -> bool:
        return True


def intrinsic(name: str, *operands: Expr) -> Expr:
    return Intrinsic(INTRINSICS[name][0], name, operands)


def _bytes(scalar: Scalar) -> int:
    return 4 if scalar is Scalar.TRUTH else scalar.bits // 8


def _largest(*scalars: Scalar) -> Scalar:
    return max(scalars, key=lambda scalar: (_bytes(scalar), scalar is scalar.wide))


def item_size(*subjects: Type) -> Expr:
    """That of the largest."""
    sizes: list[Expr] = []
    for variables in dict.fromkeys(each.variables for each in subjects):
        subject = derive(_largest, *dict.fromkeys(each for each in subjects if each.variables == variables))
        found = set(map(_bytes, subject.scalars))
        sizes.append(integer(found.pop()) if len(found) == 1 else ItemSize(INT, subject))
    return reduce(lambda a, b: build.apply("max", a, b), sizes)


def type_name(subject: Type) -> Expr:
    return TypeName(STRING, subject)


def strides(tensor: Tensor) -> Expr:
    return Attribute(INT, tensor.name, "strides")


def offset(tensor: Tensor) -> Expr:
    return Attribute(INT, tensor.name, "offset")
