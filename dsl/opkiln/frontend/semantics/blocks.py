"""Parallel blocks and their stores."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import operands, positions, reach, tensors
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.lets import let, requirement
from opkiln.frontend.semantics.loops import bind_loops
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake, axis_name
from opkiln.frontend.semantics.names import resolved
from opkiln.frontend.semantics.narrowing import stored_code, stored_value
from opkiln.frontend.semantics.races import first_race
from opkiln.frontend.semantics.reads import subscript_of
from opkiln.frontend.semantics.values import POISON, Poison, View, describe
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import ZERO, apply
from opkiln.ir.expressions import TRUE, Checked, Const, Expr, Index, new_index
from opkiln.ir.program import Store


@dataclass(frozen=True)
class _Pending:
    store: Store
    indices: tuple[Index, ...]
    span: Span
    # Whether an element that it does not store keeps its value.
    keeps: bool


def written(cx: Context, node: tree.Expr) -> View:
    """The output, temp or `inout` tensor that an assignment names."""
    view = cx.evaluate(node)
    if isinstance(view, Poison):
        raise Cascade
    if not isinstance(view, View):
        hint = f"to name a value, write let {node.span.text} = ..."
        raise Mistake(
            Code.TARGET, f"only outputs and temps can be written, but this is {describe(view)}", hint, node.span
        )
    if not view.writable:
        what = "an input" if view in cx.frame.inputs else "a let"
        hint = "write an output or a temp" + f", or declare it as inout {view.name}" * (view in cx.frame.inputs)
        raise Mistake(Code.TARGET, f"{view.name} is {what}, so it cannot be written", hint, node.span)
    return view


def block(cx: Context, node: tree.For | tree.Assign) -> None:
    """A `for` statement, or a store to one element."""
    # A target's shape says that its sizes are not negative, which keeps the loops' extents plain.
    for name in assigned(node):
        if (binding := cx.scope.find(name)) and binding.resolve:
            with cx.recovering(node.span):
                resolved(binding, name)
    with cx.changed(parallel=()):
        pending = _statements(cx, (node,))
    for each in pending:
        if each.indices != pending[0].indices:
            hint = "give each loop nest a statement of its own"
            raise Mistake(Code.RACE, "the stores of one block must all be inside the same loops", hint, each.span)
    stores = [each.store for each in pending]
    if pending and not cx.inlined and (race := first_race(pending[0].indices, stores, cx.facts)):
        earlier, later = (pending[at].span for at in race)
        message = f"this store and the one on line {earlier.line} may write the same element"
        hint = "put them in blocks of their own, which run in turn"
        first, second = (build.items(stores[at].subscript) for at in race)
        if axes := [at for at, (p, q) in enumerate(zip(first, second, strict=False)) if p is not q]:
            message += f", along {axis_name(first, axes[0])}"
            hint += "" if first[axes[0]].loads or second[axes[0]].loads else ", or `require` what keeps them apart"
        raise Mistake(Code.RACE, message, hint, later)
    if pending:
        tensors.emit(cx, pending[0].indices, stores, node.span)


def assigned(node: tree.Statement) -> list[str]:
    """The names of the tensors whose elements a statement writes."""
    found = []
    for each in tree.walk(node):
        for target in each.targets if isinstance(each, tree.Assign) else ():
            if isinstance(target, tree.Call) and target.arguments:
                target = target.arguments[0]
            target = target.value if isinstance(target, tree.Subscript) else target
            found += [target.text] if isinstance(target, tree.Name) else []
    return found


def _statements(cx: Context, body: tuple[tree.Statement, ...]) -> list[_Pending]:
    pending: list[_Pending] = []
    checks: list[tuple[Expr, str]] = []
    for node in body:
        with cx.recovering(node.span):
            match node:
                case tree.Let():
                    let(cx, node)
                case tree.Require():
                    checks += requirement(cx, node)
                case tree.Assign(targets=(target,)):
                    pending.append(_store(cx, target, node.value))
                case tree.For():
                    pending += _loop(cx, node)
                case tree.If():
                    pending += _conditional(cx, node)
                case _:
                    hint = "a block holds let, require, if, for, and stores of one element each"
                    raise Mistake(Code.MISPLACED, "this statement cannot stand inside a `for`", hint)
    for condition, message in reversed(checks):
        stores = [each.store for each in pending]
        checked = [replace(s, value=Checked(s.value.type, condition, s.value, message)) for s in stores]
        pending = [replace(each, store=store) for each, store in zip(pending, checked, strict=True)]
    return pending


def _loop(cx: Context, node: tree.For) -> list[_Pending]:
    with cx.nested():
        indices, values = bind_loops(cx, node.loops)
        for loop, value in zip(node.loops, values, strict=True):
            if isinstance(value, Expr) and any(not each.extent.on_host for each in indices if each in value.free):
                hint = "loop over the full range, or use a reduction, whose range may vary"
                message = "a parallel loop's range cannot depend on another index or on a tensor's contents"
                cx.report(Mistake(Code.NOT_ON_HOST, message, hint), loop.domain.span)
                cx.scope.bindings[loop.index.text].value = POISON
        if any(binding.value is POISON for binding in cx.scope.bindings.values()):
            indices = [_BROKEN]
        with cx.changed(parallel=(*(cx.parallel or ()), *indices)):
            return _statements(cx, node.body)


# Among the parallel indices, it stands for one whose loop has an error.
_BROKEN = new_index("broken", ZERO)


def _conditional(cx: Context, node: tree.If) -> list[_Pending]:
    test = None
    with cx.recovering(node.condition.span):
        test = reach.settled(operands.condition(cx, cx.evaluate(node.condition), node.condition.span))
    failed_before, cx.failed = cx.failed, False
    with cx.nested(), cx.assuming(test or TRUE):
        then = _statements(cx, node.then)
    with cx.nested(), cx.assuming(apply("not", test) if test else TRUE):
        otherwise = _statements(cx, node.otherwise)
    failed, cx.failed = cx.failed, cx.failed or failed_before
    if test is None or failed:
        raise Cascade
    if isinstance(test, Const):
        return then if test is TRUE else otherwise
    arms = [{(each.store.tensor, each.store.subscript): each for each in arm} for arm in (then, otherwise)]
    either = arms[1] | arms[0]
    alone = [either[key] for key in arms[0].keys() ^ arms[1].keys()]
    if len(arms[0]) + len(arms[1]) < len(then) + len(otherwise):
        raise Mistake(Code.RACE, "an arm of this `if` stores one element twice")
    if not all(each.keeps for each in alone):
        hint = "add an else that stores them too, or move the `if` outside the `for`"
        raise Mistake(Code.TARGET, "inside a block, both arms of an `if` must store the same elements", hint)
    merged = []
    for key in arms[0] | arms[1]:
        indirect = any(arm[key].store.indirect for arm in arms if key in arm)
        values = [arm[key].store.value if key in arm else build.load(*key, proved=not indirect) for arm in arms]
        store = replace(either[key].store, value=build.select(test, *values), indirect=indirect)
        merged.append(replace(either[key], store=store))
    return merged


def _store(cx: Context, target: tree.Expr, source: tree.Expr) -> _Pending:
    value = cx.evaluate(source)
    narrow = stored_value
    match target:
        case tree.Call(function=tree.Name(text="code"), arguments=(inner,), keywords=()):
            target, narrow = inner, stored_code
    if not isinstance(target, tree.Subscript):
        if isinstance(target, tree.Name):
            written(cx, target)
        hint = "give it a subscript, or move the statement outside the `for`"
        raise Mistake(Code.TARGET, "a block stores single elements", hint, target.span)
    view = written(cx, target.value)
    position = None
    with cx.recovering(target.span):
        subscript = subscript_of(cx, view, target, "store")
        if _BROKEN in (cx.parallel or ()):
            raise Cascade
        position = positions.checked(cx, view, subscript, target.span)
    stored = narrow(cx, value, view, source.span)
    if position is None:
        raise Cascade
    for condition, message in position.checks:
        stored = Checked(stored.type, condition, stored, message)
    store = Store(view.tensor, position.subscript, stored, indirect=position.indirect)
    return _Pending(store, cx.parallel or (), target.span, view.inout)
