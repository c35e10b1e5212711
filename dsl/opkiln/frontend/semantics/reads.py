"""Subscripts of tensors and vectors, and `??`."""

from __future__ import annotations

from opkiln.frontend.semantics import operands
from opkiln.frontend.semantics.arithmetic import choose
from opkiln.frontend.semantics.context import Context, place, spell
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, counted
from opkiln.frontend.semantics.names import one_line
from opkiln.frontend.semantics.promotion import adapt, expect, firm, is_quantized
from opkiln.frontend.semantics.values import POISON, Number, Poison, Value, View, unexpected
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Checked, Const, Expr, Load, Symbol, Widen, integer, walk
from opkiln.ir.types import I32, INT


def subscript_of(cx: Context, view: View, node: tree.Subscript, what: str) -> Expr:
    """The position that a read or a store spells, with as many axes as its tensor."""
    items = [item for item in node.indices if not isinstance(item, tree.Slice)]
    if len(items) < len(node.indices):
        raise Mistake(Code.WRONG_KIND, "a tensor cannot be sliced", "loop over the range, as in `for i in 1..N`")
    position = operands.spread(operands.gathered(cx, items, "a subscript"))
    given, needed = build.rank(position), build.rank(view.shape)
    facts = cx.facts.assuming(cx.path) if cx.path and given is not needed else cx.facts
    if facts.equal(given, needed):
        return position
    difference = facts.simplified(build.sub(given, needed))
    plain = all(not node.vector or isinstance(node, Symbol) for node in walk(difference))
    if plain and not cx.inlined and _only_ranks(difference):
        message = f"{view.name} has {_axes(needed)}, but this {what} gives {_axes(given).removesuffix(' axes')}"
        raise Mistake(Code.RANK, message.removesuffix(" axis"), view.declaration, node.span)
    cx.require(apply("eq", given, needed), f"{view.name} has ", needed, f" axes, but {node.span.text} gives ", given)
    return position


def _only_ranks(length: Expr) -> bool:
    return all(node.vector or not isinstance(node, Symbol) for node in walk(length))


def _axes(length: Expr) -> str:
    def spelled(expr: Expr) -> str:
        match expr:
            case Apply(operation="add" | "sub" as operation, operands=(a, b)):
                return f"{spelled(a)} {'+' if operation == 'add' else '-'} {spelled(b)}"
            case Apply(operation="rank", operands=(vector,)):
                return f"rank({spell(vector)})"
        return spell(expr)

    return counted(int(length.value), "axis", "axes") if isinstance(length, Const) else f"{spelled(length)} axes"


def subscript(cx: Context, node: tree.Subscript) -> Value:
    base = _base(cx, node)
    if isinstance(base, View):
        inside, value = _tensor_element(cx, base, node)
        operands.check_present(cx, base)
        if inside is TRUE or _implied(cx, inside):
            return value
        outside = f"{place(node.span)}: {one_line(node.span)} is outside {base.name}"
        return operands.lifted(value, lambda each: Checked(each.type, inside, each, outside))
    if len(node.indices) != 1 or isinstance(node.indices[0], tree.Starred):
        raise Mistake(Code.RANK, "a vector takes one position, a vector of positions, or a slice")
    item = node.indices[0]
    if isinstance(item, tree.Slice):
        return _slice(cx, operands.vector(cx, base, node.value.span), item)
    (chosen,) = operands.evaluate_all(cx, [item])
    if isinstance(chosen, tuple) or (isinstance(chosen, Expr) and chosen.vector):
        return _take(cx, operands.vector(cx, base, node.value.span), operands.vector(cx, chosen, item.span), node)
    position = operands.integer(cx, chosen, item.span, "a position")
    if isinstance(base, tuple) and isinstance(position, Const) and -len(base) <= int(position.value) < len(base):
        return base[int(position.value)]
    inside, found = _vector_element(cx, base, position, node)
    message = f"{place(node.span)}: {one_line(node.span)} is outside {one_line(node.value.span)}"
    if inside is TRUE or _implied(cx, inside) or cx.require_if_planned(inside, message):
        return found
    return operands.lifted(found, lambda value: Checked(value.type, inside, value, message))


def _base(cx: Context, node: tree.Subscript) -> Value:
    base = cx.evaluate(node.value)
    if isinstance(base, Poison):
        for item in node.indices:
            for part in tree.children(item) if isinstance(item, tree.Starred | tree.Slice) else (item,):
                cx.evaluate(part)  # type: ignore[arg-type]
        raise Cascade
    if not (isinstance(base, View | tuple) or (isinstance(base, Expr) and base.vector)):
        raise unexpected(base, "a tensor or a vector", node.value.span)
    return base


def _implied(cx: Context, condition: Expr) -> bool:
    return len(cx.path) > cx.guarded and cx.facts.assuming(cx.path).holds(condition)


def _tensor_element(cx: Context, view: View, node: tree.Subscript) -> tuple[Expr, Number]:
    position = subscript_of(cx, view, node, "read")
    inside = cx.facts.inside(position, view.shape)
    return inside, operands.element_of(cx, view, position, node.span, proved=inside is TRUE)


