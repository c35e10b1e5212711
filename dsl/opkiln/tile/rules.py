"""Reductions. Each has a tuple of state, and a rule that merges two states.

From these, `templates/tile/reductions.tile.j2` derives how lanes, teams and the parts of a split loop are combined.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """One value of a state. Its type is in the tile language, where T is that of the terms."""

    name: str
    type: str = "T"


@dataclass(frozen=True)
class Rule:
    """States merge by an `operation` of the language, or else by the template's function `merge_<name>`."""

    name: str
    # Where the first part starts.
    identity: str
    operation: str | None = None
    state: tuple[Part, ...] = (Part("value"),)


_POSITIONED = (Part("value"), Part("where", "ix"))

RULES = {
    rule.name: rule
    for rule in (
        Rule("sum", "0", "add"),
        Rule("prod", "1", "mul"),
        Rule("max", "lowest(T)", "max"),
        Rule("min", "highest(T)", "min"),
        Rule("argmax", "lowest(T)", state=_POSITIONED),
        Rule("argmin", "highest(T)", state=_POSITIONED),
    )
}
