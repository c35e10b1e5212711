"""Builds tree nodes as the parser reduces: one method for each rule of grammar.lark.

A method gets its rule's parts in order: nodes for names, literals and inner rules, `Token`s for keywords and symbols,
and `None` for each part of an absent `[option]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opkiln.diagnostics import Span
from opkiln.frontend.syntax import tree
from opkiln.frontend.syntax.tokens import refusal

Parts = Sequence[Any]


@dataclass(frozen=True, slots=True)
class _Run:
    """Several nodes on their way to their parent, and the span that they fill with their brackets."""

    span: Span
    nodes: tuple[Any, ...]


def _span(parts: Parts) -> Span:
    spans: list[Span] = [part.span for part in parts if part is not None]
    return spans[0].to(spans[-1])


def _nodes(parts: Parts) -> tuple[Any, ...]:
    return tuple(part for part in parts if isinstance(part, tree.Node))


def _docstring(item: Span) -> str:
    """The comment lines right above an item."""
    lines: list[str] = []
    for number in range(item.line - 1, 0, -1):
        text = item.source.line_text(number).replace("\N{NO-BREAK SPACE}", " ").strip()
        if not text.startswith("#"):
            break
        lines.append(text.removeprefix("#").removeprefix(" "))
    return "\n".join(reversed(lines)).strip("\n")


class Builder:
    def _run(self, parts: Parts) -> _Run:
        return _Run(_span(parts), _nodes(parts))

    type_variables = parameters = outputs = choices = shape = body = names = keywords = loops = _run

    # Items

    def import_(self, parts: Parts) -> tree.Import:
        return tree.Import(_span(parts), parts[1])

    def type_def(self, parts: Parts) -> tree.TypeDef:
        keyword, name, _, definition = parts
        return tree.TypeDef(_span(parts), name, definition, _docstring(keyword.span))

    def fn_def(self, parts: Parts) -> tree.FnDef:
        keyword, name, *parameters, body = parts
        statements = body.nodes if isinstance(body, _Run) else (tree.Return(body.span, body),)
        return tree.FnDef(_span(parts), name, _nodes(parameters), statements, _docstring(keyword.span))

    def op_def(self, parts: Parts) -> tree.OpDef:
        keyword, name, generic, parameters, _, outputs, body = parts
        variables = generic.nodes if generic else ()
        doc = _docstring(keyword.span)
        return tree.OpDef(_span(parts), name, variables, parameters.nodes, outputs.nodes, body.nodes, doc)

    def grad_def(self, parts: Parts) -> tree.GradDef:
        keyword, name, _, value = parts
        return tree.GradDef(_span(parts), name, value, _docstring(keyword.span))

    def type_variable(self, parts: Parts) -> tree.TypeVariable:
        name, _, bound, _, default = parts
        return tree.TypeVariable(_span(parts), name, bound, default)

    def parameter(self, parts: Parts) -> tree.Parameter:
        prefix, name, _, declared, _, bounds, _, default = parts
        word = prefix.text if prefix else None
        return tree.Parameter(_span(parts), name, declared, word == "const", bounds, default, word == "inout")

    def fn_parameter(self, parts: Parts) -> tree.Parameter:
        name, _, declared, _, default = parts
        return tree.Parameter(_span(parts), name, declared, default=default)

    def bounds(self, parts: Parts) -> tree.Range:
        low, _, high = parts
        return tree.Range(_span(parts), low, high)

    def upper_bound(self, parts: Parts) -> tree.Range:
        return tree.Range(_span(parts), None, parts[1])

    def output(self, parts: Parts) -> tree.Parameter:
        name, _, declared = parts
        return tree.Parameter(_span(parts), name, declared)

    # Types

    def type(self, parts: Parts) -> tree.Type:
        choices, shape, question_mark = parts
        return tree.Type(_span(parts), choices.nodes, shape.nodes if shape else None, question_mark is not None)

    def pinned(self, parts: Parts) -> tree.Pinned:
        size, _, axis = parts
        return tree.Pinned(_span(parts), size, axis)

    def any_length(self, parts: Parts) -> tree.AnyLength:
        return tree.AnyLength(_span(parts))

    # Statements

    def let(self, parts: Parts) -> tree.Let:
        _, names, _, value = parts
        return tree.Let(_span(parts), names.nodes, value)

    def dim(self, parts: Parts) -> tree.Dim:
        _, star, name, _, value = parts
        return tree.Dim(_span(parts), name, star is not None, value)

    def require(self, parts: Parts) -> tree.Require:
        _, condition, _, message = parts
        return tree.Require(_span(parts), condition, message)

    def temp(self, parts: Parts) -> tree.Temp:
        _, name, _, declared = parts
        return tree.Temp(_span(parts), name, declared)

    def assign(self, parts: Parts) -> tree.Assign:
        *targets, value = parts
        return tree.Assign(_span(parts), _nodes(targets), value)

    def update(self, parts: Parts) -> tree.Assign:
        return tree.Assign(_span(parts), (), self.call(parts))

    def for_(self, parts: Parts) -> tree.For:
        _, loops, body = parts
        return tree.For(_span(parts), loops.nodes, body.nodes)

    def repeat(self, parts: Parts) -> tree.Repeat:
        _, loop, _, condition, body = parts
        return tree.Repeat(_span(parts), loop, condition, body.nodes)

    def return_(self, parts: Parts) -> tree.Return:
        return tree.Return(_span(parts), parts[1])

    def law(self, parts: Parts) -> tree.Law:
        _, name, _, condition, _, claim = parts
        return tree.Law(_span(parts), name, condition, claim)

    def example(self, parts: Parts) -> tree.Example:
        _, arguments, _, outputs = parts
        return tree.Example(_span(parts), arguments.nodes, outputs.nodes, None)

    def failing_example(self, parts: Parts) -> tree.Example:
        _, arguments, _, text = parts
        return tree.Example(_span(parts), arguments.nodes, (), text)

    def if_(self, parts: Parts) -> tree.If:
        _, condition, then, _, rest = parts
        otherwise = rest.nodes if isinstance(rest, _Run) else _nodes([rest])
        return tree.If(_span(parts), condition, then.nodes, otherwise)

    def loop(self, parts: Parts) -> tree.Loop:
        star, index, _, domain = parts
        return tree.Loop(_span(parts), index, star is not None, domain)

    def range_(self, parts: Parts) -> tree.Range:
        low, _, high, _, step = parts
        return tree.Range(_span(parts), low, high, step)

    # Expressions

    def conditional(self, parts: Parts) -> tree.Conditional:
        then, _, condition, _, otherwise = parts
        return tree.Conditional(_span(parts), condition, then, otherwise)

    def binary(self, parts: Parts) -> tree.Binary:
        left, operator, right = parts
        return tree.Binary(_span(parts), operator.text, left, right)

    def unary(self, parts: Parts) -> tree.Unary:
        operator, operand = parts
        return tree.Unary(_span(parts), operator.text, operand)

    def compare(self, parts: Parts) -> tree.Compare:
        return tree.Compare(_span(parts), tuple(operator.text for operator in parts[1::2]), _nodes(parts))

    def type_test(self, parts: Parts) -> tree.TypeTest | tree.Unary:
        subject, _, negation, *choices = parts
        test = tree.TypeTest(_span(parts), subject, _nodes(choices))
        return tree.Unary(test.span, "not", test) if negation else test

    def group(self, parts: Parts) -> tree.Node:
        # The span takes in the parentheses, so that the span of `(a + b) * c` is balanced.
        inner: tree.Node = parts[1]
        return replace(inner, span=_span(parts))

    def tuple_(self, parts: Parts) -> tree.Tuple:
        return tree.Tuple(_span(parts), _nodes(parts))

    def list_(self, parts: Parts) -> tree.List:
        return tree.List(_span(parts), _nodes(parts))

    def generator(self, parts: Parts) -> tuple[tuple[tree.Loop, ...], tree.Expr | None]:
        *clauses, _, condition = parts
        return tuple(loop for run in clauses[1::2] for loop in run.nodes), condition

    def comprehension(self, parts: Parts) -> tree.Comprehension:
        opener, element, (loops, condition), closer = parts
        return tree.Comprehension(_span([opener, closer]), element, loops, condition)

    def reduction(self, parts: Parts) -> tree.Reduction:
        function, _, element, (loops, condition), _, state, closer = parts
        if not isinstance(function, tree.Name):
            raise refusal("E011", "only a reduction, such as `sum`, takes a generator", function.span)
        return tree.Reduction(_span([function, closer]), function, element, loops, condition, state)

    def state(self, parts: Parts) -> tree.Let:
        names, _, value = parts
        return tree.Let(_span(parts), names.nodes, value)

    def call(self, parts: Parts) -> tree.Call:
        function, *given = _nodes(parts)
        arguments: list[tree.Expr] = []
        keywords: list[tree.Keyword] = []
        for argument in given:
            if isinstance(argument, tree.Keyword):
                keywords.append(argument)
            elif keywords:
                hint = f"name this argument too, or put it before `{keywords[0].name.text}`"
                raise refusal("E011", "a positional argument follows a keyword argument", argument.span, hint)
            else:
                arguments.append(argument)
        return tree.Call(_span(parts), function, tuple(arguments), tuple(keywords))

    def keyword(self, parts: Parts) -> tree.Keyword:
        name, _, value = parts
        return tree.Keyword(_span(parts), name, value)

    def subscript(self, parts: Parts) -> tree.Subscript:
        return tree.Subscript(_span(parts), parts[0], _nodes(parts[1:]))

    def attribute(self, parts: Parts) -> tree.Attribute:
        value, _, name = parts
        return tree.Attribute(_span(parts), value, name)

    def starred(self, parts: Parts) -> tree.Starred:
        return tree.Starred(_span(parts), parts[1])

    def slice_(self, parts: Parts) -> tree.Slice:
        start, _, stop, _, step = parts
        return tree.Slice(_span(parts), start, stop, step)
