"""Schedules for work that a whole row does together: scans, sorts and histograms."""

from __future__ import annotations

from dataclasses import fields

from opkiln.ir.collectives import Addition
from opkiln.passes.analysis.prefixes import as_scan
from opkiln.passes.sorts import as_sort
from opkiln.schedules.collectives.histogram import HistogramStage
from opkiln.schedules.collectives.scan import ScanStage
from opkiln.schedules.collectives.sort import SortStage
from opkiln.schedules.stage import Stage


def refined(stage: Stage) -> Stage:
    """The stage as a `Collective`, if it is one."""
    block, own = stage.block, {each.name: getattr(stage, each.name) for each in fields(stage)}
    if isinstance(block.stores[0], Addition):
        return HistogramStage(**own)
    if as_sort(block):
        return SortStage(**own)
    return ScanStage(**own) if as_scan(block) else stage
