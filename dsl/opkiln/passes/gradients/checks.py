"""Parts an op's checks from its values. Bad data still raises, though most of those values are never computed."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from opkiln.ir.build import ZERO, all_of, apply, join, rebuild
from opkiln.ir.expressions import TRUE, Checked, Expr, Index, Named, Passed, Rare, Reduce, Returned, walk
from opkiln.ir.program import Block
from opkiln.ir.types import TRUTH
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.conditions import needed, negate
from opkiln.passes.editing import by_serial, rewrite
from opkiln.passes.gradients.binding import with_own_indices
from opkiln.passes.gradients.facts import Facts


def unchecked(block: Block, facts: Facts) -> list[Block]:
    """A block that makes the checks of data, if there are any, and then the block without them.

    A read that the block always makes keeps its check, which unlike a mask the planner can settle.
    """
    checks = [node for node in walk(*roots(block)) if isinstance(node, Checked)]
    needs = {check: needed(roots(block), lambda node: node is check, known=lambda _: True) for check in checks}  # noqa: B023

    @cache
    def plain(node: Expr) -> Expr:
        """Only floats keep their names, so that subscripts and tests can be taken apart."""
        if isinstance(node, Checked) and needs[node] is TRUE and _is_planned(node):
            return rebuild(node, plain)
        is_kept = isinstance(node, Rare) or (
            node.type.ever("float") and not isinstance(node, Returned | Passed | Checked)
        )
        return plain(node.value) if isinstance(node, Named | Checked) and not is_kept else rebuild(node, plain)

    bare = replace(rewrite(block, plain), when=plain(block.when))
    claims: list[Expr] = []
    for check in (each for each in checks if each.condition.loads):
        claim = plain(apply("or", negate(needs[check]), check.condition))
        if not all(isinstance(variable, Index) for variable in claim.free):
            # It depends on a fold's state, so the whole fold has to run.
            return [_storing(block, [store.value for store in block.stores], facts), bare]
        inner = tuple(by_serial(claim.free - set(bare.indices)))
        claims.append(Checked(TRUTH, Reduce(TRUTH, "all", inner, claim, TRUE) if inner else claim, TRUE, check.message))
    return [with_own_indices(_storing(bare, claims, facts)), bare] if claims else [bare]


def _is_planned(check: Checked) -> bool:
    is_box = all(isinstance(each, Index) and each.extent.on_host for each in check.condition.free)
    return is_box and not check.condition.loads and check.type.always("float")


def _storing(block: Block, values: list[Expr], facts: Facts) -> Block:
    indices = [index for index in block.indices if any(index in value.free for value in values)]
    busy = (apply("lt", ZERO, apply("size", join(index.extent))) for index in block.indices if index not in indices)
    stores = {facts.temp_for("checked", indices, value)[0]: value for value in values}
    return facts.filling(indices, stores, all_of((block.when, *busy)))
