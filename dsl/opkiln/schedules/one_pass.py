"""The one-pass schedule: a tile of rows runs through the keys once, and keeps no scores.

When a tile of keys raises a row's maximum, the row's sums so far are multiplied by `exp(old - new)`. States merge by
the same rule, so a few rows against many keys are split along the keys.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from opkiln.host.descriptions import Member, invoke, label
from opkiln.host.intrinsics import item_size
from opkiln.host.statements import Guard
from opkiln.ir import build
from opkiln.ir.expressions import Expr, Load, integer, walk
from opkiln.ir.types import F32, INT
from opkiln.passes.analysis.one_pass import OnePass
from opkiln.schedules.abilities import Knobs
from opkiln.schedules.description import Description, stage_record
from opkiln.schedules.lowering.one_pass import Parts, lower_parts
from opkiln.schedules.lowering.static import to_host
from opkiln.schedules.lowering.units import Read, unit_kind
from opkiln.schedules.routines.body import Body
from opkiln.schedules.routines.geometry import lay_out
from opkiln.schedules.routines.hooks import Hook
from opkiln.schedules.routines.lanes import NO_LANES, along_loops
from opkiln.schedules.stage import Framed, Lowering, Routine, Stage
from opkiln.schedules.vectors import TILE_GROUP

_KNOBS: Knobs = {
    "cpu": {"VEC": (4, 8, 16), "ROWS": (4, 6), "COLUMNS": (128, 256), "PANEL": (12, 144)},
    "gpu": {"METHOD": (0, 1), **TILE_GROUP, "ROWS": (1, 2, 4, 8), "COLUMNS": (64, 128), "COPIES": (0, 1)},
}
_PLAIN_KNOBS: Knobs = {**_KNOBS, "gpu": {**TILE_GROUP, "ROWS": (1, 4, 8), "COLUMNS": (64, 128)}}
_UNIT_TILES = {"GROUP": (128, 256), "ROWS": (2, 4), "COLUMNS": (64, 128), "CHUNKS": (8, 16), "SLAB": (32, 64, 128)}
_UNIT_KNOBS: Knobs = {
    "gpu": {"WARP_GROUPS": (0, 1), "COPIES": (0, 1), "STAGES": (2, 3), "RESIDENT": (0, 3), **_UNIT_TILES}
}
# Each hook's parameters, of which those with a star have lanes; and what it does.
_HOOKS = {
    "depth_of": ("", "How many terms a score's sum has."),
    "second_depth_of": ("", "The same for its second sum."),
    "width_of": ("", "How many columns there are."),
    "common_keys": ("", "How many keys count for every row; 0 if rows differ in that."),
    "first_key": ("p", "No key before this has any weight in the row at p."),
    "stop_key": ("p", "Nor has any from this on."),
    "left_at": ("p *inner live", "The row's operand in the terms of its scores."),
    "right_at": ("p key *inner live", "The key's operand."),
    "second_left_at": ("p *second_inner live", "The row's operand in the second sum."),
    "second_right_at": ("p key *second_inner live", "The key's."),
    "add_term": ("*sum *left *right", "A score's sum with one more term."),
    "counts_at": (
        "p *key live inside *statistics",
        "Whether these keys are among its terms. If `inside`, they are between those.",
    ),
    "score_at": ("p *key live inside *statistics *dot *second_dot owns", "Their scores, from their sums."),
    "weight_of": ("*gap", "The weight of a score that lies so far from the row's largest."),
    "value_at": ("p key *column live", "What a key's weight multiplies."),
    "right_address": ("p key inner", "Where the key's operand lies, if it is an element as it stands."),
    "second_right_address": ("p key second_inner", "The same in the second sum."),
    "value_address": ("p key column", "The same for its value."),
    "fault_of": ("p top total", "The number of the row's read that fails, or 0."),
    "compute": ("p *column live *weighted top total fault", "Writes the row's results in `live` columns."),
}


def split(stage: Stage, found: OnePass) -> Expr | None:
    """The planner's `Split`. The workspace is sized before any `repeat` runs."""
    if stage.in_repeat:
        return None
    points = build.apply(
        "size", build.join(*(index.extent for index in found.block.indices if index is not found.column))
    )
    read = *(dot.right for dot in found.dots), found.value
    tensors = dict.fromkeys(node.tensor for node in walk(*read) if isinstance(node, Load))
    elements = reduce(build.add, (build.apply("size", each.shape) for each in tensors), build.ZERO)
    record = invoke("split_keys", stage_record(stage), points, found.column.extent, elements)
    return label(f"{stage.prefix}_split", record)


