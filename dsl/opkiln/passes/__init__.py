"""Passes from a checked op to the blocks that the schedules turn into kernels, one launch for each.

Each pass is a pure function from `Op` to `Op`. After `optimize`:

- A block loads a tensor that it stores only at the subscript that it stores, or in another row.
- In an op without `repeat` or `inout`, no output is loaded. A block that stores outputs stores all of each, at
  `join(*block.indices)`, and nothing else unless the op's outputs differ in rank. Blocks that store the same output
  have `when`s that exclude each other. Only after `unroll_cases` may a block without heavy reductions store *pieces*
  of outputs, at other subscripts.
- A block with an indirect store has no reductions.
- A block's heavy reductions depend on all of its parallel indices, or on all but its `sweep_index`; unless it
  is a region, which `analysis.one_pass` takes apart.
- A value that is only moved is a `Load`, or `Convert(Widen(...))` of one stored type, under any `select` or `Checked`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from opkiln.ir.program import Op
from opkiln.passes.alternation import alternate_buffers
from opkiln.passes.analysis.cost import is_heavy
from opkiln.passes.analysis.sweeps import sweep_index
from opkiln.passes.arguments import mark_arguments
from opkiln.passes.blockwise import share_within_groups
from opkiln.passes.codes import compare_codes
from opkiln.passes.grouping import group_indices
from opkiln.passes.hazards import remove_hazards
from opkiln.passes.hoisting import hoist_reductions
from opkiln.passes.inlining import inline_temps
from opkiln.passes.invariants import hoist_invariants
from opkiln.passes.low_bits import shorten_wrapped_sums
from opkiln.passes.merging import merge_blocks
from opkiln.passes.moves import expose_moves
from opkiln.passes.outputs import draft_outputs, store_directly
from opkiln.passes.phases import split_into_phases
from opkiln.passes.pieces import join_pieces
from opkiln.passes.pruning import drop_dead_definitions, drop_dead_stores
from opkiln.passes.ranks import count_by_sorting
from opkiln.passes.recurrences import carry_state
from opkiln.passes.regions import form_regions
from opkiln.passes.scans import expose_scans, isolate_scans
from opkiln.passes.scatters import scatter_reductions
from opkiln.passes.sharing import share_reductions
from opkiln.passes.sorts import select_by_rank
from opkiln.passes.specialising import specialise_broadcasts
from opkiln.passes.splitting import split_blocks
from opkiln.passes.subscripts import simplify_subscripts
from opkiln.passes.tables import tabulate
from opkiln.passes.unrolling import unroll_cases
from opkiln.passes.versions import number_versions

__all__ = ["is_heavy", "optimize", "sweep_index"]

# Merging two readers can leave a temp with one, and inlining can give two blocks something to share.
_FUSION_ROUNDS = 4


def _fuse(op: Op) -> Op:
    for _ in range(_FUSION_ROUNDS):
        before, op = op, carry_state(merge_blocks(simplify_subscripts(inline_temps(op))))
        if op.body == before.body:
            break
    return op


PIPELINE: tuple[Callable[[Op], Op], ...] = (
    mark_arguments,
    drop_dead_stores,
    simplify_subscripts,
    share_reductions,
    shorten_wrapped_sums,
    expose_scans,
    split_blocks,
    draft_outputs,
    join_pieces,
    number_versions,
    drop_dead_stores,
    share_within_groups,
    hoist_reductions,
    drop_dead_stores,
    _fuse,
    specialise_broadcasts,
    share_reductions,
    # Inlining a broadcast can take an index out of a reduction.
    hoist_reductions,
    split_into_phases,
    select_by_rank,
    drop_dead_stores,
    count_by_sorting,
    isolate_scans,
    scatter_reductions,
    hoist_invariants,
    group_indices,
    alternate_buffers,
    unroll_cases,
    tabulate,
    remove_hazards,
    store_directly,
    compare_codes,
    expose_moves,
    drop_dead_stores,
    drop_dead_definitions,
)


# What takes the place of a pass on a target that has regions.
_WITH_REGIONS: dict[object, Callable[[Op], Op]] = {
    hoist_reductions: partial(hoist_reductions, regions=True),
    group_indices: lambda op: group_indices(form_regions(op)),
}


def optimize(op: Op, regions: bool = True) -> Op:
    """An op with the same results, fused, in the form that the schedules need."""
    for run in PIPELINE:
        op = (_WITH_REGIONS.get(run, run) if regions else run)(op)
    return op
