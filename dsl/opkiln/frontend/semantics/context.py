"""The state of checking one op: names in scope, enclosing conditions, and the IR made so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from opkiln.diagnostics import Diagnostic, Span
from opkiln.frontend.semantics import reach
from opkiln.frontend.semantics.coverage import Event
from opkiln.frontend.semantics.folding import folded
from opkiln.frontend.semantics.mistakes import MAX_EXPRESSION_DEPTH, MAX_EXPRESSIONS, Cascade, Code, Exhausted, Mistake
from opkiln.frontend.semantics.values import POISON, Binding, Definition, Namespace, Scope, Value, View
from opkiln.frontend.syntax import tree
from opkiln.ir import build
from opkiln.ir.conditions import conjuncts
from opkiln.ir.expressions import FALSE, TRUE, Apply, Attribute, Const, Expr, Index, Reduce, Symbol, Tensor, walk
from opkiln.ir.program import Define, Require, Statement, Step
from opkiln.ir.prover import Prover
from opkiln.ir.types import Scalar, Type

Message = Sequence[str | Expr]


@dataclass(frozen=True)
class Meaning:
    """What an editor shows for a name, and where it is defined. Built-ins are defined nowhere."""

    definition: Span | None
    description: str
    doc: str = ""


class Session(Protocol):
    """The run of the checker that a context belongs to."""

    diagnostics: list[Diagnostic]
    meanings: dict[Span, Meaning]

    def evaluate(self, cx: Context, node: tree.Expr) -> Value:
        """The value of an expression. Raises its own error, after reporting those of its operands."""

    def spend(self, work: int) -> None:
        """Counts expressions. Raises `Exhausted` once the file has had too many of them, or too many errors."""

    def vet(self, definition: Definition) -> None:
        """Checks a definition on its own, once. Raises `Cascade` if it has errors."""


@dataclass(eq=False)
class Frame:
    """The op being checked, or one that it calls."""

    name: str
    caller: Frame | None = None
    inputs: list[View] = field(default_factory=list)
    # The view through which each tensor was last used whole.
    views: dict[Tensor, View] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self.caller.depth + 1 if self.caller else 0


@dataclass(frozen=True)
class Destination:
    """The tensors that an op call is assigned to or, in a law, compared with. It `writes` if it is a statement's."""

    call: tree.Expr
    views: tuple[View, ...]
    writes: bool