def schedule(stage: Stage, found: OnePass) -> Description:
    window = stage.boxes.get(found.column, (build.ZERO, build.ONE))
    parts = lower_parts(found, stage.block, window)
    statistics = [f"statistic_{n}" for n in range(len(found.statistics))]
    kinds = {f"{each}_at": ("p *key live", "A number that each key has for all rows.") for each in statistics}
    owns = len(found.row_statistics)
    kinds |= {f"own_{n}_at": ("p", "A number that each row has for all keys.") for n in range(owns)} | _HOOKS
    hooks = [_hook(name, kind[0], kind[1], parts) for name, kind in kinds.items() if name in (*parts.values, "compute")]
    writes = tuple(write for hook in reversed(hooks) for write in hook.body.lowered.writes)
    whole = replace(parts.epilogue, writes=writes)
    lowering = Lowering(whole, lay_out(whole, stage.reserved))
    routine = Routine(stage.name("one_pass_at"), lowering, NO_LANES, hooks[-1].body, False, hooks=tuple(hooks))

    outer = [stage.boxes[index] for index in stage.block.indices if index is not found.column]
    start, extent = (build.join(*(box[part] for box in outer)) for part in (0, 1))
    start, extent = label("rows_start", start, False), label("rows_extent", extent, False)
    block = Description(stage, lowering, (start, extent), "rows_")
    softmax, dot, real = found.softmax, found.dots[0].total.type, found.value.type
    if softmax:
        block.guards += [
            Guard(softmax.falls, "its weights may not fall with the score"),
            Guard(softmax.unrounded, "its weights are rounded"),
        ]
    depths = [each.total.indices[0].extent for each in found.dots]
    item = build.apply("max", item_size(dot), item_size(real))
    sizes = window[1], reduce(partial(build.apply, "max"), depths), found.key.extent, item
    weights = (
        {"rounded": unit_kind(softmax.cast or F32)}
        if softmax
        else {"plain": integer(len(depths)), "statistics": integer(len(statistics))}
    )
    keys = label("keys", invoke("Keys", found.shares, start, *sizes, **weights))
    lengths = dict(zip((*(f"{each}right" for each in parts.dots), "value"), (*depths, window[1]), strict=True))
    # A frame takes a buffer for each, even where it has nothing to copy.
    stored = {
        name: parts.lines[name].access.tensor if name in parts.lines else parts.epilogue.writes[0].place.tensor
        for name in lengths
    }
    whole_keys = Framed(
        stage.name("one_pass"),
        "one_pass",
        "A tile of rows takes in a tile of keys at a time"
        + ", and rescales its sums as its maxima rise" * bool(softmax)
        + ".",
        routine,
        _KNOBS if softmax else _PLAIN_KNOBS,
        frame="one_pass" if softmax else f"one_pass_plain_{len(depths)}_{len(statistics)}_{owns}",
        template="one_pass",
        variant={"plain": not softmax, "dots": parts.dots, "statistics": len(statistics), "owns": owns},
        types={"Dot": dot, "Real": real, **{name.title().replace("_", ""): each.type for name, each in stored.items()}},
        operands=(found.filtered, bool(softmax and softmax.normalised), *stored.values()),
        local=(
            ("operands", dot, "OPERANDS_LENGTH"),
            ("weights", real, "WEIGHTS_LENGTH"),
            ("values", real, "VALUES_LENGTH"),
        ),
        may_split=True,
    )
    copied = {name: label(f"{name}_lines", _lines(block, parts.lines.get(name), n)) for name, n in lengths.items()}
    lines = copied["right"], copied["value"]
    if parts.unit_type is not F32:
        name, purpose = "one_pass_units", "The same on matrix units, for factors of 16 bits."
        on_units = replace(whole_keys, name=stage.name(name), schedule=name, purpose=purpose, knobs=_UNIT_KNOBS)
        room = (Member(INT, stage.split[0], "most_parts"), stage.split[1]) if stage.split else ()
        kind, second = label("unit_kind", unit_kind(parts.unit_type)), copied.get("second_right", lines[0])
        block.offer(replace(on_units, has_workspace=True, always_splits=False), name, keys, *lines, second, kind, *room)
    if stage.split:
        name, purpose = "split_one_pass", "Few rows against many keys, which are cut into parts."
        in_parts = replace(whole_keys, name=stage.name(name), schedule=name, purpose=purpose, has_workspace=True)
        block.offer(in_parts, name, keys, *lines, *stage.split)
    block.offer(whole_keys, "one_pass", keys, *lines)
    return block


def _lines(block: Description, read: Read | None, length: Expr) -> Expr:
    """The planner's `Lines`."""
    if read is None:
        return invoke("Lines")
    factors = build.join(*map(to_host, read.access.factors))
    return invoke("Lines", read.item, length, block.affine(read.access.affine), factors)


def _hook(name: str, signature: str, purpose: str, parts: Parts) -> Hook:
    statistics = " ".join(f"*{each}" for each in parts.names if each.startswith("statistic_"))
    owns = " ".join(each for each in parts.names if each.startswith("own_"))
    words = signature.replace("*statistics", statistics).replace("owns", owns).split()
    words = [word for word in words if word != "*second_dot" or len(parts.dots) > 1]
    lowered = parts.alone(name) if name in parts.values else parts.epilogue
    sources = {parts.names[word[1:]] for word in words if word[0] == "*"}
    lanes = along_loops(lowered, sources) if sources else NO_LANES
    assert lanes, "a one-pass block has no loop whose length differs among keys or columns"
    parameters = tuple(parts.names.get(word.lstrip("*"), word) for word in words)
    return Hook(name, purpose, Body(lowered, lanes, returns=name in parts.values), parameters)  # type: ignore[arg-type]
