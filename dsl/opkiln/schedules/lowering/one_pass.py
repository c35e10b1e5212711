"""Lowers the parts of a one-pass block, each as a function that its frame calls."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

from opkiln.ir import build
from opkiln.ir.build import ZERO, apply, convert
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Const, Expr, Index, Named, new_index, walk
from opkiln.ir.products import MultiplyAdd, RoundedProduct
from opkiln.ir.program import Block
from opkiln.ir.types import F32, I32, TRUTH, Type, derive
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.one_pass import OnePass, unchecked
from opkiln.passes.editing import replacing, rewrite
from opkiln.schedules.lowering.blocks import BlockLowering, lone_value
from opkiln.schedules.lowering.faults import NO_FAULT
from opkiln.schedules.lowering.key_ranges import key_range
from opkiln.schedules.lowering.nodes import Field, Given, Host, Lowered, Option
from opkiln.schedules.lowering.row_faults import RowFaults
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.lowering.units import Read, is_widened, plain_read, unit_type

# For the filter, and as many for the score. Each doubles the builds that an op can have.
_MOST_OPTIONS = 3
DOTS = ("", "second_")


@dataclass(frozen=True)
class Parts:
    # The block, with `weighted`, `top`, `total` and `fault` given to it.
    epilogue: Lowered
    # Lowered values, by the name of their hook.
    values: dict[str, Expr]
    # The indices of the loops, and what the frame gives.
    names: dict[str, Index | Given]

    def alone(self, name: str) -> Lowered:
        """The body of a hook that gives a value."""
        return lone_value(self.epilogue.writes[0].place, self.values[name], self.epilogue.names)

    @property
    def dots(self) -> tuple[str, ...]:
        """What goes before the names that belong to each of the score's sums."""
        return tuple(each for each in DOTS if f"{each}dot" in self.names)

    @cached_property
    def unit_type(self) -> Type:
        """The format in which matrix units can take all products' factors; else `f32`."""
        step, operands = self.values["add_term"], {self.names["left"], self.names["right"]}
        if not isinstance(step, MultiplyAdd) or set(step.children) != {self.names["sum"], *operands}:
            return F32
        widest = derive(lambda a, b: max(a, b, key=lambda each: each.bits), step.type, self.values["value_at"].type)
        factors = [*(dot + side for dot in self.dots for side in ("left", "right")), "value"]
        return unit_type(widest, [self.alone(f"{name}_at") for name in factors])

    @cached_property
    def lines(self) -> dict[str, Read]:
        """A key's `right` operands and `value`s, if they and the keys are evenly spaced elements.

        Their index is the first term.
        """
        found = {}
        indices = {f"{dot}right": self.names[f"{dot}inner"] for dot in self.dots} | {"value": self.names["column"]}
        for name, along in indices.items():
            part = self.alone(f"{name}_at")
            if not is_widened(part) or not (read := plain_read(part, with_terms=True)):
                continue
            pairs = sorted(zip(read.access.terms, read.access.factors, strict=True), key=lambda n: n[0] is not along)
            if all(
                [term for term, _ in pairs if index in walk(term)] == [index] for index in (along, self.names["key"])
            ):
                terms, factors = zip(*pairs, strict=True)
                found[name] = replace(read, access=replace(read.access, terms=terms, factors=factors))
        return found


