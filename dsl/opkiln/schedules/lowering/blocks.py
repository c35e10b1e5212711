"""Lowers one block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, repeat

from opkiln.host import intrinsics
from opkiln.host.intrinsics import intrinsic
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Accumulator,
    Apply,
    Attribute,
    Checked,
    Const,
    Convert,
    Expr,
    Fold,
    Index,
    Load,
    Named,
    Passed,
    Rare,
    Reduce,
    Returned,
    Symbol,
    Tensor,
    TypeTest,
    Widen,
    integer,
    new_index,
    walk,
)
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.products import RoundedProduct
from opkiln.ir.program import Block
from opkiln.ir.types import CLASSES, I32, I64, INT, TRUTH, Scalar
from opkiln.schedules.lowering import vectors
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.faults import NO_FAULT, Faults
from opkiln.schedules.lowering.folds import joining
from opkiln.schedules.lowering.interleaving import interleaved, spacing
from opkiln.schedules.lowering.nodes import (
    Access,
    Affine,
    Field,
    Host,
    InBox,
    Interior,
    Limit,
    Lookup,
    Lowered,
    OnlyIf,
    Option,
    Position,
    Quotient,
    Rarely,
    Watch,
    Write,
)
from opkiln.schedules.lowering.spans import Spans
from opkiln.schedules.lowering.static import Statics, conjuncts, is_function, is_index, option

# A vector of unknown length that a kernel indexes is a shape or is like one.
MAX_RANK = 8
INTERIOR = Interior(TRUTH)
# A kernel has 32-bit indices only if its planner has shown that every `int` fits.
NO_INT_WRAPS = TypeTest(TRUTH, INT, frozenset({Scalar.I32}))
# Counts through the elements of a group's limits. No spec can spell this name.
AXIS = Symbol(INT, "axis ")


def lower_exactly(
    block: Block, sweep: Index | None, window: tuple[Expr, Expr] | None, masks: Sequence[Expr] = ()
) -> Lowered:
    """For the general kernel: right for any strides, and for any `window` (start, extent) on the sweep index.

    Without one, there may be `masks`: for each store, the condition under which it is made.
    """
    lowering = BlockLowering(block, sweep, fast=False)
    if sweep is None:
        return lowering.run(None, {}, masks)
    start, extent = window or (None, sweep.extent)
    loop, value = _flattened(sweep.name, extent)
    return lowering.run(loop, {sweep: value if start is None else build.add(start, value)})


def lower_fast(block: Block, sweep: Index | None, masks: Sequence[Expr] = ()) -> Lowered:
    """For the other kernels: with an interior, shared loops, and guards on the strides."""
    lowering = BlockLowering(block, sweep, fast=True)
    if sweep is None:
        return lowering.run(None, {}, masks)
    loop, value = lowering.shared_loop(sweep)
    return lowering.run(loop, {sweep: value}, masks)


def _masked(write: Write, mask: Expr) -> Write:
    if isinstance(only := write.value, OnlyIf):
        write, mask = replace(write, value=only.value), apply("and", mask, only.condition)
    return replace(write, place=replace(write.place, mask=apply("and", write.place.mask, mask)))


def _flattened(name: str, extent: Expr) -> tuple[Index, Expr]:
    """One scalar loop over a scalar or vector extent, and the position that it stands for."""
    loop = new_index(name, apply("size", extent) if extent.vector else extent)
    return loop, apply("unravel", loop, extent) if extent.vector else loop


class BlockLowering:
    def __init__(self, block: Block, sweep: Index | None, fast: bool) -> None:
        self._block = block
        self._outer = tuple(index for index in block.indices if index is not sweep)
        self._fast = fast
        self._statics = Statics()
        self._done: dict[Expr, Expr] = {}
        self._names: dict[object, str] = {}
        self._shared: dict[Expr, Index] = {}
        # The bounds tests of loads, and those of them that hold in the interior.
        self._bounds_tests: set[Expr] = set()
        self._bounded: set[Expr] = set()
        # The tests whose failure is an error, and so rare.
        self._checks: set[Expr] = set()
        self._for_kernel: set[Expr] = set()
        self._limits: dict[Limit, None] = {}
        self._guards: dict[Guard, None] = {}
        self._rescalings: dict[Expr, int] = {}
        self._broadcast: set[Affine] = set()
        self._spacings: dict[Affine, int] = {}

    def run(self, sweep: Index | None, values: Mapping[Expr, Expr], masks: Sequence[Expr] = ()) -> Lowered:
        stores = [
            (store, build.substitute(store.subscript, values), build.substitute(store.value, values))
            for store in self._block.stores
        ]
        faults = Faults(*(part for _, subscript, value in stores for part in (subscript, value)))
        joined = joining(*(value for _, _, value in stores))
        stores = [(store, subscript, joined(value)) for store, subscript, value in stores]
        self._checks.update(faults.unproved)
        self._for_kernel = faults.around_loops()
        self._note_bounds_tests(*(value for _, _, value in stores))
        writes = tuple(
            Write(
                self._access(store.tensor, subscript, not (store.scatter or store.indirect)),
                self.lower(value),
                store.scatter,
            )
            for store, subscript, value in stores
        )
        writes = tuple(map(_masked, writes, chain(map(self.lower, masks), repeat(TRUE))))
        fault = self.lower(faults.fault)
        safe = all(self._holds_inside(test) for test in faults.unproved)
        if safe and self._limits and fault is not NO_FAULT:
            fault = build.select(INTERIOR, NO_FAULT, fault)
        return Lowered(
            writes,
            self.index(sweep) if sweep else None,
            fault,
            tuple(faults.messages),
            safe,
            tuple(map(self.index, self._shared.values())),
            tuple(self._limits),
            tuple(self._guards),
            self._names,
            frozenset(self._broadcast),
            self._spacings,
            interleaved([store for store, _, _ in stores]),
        )

    def shared_loop(self, index: Index) -> tuple[Index, Expr]:
        """The one loop for all long loops of this extent, so that they can share their values."""
        loop, value = _flattened(index.name, index.extent)
        shared = self._shared.setdefault(loop.extent, loop)
        return shared, build.substitute(value, {loop: shared})

    def lower(self, node: Expr) -> Expr:
        if node not in self._done:
            is_bounded = self._fast and node in self._bounds_tests and self._holds_inside(node) and not node.on_host
            lowered = (is_bounded and self._as_box(node)) or self._lower(node)
            if is_bounded:
                lowered = apply("or", INTERIOR, lowered)
            self._done[node] = lowered
        return self._done[node]

    def _lower(self, node: Expr) -> Expr:
        if isinstance(node, Rare) and not node.on_host:
            return Rarely(TRUTH, self.lower(node.value))
        if isinstance(node, Named | Checked):
            lowered = self.lower(node.value)
            if isinstance(node, Named):
                self._names.setdefault(_name_key(node, lowered), node.name)
            return lowered
        if node.on_host and node not in self._for_kernel:
            return self._host(node)
        match node:
            case Index() if node in self._outer:
                return self._position(node, node.name)
            case Accumulator():
                return node
            case Load(tensor=tensor, subscript=subscript, proved=proved):
                return self._access(tensor, subscript, proved)
            case Convert(value=Widen(value=stored, quantization=before)) if stored.type == node.type:
                return self._moved(node, stored, before)
            case Reduce():
                return self._reduction(node)
            case Fold() | Watch():
                self._note_bounds_tests(node)
            case RoundedProduct(a=Apply(operation="div") as quotient, b=Const(value=1.0)):
                return quotient.rebuilt(self.lower)
            case Apply():
                return self._operation(node)
        return node.rebuilt(self.lower)

    def _moved(self, narrowing: Convert, stored: Expr, before: tuple[Expr, ...]) -> Expr:
        """A stored value keeps its bits, unless it is a code whose meaning changes. That is a build option."""
        if before == narrowing.quantization:
            return self.lower(stored)
        differs = build.any_of(apply("ne", *pair) for pair in zip(before, narrowing.quantization, strict=True))
        changes = apply("and", build.type_test(stored.type, CLASSES["quantized"]), differs)
        number = self._rescalings.setdefault(changes, len(self._rescalings) + 1)
        rescales = Option(TRUTH, f"rescales_{number}", Host(changes))
        return build.select(rescales, narrowing.rebuilt(self.lower), self.lower(stored))

    def _each(self, nodes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(map(self.lower, nodes))

    def index(self, index: Index) -> Index:
        lowered = self.lower(index)
        assert isinstance(lowered, Index)
        return lowered

    def _host(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.operation == "size" and (scalars := build.elements(node.operands[0])):
            product = reduce(build.mul, scalars)
            node = product if product in self._statics else node
        if found := option(node):
            return found
        if isinstance(node, Convert) and isinstance(node.value, Const) and node.value.type == INT:
            # As an i64, a literal does not hold the kernel to 64-bit indices.
            whole = Const(I64, node.value.value)
            return Convert(node.type, whole, node.saturate, self._each(node.quantization))
        # The kernel does its own float arithmetic, so that it follows one set of rules.
        composite = (
            not _takes_vectors(node) if isinstance(node, Apply) else isinstance(node, Convert | Widen | RoundedProduct)
        )
        # But a parameter is converted here, so that an f32 kernel needs no f64 to take one.
        if isinstance(node, Convert) and node.type.wide == node.type and node not in self._statics:
            composite = not (isinstance(node.value, Symbol) or node.value.type == INT)
        if node in self._statics or (composite and node.type not in (INT, TRUTH)):
            return node.rebuilt(self.lower)
        return Field(node.type, Host(node))

    def _position(self, value: Expr, name: str) -> Expr:
        affine = Linear(self._outer).add(value).affine
        self._names.setdefault(affine, f"{name}_at")
        self._names.setdefault(Position(INT, affine), name)
        return Position(INT, affine)

    def _operation(self, node: Apply) -> Expr:
        match node.operation, node.operands:
            case "element", (vector, position) if vector.on_host:
                length = build.rank(vector)
                count = int(length.value) if isinstance(length, Const) else MAX_RANK
                found = Lookup(INT, Host(vector), count, self.lower(position))
                return found if vector.type == INT else apply("ne", found, ZERO)
            case "element", (Index() as group, position):
                if position.on_host:
                    return self._position(node, group.name)
                ordinal = apply("ravel", group, group.extent)
                self._done[ordinal] = self._position(ordinal, f"{group.name}_ordinal")
                return self.lower(vectors.element(Apply(INT, "unravel", (ordinal, group.extent), True), position))
            case "ravel", (Index() as group, shape) if shape is group.extent:
                return self._position(node, f"{group.name}_ordinal")
            case "ravel", (Apply(operation="unravel", operands=(Index() as loop, box)), shape) if (
                box is shape and loop.extent is apply("size", shape)
            ):
                return self.lower(loop)
            case "inside", _ if self._fast and (limits := self._box(node)):
                return InBox(TRUTH, limits)
            case "div", (a, b) if (
                self._fast
                and b.free <= set(self._outer)
                and a.free - b.free - set(self._outer)
                and any(map(is_function, walk(node)))
            ):
                return self._times_reciprocal(self.lower(a), self.lower(b))
            case "floordiv" | "mod", (a, b) if is_index(node) and b.on_host and b not in self._statics:
                quotient = Quotient(INT, self.lower(a), Host(b))
                if node.operation == "floordiv":
                    return quotient
                remainder = Apply(INT, "sub", (self.lower(a), Apply(INT, "mul", (quotient, self.lower(b)))))
                return Apply(INT, "select", (self.lower(apply("eq", b, ZERO)), ZERO, remainder))
        if _takes_vectors(node):
            scalar = vectors.scalarized(node)
            return self._reduction(scalar, may_share=False) if isinstance(scalar, Reduce) else self.lower(scalar)
        return node.rebuilt(self.lower)

    def _times_reciprocal(self, a: Expr, b: Expr) -> Expr:
        """`a / b` for a `b` that a loop does not change, well within the error that a division may have.

        It is only for operands that come from a function such as `exp`, whose quotient nobody can expect to be exact.
        """
        size, one = apply("abs", b), Const(b.type, 1.0)
        tiny, huge = Const(b.type, 2.0**-64), Const(b.type, 2.0**64)
        is_huge, is_tiny = apply("lt", Const(b.type, 2.0**100), size), apply("lt", size, Const(b.type, 2.0**-100))
        scale = build.select(is_huge, tiny, build.select(is_tiny, huge, one))
        reciprocal = apply("div", one, apply("mul", b, scale))
        self._names |= {size: "magnitude", scale: "scale", reciprocal: "reciprocal"}
        self._names["note", size] = "A divisor near the end of the range is scaled, so that its reciprocal is normal."
        return RoundedProduct(a.type, apply("mul", a, scale), reciprocal)

    def _access(self, tensor: Tensor, subscript: Expr, proved: bool) -> Access:
        address = Linear(self._outer, self._fast, intrinsics.offset(tensor)).add(subscript, intrinsics.strides(tensor))
        for condition in address.assumptions:
            if condition is not TRUE:
                self._guards[Guard(condition, f"the axes of {tensor.name} that it runs through do not merge")] = None
        self._names.setdefault(address.affine, f"{tensor.name}_at")
        if self._outer and self._outer[-1] not in subscript.free:
            self._broadcast.add(address.affine)
        elif self._outer and (apart := spacing(tensor, subscript, self._outer[-1])):
            self._spacings[address.affine] = apart
        terms, factors = self._each(tuple(address.terms)), self._each(tuple(address.terms.values()))
        for term, factor in zip(terms, factors, strict=True):
            along = term.name if isinstance(term, Index) else self._names.get(term, "step")
            # A name that ends in _t or _v would be a type's.
            self._names.setdefault(factor, f"{tensor.name}_per_{along}" + "_step" * (along in ("t", "v")))
        present = Attribute(TRUTH, tensor.name, "present") if tensor.optional else TRUE
        inside = TRUE if proved else apply("inside", subscript, tensor.shape)
        self._bounds_tests.update(conjuncts(inside))
        mask = self.lower(apply("and", present, inside))
        if proved and any(map(may_wrap, address.terms)):
            mask = apply("and", mask, apply("or", NO_INT_WRAPS, self.lower(apply("inside", subscript, tensor.shape))))
        return Access(tensor.type, tensor, address.affine, terms, factors, mask)

    def _reduction(self, node: Reduce, may_share: bool = True) -> Expr:
        """Nests a reduction into loops of one scalar index each, a long one outermost."""
        if node.kind in ("any", "all"):
            flag = build.select(node.term, Const(I32, 1), Const(I32, 0))
            extreme = Reduce(I32, "max" if node.kind == "any" else "min", node.indices, flag, node.condition)
            return apply("lt", Const(I32, 0), self._reduction(extreme, may_share))
        long = [index for index in node.indices if index.extent.on_host and not self._is_small(index)]
        shares = self._fast and may_share and long and node.loads and node.free <= set(self._outer)
        first = long[-1] if shares else node.indices[0]
        rest = tuple(index for index in node.indices if index is not first)
        if rest:
            term, condition = Reduce(node.type, node.kind, rest, node.term, node.condition), TRUE
        else:
            term, condition = node.term, node.condition  # type: ignore[assignment]
        if first.vector and self._is_small(first):
            loops = tuple(new_index(first.name, extent) for extent in build.elements(first.extent) or (ONE,))
            values: dict[Expr, Expr] = {first: build.pack(*loops) if build.elements(first.extent) else build.EMPTY}
            parts = (build.substitute(part, values) for part in (term, condition))
            return self._reduction(Reduce(node.type, node.kind, loops, *parts), may_share)
        loop, value = self.shared_loop(first) if shares else _flattened(first.name, first.extent)
        body, condition = (build.substitute(part, {first: value}) for part in (term, condition))
        self._note_bounds_tests(body, condition)
        return Reduce(node.type, node.kind, (self.index(loop),), self.lower(body), self.lower(condition))

    def _is_small(self, index: Index) -> bool:
        extents = build.elements(index.extent) if index.vector else (index.extent,)
        return extents is not None and all(extent in self._statics for extent in extents)

    def _note_bounds_tests(self, *roots: Expr) -> None:
        """Finds the loads' tests first, since a filter or `??` may state the same ones before the load."""
        for node in walk(*roots) if self._fast else ():
            if isinstance(node, Load) and not node.proved:
                self._bounds_tests.update(conjuncts(apply("inside", node.subscript, node.tensor.shape)))

    def _holds_inside(self, test: Expr) -> bool:
        """Narrows the interior to where a bounds test holds, if the host can tell where that is."""
        if test not in self._bounded:
            limits = self._limits_of(test) if self._fast and not test.loads else ()
            if not limits:
                return False
            self._bounded.add(test)
            self._limits.update(dict.fromkeys(limits))
        return True

    def _as_box(self, test: Expr) -> Expr | None:
        """A bound on one outer index, as a box. Unlike the index itself, that leaves its axis free to merge."""
        if not (isinstance(test, Apply) and test.operation in ("lt", "le") and len(test.free) == 1):
            return None
        margin = Linear(self._outer).add(test.operands[1]).add(test.operands[0], integer(-1))
        if margin.terms or any(index.vector for index in margin.weights):
            return None
        return InBox(TRUTH, self._limits_of(test))

    def _limits_of(self, test: Expr) -> tuple[Limit, ...]:
        if not isinstance(test, Apply) or test is FALSE:
            return ()
        if test.operation == "inside":
            return self._box(test, over_loops=True)
        if test.operation not in ("lt", "le") or not is_index(test.operands[0]):
            return ()
        margin = Linear(self._outer, constant=integer(-1 if test.operation == "lt" else 0))
        least = _least(margin.add(test.operands[1]).add(test.operands[0], integer(-1)))
        if least:
            return (Limit(least),)
        return (self._limit_by_spans(test),) if test in self._checks and test.free <= set(self._outer) else ()

    def _limit_by_spans(self, test: Apply) -> Limit:
        """All or nothing: the host compares the ranges of the two sides over the whole block."""
        spans = Spans(build.join(*(index.extent for index in self._outer)))
        smaller, larger = (spans.of(self.lower(side)) for side in test.operands)
        gap = build.sub(apply("element", larger, ZERO), apply("element", smaller, ONE))
        return Limit(Linear(self._outer, constant=build.sub(gap, ONE) if test.operation == "lt" else gap).affine)

    def _box(self, test: Apply, over_loops: bool = False) -> tuple[Limit, ...]:
        """The limits that say `inside(position, shape)`, if the position is affine in the outer indices.

        With `over_loops` it may hold loops' indices too, and the limits say so for all their values.
        """
        position, shape = test.operands
        count = vectors.length(position)
        axis = intrinsic("embed", build.pack(ONE), AXIS, count)
        before = Linear(self._outer).add(position, axis)
        if (before.terms and not over_loops) or not shape.on_host:
            return ()
        last = build.sub(apply("element", shape, AXIS), ONE)
        after = Linear(self._outer, constant=last).add(position, apply("neg", axis))
        low, high = _least(before), _least(after)
        return (Limit(low, AXIS, count), Limit(high, AXIS, count)) if low and high else ()


