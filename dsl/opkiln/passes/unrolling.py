"""Writes out the few cases of a map's innermost index, where it picks among them.

With `j // 2` or `j ^ 1`, a point takes two neighbours; with `d < D // 2` or `d % (D // 2)`, an element of each half.
With `k == 0` for an index of a few values, on any axis, it takes all of those.
The choices then fold, gathers become evenly spaced reads, and the cases share their work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from opkiln.ir.build import ONE, ZERO, add, apply, mul, rewriter, sub
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Checked, Const, Expr, Index, Load, Named, integer, new_index, walk
from opkiln.ir.polynomials import collected, linear
from opkiln.ir.program import Block, Define, Op, Require, TensorParameter
from opkiln.ir.prover import Prover
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.conditions import both, negate
from opkiln.passes.analysis.cost import fits, reductions
from opkiln.passes.editing import replacing, rewrite

_MOST_CASES = 4
_MOST_STORES = 8


def unroll_cases(op: Op) -> Op:
    known = cache(partial(_facts, op))
    body = (
        new for old in op.body for new in (_cases(_with_all_values(old), known) if isinstance(old, Block) else [old])
    )
    return replace(op, body=tuple(body))


def _with_all_values(block: Block) -> Block:
    if reductions(*roots(block)) or not all(store.is_plain and not store.scatter for store in block.stores):
        return block
    tests = [node for node in walk(*roots(block)) if isinstance(node, Apply) and node.operation == "eq"]
    for index in block.indices[:-1]:
        count = int(index.extent.value) if isinstance(index.extent, Const) else 0
        is_chosen = any(index in test.operands and test.free == {index} and not test.loads for test in tests)
        if is_chosen and 1 < count <= _MOST_CASES and count * len(block.stores) <= _MOST_STORES:
            others = [each for each in block.indices if each is not index]
            cases = (rewrite(block, replacing({index: integer(value)}), others) for value in range(count))
            return Block(tuple(others), tuple(store for case in cases for store in case.stores), block.when)
    return block


def _cases(block: Block, known: Callable[[], Prover]) -> list[Block]:
    """A block whose extent may not divide evenly stays beside the new one, for the calls in which it does not."""
    index = block.indices[-1] if block.indices else None
    if index is None or index.vector or reductions(*roots(block)):
        return [block]
    found = next(_divisions(block, index, known), None)
    if found is None or not all(store.is_plain and not store.scatter for store in block.stores):
        return [block]
    count, half = found
    even = apply("eq", apply("mod", index.extent, integer(count)), ZERO)
    facts = known()
    test = facts.unproved(even)
    part = new_index(index.name, half or apply("floordiv", index.extent, integer(count)))
    simplify = rewriter(_Simplifier(facts.assuming([test, apply("lt", ZERO, part.extent)])))
    stores = []
    for case in map(integer, range(count)):
        value = add(part, mul(half, case)) if half else add(mul(part, integer(count)), case)
        placed = rewrite(block, replacing({index: value}), block.indices)
        stores += [replace(store, value=simplify(store.value)) for store in placed.stores]
    unrolled = Block((*block.indices[:-1], part), tuple(stores), both(block.when, test))
    if len(stores) > _MOST_STORES or not fits(*roots(unrolled)):
        return [block]
    return [unrolled] if test is TRUE else [unrolled, replace(block, when=both(block.when, negate(test)))]


def _divisions(block: Block, index: Index, known: Callable[[], Prover]) -> Iterator[tuple[int, Expr | None]]:
    """How many cases an index has; and half its extent, if that is where the second begins. Else they take turns."""
    half = apply("floordiv", index.extent, integer(2))
    for node in walk(*(store.value for store in block.stores)):
        if not (isinstance(node, Apply) and len(node.operands) == 2 and node.free == {index}):
            continue
        own, other = map(bare, node.operands[:: -1 if node.operation == "le" else 1])
        if own is not index and node.operation in ("lt", "le") and own.type == INT and not node.loads:
            # Such as the `0 <= d - R` of a gradient.
            parts = linear(sub(own, other), index)
            own, other = (index, collected(sub(ZERO, parts[1]))) if parts and parts[0] is ONE else (own, other)
            own = node if isinstance(other, Const) else own
        if own is not index or not other.on_host:
            continue
        if isinstance(other, Const):
            by = int(other.value)
            counts = {"floordiv": by, "mod": by, "shr": 2 * by, "bit_and": by + 1, "bit_xor": by + 1}
            if 1 < counts.get(node.operation, 0) <= _MOST_CASES:
                yield counts[node.operation], None
        elif node.operation in ("lt", "le", "mod") and known().equal(other, half):
            yield 2, other


def _facts(op: Op) -> Prover:
    """What holds in every call that an op accepts."""
    facts = Prover()
    for parameter in op.parameters:
        for axes in parameter.axes if isinstance(parameter, TensorParameter) else ():
            if axes.binds:
                facts.learn_floor(axes.size)
    for step in op.steps:
        if isinstance(step, Define):
            facts.learn_definition(step.symbol, step.value)
        elif isinstance(step, Require):
            facts.learn(step.condition)
    return facts


class _Simplifier:
    def __init__(self, facts: Prover) -> None:
        self._facts = facts

    def __call__(self, node: Expr) -> Expr:
        facts = self._facts
        match node:
            case Named(value=Const() as value):
                return value
            case _ if node.on_host or node.vector:
                return node
            case Checked(condition=condition, value=value) if condition is TRUE:
                return value
            case Load(tensor=tensor, subscript=subscript, proved=False) if not tensor.optional:
                return replace(node, proved=facts.inside(subscript, tensor.shape) is TRUE)
            case Apply(operation="lt" | "le" as operation, operands=(a, b)) if a.type == INT and not node.loads:
                opposite = apply("le" if operation == "lt" else "lt", b, a)
                return TRUE if facts.holds(node) else FALSE if facts.holds(opposite) else node
            case Apply(operands=(_, _)) if node.type == INT and not node.loads:
                return self._divided(node) or node
        return node

    def _divided(self, node: Apply) -> Expr | None:
        a, b = node.operands
        operation, by = node.operation, b
        if operation in ("shr", "bit_and", "bit_xor") and isinstance(b, Const) and b.value in (1, 2, 3):
            by = integer(1 << int(b.value) if operation == "shr" else 1 << int(b.value).bit_length())
        elif operation not in ("floordiv", "mod") or not b.on_host:
            return None
        if (parts := self._facts.divided(a, by)) is None:
            return None
        quotient, rest = parts
        if operation in ("floordiv", "shr", "mod"):
            return rest if operation == "mod" else quotient
        low = apply(operation, rest, b)
        return low if operation == "bit_and" else add(mul(quotient, by), low)
