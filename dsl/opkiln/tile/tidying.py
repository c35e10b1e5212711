"""Clears away what folding leaves behind: values that nothing uses, and names that only pass a value on."""

from __future__ import annotations

from collections import Counter

from opkiln.tile import build, nodes
from opkiln.tile.nodes import Array, Assign, Block, Comment, Expr, If, Let, Loop, Statement, Variable, While
from opkiln.tile.types import Buffer

# A value of more nodes than this keeps its name, unless the statement that uses it is as short as that.
_BRIEF = 12


def tidied(block: Block) -> Block:
    """Only variables that the block declares are touched."""
    while (shorter := _without_dead(block, _dead(block))) != block:
        block = shorter
    block = _joined(block)
    inside = list(nodes.statements(block))
    targets = [each.target for each in inside if isinstance(each, Assign)]
    assigned = set(map(nodes.root_of, targets))
    for each in inside:
        if isinstance(each, Let) and each.value is not None and not isinstance(each.variable.type, Array):
            each.variable.mutable = each.variable in assigned
    return _inlined(block, Counter(node for node in nodes.expressions(block) if isinstance(node, Variable)))


def reads_memory(node: Expr) -> bool:
    return any(isinstance(each.type, Array | Buffer) for each in nodes.walk(node))


def _owner(statement: Statement) -> Expr | None:
    """The variable that a statement gives a value."""
    if isinstance(statement, Let):
        return statement.variable
    return nodes.root_of(statement.target) if isinstance(statement, Assign) else None


def _dead(block: Block) -> set[Expr]:
    inside = list(nodes.statements(block))
    reads: dict[Expr | None, list[Expr]] = {each.variable: [] for each in inside if isinstance(each, Let)}
    waiting: list[Expr] = []
    for each in inside:
        reads.get(_owner(each), waiting).extend(
            node for node in nodes.walk(*nodes.parts(each)[0]) if isinstance(node, Variable)
        )
    while waiting:
        waiting += reads.pop(waiting.pop(), ())
    return set(filter(None, reads))


def _without_dead(block: Block, dead: set[Expr]) -> Block:
    found: list[Statement] = []
    for before, statement in zip((None, *block), block, strict=False):
        statement = nodes.with_blocks(statement, lambda inner: _without_dead(inner, dead))
        if isinstance(statement, If):
            found += build.branch(statement.condition, statement.then, statement.otherwise, statement.static)
        elif _owner(statement) not in dead and not (isinstance(statement, Loop) and not statement.body):
            found.append(statement)
        elif isinstance(before, Comment):
            found.pop()
    # A comment speaks of the statement after it.
    while found and isinstance(found[-1], Comment):
        found.pop()
    return tuple(found)


def _joined(block: Block) -> Block:
    """A variable that is assigned before anything reads it starts with that value."""
    found: list[Statement] = []
    for statement in block:
        statement = nodes.with_blocks(statement, _joined)
        if isinstance(statement, Assign) and statement.target not in nodes.walk(statement.value):
            for number in reversed(range(max(len(found) - 8, 0), len(found))):
                if isinstance(before := found[number], Let) and before.variable is statement.target:
                    statement = Let(before.variable, statement.value)
                    del found[number]
                    break
                if statement.target in nodes.expressions([before]):
                    break
        found.append(statement)
    return tuple(found)


def _inlined(block: Block, uses: Counter[Variable]) -> Block:
    """A value that is used once, by a later statement of its own block, moves there."""
    found: list[Statement] = []
    for statement in block:
        statement = nodes.with_blocks(statement, lambda inner: _inlined(inner, uses))
        repeats = isinstance(statement, While)
        for number in reversed(range(len(found))) if not repeats else ():
            let = found[number]
            if not isinstance(let, Let) or let.value is None or uses[let.variable] != 1:
                continue
            own = nodes.walk(*nodes.parts(statement)[0])
            if any(each is let.variable for each in own) and _may_move(let, statement, found[number + 1 :], len(own)):
                statement = _with_value(statement, let.variable, let.value)
                del found[number]
        found.append(statement)
    return tuple(found)


def _may_move(let: Let, user: Statement, between: list[Statement], room: int) -> bool:
    variable, value = let.variable, nodes.walk(*nodes.parts(let)[0])
    is_copy = isinstance(user, Let) and user.value is variable
    if (
        variable.mutable
        or variable.by_lane
        or (variable.named and not is_copy)
        or (len(value) + room > 2 * _BRIEF and not is_copy)
    ):
        return False
    is_steady = not any(
        isinstance(each, Variable) and (each.mutable or isinstance(each.type, Buffer)) for each in value
    )
    return is_steady or (all(isinstance(each, Let | Comment) for each in between) and not isinstance(user, Loop))


def _with_value(statement: Statement, variable: Variable, value: Expr) -> Statement:
    if isinstance(statement, Let) and statement.value is variable and variable.named:
        statement.variable.name, statement.variable.named = variable.name, True
    return nodes.replaced(statement, variable, value)