@dataclass(eq=False)
class Context:
    session: Session
    namespace: Namespace
    frame: Frame
    scope: Scope = field(default_factory=Scope)
    facts: Prover = field(default_factory=Prover)
    # The enclosing conditions. The first `guarded` of them decide whether the current block runs at all.
    path: tuple[Expr, ...] = ()
    guarded: int = 0
    # What the spec's unconditional `require`s say.
    required: list[Expr] = field(default_factory=list)
    # The enclosing parallel indices, or None outside a block.
    parallel: tuple[Index, ...] | None = None
    # The enclosing calls, outermost first, each with the callee's name.
    calls: tuple[tuple[Span, str], ...] = ()
    destination: Destination | None = None
    in_law: bool = False
    # Whether a fn is being checked on its own, with poison for its arguments.
    vetting_fn: bool = False

    steps: list[Step] = field(default_factory=list)
    # These follow all other steps, so that a spec's own `require` has the first word.
    last_steps: list[Step] = field(default_factory=list)
    # The condition of each `Require`, and whether it is among the last.
    tested: set[tuple[Expr, bool]] = field(default_factory=set)
    body: list[Statement] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    places: dict[int | str, str] = field(default_factory=dict)
    # For each scale and zero point of an output or temp: its value, and the depth of the frame that chose it.
    quantization: dict[Attribute, tuple[Expr, int | None]] = field(default_factory=dict)
    # Each quantized temp, with the condition under which it is used and the place that makes it.
    quantized_temps: list[tuple[Tensor, Expr, Span]] = field(default_factory=list)
    # Every temp that can be quantized, those of laws too.
    temps: list[Tensor] = field(default_factory=list)
    definitions: dict[Expr, Expr] = field(default_factory=dict)
    choices: dict[Expr, tuple[str, ...]] = field(default_factory=dict)
    # The results of casts, which `saturate` takes as they are.
    casts: set[Expr] = field(default_factory=set)
    # The declared type of each scalar parameter.
    limits: dict[Expr, Type] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    failed: bool = False
    # Errors in code that no call gets to. They count only if the op cannot be made without that code.
    excused: list[Diagnostic] = field(default_factory=list)
    _work: int = 0
    _depths: dict[Expr, int] = field(default_factory=dict)

    @property
    def inlined(self) -> bool:
        return self.frame.caller is not None

    @property
    def dead(self) -> bool:
        return FALSE in self.path

    @contextmanager
    def changed(self, **values: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def nested(self) -> AbstractContextManager[None]:
        return self.changed(scope=Scope(self.scope))

    def assuming(self, condition: Expr) -> AbstractContextManager[None]:
        test = reach.settled(condition)
        return self.changed(path=self.path if test is TRUE else (*self.path, test))

    def guarding(self, condition: Expr) -> AbstractContextManager[None]:
        """For statements that run only if a host condition, and every enclosing one, holds."""
        path = tuple(each for each in (*self.path, reach.settled(condition)) if each.on_host and each is not TRUE)
        return self.changed(path=path, guarded=len(path), facts=self.facts.assuming(path) if path else self.facts)

    # Errors

    @contextmanager
    def recovering(self, span: Span) -> Iterator[None]:
        """Reports an error from inside, and goes on after the `with`."""
        try:
            yield
        except Mistake as mistake:
            self.report(mistake, span)
        except Cascade:
            self.failed |= not self.dead
        except Exhausted as exhausted:
            exhausted.span = exhausted.span or (self.calls[0][0] if self.calls else span)
            raise

    def report(self, mistake: Mistake, span: Span) -> None:
        span, message = mistake.span or span, mistake.message
        if self.calls and span is not self.calls[0][0]:
            # The callee is sound on its own, so the mistake lies with what this call gives it.
            message = f"{message} (in {self.calls[-1][1]}, at {place(span)})"
            span = self.calls[0][0]
        diagnostic = Diagnostic(mistake.code.value, message, span, mistake.hint)
        if self.dead and mistake.code is not Code.UNKNOWN_NAME:
            self.excused.append(diagnostic)
        else:
            self.failed = True
            self.session.diagnostics.append(diagnostic)

    def evaluate(self, node: tree.Expr) -> Value:
        """The value of an expression, or poison once its errors are reported."""
        try:
            self.spend(1)
            return self.session.evaluate(self, node)
        except (Mistake, Cascade, Exhausted):
            with self.recovering(node.span):
                raise
        return POISON

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_EXPRESSIONS:
            raise Exhausted(
                f"with its calls expanded, this op has more than {MAX_EXPRESSIONS} expressions",
                "split it into several ops",
            )
        self.session.spend(work)

    def limit_depth(self, expr: Expr) -> int:
        if expr not in self._depths:
            self._depths[expr] = 1 + max([self.limit_depth(child) for child in expr.children], default=0)
        if self._depths[expr] > MAX_EXPRESSION_DEPTH:
            raise Exhausted(
                f"with its lets and calls expanded, this is nested more than {MAX_EXPRESSION_DEPTH} deep",
                "use a reduction or a fold, or keep part of it in a temp",
            )
        return self._depths[expr]

    def offender(self, accepts: Callable[..., bool], *types: Type) -> tuple[tuple[Scalar, ...], str] | None:
        return reach.offender((*self.required, *self.path), accepts, *types)

    # Names

    def bind(self, name: tree.Name, description: str, value: Value | None = None) -> Binding:
        if earlier := self.scope.bindings.get(name.text):
            message = f"{name.text} is already defined on line {earlier.span.line}"
            self.report(Mistake(Code.DUPLICATE, message, "choose another name"), name.span)
            return Binding(name.span, description, value)
        binding = self.scope.bindings[name.text] = Binding(name.span, description, value)
        self.note(name, Meaning(name.span, description))
        return binding

    def note(self, name: tree.Name, meaning: Meaning) -> None:
        if not self.calls:
            self.session.meanings[name.span] = meaning

    def fresh(self, name: str) -> str:
        """A name for a symbol or tensor that the op does not have yet."""
        stem = candidate = f"{self.frame.name}_{name}" if self.inlined else name
        count = 1
        while candidate in self.names:
            count += 1
            candidate = f"{stem}_{count}"
        self.names.add(candidate)
        return candidate

    # Steps

    def planned(self, expr: Expr) -> bool:
        """Whether a step can compute the value: steps run before any `repeat` does."""
        counters = self.facts.counters
        return expr.on_host and not (counters and any(node in counters for node in walk(expr)))

    def define(self, name: str, value: Expr, always: bool = False) -> Expr:
        """Gives a host value a name in the planner, unless it is simple enough without."""
        if not always and all(isinstance(item, Symbol | Const) for item in build.items(build.join(value))):
            return value
        length = self.facts.constant(build.rank(value)) if value.vector else None
        symbol = Symbol(value.type, self.fresh(name), value.vector, length=length)
        self.steps.append(Define(symbol, value))
        self.definitions[symbol] = value
        self.facts.learn_definition(symbol, value)
        return symbol

    def require(self, condition: Expr, *message: str | Expr, written: bool = False, last: bool = False) -> None:
        """Refuses the calls that get here with a false host condition."""
        condition = reach.settled(folded(condition, self.facts) if self.inlined else condition)
        # A spec's own message is kept even where another step implies its condition, since it may come first.
        if self.dead or condition is TRUE or ((self.inlined or not written) and self.facts.holds(condition)):
            return
        if condition is FALSE and not self.path:
            raise Mistake(Code.ALWAYS_FAILS, "every call would fail: " + "".join(map(spell, message)))
        when = build.all_of(
            each if holds else build.apply("not", each)
            for enclosing in self.path
            for each, holds in conjuncts(enclosing)
            if self.planned(each)
        )
        if self.inlined:
            message = (f"{self.frame.name}: ", *message)
        step = Require(build.apply("or", build.apply("not", when), condition), _tidy(message), written)
        if (step.condition, last) not in self.tested:
            self.tested.add((step.condition, last))
            (self.last_steps if last else self.steps).append(step)
        if len(self.path) == self.guarded:
            self.facts.learn(condition)
        if not self.path:
            self.required.append(condition)

    def require_if_planned(self, condition: Expr, message: str, written: bool = False) -> bool:
        """Makes a step of a condition that the host can test, for all values of the indices outside blocks."""
        if self.planned(condition) and all(map(self.planned, self.path)):
            self.require(condition, message, written=written)
            return True
        filters = build.all_of(each for each in self.path if each.free)
        variables = condition.free | filters.free
        indices = sorted((each for each in variables if isinstance(each, Index)), key=lambda index: index.serial)
        claim = Reduce(condition.type, "all", tuple(indices), condition, filters)
        if self.parallel is not None or not indices or not self.planned(claim):
            return False
        self.require(claim, message, written=written)
        return True


def place(span: Span) -> str:
    """`file.op:LINE`, without the folder, so that generated code does not depend on it."""
    return f"{span.path.replace(chr(92), '/').rpartition('/')[2]}:{span.line}"


def spell(part: str | Expr) -> str:
    """A part of a message, as far as it is known before any call."""
    match part:
        case Const(value=value):
            return str(value)
        case Symbol(name=name):
            return name
        case Apply(operation="pack" | "concat"):
            items = [("*" if item.vector else "") + spell(item) for item in build.items(part)]
            return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    return part if isinstance(part, str) else "..."


def _tidy(message: Message) -> tuple[str | Expr, ...]:
    parts: list[str | Expr] = []
    for each in message:
        part = spell(each) if isinstance(each, Const) else each
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)
