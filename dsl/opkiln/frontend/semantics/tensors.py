"""Outputs and temps: makes them, gives them scales, and fills them from whole-tensor expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial, reduce

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import declarations, operands
from opkiln.frontend.semantics.context import Context, Frame, place
from opkiln.frontend.semantics.coverage import Access
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.narrowing import stored_value
from opkiln.frontend.semantics.promotion import adapt, firm
from opkiln.frontend.semantics.values import WHOLE, Loose, Value, View
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Attribute,
    Const,
    Expr,
    Index,
    Load,
    Symbol,
    Tensor,
    new_index,
    walk,
)
from opkiln.ir.program import Block, Store
from opkiln.ir.types import CLASSES, F32, I32, Scalar, Type

NO_SCALE = Const(F32, 0.0)


def is_quantized(type_: Type) -> Expr:
    return build.type_test(type_, CLASSES["quantized"])


def attributes(name: str) -> tuple[Attribute, Attribute]:
    return Attribute(F32, name, "scale"), Attribute(I32, name, "zero_point")


def _implies_quantized(a: Scalar, b: Scalar) -> bool:
    return a.kind != "quantized" or b.kind == "quantized"


def inherit_quantization(cx: Context, tensor: Tensor) -> None:
    """Gives a tensor the scale and zero point of the first quantized input, until the spec gives its own."""
    if not tensor.type.ever("quantized"):
        return
    sources: list[tuple[Expr, tuple[Expr, ...]]] = []
    frame: Frame | None = cx.frame
    while frame:
        for view in frame.inputs:
            if view.tensor.type.ever("quantized") and view.present is not FALSE:
                always = not cx.offender(_implies_quantized, tensor.type, view.tensor.type)
                test = apply("and", TRUE if always else is_quantized(view.tensor.type), view.present)
                sources.append((test, build.quantization(view.tensor)))
        frame = frame.caller
    for at, (attribute, value) in enumerate(zip(attributes(tensor.name), (NO_SCALE, Const(I32, 0)), strict=True)):
        chosen: Expr = value
        for test, pair in reversed(sources):
            chosen = build.select(test, pair[at], chosen)
        cx.quantization.setdefault(attribute, (chosen, None))


def set_quantization(cx: Context, attribute: Attribute, value: Expr) -> None:
    """What a caller says of a tensor wins over what the op that it calls says."""
    default = NO_SCALE if attribute.name == "scale" else Const(I32, 0)
    before, depth = cx.quantization.get(attribute, (default, None))
    if depth is None or depth >= cx.frame.depth:
        when = build.all_of(each for each in cx.path if cx.planned(each))
        cx.quantization[attribute] = build.select(when, value, before), cx.frame.depth


def new_temp(cx: Context, name: str, type_: Type, shape: Expr, span: Span) -> View:
    tensor = Tensor(cx.fresh(name), type_, cx.facts.shapes.get(shape, shape), "temp")
    inherit_quantization(cx, tensor)
    if type_.ever("quantized"):
        when = build.all_of(each for each in cx.path if cx.planned(each))
        cx.quantized_temps.append((tensor, when, cx.calls[0][0] if cx.calls else span))
        cx.temps.append(tensor)
    return View(name, tensor, shape, writable=True)


def emit(cx: Context, indices: Iterable[Index], stores: Iterable[Store], span: Span) -> None:
    block = Block(tuple(indices), tuple(stores), build.all_of(cx.path))
    for store in block.stores:
        cx.limit_depth(store.value)
        cx.places.setdefault(store.tensor.name, place(span))
        if not cx.inlined and not store.indirect:
            cx.events.append(Access(store.tensor, store.subscript, cx.path, span, writes=True))
    if not cx.dead and block.stores:
        cx.body.append(block)


def _operands_of(cx: Context, expr: Expr) -> list[View]:
    loads = [node for node in walk(expr) if isinstance(node, Load) and node.subscript is WHOLE]
    return [cx.frame.views[tensor] for tensor in dict.fromkeys(load.tensor for load in loads)]


def broadcast(cx: Context, shapes: list[tuple[str, Expr]]) -> Expr:
    """The shape that some shapes broadcast to. Each comes with words such as "a has shape "."""
    for at, (subject, shape) in enumerate(shapes):
        for earlier, other in shapes[:at]:
            condition = apply("broadcastable", other, shape)
            cx.require(condition, earlier, other, f" and {subject}", shape, ": they do not broadcast")
    return reduce(partial(apply, "broadcast"), [build.EMPTY, *(shape for _, shape in shapes)])


def shape_of(cx: Context, expr: Expr) -> Expr:
    """The shape of a whole-tensor expression."""
    views = _operands_of(cx, expr)
    shapes = [(f"{view.name} has shape ", build.select(view.present, view.tensor.shape, build.EMPTY)) for view in views]
    shape = broadcast(cx, shapes)
    return operands.spread(cx.define("shape", shape)) if _computed(shape) else shape


def _computed(shape: Expr) -> bool:
    return isinstance(shape, Apply) and shape.operation in ("broadcast", "select")


def _indices(shape: Expr) -> list[Index]:
    def name(size: Expr) -> str:
        return size.name.lower() if isinstance(size, Symbol) and size.name.lower() != size.name else "i"

    return [new_index(name(size), size) for size in build.items(shape)]


def _aligned(position: Expr, view: View) -> Expr | None:
    for shape in (view.tensor.shape, view.shape):
        aligned = apply("align", position, shape)
        if not (isinstance(aligned, Apply) and aligned.operation == "align"):
            return aligned
    return None


def over_elements(cx: Context, expr: Expr, *shapes: Expr) -> tuple[list[Index], Expr]:
    """Indices that run over a shape, and a whole-tensor expression's element at them.

    The shapes are views of one; it takes the one with which the most operands line up.
    """
    views = _operands_of(cx, expr)
    choices = [_indices(shape) for shape in dict.fromkeys(shapes)]
    indices = max(choices, key=lambda each: sum(_aligned(build.join(*each), view) is not None for view in views))
    return indices, element_at(cx, expr, build.join(*indices))


def element_at(cx: Context, expr: Expr, position: Expr) -> Expr:
    """An element of a whole-tensor expression."""
    reads: dict[Expr, Expr] = {}
    for view in _operands_of(cx, expr):
        subscript = _aligned(position, view) or apply("align", position, view.tensor.shape)
        reads[build.load(view.tensor, WHOLE, True)] = build.load(view.tensor, subscript, True)
    return build.substitute(expr, reads)


def _broadcasts_to(cx: Context, shape: Expr, target: Expr) -> bool:
    return any(apply("broadcast", each, shape) is each for each in (target, cx.definitions.get(target, target)))


def fill(
    cx: Context, target: View, value: Value, span: Span, check: bool = True, narrow: Callable[..., Expr] = stored_value
) -> None:
    """`target = value`, for all its elements."""
    stored = narrow(cx, value, target, span)
    for view in _operands_of(cx, stored) if check else ():
        pairs = [
            (shape, own) for shape in (view.shape, view.tensor.shape) for own in (target.shape, target.tensor.shape)
        ]
        if not any(_broadcasts_to(cx, shape, own) for shape, own in pairs):
            message = (
                f"{view.name} has shape ",
                view.shape,
                f", which does not broadcast to {target.name}'s ",
                target.shape,
            )
            if (cx.facts.constant(build.sub(build.rank(view.shape), build.rank(target.shape))) or 0) > 0:
                raise Mistake(Code.RANK, f"{view.name} has more axes than {target.name}", view.declaration, span)
            holds = apply("same", apply("broadcast", target.shape, view.shape), target.shape)
            with cx.assuming(view.present):
                cx.require(apply("and", apply("broadcastable", target.shape, view.shape), holds), *message)
    indices, element = over_elements(cx, stored, target.tensor.shape, target.shape)
    emit(cx, indices, [Store(target.tensor, build.join(*indices), element)], span)


def copy(cx: Context, source: View, target: View, span: Span) -> None:
    """Gives a new temp the elements of a tensor, and its scale and zero point."""
    for attribute, value in zip(attributes(target.tensor.name), build.quantization(source.tensor), strict=False):
        set_quantization(cx, attribute, value)
    fill(cx, target, source, span, check=False)


def materialized(cx: Context, name: str, value: Expr | Loose, type_: Type | None, span: Span) -> View:
    """A temp that holds a scalar or a whole-tensor expression."""
    expr = firm(value)
    if expr.free - {WHOLE} or cx.parallel is not None:
        hint = "call it in a statement of its own, before the block"
        raise Mistake(Code.MISPLACED, "a tensor cannot be made for each value of an index", hint, span)
    with cx.guarding(TRUE):
        view = new_temp(cx, name, type_ or declarations.stored(expr.type), shape_of(cx, expr), span)
        fill(cx, view, value, span, check=False)
    held = View(name, view.tensor, view.shape)
    if isinstance(value, Loose) and type_ is None and not cx.dead:
        return replace(held, loose=(value.type, _holder(cx, held, value)))
    return held


def _holder(cx: Context, view: View, value: Loose) -> Callable[[Type], Tensor]:
    """Gives the temp that holds a loose value in a type. It is filled next to `view`'s, which was filled last."""
    body, frame, first = cx.body, cx.frame, cx.body[-1]
    assert isinstance(first, Block)

    @cache
    def holder(type_: Type) -> Tensor:
        # By the time of a law, the op's body is complete.
        if type_ == firm(value).type or cx.in_law:
            return view.tensor
        tensor = Tensor(cx.fresh(view.name), declarations.stored(type_), view.tensor.shape, "temp")
        frame.views[tensor] = replace(view, tensor=tensor)
        element = element_at(cx, build.convert(adapt(value, type_), tensor.type), first.stores[0].subscript)
        body.insert(body.index(first) + 1, replace(first, stores=(Store(tensor, first.stores[0].subscript, element),)))
        return tensor

    return holder