def _vector_element(cx: Context, base: Value, position: Expr, node: tree.Subscript) -> tuple[Expr, Number]:
    if isinstance(base, tuple) and base and not all(isinstance(item, Expr) and item.type == INT for item in base):
        # A table of constants, or of values of other types.
        length: Expr = integer(len(base))
        found = operands.scalar(cx, base[-1], node.value.span)
        for place_, item in reversed(list(enumerate(base[:-1]))):
            found = choose(cx, apply("eq", position, integer(place_)), operands.scalar(cx, item, node.span), found)
    else:
        vector = base if isinstance(base, Expr) else operands.vector(cx, base, node.value.span)
        length = build.rank(vector)
        if position.on_host:
            position = from_end(cx, position, length)
        found = apply("element", vector, position)
    return cx.facts.unproved(apply("le", ZERO, position), apply("lt", position, length)), found


def from_end(cx: Context, position: Expr, length: Expr) -> Expr:
    """A host position in which negative values count from the end."""
    if cx.facts.natural(position):
        return position
    if cx.facts.below(position, ZERO):
        constant = isinstance(position, Const)
        return build.sub(length, apply("neg", position)) if constant else build.add(length, position)
    return build.select(apply("lt", position, ZERO), build.add(position, length), position)


def _slice(cx: Context, vector: Expr, node: tree.Slice) -> Expr:
    if node.step is not None:
        hint = "use a comprehension, as in [S[d] for d in 0..rank(S) by 2]"
        raise Mistake(Code.WRONG_KIND, "a slice takes no step", hint, node.step.span)
    length = build.rank(vector)

    def bound(end: tree.Expr | None, default: Expr) -> Expr:
        if end is None:
            return default
        value = operands.integer(cx, cx.evaluate(end), end.span, "a slice's end")
        position = from_end(cx, operands.on_host(cx, value, end.span, "a slice's end"), length)
        return position if cx.facts.natural(position) else apply("max", position, ZERO)

    return apply("slice", vector, bound(node.start, ZERO), bound(node.stop, length))


def _take(cx: Context, vector: Expr, positions: Expr, node: tree.Subscript) -> Expr:
    operands.on_host(cx, positions, node.span, "a vector of positions")
    length, count = build.rank(vector), build.rank(positions)
    if not (cx.facts.is_permutation(positions) and cx.facts.at_most(count, length)):
        inside = apply("inside", positions, apply("splat", length, count))
        cx.require(inside, f"{one_line(node.span)} takes positions ", positions, " from a vector of length ", length)
    return apply("take", vector, positions)


def code_of(cx: Context, value: Number) -> Expr:
    """The stored code of a read."""
    read = bare(firm(value))
    if isinstance(read, Checked):
        return Checked(I32, read.condition, code_of(cx, read.value), read.message)
    stored = read.value if isinstance(read, Widen) else read
    if isinstance(stored, Const) and cx.inlined:
        return adapt(ZERO, I32)  # An optional tensor that this call leaves out.
    if not isinstance(stored, Load):
        raise Mistake(Code.WRONG_KIND, "code needs a read of a tensor", "write code(x[i])")
    expect(cx, stored, is_quantized, "code needs a quantized tensor", "branch on `T is quantized`")
    return apply("code", stored) if stored.type.ever("quantized") else adapt(ZERO, I32)


def fallback(cx: Context, node: tree.Binary) -> Value:
    """`read ?? value`."""
    there, value = FALSE, None
    with cx.recovering(node.left.span):
        there, value = _attempt(cx, node.left)
    with cx.assuming(apply("not", there) if there is not TRUE else TRUE):
        otherwise = cx.evaluate(node.right)
        if value is None or otherwise is POISON:
            raise Cascade
        default = operands.scalar(cx, otherwise, node.right.span)
    return choose(cx, there, value, default)


def _attempt(cx: Context, node: tree.Expr) -> tuple[Expr, Number]:
    """Whether a read finds an element, and its value if so."""
    match node:
        case tree.Call(function=tree.Name(text="code"), arguments=(inner,), keywords=()):
            there, value = _attempt(cx, inner)
            return there, code_of(cx, value)
        case tree.Subscript(indices=indices):
            base = _base(cx, node)
            if isinstance(base, View):
                inside, value = _tensor_element(cx, base, node)
                return apply("and", base.present, inside), value
            if len(indices) == 1 and not isinstance(indices[0], tree.Starred | tree.Slice):
                position = operands.integer(cx, cx.evaluate(indices[0]), indices[0].span, "a position")
                return _vector_element(cx, base, position, node)
        case _:
            (base,) = operands.evaluate_all(cx, [node])
            if isinstance(base, View):
                return base.present, operands.whole(cx, base, node.span)
    hint = "?? binds loosely, so put it in parentheses: a * (x[i] ?? 0)"
    raise Mistake(Code.WRONG_KIND, "the left of ?? must be a read of a tensor", hint)
