"""Gives each kind of expression its value."""

from __future__ import annotations

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import calls, declarations, loops, names, operands, reach, reads
from opkiln.frontend.semantics.arithmetic import cast, choose, compare, compute, lanes
from opkiln.frontend.semantics.context import Context, Destination, Meaning
from opkiln.frontend.semantics.functions import FUNCTIONS, Function
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, counted, did_you_mean
from opkiln.frontend.semantics.promotion import firm
from opkiln.frontend.semantics.signature import Argument
from opkiln.frontend.semantics.values import (
    POISON,
    Branches,
    Definition,
    Loose,
    Namespace,
    Poison,
    Saturate,
    Value,
    View,
    describe,
    unexpected,
)
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import apply
from opkiln.ir.expressions import FALSE, TRUE, Const, Expr, TypeTest, integer, string
from opkiln.ir.types import CLASSES, F32, I32, STRING, TRUTH, Scalar, Type, fixed

_OPERATORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "<<": "shl",
    ">>": "shr",
    "&": "bit_and",
    "|": "bit_or",
    "^": "bit_xor",
}
# Functions of other languages that are operators here.
_OPERATOR_HINTS = {"pow": "write a ** b", "power": "write a ** b", "where": "write a if condition else b"}


def evaluate(cx: Context, node: tree.Expr) -> Value:
    match node:
        case tree.Name():
            return names.lookup(cx, node)
        case tree.Integer(value=value):
            return integer(value) if value < 1 << 63 else Const(fixed(Scalar.U64), value)
        case tree.Float(value=real):
            return Loose.of(real)
        case tree.String(value=text):
            return string(text)
        case tree.Unary():
            return _unary(cx, node)
        case tree.Binary(operator="??"):
            return reads.fallback(cx, node)
        case tree.Binary(operator="and" | "or"):
            return _logic(cx, node)
        case tree.Binary(operator=symbol, left=left, right=right):
            a, b = operands.evaluate_all(cx, (left, right))
            pair = operands.operand(cx, a, left.span), operands.operand(cx, b, right.span)
            return compute(cx, _OPERATORS[symbol], *pair, name=symbol)
        case tree.Compare():
            return _chain(cx, node)
        case tree.TypeTest():
            return _type_test(cx, node)
        case tree.Conditional():
            return _conditional(cx, node)
        case tree.Call():
            return _call(cx, node)
        case tree.Reduction():
            return loops.reduction(cx, node)
        case tree.Comprehension():
            return loops.comprehension(cx, node)
        case tree.Tuple(items=items) | tree.List(items=items):
            plain = [item for item in items if not isinstance(item, tree.Starred)]
            if len(plain) < len(items):
                return operands.gathered(cx, items, "an element of a vector")
            return tuple(operands.evaluate_all(cx, plain))
        case tree.Subscript():
            return reads.subscript(cx, node)
        case tree.Attribute():
            return _attribute(cx, node)
    raise Mistake(Code.WRONG_KIND, "expected an expression")


def _unary(cx: Context, node: tree.Unary) -> Value:
    if node.operator == "-" and isinstance(node.operand, tree.Integer):
        if node.operand.value > 1 << 63:
            raise Mistake(Code.LITERAL, "this number does not fit any integer type")
        return integer(-node.operand.value)
    value = operands.operand(cx, cx.evaluate(node.operand), node.operand.span)
    if node.operator == "not":
        return apply("not", _truths(cx, value, node.operand.span))
    result = compute(cx, "bit_not" if node.operator == "~" else "neg", value, name=node.operator)
    return value if node.operator == "+" else result


def _truths(cx: Context, value: Value, span: Span) -> Expr:
    is_vector = isinstance(value, Expr) and value.vector and value.type == TRUTH
    return value if isinstance(value, Expr) and is_vector else operands.condition(cx, value, span)


def _both(cx: Context, operation: str, a: Expr, b: Expr) -> Expr:
    return apply(operation, *(lanes(cx, operation, (a, b), TRUTH) if a.vector or b.vector else (a, b)))


def _logic(cx: Context, node: tree.Binary) -> Expr:
    left = right = None
    with cx.recovering(node.left.span):
        left = _truths(cx, cx.evaluate(node.left), node.left.span)
    undecided = TRUE if left is None or left.vector else left if node.operator == "and" else apply("not", left)
    with cx.assuming(undecided), cx.recovering(node.right.span):
        right = _truths(cx, cx.evaluate(node.right), node.right.span)
    if left is not None and reach.settled(undecided) is FALSE:
        return left
    if left is None or right is None:
        raise Cascade
    return _both(cx, node.operator, left, right)


