"""Settles which products join the addition that takes them, so that a value has the same bits wherever it is computed.

Left to a driver, `x * 0.3` is rounded on its way into a maximum and not in `x * 0.3 - top`, which is then above 0.
Fusion has copied such a value to each of its uses by now, each with its own subscripts. So products are told apart
by their *pattern*, which is the same for all copies. One with a single use, in an addition, becomes a `MultiplyAdd`.
Any other that an addition could absorb becomes a `RoundedProduct`. A term of a sum, if it is nothing else, is left to
the kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations

from opkiln.ir.expressions import (
    Apply,
    Checked,
    Comprehension,
    Const,
    Convert,
    Expr,
    Index,
    Load,
    Named,
    Widen,
    walk,
)
from opkiln.ir.products import MultiplyAdd, RoundedProduct
from opkiln.ir.program import Block, Op, blocks
from opkiln.ir.types import INT, TRUTH
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.conditions import exclusive
from opkiln.passes.analysis.cost import is_sum
from opkiln.passes.editing import each_block, rewrite
from opkiln.schedules.lowering.static import is_function

# The operations that start by adding to an operand, or subtracting from it.
_ADDING = ("add", "sub", "add_sat", "sub_sat", "mod", "floordiv", "log1p")


def settle_products(op: Op) -> Op:
    uses = _Uses(blocks(op.body))

    @cache
    def visit(node: Expr) -> Expr:
        if not _in_kernel(node):
            return node
        if isinstance(node, Convert | Widen):
            return replace(node, value=visit(node.value))
        if isinstance(node, Apply) and node.operation in ("add", "sub"):
            for place, product in enumerate(map(_unnamed, node.operands)):
                if uses.joins(product):
                    (a, b), c = map(visit, product.children), visit(node.operands[1 - place])
                    if node.operation == "sub":
                        a, c = (_negated(a), c) if place else (a, _negated(c))
                    return MultiplyAdd(node.type, a, b, c)
        new = node.rebuilt(visit)
        if _is(node, "mul") and uses.must_round(node):
            return RoundedProduct(node.type, *new.children)
        if _is(node, "div") and uses.must_divide(node):
            return RoundedProduct(node.type, new, Const(node.type, 1.0))
        return new

    return replace(op, body=each_block(op.body, lambda block: [rewrite(block, visit)]))


def _is(node: Expr, operation: str) -> bool:
    return isinstance(node, Apply) and node.operation == operation and node.type.ever("float")


def _negated(value: Expr) -> Expr:
    return Apply(value.type, "neg", (value,))


def _unnamed(value: Expr) -> Expr:
    return _unnamed(value.value) if isinstance(value, Named) else value


def _bare(value: Expr) -> Expr:
    return _bare(value.value) if isinstance(value, Named | Checked) else value


def _in_kernel(node: Expr) -> bool:
    """The host has no multiply-adds, and the kernel does only the plain float arithmetic on host values."""
    if not node.on_host:
        return not isinstance(node, Comprehension)
    plain = isinstance(node, Named | Convert | Widen | Apply) and not any(each.vector for each in node.children)
    return plain and node.type.ever("float")


def _passed_on(node: Expr) -> tuple[Expr, ...]:
    """The operands that may reach a node's user with no rounding on the way."""
    match node:
        case Apply(operation="select" | "neg", operands=operands):
            return operands[-2:]
        case Convert(value=value) | Widen(value=value) if node.type.ever("float"):
            return (value,)
    return ()


class _Uses:
    """What takes each value, throughout an op."""

    def __init__(self, all_blocks: list[Block]) -> None:
        self._patterns: dict[Expr, int] = {}
        self._numbers: dict[Hashable, int] = {}
        # By pattern: a user for each different use, or None where that is no expression.
        self._users: dict[int, dict[Hashable, Expr | None]] = defaultdict(dict)
        self._quotients: dict[int, list[Block]] = defaultdict(list)
        for block in all_blocks:
            for node in walk(*roots(block)):
                self._note(node)
                if _is(node, "div"):
                    self._quotients[self._patterns[node]].append(block)
            for store in block.stores:
                self._users[self._patterns[store.value]][store.tensor] = None
        self._absorbable = cache(self._is_absorbable)

    def _note(self, node: Expr) -> None:
        if node in self._patterns:
            return
        if isinstance(node, Named | Checked):
            self._patterns[node] = self._patterns[node.value]
            return
        pattern = self._patterns[node] = self._pattern(node)
        for place, child in enumerate(node.children):
            if child.type.ever("float") and self._patterns[child] != pattern:
                self._users[self._patterns[child]][pattern, place] = node
        if node.on_host and _is(node, "mul"):
            self._users[pattern]["host"] = None

    def _pattern(self, node: Expr) -> int:
        key: Hashable
        match node:
            case _ if node.type in (INT, TRUTH):
                key = node.type
            case Load(tensor=tensor):
                key = tensor
            # A test of bounds is gone from the copies in which it is known to hold.
            case Apply(operation="select", operands=(test, a, _)) if not test.loads and isinstance(
                _bare(a), Load | Widen
            ):
                return self._patterns[a]
            case _ if node.children:
                parts = tuple(self._patterns[each] for each in node.children if not isinstance(each, Index))
                key = type(node), node.type, getattr(node, "operation", None) or getattr(node, "kind", None), parts
            case _:
                key = node
        return self._numbers.setdefault(key, len(self._numbers))

    def _of(self, value: Expr) -> list[Expr | None]:
        return list(self._users[self._patterns[value]].values())

    def _onward(self, value: Expr) -> Iterator[Expr]:
        """The users that pass a value on."""
        for user in self._of(value):
            if user is not None and self._patterns[value] in map(self._patterns.get, _passed_on(user)):
                yield user

    def _is_absorbable(self, value: Expr) -> bool:
        adds = any(getattr(user, "operation", None) in _ADDING or is_sum(user) for user in self._of(value))
        return adds or any(map(self._absorbable, self._onward(value)))

    def _is_only_a_term(self, value: Expr) -> bool:
        users = self._of(value)
        if len(users) != 1 or (isinstance(users[0], Convert) and users[0].type == value.type):
            return False
        return is_sum(users[0]) or any(map(self._is_only_a_term, self._onward(value)))

    def joins(self, product: Expr) -> bool:
        """Whether a value is a product whose one use is an addition or a subtraction.

        The products in the terms of two complex sums look alike. They may join too, if all stand first.
        """
        users = self._of(product) if _is(product, "mul") else []
        adding = [user for user in users if user is not None and (_is(user, "add") or _is(user, "sub"))]
        if not users or adding != users:
            return False
        leads = all(self._patterns[user.children[1]] != self._patterns[product] for user in adding)
        return len(users) == 1 or (leads and all(map(self._is_only_a_term, adding)))

    def must_round(self, product: Expr) -> bool:
        return self._absorbable(product) and not self._is_only_a_term(product)

    def must_divide(self, quotient: Expr) -> bool:
        """Whether a call computes a quotient in two places, of which only one might multiply by a reciprocal."""
        pairs = combinations(self._quotients[self._patterns[quotient]], 2)
        twice = any(a is b or not exclusive(a.when, b.when) for a, b in pairs)
        return twice and any(map(is_function, walk(quotient)))
