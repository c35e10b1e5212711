"""Reads the literals of an `example`."""

from __future__ import annotations

from collections.abc import Collection

from opkiln.frontend.semantics.calls import RUN_OPTIONS
from opkiln.frontend.semantics.context import Context, place
from opkiln.frontend.semantics.mistakes import MAX_RANK, Cascade, Code, Mistake, did_you_mean
from opkiln.frontend.semantics.promotion import fits
from opkiln.frontend.semantics.values import Loose, Poison, Scope, Value
from opkiln.frontend.syntax import tree
from opkiln.ir.expressions import Const
from opkiln.ir.program import Example, Parameter, TensorLiteral, TensorParameter
from opkiln.ir.types import BY_NAME, Type


def example(cx: Context, node: tree.Example, op: tree.OpDef, parameters: tuple[Parameter, ...]) -> Example:
    tensors = {each.name for each in parameters if isinstance(each, TensorParameter)}
    inputs = [each.name.text for each in op.parameters]
    outputs = [each.name.text for each in (*op.outputs, *(each for each in op.parameters if each.inout))]
    arguments: dict[str, object] = {}
    results: dict[str, TensorLiteral] = {}
    with cx.changed(scope=Scope()):
        for keyword in _known(cx, node.arguments, [*inputs, *RUN_OPTIONS], "parameter"):
            name = keyword.name.text
            with cx.recovering(keyword.value.span):
                if name in tensors and isinstance(keyword.value, tree.List | tree.Tuple | tree.Call):
                    arguments[name] = _tensor(cx, keyword.value)
                else:
                    arguments[name] = _plain(cx.evaluate(keyword.value), tuple)
        for keyword in _known(cx, node.outputs, outputs, "output"):
            with cx.recovering(keyword.value.span):
                results[keyword.name.text] = _tensor(cx, keyword.value)
    given = {keyword.name.text for keyword in node.arguments}
    needed = [each.name.text for each in op.parameters if each.default is None and each.type and not each.type.optional]
    missing = [name for name in needed if name not in given]
    if missing and node.fails is None and given <= {*inputs, *RUN_OPTIONS}:
        raise Mistake(Code.EXAMPLE, f"this example lacks {', '.join(missing)}")
    return Example(
        place(node.span), tuple(arguments.items()), tuple(results.items()), node.fails.value if node.fails else None
    )


def _known(cx: Context, keywords: tuple[tree.Keyword, ...], names: Collection[str], what: str) -> list[tree.Keyword]:
    found: dict[str, tree.Keyword] = {}
    for keyword in keywords:
        name = keyword.name.text
        if name not in names:
            cx.report(
                Mistake(Code.EXAMPLE, f"this op has no {what} {name}", did_you_mean(name, names)), keyword.name.span
            )
        elif found.setdefault(name, keyword) is not keyword:
            cx.report(Mistake(Code.EXAMPLE, f"{name} is given twice"), keyword.name.span)
    return list(found.values())


def _plain(value: Value, sequence: type[list[object]] | type[tuple[object, ...]]) -> object:
    match value:
        case tuple():
            return sequence(_plain(each, sequence) for each in value)
        case Const(value=constant) | Loose(constant=float(constant)):
            return constant
        case Type(variables=()):
            return str(value)
        case Poison():
            raise Cascade
    raise Mistake(Code.EXAMPLE, "an example holds only literals", "write numbers, strings, and lists of them")


def _tensor(cx: Context, node: tree.Expr) -> TensorLiteral:
    dtype, options = None, {}
    if isinstance(node, tree.Call) and node.function.span.text in BY_NAME and len(node.arguments) == 1:
        dtype = node.function.span.text
        allowed = ("scale", "zero_point") if BY_NAME[dtype].kind == "quantized" else ()
        for keyword in node.keywords:
            options[keyword.name.text] = option = _plain(cx.evaluate(keyword.value), list)
            if keyword.name.text not in allowed or not isinstance(
                option, int if "zero" in keyword.name.text else int | float
            ):
                hint = "write qu8([0, 255], scale = 0.1, zero_point = 3)"
                raise Mistake(
                    Code.EXAMPLE, "only a quantized literal has a scale and an integer zero_point", hint, keyword.span
                )
        node = node.arguments[0]
    values = _plain(cx.evaluate(node), list)
    _check_elements(values, dtype)
    scale, zero_point = options.get("scale"), options.get("zero_point")
    return TensorLiteral(
        values,
        dtype,
        float(scale) if isinstance(scale, int | float) else None,
        zero_point if isinstance(zero_point, int) else None,
    )


def _check_elements(values: object, dtype: str | None) -> None:
    level = [values]
    for _ in range(MAX_RANK + 1):
        rows = [each for each in level if isinstance(each, list)]
        if not rows:
            break
        if len(rows) < len(level) or len(set(map(len, rows))) > 1:
            raise Mistake(Code.EXAMPLE, "the rows of this tensor differ in length")
        level = [each for row in rows for each in row]
    scalar = BY_NAME.get(dtype or "")
    for each in level:
        if not isinstance(each, int | float):
            raise Mistake(Code.EXAMPLE, "a tensor holds numbers")
        if scalar and scalar.kind in ("integer", "quantized") and not (isinstance(each, int) and fits(each, scalar)):
            hint = "a quantized literal holds codes, not real values" if scalar.kind == "quantized" else None
            raise Mistake(Code.EXAMPLE, f"{each} does not fit {scalar}", hint)
