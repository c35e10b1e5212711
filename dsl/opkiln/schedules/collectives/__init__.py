"""Schedules for work that a whole row does together: scans, sorts and scatters."""

from __future__ import annotations

from dataclasses import fields, replace

from opkiln.host.intrinsics import TargetFact
from opkiln.ir.build import apply, substitute
from opkiln.ir.collectives import ON_CPU, Accumulation, Addition
from opkiln.ir.expressions import FALSE, TRUE
from opkiln.ir.program import Op, blocks
from opkiln.ir.types import TRUTH
from opkiln.passes.analysis.access import mentions
from opkiln.passes.analysis.conditions import implies
from opkiln.passes.analysis.prefixes import as_scan
from opkiln.passes.editing import each_block
from opkiln.passes.pruning import drop_dead_stores
from opkiln.passes.sorts import as_sort
from opkiln.schedules.abilities import Abilities
from opkiln.schedules.collectives.histogram import HistogramStage
from opkiln.schedules.collectives.scan import ScanStage
from opkiln.schedules.collectives.sort import SortStage
from opkiln.schedules.collectives.tables import TablesStage
from opkiln.schedules.stage import Stage

_GPU = TargetFact(TRUTH, "gpu")


def for_forms(op: Op, abilities: Abilities) -> Op:
    """Blocks ask the planner which kind of device runs them. Those for a kind that the package lacks are left out."""
    if not any(mentions(block.when, frozenset({ON_CPU})) for block in blocks(op.body)):
        return op
    form = abilities.only_form if abilities.cpu_forms else "gpu"
    on_cpu = apply("not", _GPU) if form is None else TRUE if form == "cpu" else FALSE
    body = each_block(op.body, lambda block: [replace(block, when=substitute(block.when, {ON_CPU: on_cpu}))])
    return drop_dead_stores(replace(op, body=body))


def refined(stage: Stage) -> Stage:
    """The stage as a `Collective` if it is one, and with only the forms for the kind of device that it runs on."""
    if mentions(stage.block.when, frozenset({_GPU})):
        for form, holds in (("gpu", _GPU), ("cpu", apply("not", _GPU))):
            if implies(stage.block.when, holds):
                stage = replace(stage, abilities=replace(stage.abilities, only_form=form))
    block, own = stage.block, {each.name: getattr(stage, each.name) for each in fields(stage)}
    if isinstance(block.stores[0], Addition):
        return HistogramStage(**own)
    if isinstance(block.stores[0], Accumulation):
        return TablesStage(**own)
    if as_sort(block):
        return SortStage(**own)
    return ScanStage(**own) if as_scan(block) else stage
