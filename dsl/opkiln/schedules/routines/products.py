"""What the contraction frame calls in an op: a function for the factors of each side, and one for each sum's step."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir import expressions as ir
from opkiln.ir.build import all_of, apply
from opkiln.ir.types import Scalar, fixed
from opkiln.schedules.lowering.factors import SIDES, factor, so_far
from opkiln.schedules.lowering.nodes import Affine, Given, Position
from opkiln.schedules.lowering.products import Product, given_sum
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.functions import Fns, RoutineBuilder
from opkiln.schedules.routines.lanes import NO_LANES, Lanes
from opkiln.schedules.routines.records import Records
from opkiln.tile.build import binary, coerce, integer, item, member
from opkiln.tile.library import Library
from opkiln.tile.nodes import Assign, Do, Expr, Function, Statement, Variable
from opkiln.tile.reading import Module
from opkiln.tile.types import I32, TRUTH, Buffer, Value, of_spec

# For the name of a frame's variant: an affine, by whether it can change from one sum to another, and is a value.
_LETTERS = {(True, False): "m", (False, False): "s", (True, True): "p", (False, True): "q"}


class _FactorBuilder(RoutineBuilder):
    """One factor is returned. Several go `to` an array, so that they share their reads."""

    to: Variable

    def _ending(self, result: Value | None) -> list[Statement]:
        if result:
            return super()._ending(result)
        scope = self._placement.ending
        statements = self._statements(scope)
        for number, write in enumerate(self._lowered.writes):
            place = item(self.to, integer(number))
            statements.append(Assign(place, coerce(self._value(write.value, scope), place.type)))
        return statements


def share(product: Product) -> int:
    """How many times shorter a run of the blocked sum is than a plain product's, to add as often and copy as much."""
    return max(product.terms, *map(len, product.factors))


def factors_frame(library: Library, product: Product, for_units: bool) -> str:
    """The name of the variant of `frames/factors` that the product needs."""
    is_read = [for_units and bool(product.reads(side)) for side in (0, 1)]
    has_zeros = [is_read[side] and bool(product.bounds(side)) and product.is_zero_outside(side) for side in (0, 1)]
    sides = {
        name: {
            "affines": list(product.affines(side).values()),
            "positions": product.positions(side),
            "count": len(factors),
            "is_bounded": bool(product.bounds(side)),
            "is_read": is_read[side],
            "has_zeros": has_zeros[side],
        }
        for side, (name, factors) in enumerate(zip(SIDES, product.factors, strict=True))
    }
    moving = (
        "".join(_LETTERS[kind] for kind in zip(product.affines(side).values(), product.positions(side), strict=True))
        + ("_padded" if has_zeros[side] else "_bounded" * bool(product.bounds(side)))
        + "_read" * is_read[side]
        for side in (0, 1)
    )
    variant = "factors_" + "_by_".join(moving)
    if product.steps:
        variant += "_{}_by_{}_in_{}_share_{}".format(*map(len, product.factors), product.sums, share(product))
    steps, pairs = _names("add_terms", len(product.steps)), product.pairs * for_units
    if pairs:
        variant = f"unit_{variant}" + "".join(f"_{a}{b}" for a, b in pairs) * bool(steps)
    library.frame(variant, "factors", sides=sides, steps=steps, share=share(product), pairs=pairs)
    return variant


def sums_given(builder: RoutineBuilder, product: Product) -> list[Variable]:
    """The parameters by which the epilogue gets its sums."""
    sums = [Variable(name, _lanes(product)) for name in _names("sum", product.sums)]
    builder.given |= {given_sum(product.type, number).name: each for number, each in enumerate(sums)}
    return sums


def hooks(
    library: Module, records: Records, product: Product, lanes: Lanes, fns: Fns, for_units: bool
) -> dict[str, Function]:
    found, lanes = {}, Lanes("listed", lanes.sources)
    for side, factors in enumerate(product.factors):
        names, bounds, name = records.geometry.affines, product.bounds(side), f"{SIDES[side]}_factor"
        listed = {each: Variable(names[each], library.record("Listed")) for each in product.affines(side)}
        lowered = replace(factors[0], writes=tuple(each.writes[0] for each in factors))
        own = _FactorBuilder(library, records, Body(lowered, lanes, returns=not factors[1:]), fns)
        own.listed.update(listed)
        own.to = Variable("factors", Buffer(_lanes(product), "private", True))
        parameters = [*listed.values(), *[own.interior] * bool(bounds), *[own.to] * bool(factors[1:])]
        found[name] = own.function(
            name, parameters, f"The {SIDES[side]} factor{'s' * bool(factors[1:])} of the sum's terms."
        )
        if bounds:
            found[f"{SIDES[side]}_is_interior"] = _interior_test(library, records, product, side)
        if for_units and product.reads(side):
            found[f"{SIDES[side]}_copy"] = _copy(library, records, product, side, listed)
    for name, lowered in zip(_names("add_terms", len(product.steps)), product.steps, strict=True):
        builder = RoutineBuilder(library, records, Body(lowered, lanes, returns=True), fns)
        given = {so_far(product.type).name: Variable("sum", _lanes(product))}
        for side, factors in enumerate(product.factors):
            for number, label in enumerate(_names(SIDES[side], len(factors))):
                given[factor(product.type, side, number).name] = Variable(label, _lanes(product))
        builder.given |= given
        found[name] = builder.function(name, list(given.values()), "A sum, after one more step.")
    return found


def _interior_test(library: Module, records: Records, product: Product, side: int) -> Function:
    """Holds each affine's highest value in a vector to its upper bounds, and the lowest to its lower ones."""
    names = records.geometry.affines
    listed = {each: Variable(names[each], library.record("Listed")) for each in product.affines(side)}
    ends: dict[str, Expr] = {}

    def at_end(operand: ir.Expr, end: str) -> ir.Expr:
        if not isinstance(operand, Position):
            return operand
        ends[name := f"{names[operand.affine]}_{end}"] = member(listed[operand.affine], end)
        return Given(operand.type, name)

    test = all_of(apply(each.operation, *map(at_end, each.operands, ("high", "low"))) for each in product.bounds(side))
    lowered = product.factors[side][0]
    lowered = replace(lowered, writes=(replace(lowered.writes[0], value=test),))
    builder = RoutineBuilder(library, records, Body(lowered, NO_LANES, returns=True), {})
    builder.given |= ends
    return builder.function(f"{SIDES[side]}_is_interior", list(listed.values()), "Whether no lane is out of bounds.")


def _copy(library: Module, records: Records, product: Product, side: int, listed: dict[Affine, Variable]) -> Function:
    tiles, at, apart = (
        Variable("tiles", Buffer(Value(fixed(Scalar.U32)), "local")),
        Variable("at", I32),
        Variable("apart", I32),
    )
    wanted, body = Variable("wanted", TRUTH), []
    for number, read in enumerate(product.reads(side)):
        to = binary("add", at, binary("mul", integer(number), apart)) if number else at
        source = records.buffer(read.access.tensor), member(listed[read.access.affine], "first")
        body.append(Do(library.call("start_copy", tiles, to, *source, wanted)))
    parameters, purpose = (
        (records.g, records.data, *listed.values(), tiles, at, apart, wanted),
        "Copies them as they are, for matrix units; or zeros, unless they are `wanted`.",
    )
    return Function(f"{SIDES[side]}_copy", "part", parameters, None, tuple(body), comments=(purpose,))


def _lanes(product: Product) -> Value:
    return Value(of_spec(product.type), "many")


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number + 1}" for number in range(count)]