def _chain(cx: Context, node: tree.Compare) -> Expr:
    if "~=" in node.operators and not cx.in_law:
        raise Mistake(Code.MISPLACED, "~= has a meaning only in a law", "compare abs(a - b) with a tolerance")
    values = _sides(cx, node) if cx.in_law else operands.evaluate_all(cx, node.operands)
    numbers = [operands.operand(cx, value, each.span) for value, each in zip(values, node.operands, strict=True)]
    result = TRUE
    for at, symbol in enumerate(node.operators):
        link = compare(cx, symbol, numbers[at], numbers[at + 1])
        result = _both(cx, "and", result, link) if at else link
    return result


def _sides(cx: Context, node: tree.Compare) -> list[Value]:
    """In a law, an op call that is compared with a tensor gives its result in that tensor's type and scale."""
    named = {id(each): cx.evaluate(each) for each in node.operands if isinstance(each, tree.Name)}
    like = tuple(value for value in named.values() if isinstance(value, View))
    values = []
    for each in node.operands:
        with cx.changed(destination=Destination(each, like, writes=False)):
            values.append(named[id(each)] if id(each) in named else cx.evaluate(each))
    if POISON in values:
        raise Cascade
    return values


def _type_test(cx: Context, node: tree.TypeTest) -> Expr:
    subject = cx.evaluate(node.subject)
    among = declarations.scalars(cx, node.choices)
    if isinstance(subject, View | Expr | Loose):
        type_ = subject.tensor.type if isinstance(subject, View) else firm(subject).type
    else:
        with operands.at(node.subject.span):
            type_ = declarations.as_type(cx, subject)
    type_ = declarations.stored(type_)
    return TypeTest(TRUTH, type_, frozenset(among) & frozenset(type_.scalars))


def _conditional(cx: Context, node: tree.Conditional) -> Value:
    condition = None
    with cx.recovering(node.condition.span):
        condition = operands.condition(cx, cx.evaluate(node.condition), node.condition.span)
    with cx.assuming(condition or TRUE):
        then = cx.evaluate(node.then)
    with cx.assuming(apply("not", condition) if condition else TRUE):
        otherwise = cx.evaluate(node.otherwise)
    if condition is None:
        raise Cascade
    return _either(cx, condition, then, otherwise, node)


def _either(cx: Context, condition: Expr, then: Value, otherwise: Value, node: tree.Conditional) -> Value:
    cx.spend(1)
    test = reach.settled(condition)
    if isinstance(test, Const):
        taken = then if test is TRUE else otherwise
        # Between numbers, the branch that is not taken still has a say in the type.
        if not all(
            isinstance(each, Loose) or (isinstance(each, Expr) and not each.vector) for each in (then, otherwise)
        ):
            return taken
    if isinstance(then, Poison) or isinstance(otherwise, Poison):
        raise Cascade
    if isinstance(then, Saturate | Branches) or isinstance(otherwise, Saturate | Branches):
        return Branches(condition, then, otherwise)
    if isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise):
        return tuple(_either(cx, condition, a, b, node) for a, b in zip(then, otherwise, strict=True))
    if isinstance(then, Type) and isinstance(otherwise, Type):
        chosen = reach.by_condition(condition, then, otherwise, STRING)
        if chosen.ever("string"):
            raise Mistake(Code.WRONG_KIND, "only a type test can choose between types", span=node.condition.span)
        return chosen
    with cx.assuming(test):
        a = operands.operand(cx, then, node.then.span)
    with cx.assuming(apply("not", test)):
        b = operands.operand(cx, otherwise, node.otherwise.span)
    return choose(cx, condition, a, b)