def lower_parts(found: OnePass, checked: Block, window: tuple[Expr, Expr]) -> Parts:
    """`checked` is the block with its checks, and `window` the start and extent of its columns."""
    real, softmax, dots = found.value.type, found.softmax, dict(zip(DOTS, found.dots, strict=False))
    dot = found.dots[0]
    column = new_index(found.column.name, window[1])
    at_column = replacing({found.column: build.add(window[0], column)})
    names = ("sum", "left", "right", *(f"{each}dot" for each in dots))
    types: dict[str, Type] = dict.fromkeys(names, dot.total.type)
    of_keys = {f"statistic_{n}": each for n, each in enumerate(found.statistics)}
    of_rows = {f"own_{n}": each for n, each in enumerate(found.row_statistics)}
    types |= dict.fromkeys(("gap", "weighted", "top", "total", *of_keys, *of_rows), real)
    types |= {"fault": I32, "inside": TRUTH}
    given = {name: Given(type_, name) for name, type_ in types.items()}
    statistics: dict[Expr, Expr] = {}
    if softmax:
        statistics |= {each: convert(given["top"], each.type) for each in softmax.tops}
        statistics |= {each: convert(given["total"], each.type) for each in softmax.totals}

    faults = RowFaults(*map(at_column, roots(checked)), over=column)
    first, stop, settled = key_range(found)
    inside = given["inside"]
    tests = {test: _settled(test, holds, apply("and", inside, when)) for test, (holds, when) in settled.items()}
    counts = [apply("le", found.start, found.key)] * (found.start is not ZERO)
    counts += [apply("lt", found.key, found.stop)] * (not found.stop.on_host)
    totals: dict[Expr, Expr] = {each.total: given[f"{name}dot"] for name, each in dots.items()}
    tests |= {each: convert(given[name], each.type) for name, each in of_keys.items()}
    owned: dict[Expr, Expr] = {each: convert(given[name], each.type) for name, each in of_rows.items()}
    values = {
        **{f"{name}_at": convert(each, real) for name, each in (of_keys | of_rows).items()},
        "width_of": column.extent,
        "common_keys": ZERO if found.filtered else found.stop,
        "first_key": first,
        "stop_key": stop,
        "add_term": _added(given["sum"], dot.total.term, {dot.left: given["left"], dot.right: given["right"]}),
        "counts_at": build.all_of([*(apply("or", inside, each) for each in counts), _put(found.condition, tests)]),
        "score_at": convert(_put(found.score, totals | owned | tests), real),
        "value_at": at_column(found.value),
        "fault_of": build.substitute(unchecked(faults.fault), statistics),
    }
    indices = {"key": found.key, "column": column}
    for name, each in dots.items():
        inner = indices[f"{name}inner"] = each.total.indices[0]
        values |= {f"{name}depth_of": inner.extent, f"{name}left_at": each.left, f"{name}right_at": each.right}
    if softmax:
        gap = convert(given["gap"], softmax.gap.type)
        values["weight_of"] = convert(build.substitute(softmax.weight, {softmax.gap: gap}), real)
    outer = tuple(index for index in found.block.indices if index is not found.column)
    epilogue = rewrite(
        found.block, replacing(statistics | ({found.weighted: given["weighted"]} if found.weighted else {}))
    )
    lowering = BlockLowering(rewrite(epilogue, at_column, outer), None, fast=False)
    lowered = lowering.run(None, {})
    if faults.fault is not NO_FAULT:
        lowered = replace(lowered, fault=given["fault"], fault_messages=tuple(faults.messages), interior_is_safe=False)
    parts = Parts(
        lowered,
        {name: lowering.lower(value) for name, value in values.items()},
        {**given, **{name: lowering.index(each) for name, each in indices.items()}},
    )
    parts.values["score_at"] = _with_reciprocals(parts.values["score_at"])
    parts.values.update(_with_options({name: parts.values[name] for name in ("counts_at", "score_at")}, inside))
    copied = (*(f"{name}right" for name in dots), "value")
    parts.values.update({f"{name}_address": _address(parts.lines.get(name)) for name in copied})
    return parts


def _settled(test: Expr, holds: bool, when: Expr) -> Expr:
    return apply("or", when, test) if holds else apply("and", apply("not", when), test)


def _put(root: Expr, values: dict[Expr, Expr]) -> Expr:
    """Nothing within the values is replaced."""

    @cache
    def visit(node: Expr) -> Expr:
        return values.get(node) or build.rebuild(node, visit)

    return visit(root)


def _with_reciprocals(score: Expr) -> Expr:
    """A division by a host value becomes a product, well within its allowed error. The host makes the factor."""

    def multiplied(node: Expr) -> Expr:
        if not (isinstance(node, Apply) and node.operation == "div" and not node.on_host and node.operands[1].on_host):
            return node
        dividend, divisor = node.operands[0], to_host(node.operands[1])
        size = apply("abs", divisor)
        limits = apply("lt", Const(node.type, 2.0**-100), size), apply("lt", size, Const(node.type, 2.0**100))
        is_moderate, one = build.all_of(limits), Const(node.type, 1.0)
        reciprocal = Named(node.type, "reciprocal", apply("div", one, build.select(is_moderate, divisor, one)))
        product = RoundedProduct(node.type, dividend, Field(node.type, Host(reciprocal)))
        return build.select(Field(TRUTH, Host(is_moderate)), product, node)

    return build.rewriter(multiplied)(score)


def _with_options(values: dict[str, Expr], inside: Given) -> dict[str, Expr]:
    """The host's conditions that every score would test become build options."""
    tests: dict[Field, None] = {}
    for value in values.values():
        nodes = walk(build.substitute(value, {inside: TRUE}))
        own = [node for node in nodes if isinstance(node, Field) and node.type == TRUTH and node not in tests]
        tests |= dict.fromkeys(own[:_MOST_OPTIONS])
    options: dict[Expr, Expr] = {
        each: Option(TRUTH, f"score_case_{number + 1}", each.host) for number, each in enumerate(tests)
    }
    return {name: build.substitute(value, options) for name, value in values.items()}


def _address(read: Read | None) -> Expr:
    if read is None:
        return ZERO
    return reduce(build.add, (read.access.position, *map(build.mul, read.access.terms, read.access.factors)))


def _added(total: Expr, term: Expr, operands: dict[Expr, Expr]) -> Expr:
    term = bare(build.substitute(term, operands))
    if isinstance(term, Apply) and term.operation == "mul":
        return MultiplyAdd(total.type, term.operands[0], term.operands[1], total)
    return build.add(total, term)
