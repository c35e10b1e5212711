"""Marks where a `fn` was expanded, so that a kernel can keep it as a function."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from opkiln.frontend.semantics.operands import lifted
from opkiln.frontend.semantics.promotion import floating
from opkiln.frontend.semantics.values import Loose, Value
from opkiln.ir.expressions import Apply, Expr, Fold, Load, Named, Reduce, Returned
from opkiln.ir.types import INT, TRUTH

# A fn of fewer operations reads better written out.
_FEWEST_OPERATIONS = 10


def marked(name: str, arguments: Mapping[str, Value], result: Value) -> Value:
    """Only a fn that works on its arguments' values alone can stay one."""
    if not isinstance(result, Expr | Loose) or getattr(result, "constant", None) is not None:
        return result
    return lifted(result, partial(_marked, name, arguments))


def _marked(name: str, arguments: Mapping[str, Value], result: Expr) -> Expr:
    is_constant = not any(isinstance(each, Expr | Loose | tuple) for each in arguments.values()) and result.on_host
    if is_constant and result.type.ever("float") and isinstance(result, Apply):
        # A float that depends on types alone. The fn's name says what it is.
        return Named(result.type, name, result)
    if not result.loads or result.vector or result.type in (INT, TRUTH):
        return result
    values = {
        key: each.at(floating(result.type)) if isinstance(each, Loose) else each for key, each in arguments.items()
    }
    given = {value: parameter for parameter, value in values.items() if isinstance(value, Expr) and not value.vector}
    own, used, waiting = set[Expr](), dict[Expr, str](), [result]
    while waiting:
        node = waiting.pop()
        if node in given and node.loads:
            used[node] = given[node]
        elif isinstance(node, Load | Reduce | Fold):
            return result
        elif node.loads and node not in own:
            own.add(node)
            waiting += node.children
    if len(own) < _FEWEST_OPERATIONS:
        return result
    return Returned(result.type, name, result, tuple(used.values()), tuple(used))
