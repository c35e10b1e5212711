"""Checks a folded kernel: its types and scopes, that all work-items reach each barrier, and its local memory."""

from __future__ import annotations

from collections.abc import Iterable

from opkiln.tile import build, nodes
from opkiln.tile.build import TileError
from opkiln.tile.nodes import Array, Assign, Barrier, Block, Call, Expr, If, Let, Loop, TileType, Variable, While
from opkiln.tile.types import TRUTH, Buffer, Value, size_of

# The primitives whose value differs among a group's work-items, whatever their operands.
_OWN = ("item_number", "item_by_sub_groups", "exchange")


def verify(
    name: str, body: Block, parameters: Iterable[Variable], lanes: int = 1, local_limit: int | None = None
) -> None:
    """Raises a `TileError` that names the fault."""
    try:
        _check_types(body, set(parameters))
        divergent: set[Expr] = set()
        while _spread(body, divergent, False):
            pass
        if local_limit is not None and (needed := local_bytes(body, lanes)) > local_limit:
            raise TileError(f"it needs {needed:,} bytes of local memory, and the device has {local_limit:,}")
    except TileError as error:
        raise TileError(f"kernel {name} is not well formed: {error}") from None


def local_bytes(body: Block, lanes: int) -> int:
    total = 0
    for each in nodes.statements(body):
        if isinstance(each, Let) and isinstance(type_ := each.variable.type, Array) and type_.space == "local":
            assert isinstance(type_.item, Value)
            size = max(map(size_of, type_.item.scalar.scalars)) * (lanes if type_.item.varies else 1)
            total += size * (build.constant(type_.length) or 0)
    return total


def _check_types(block: Block, outer: set[Variable]) -> None:
    visible = set(outer)
    for statement in block:
        own, blocks = nodes.parts(statement)
        for node in nodes.walk(*own):
            if isinstance(node, Variable) and node not in visible and not isinstance(node.type, Array | Buffer):
                raise TileError(f"{node.name} is used where it is not defined")
            if isinstance(node, Call) and any(
                isinstance(each, Barrier) for each in nodes.statements(node.function.body)
            ):
                raise TileError(f"the helper {node.function.name} has a barrier")
        match statement:
            case Let(variable=variable, value=value):
                visible.add(variable)
                _expect(value.type if value else variable.type, variable.type, variable.name)
                if (
                    isinstance(variable.type, Array)
                    and (length := build.constant(variable.type.length)) is not None
                    and length < 1
                ):
                    raise TileError(f"the array {variable.name} has {length} items")
            case Assign(target=target, value=value):
                _expect(value.type, target.type, "an assignment")
                if not getattr(nodes.root_of(target).type, "writable", True):
                    raise TileError("a source is written")
            case If(condition=condition) | While(condition=condition):
                _expect(condition.type, TRUTH, "a condition")
        for inner in blocks:
            _check_types(inner, visible | ({statement.counter} if isinstance(statement, Loop) else set()))


def _expect(found: TileType, wanted: TileType, what: str) -> None:
    if found != wanted:
        raise TileError(f"{what} needs {build.describe(wanted)}, not {build.describe(found)}")


def _spread(block: Block, divergent: set[Expr], in_branch: bool) -> bool:
    """Adds the variables that may differ among work-items, and says whether there were more."""
    count = len(divergent)
    for statement in block:
        own, blocks = nodes.parts(statement)
        differs = any(
            node in divergent if isinstance(node, Variable) else isinstance(node, Call) and node.function.name in _OWN
            for node in nodes.walk(*own)
        )
        match statement:
            case Barrier() if in_branch:
                raise TileError("a barrier stands where only some work-items may reach it")
            case Let(variable=variable) | Loop(counter=variable) if differs:
                divergent.add(variable)
            case Assign(target=target) if differs or in_branch:
                divergent.add(nodes.root_of(target))
        for inner in blocks:
            _spread(inner, divergent, in_branch or differs)
    return len(divergent) > count
