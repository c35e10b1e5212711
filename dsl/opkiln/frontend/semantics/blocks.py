"""Parallel blocks: their stores, and the proof that no two of them race."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from opkiln.diagnostics import Span
from opkiln.frontend.semantics import operands, reach, tensors
from opkiln.frontend.semantics.context import Context, place
from opkiln.frontend.semantics.coverage import first_race
from opkiln.frontend.semantics.lets import let, requirement
from opkiln.frontend.semantics.loops import bind_loops
from opkiln.frontend.semantics.mistakes import Cascade, Code, Mistake
from opkiln.frontend.semantics.names import one_line, resolved
from opkiln.frontend.semantics.narrowing import stored_code, stored_value
from opkiln.frontend.semantics.reads import subscript_of
from opkiln.frontend.semantics.values import POISON, Poison, View, describe
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO, apply
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Checked, Const, Expr, Index, Reduce, new_index, walk
from opkiln.ir.program import Store
from opkiln.ir.types import TRUTH


@dataclass(frozen=True)
class _Pending:
    store: Store
    indices: tuple[Index, ...]
    span: Span


def written(cx: Context, node: tree.Expr) -> View:
    """The output or temp that an assignment names."""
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
        raise Mistake(
            Code.TARGET, f"{view.name} is {what}, so it cannot be written", "write an output or a temp", node.span
        )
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
    if not cx.inlined and (race := first_race([each.store for each in pending], cx.facts)):
        earlier, later = (pending[at].span for at in race)
        message = f"this store and the one on line {earlier.line} may write the same element"
        raise Mistake(Code.RACE, message, "put them in blocks of their own, which run in turn", later)
    if pending:
        tensors.emit(cx, pending[0].indices, (each.store for each in pending), node.span)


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
    others = {(each.store.tensor, each.store.subscript): each.store.value for each in otherwise}
    if len(then) != len(otherwise) or {(each.store.tensor, each.store.subscript) for each in then} != set(others):
        hint = "add an else that stores them too, or move the `if` outside the `for`"
        raise Mistake(Code.TARGET, "inside a block, both arms of an `if` must store the same elements", hint)
    values = [build.select(test, each.store.value, others[each.store.tensor, each.store.subscript]) for each in then]
    return [replace(each, store=replace(each.store, value=value)) for each, value in zip(then, values, strict=True)]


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
    subscript = None
    with cx.recovering(target.span):
        subscript = _subscript(cx, view, target)
    stored = narrow(cx, value, view, source.span)
    if subscript is None:
        raise Cascade
    return _Pending(Store(view.tensor, subscript, stored), cx.parallel or (), target.span)


def _subscript(cx: Context, view: View, node: tree.Subscript) -> Expr:
    position = subscript_of(cx, view, node, "store")
    parallel = cx.parallel or ()
    if _BROKEN in parallel:
        raise Cascade
    parts = [_split(cx, item) for item in build.items(position)]
    used = [index for index, _ in parts]
    for index in parallel:
        if index not in used:
            hint = f"add {index.name} to the subscript, or reduce over it instead"
            raise Mistake(Code.RACE, f"every value of {index.name} would store to the same element", hint)
        if used.count(index) > 1:
            hint = "loop over both axes, and choose the value with `if`"
            raise Mistake(Code.RACE, f"{index.name} appears twice in this store's subscript", hint)
    position = build.join(*(_shifted(index, offset) for index, offset in parts))
    _require_inside(cx, view, position, parts, node)
    return position


def _shifted(index: Index | None, offset: Expr | None) -> Expr:
    terms = [term for term in (index, offset) if term is not None]
    return reduce(build.add, terms)


def _split(cx: Context, item: Expr) -> tuple[Index | None, Expr | None]:
    """A subscript's item as a parallel index plus a host value, of which one may be missing."""
    item = bare(item)
    if item.on_host:
        return None, item
    if isinstance(item, Index):
        return item, None
    match item:
        case Apply(operation="add", operands=(a, b)) if item.vector:
            for index, offset in ((bare(a), b), (bare(b), a)):
                if isinstance(index, Index) and offset.on_host:
                    return index, offset
        case _ if not item.vector and not item.loads:
            for variable in item.free:
                offset = cx.facts.simplified(build.sub(item, variable)) if not variable.vector else item
                if isinstance(variable, Index) and offset.on_host:
                    return variable, None if offset is ZERO else offset
    hint = "loop over the elements that are written, and work out where each one comes from"
    raise Mistake(Code.RACE, "a store's subscript may only hold parallel indices, host values, and their sums", hint)


def _require_inside(
    cx: Context, view: View, position: Expr, parts: list[tuple[Index | None, Expr | None]], node: tree.Subscript
) -> None:
    """Stores are not checked as they run, so the host makes sure of the box's first and last corner."""
    if cx.facts.inside(position, view.shape) is TRUE:
        return

    def last(index: Index) -> Expr:
        return build.sub(index.extent, apply("splat", ONE, build.rank(index)) if index.vector else ONE)

    def first(index: Index) -> Expr:
        return apply("splat", ZERO, build.rank(index)) if index.vector else ZERO

    indices = [index for index, _ in parts if index is not None]
    busy = build.all_of(apply("lt", ZERO, apply("size", build.join(index.extent))) for index in indices)
    facts = cx.facts.assuming([busy])
    corners = [build.substitute(position, {index: end(index) for index in indices}) for end in (first, last)]
    inside = build.all_of(facts.inside(corner, view.shape) for corner in corners)
    if inside is FALSE and busy is TRUE and not cx.inlined:
        raise Mistake(Code.ALWAYS_FAILS, f"this store is outside {view.name}", view.declaration)
    claim = apply("or", apply("not", busy), inside)
    claim = apply(
        "or", apply("not", build.all_of(each for each in cx.path if each.on_host and not cx.planned(each))), claim
    )
    for counter, count in reversed(cx.facts.counters.items()):
        if any(each is counter for each in walk(claim)):
            index = new_index("round", count)
            claim = Reduce(TRUTH, "all", (index,), build.substitute(claim, {counter: index}), TRUE)
    where = f"{place(node.span)}: {one_line(node.span)} would be outside {view.name}, whose shape is "
    cx.require(claim, where, view.shape)
