"""Parts an op's checks from its values. Bad data still raises, though most of those values are never computed."""

from __future__ import annotations

from dataclasses import replace

from opkiln.ir.build import ZERO, all_of, apply, join, rewriter
from opkiln.ir.expressions import TRUE, Checked, Expr, Index, Named, Rare, Reduce, Returned, walk
from opkiln.ir.program import Block
from opkiln.ir.types import TRUTH
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.conditions import needed, negate
from opkiln.passes.editing import by_serial, rewrite
from opkiln.passes.gradients.binding import with_own_indices
from opkiln.passes.gradients.facts import Facts


def _plain(node: Expr) -> Expr:
    """Only floats keep their names, so that subscripts and tests can be taken apart."""
    if isinstance(node, Checked | Returned):
        return node.value
    is_kept = node.type.ever("float") or isinstance(node, Rare)
    return node.value if isinstance(node, Named) and not is_kept else node


def unchecked(block: Block, facts: Facts) -> list[Block]:
    """A block that makes the checks of data, if there are any, and then the block without checks."""
    plain = rewriter(_plain)
    checks = [node for node in walk(*roots(block)) if isinstance(node, Checked) and node.condition.loads]
    bare = replace(rewrite(block, plain), when=plain(block.when))
    if not all(isinstance(variable, Index) for check in checks for variable in check.condition.free):
        return [_storing(block, [store.value for store in block.stores], facts), bare]
    claims = []
    for check in checks:
        need = needed(roots(block), lambda node: node is check, known=lambda _: True)  # noqa: B023
        claim = plain(apply("or", negate(need), check.condition))
        if not all(isinstance(variable, Index) for variable in claim.free):
            return [_storing(block, [store.value for store in block.stores], facts), bare]
        inner = by_serial(claim.free - {plain(index) for index in block.indices})
        claims.append(
            Checked(TRUTH, Reduce(TRUTH, "all", tuple(inner), claim, TRUE) if inner else claim, TRUE, check.message)
        )
    return [with_own_indices(_storing(bare, claims, facts)), bare] if claims else [bare]


def _storing(block: Block, values: list[Expr], facts: Facts) -> Block:
    indices = [index for index in block.indices if any(index in value.free for value in values)]
    busy = (apply("lt", ZERO, apply("size", join(index.extent))) for index in block.indices if index not in indices)
    stores = {facts.temp_for("checked", indices, value)[0]: value for value in values}
    return facts.filling(indices, stores, all_of((block.when, *busy)))
