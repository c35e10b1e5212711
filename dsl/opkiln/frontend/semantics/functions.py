"""The built-in functions. Those that are one primitive operation come from its row in `ELEMENTWISE`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from opkiln.frontend.semantics import bits, declarations, operands, tensors
from opkiln.frontend.semantics.arithmetic import cast, compute, extreme, lanes
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.loops import reduced
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.promotion import expect, firm, floating, is_number
from opkiln.frontend.semantics.reads import code_of
from opkiln.frontend.semantics.saturation import exact
from opkiln.frontend.semantics.signature import Argument
from opkiln.frontend.semantics.values import WHOLE, Loose, Number, Saturate, Value, View, unexpected
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import TRUE, Expr, Rare, new_index
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.types import INT, TRUTH, Scalar, Type, derive


@dataclass(frozen=True)
class Function:
    """`usage` has "..." after a parameter that can repeat, and "?" after one that can be left out."""

    usage: str
    call: Callable[..., Value]
    # Whether an op of this name goes first, wherever it can be called.
    gives_way: bool = False

    def takes(self, count: int) -> bool:
        most = self.usage.count(",") + 1
        return count >= most - self.usage.count("?") and (count <= most or "..." in self.usage)


def _number(cx: Context, argument: Argument) -> Number:
    return operands.operand(cx, argument.value, argument.span)


def _vector(cx: Context, argument: Argument) -> Expr:
    """A vector. A tensor stands for its shape."""
    return (
        argument.value.shape if isinstance(argument.value, View) else operands.vector(cx, argument.value, argument.span)
    )


def _host_vector(cx: Context, argument: Argument) -> Expr:
    return operands.on_host(cx, _vector(cx, argument), argument.span, "this vector")


def _elementwise(operation: str, cx: Context, *arguments: Argument) -> Number:
    return compute(cx, operation, *(_number(cx, each) for each in arguments))


def _reduce(kind: str, cx: Context, first: Argument, *rest: Argument) -> Number:
    """`max(a, b)`, or a reduction of all the elements of one vector or tensor."""
    if rest or (isinstance(first.value, tuple) and first.value and kind in ("min", "max")):
        values = first.value if isinstance(first.value, tuple) and not rest else [each.value for each in (first, *rest)]
        numbers = (operands.operand(cx, value, first.span) for value in values)
        return reduce(lambda a, b: compute(cx, kind, a, b), numbers)
    number = _number(cx, first)
    value = firm(number)
    if value.vector:
        if kind == "all" and value.type == TRUTH:
            return apply("every", value)
        index = new_index("d", build.rank(value))
        return reduced(cx, kind, [index], apply("element", value, index), TRUE, first.span)
    if WHOLE not in value.free and not isinstance(first.value, View) and not cx.inlined and not cx.in_law:
        hint = f"write {kind}(e for k in N)"
        raise Mistake(Code.ARGUMENTS, f"{kind} of one argument needs a generator, a vector or a tensor", hint)
    with cx.guarding(TRUE):
        indices, _ = tensors.over_elements(cx, value, tensors.shape_of(cx, value))
    term = operands.lifted(number, lambda each: tensors.element_at(cx, each, build.join(*indices)))
    return reduced(cx, kind, indices, term, TRUE, first.span)


def _clamp(cx: Context, value: Argument, low: Argument, high: Argument) -> Number:
    raised = compute(cx, "max", _number(cx, value), _number(cx, low), name="clamp")
    return compute(cx, "min", raised, _number(cx, high), name="clamp")


def _ceildiv(cx: Context, dividend: Argument, divisor: Argument) -> Number:
    a, b = _number(cx, dividend), _number(cx, divisor)
    if all(isinstance(each, Expr) and all(scalar.signed for scalar in each.type.scalars) for each in (a, b)):
        return compute(cx, "neg", compute(cx, "floordiv", compute(cx, "neg", a, name="ceildiv"), b, name="ceildiv"))
    quotient = compute(cx, "floordiv", a, b, name="ceildiv")
    return compute(cx, "add", quotient, compute(cx, "abs", compute(cx, "sign", compute(cx, "mod", a, b))))


def _saturate(cx: Context, argument: Argument, target: Argument | None = None) -> Value:
    value = operands.scalar(cx, argument.value, argument.span)
    with operands.at(argument.span):
        expect(cx, value, is_number, "saturate needs a number")
    if target is None:
        return Saturate(value, argument.span)
    with operands.at(target.span):
        to = declarations.as_type(cx, target.value)
    expr = value.at(floating(to)) if isinstance(value, Loose) else value
    return cast(cx, exact(cx, expr, to), derive(_clamped, to, expr.type), saturate=True)


def _clamped(target: Scalar, own: Scalar) -> Scalar:
    if target.kind in ("integer", "bool"):
        return target
    return own if own.kind == "float" else target.wide


def _broadcast(cx: Context, *arguments: Argument) -> Expr:
    shapes: list[tuple[str, Expr]] = []
    for argument in arguments:
        shape = _host_vector(cx, argument)
        owners = [view.name for view in cx.frame.inputs if view.shape is shape]
        owner = owners[min(len(shapes), len(owners) - 1)] if owners else None
        shapes.append((f"{owner} has shape " if owner else f"{argument.span.text} is ", shape))
    return tensors.broadcast(cx, shapes)


def _inverse(cx: Context, argument: Argument) -> Expr:
    order = _host_vector(cx, argument)
    if not cx.facts.is_permutation(order):
        cx.require(apply("is_permutation", order), f"{argument.span.text} is ", order, ", which is not a permutation")
    return apply("inverse", order)


def _ravel(cx: Context, position: Argument, shape: Argument) -> Expr:
    return apply(
        "ravel", *lanes(cx, "ravel", (operands.vector(cx, position.value, position.span), _vector(cx, shape)), INT)
    )


def _unravel(cx: Context, ordinal: Argument, shape: Argument) -> Expr:
    return apply("unravel", operands.integer(cx, ordinal.value, ordinal.span, "an ordinal"), _vector(cx, shape))


def _view(argument: Argument) -> View:
    if not isinstance(argument.value, View):
        raise unexpected(argument.value, "a tensor", argument.span)
    return argument.value


def _type(cx: Context, argument: Argument) -> Type:
    with operands.at(argument.span):
        return declarations.as_type(cx, argument.value)


FUNCTIONS: dict[str, Function] = {
    **{
        name: Function(", ".join("ab"[: row.arity]), partial(_elementwise, name), gives_way=name == "atan2")
        for name, row in ELEMENTWISE.items()
        if row.callable
    },
    **{kind: Function("values", partial(_reduce, kind)) for kind in ("sum", "prod", "mean", "any", "all", "count")},
    **{kind: Function("values...", partial(_reduce, kind)) for kind in ("min", "max")},
    "clamp": Function("value, low, high", _clamp),
    "ceildiv": Function("a, b", _ceildiv),
    "saturate": Function("value, type?", _saturate),
    "bitcast": Function("value, type", bits.bitcast, gives_way=True),
    "popcount": Function("value", bits.popcount, gives_way=True),
    "random": Function("seed, position, stream?", bits.random, gives_way=True),
    "philox": Function("seed, position, stream?", bits.philox, gives_way=True),
    "rarely": Function(
        "condition", lambda cx, test: Rare(TRUTH, "rare", operands.condition(cx, test.value, test.span))
    ),
    "code": Function("read", lambda cx, read: code_of(cx, _number(cx, read))),
    "present": Function("tensor", lambda _, tensor: _view(tensor).present),
    "shape": Function("tensor", lambda _, tensor: _view(tensor).shape),
    "rank": Function("vector", lambda cx, vector: build.rank(_vector(cx, vector))),
    "size": Function("vector", lambda cx, vector: apply("size", _vector(cx, vector))),
    "broadcast": Function("shapes...", _broadcast),
    "inverse": Function("order", _inverse),
    "ravel": Function("position, shape", _ravel),
    "unravel": Function("ordinal, shape", _unravel),
    "wide": Function("type", lambda cx, type_: _type(cx, type_).wide),
    "lowest": Function("type", lambda cx, type_: extreme(_type(cx, type_), highest=False)),
    "highest": Function("type", lambda cx, type_: extreme(_type(cx, type_), highest=True)),
}