def _attribute(cx: Context, node: tree.Attribute) -> Value:
    name = node.name.text
    is_module = isinstance(node.value, tree.Name) and not cx.scope.find(node.value.text)
    module = cx.namespace.imports.get(node.value.span.text) if is_module else None
    owner = module or cx.evaluate(node.value)
    if isinstance(owner, Namespace):
        return names.member(cx, owner, node.name)
    if not isinstance(owner, View):
        raise unexpected(owner, "a tensor or a module", node.value.span)
    quantization = build.quantization(owner.tensor) if owner.present is not FALSE else ()
    scale, zero_point = quantization or (Const(F32, 1.0), Const(I32, 0))
    if owner.tensor.role == "temp" and quantization:
        quantized = build.type_test(owner.tensor.type, CLASSES["quantized"])
        scale, zero_point = (
            build.select(quantized, scale, Const(F32, 1.0)),
            build.select(quantized, zero_point, Const(I32, 0)),
        )
    attributes = {"scale": scale, "zero_point": zero_point, "shape": owner.shape}
    if name not in attributes:
        hint = did_you_mean(name, attributes) or f"a tensor has {', '.join(attributes)}"
        raise Mistake(Code.UNKNOWN_NAME, f"a tensor has no attribute {name}", hint, node.name.span)
    return attributes[name]


def _callee(cx: Context, node: tree.Call) -> Value | Function:
    """A local that cannot be called does not hide a function, so a parameter may be named `size` or `mean`."""
    name = node.function
    if not isinstance(name, tree.Name):
        return cx.evaluate(name)
    local, item, builtin = cx.scope.find(name.text), cx.namespace.find(name.text), FUNCTIONS.get(name.text)
    if local and (isinstance(local.value, Type | Definition) or not (item or builtin or name.text in names.CONSTANTS)):
        return cx.evaluate(name)
    is_op = isinstance(item, Definition) and isinstance(item.node, tree.OpDef)
    if builtin and builtin.gives_way and is_op and cx.parallel is None and (cx.in_law or cx.frame.name != name.text):
        builtin = None
    if builtin and (item is None or (is_op and not node.keywords and builtin.takes(len(node.arguments)))):
        cx.note(name, Meaning(None, f"built-in {name.text}({builtin.usage})"))
        return builtin
    if item is not None and not (is_op and name.text in names.CONSTANTS):
        return names.noted(cx, name, item)
    if name.text in loops.REDUCTIONS:
        raise Mistake(Code.ARGUMENTS, f"{name.text} needs a generator", f"write {name.text}(e for k in N)")
    if name.text in names.CONSTANTS:
        return names.CONSTANTS[name.text]
    if name.text in _OPERATOR_HINTS and not cx.namespace.incomplete:
        raise Mistake(Code.UNKNOWN_NAME, f"{name.text} is not defined", _OPERATOR_HINTS[name.text], name.span)
    raise names.unknown(cx, name, [*FUNCTIONS, *cx.namespace.names(), *names.CONSTANTS])


def _call(cx: Context, node: tree.Call) -> Value:
    callee: Value | Function = POISON
    with cx.recovering(node.function.span):
        callee = _callee(cx, node)
    values = [cx.evaluate(each) for each in (*node.arguments, *(keyword.value for keyword in node.keywords))]
    if isinstance(callee, Definition) and not isinstance(callee.node, tree.TypeDef):
        is_op = isinstance(callee.node, tree.OpDef)
        arguments = calls.matched(callee, node, values, calls.RUN_OPTIONS if is_op else ())
        cx.session.vet(callee)
        if POISON in values or cx.vetting_fn:
            raise Cascade
        return calls.call_op(cx, callee, arguments, node) if is_op else calls.call_fn(cx, callee, arguments, node.span)
    if isinstance(callee, Poison):
        raise Cascade
    if not isinstance(callee, Function | Type | Definition):
        hint = "subscripts take square brackets" if isinstance(callee, View) else None
        raise Mistake(Code.WRONG_KIND, f"{describe(callee)} cannot be called", hint, node.function.span)
    function = callee if isinstance(callee, Function) else _cast(declarations.as_type(cx, callee))
    if node.keywords or not function.takes(len(values)):
        given = "keywords" if node.keywords else counted(len(values), "argument")
        name = names.one_line(node.function.span)
        raise Mistake(Code.ARGUMENTS, f"{name} does not take {given}", f"write {name}({function.usage})")
    if POISON in values:
        raise Cascade
    return function.call(cx, *(Argument(value, each.span) for value, each in zip(values, node.arguments, strict=True)))


def _cast(to: Type) -> Function:
    return Function("value", lambda cx, argument: cast(cx, operands.operand(cx, argument.value, argument.span), to))
