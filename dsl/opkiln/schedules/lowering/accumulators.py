"""Gives a 64-bit integer sum a 32-bit accumulator in the calls for which the planner shows that the total fits.

The accumulator's type is one more type variable, so kernels take it as they take any other: as a build option.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, reduce
from itertools import count

from opkiln.host.intrinsics import intrinsic
from opkiln.host.type_tests import with_plain_tests
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import (
    Apply,
    Checked,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Named,
    Reduce,
    Symbol,
    Tensor,
    Widen,
    integer,
    walk,
)
from opkiln.ir.program import Block, Define, Op
from opkiln.ir.prover import largest
from opkiln.ir.types import INT, TRUTH, Planned, Scalar, Type, derive, variable
from opkiln.passes.analysis.access import counters, mentions, roots, writers
from opkiln.passes.editing import each_block, rewrite
from opkiln.passes.low_bits import low_bits

_RULES = {
    **{operation: f"span_{operation}" for operation in ("add", "sub", "mul", "min", "max")},
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), "span_bits"),
}
_SIGNED = (Scalar.I32, Scalar.I64, Scalar.INT)
_UNBOUNDED = intrinsic("unbounded")


def choose_accumulators(op: Op) -> Op:
    return _Chooser(op).run()


class _Chooser:
    def __init__(self, op: Op) -> None:
        self._op = op
        self._writers, self._counters = writers(op.body), counters(op.body)
        defined = [step.symbol for step in op.steps if isinstance(step, Define)]
        named = (*op.type_variables, *op.parameters, *op.outputs, *self._writers, *defined)
        taken = {each.name for each in named} | {each.name for each in self._counters if isinstance(each, Symbol)}
        self._names = (name for number in count(1) if (name := f"short_sum{number}") not in taken)
        # By the condition under which each has 32 bits.
        self._variables: dict[Expr, Planned] = {}
        # The temps that hold nothing but a sum: each as it is in the accumulator's type, and that sum's span.
        self._temps: dict[Tensor, Tensor] = {}
        self._held: dict[Tensor, Expr] = {}

    def run(self) -> Op:
        body = each_block(self._op.body, lambda block: [self._block(block)])
        steps = [Define(Symbol(TRUTH, each.name), fits) for fits, each in self._variables.items()]
        return replace(self._op, steps=(*self._op.steps, *steps), body=body)

    def _block(self, block: Block) -> Block:
        if not any(_is_long_sum(node) or getattr(node, "tensor", None) in self._temps for node in walk(*roots(block))):
            return block
        spans = Ranges(self._held, self._counters)
        # The sums, each as it is converted from its accumulator's type.
        totals: set[Expr] = set()

        @cache
        def visit(node: Expr) -> Expr:
            if isinstance(node, Load) and node.tensor in self._temps:
                temp = self._temps[node.tensor]
                return Convert(node.type, Load(temp.type, temp, visit(node.subscript), node.proved))
            if isinstance(node, Convert) and (total := bare(visit(node.value))) in totals:
                # A driver may not see that the way through 64 bits changes nothing, and it is slow for a float.
                short = total.children[0]
                return replace(node, value=Named(short.type, getattr(node.value, "name", "total"), short))
            if not _is_long_sum(node) or spans.of(node) is _UNBOUNDED:
                return node.rebuilt(visit)
            fits = apply("and", build.type_test(node.type, [Scalar.I64]), intrinsic("fits_32_bits", spans.of(node)))
            if (fits := with_plain_tests(fits)) not in self._variables:
                self._variables[fits] = Planned(next(self._names), (Scalar.I32, Scalar.I64))
            total = Convert(node.type, summed(node, derive(_accumulator, node.type, variable(self._variables[fits]))))
            totals.add(total)
            return total

        def summed(node: Expr, type_: Type) -> Expr:
            """Sums directly inside one another count as one, and share a type."""
            if not (isinstance(node, Reduce) and _is_long_sum(node)):
                return low_bits(visit(node), type_)
            indices = tuple(replace(index, extent=visit(index.extent)) for index in node.indices)
            return Reduce(type_, "sum", indices, summed(node.term, type_), visit(node.condition))

        chosen = rewrite(block, visit)
        old, new = block.stores[0], chosen.stores[0]
        alone = old.tensor.role == "temp" and len(self._writers[old.tensor]) == len(block.stores) == 1
        if not (alone and not self._counters and _is_long_sum(old.value) and isinstance(new.value, Convert)):
            return chosen
        temp = self._temps[old.tensor] = replace(old.tensor, type=new.value.value.type)
        self._held[old.tensor] = spans.of(old.value)
        return replace(chosen, stores=(replace(new, tensor=temp, value=new.value.value),))


def _is_long_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.kind == "sum" and node.loads and Scalar.I64 in node.type.scalars


def _accumulator(own: Scalar, chosen: Scalar) -> Scalar:
    return chosen if own is Scalar.I64 else own


class Ranges:
    """Host vectors (lowest, highest) for the signed integers of a block. They hold if they fit 32 bits."""

    def __init__(self, held: Mapping[Tensor, Expr] | None = None, varying: frozenset[Expr] = frozenset()) -> None:
        """`held` has the spans of some tensors' elements. No span depends on a host value that is `varying`."""
        self._held, self._varying = held or {}, varying
        self.of = cache(self._of)

    def _is_known(self, node: Expr) -> bool:
        return node.on_host and not mentions(node, self._varying)

    def _of(self, node: Expr) -> Expr:
        match node:
            case Const(value=int(value)):
                return build.pack(integer(value), integer(value)) if abs(value) < 1 << 31 else _UNBOUNDED
            case Named(value=inner) | Checked(value=inner):
                return self.of(inner)
            case Convert(value=inner) if inner.type == TRUTH:
                return build.pack(ZERO, ONE)
            case Convert(value=inner):
                return build.select(build.type_test(inner.type, _SIGNED), self.of(inner), _limits(node.type))
            case Apply(operation="select", operands=(test, a, b)):
                first, second = self.of(a), self.of(b)
                return build.select(test, first, second) if self._is_known(test) else _rule("span_join", first, second)
            case _ if self._is_known(node):
                return build.pack(*[build.convert(node, INT, saturate=True)] * 2)
            case Widen(value=Load(tensor=tensor)) | Load(tensor=tensor) if tensor in self._held:
                return self._held[tensor]
            case Widen(value=stored) | Apply(operation="code", operands=(stored,)):
                return _limits(stored.type)
            case Apply(operation=operation, operands=operands) if operation in _RULES:
                return _rule(_RULES[operation], *map(self.of, operands))
            # These are no further from zero than their first operand.
            case Apply(operation="neg" | "abs" | "shr" | "floordiv", operands=(operand, *_)):
                return _rule("span_mul", self.of(operand), build.pack(integer(-1), ONE))
            case Index():
                return self._up_to(node)
            case Reduce(kind="sum", indices=indices, term=term):
                return reduce(lambda total, index: _rule("span_mul", total, self._up_to(index)), indices, self.of(term))
        return _limits(node.type)

    def _up_to(self, index: Index) -> Expr:
        extent = apply("size", index.extent) if index.vector else largest(index.extent)
        return build.pack(ZERO, extent) if extent is not None and self._is_known(extent) else _UNBOUNDED


def _rule(name: str, *spans: Expr) -> Expr:
    return _UNBOUNDED if _UNBOUNDED in spans else intrinsic(name, *spans)


def _limits(type_: Type) -> Expr:
    short = [each for each in type_.scalars if each.kind in ("integer", "quantized") and each.limits[1] < 1 << 16]
    spans = {each: build.pack(*map(integer, each.limits)) for each in short}
    rest = spans.pop(short[-1]) if len(short) == len(type_.scalars) else _UNBOUNDED
    return reduce(lambda other, each: build.select(build.type_test(type_, [each]), spans[each], other), spans, rest)