def _name_key(node: Named, lowered: Expr) -> object:
    if isinstance(node, Passed):
        return "passed", node.fn, lowered
    return ("returned", lowered) if isinstance(node, Returned) else lowered


def _least(margin: Linear) -> Affine | None:
    """The least that a margin can be over the loops in it, if the host knows their extents."""
    for term, factor in margin.terms.items():
        if not isinstance(term, Index) or not term.extent.on_host:
            return None
        margin.add(apply("min", ZERO, build.mul(factor, build.sub(term.extent, ONE))))
    return margin.affine


def may_wrap(term: Expr) -> bool:
    """A proof takes every `int` to be exact. Arithmetic under a `min` or the like can leave 64 bits and still pass."""
    if isinstance(term, Apply) and term.operation == "mod":
        return False
    if isinstance(term, Apply) and term.operation in ("add", "sub", "mul", "neg", "abs", "shl", "pow"):
        return is_index(term) and bool(term.free)
    return not isinstance(term, Load | Index) and any(map(may_wrap, term.children))


def _takes_vectors(node: Apply) -> bool:
    return node.operation not in ELEMENTWISE and any(operand.vector for operand in node.operands)


def lone_value(place: Access, value: Expr, names: Mapping[object, str]) -> Lowered:
    """The body of a function that returns one lowered value, and checks no read."""
    return Lowered((Write(place, value, False),), None, NO_FAULT, (), True, (), (), (), names)
