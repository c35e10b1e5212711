"""Parses a spec item by item, so that one run finds every syntax error and the intact items survive."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, islice

from opkiln.diagnostics import Diagnostic, Source, Span, SpecError
from opkiln.frontend.syntax import automaton, layout, limits, tree
from opkiln.frontend.syntax.explaining import OPERATORS, explain
from opkiln.frontend.syntax.layout import Line
from opkiln.frontend.syntax.reading import make_source
from opkiln.frontend.syntax.tokens import Token, leaf, tokenize


def parse(text: str, path: str = "spec.op") -> tree.File:
    """The tree of a spec, with its syntax errors. Never raises."""
    try:
        return _file(make_source(text, path))
    except SpecError as error:
        return tree.File(error.diagnostics[0].span.source, (), frozenset(), error.diagnostics)


def _file(source: Source) -> tree.File:
    """Raises `SpecError` where a limit makes it give up on the whole file."""
    items: list[tree.Item] = []
    broken: set[str] = set()
    errors: list[Diagnostic] = []
    is_dangling = False  # The line before broke off in mid-expression, so an indented one is the rest of it.
    # Layout is quick and finds most breaches of a limit, so all of it comes before any parsing.
    for lines in list(layout.items(source)):
        name, first = lines[0].item_name, lines[0].tokens[0]
        # After a mistake with braces, the rest of a body turns up outside any item.
        is_leftover = bool(errors) and not name and (first.kind == "}" or layout.indentation(first) > 0)
        if is_leftover and is_dangling:
            continue
        is_dangling = lines[-1].tokens[-1].kind in OPERATORS | {"="}
        if not is_leftover:
            try:
                items.append(_parse_lines(lines))
                continue
            except SpecError as error:
                if error.diagnostics[0].code == layout.TOO_DEEP:
                    raise SpecError([*errors, *error.diagnostics]) from None
            # In `def f(...)` or `opp f(...)`, the second word is the name that the author meant.
            broken.update([name] if name else [token.text for token in lines[0].tokens[1:2] if token.kind == "NAME"])
        found = _statement_errors(lines) if is_leftover else _item_errors(lines)
        errors += islice(found, limits.ERRORS + 1 - len(errors))
        if len(errors) > limits.ERRORS:
            message = f"there are more than {limits.ERRORS} syntax errors; the rest are not shown"
            raise SpecError([*errors[:-1], Diagnostic("E012", message, errors[-1].span)])
    return tree.File(source, tuple(items), frozenset(broken), tuple(errors))


def _parse_lines(lines: Sequence[Line]) -> tree.Item:
    """Raises `SpecError` for the first error."""
    tokens = [token for line in lines for token in (*line.tokens, _newline_after(line))][:-1]
    result = automaton.run(tokens)
    if isinstance(result, automaton.Stuck):
        raise explain(tokens, result, [bracket for line in lines for bracket in line.unclosed])
    _check_depth(result)
    return result


def _newline_after(line: Line) -> Token:
    last = line.tokens[-1].span
    return Token("NEWLINE", "\n", Span(last.source, last.end, last.end))


def _check_depth(item: tree.Item) -> None:
    pending: list[tuple[tree.Node, int]] = [(item, 1)]
    while pending:
        node, depth = pending.pop()
        if depth > limits.DEPTH:
            raise layout.too_deep(node.span)
        pending += ((child, depth + _levels(node)) for child in tree.children(node))


def _levels(node: tree.Node) -> int:
    """Some nodes are flat here, but nested in later stages."""
    match node:
        case tree.Compare():
            return len(node.operators)
        case tree.Reduction() | tree.Comprehension() | tree.For():
            return len(node.loops)
    return 1


def _item_errors(lines: Sequence[Line]) -> Iterator[Diagnostic]:
    """The errors of each line on its own or, if every line is fine, the error in how they fit together."""
    found_any = False
    for error in chain(_line_errors(lines[0], is_statement=False), _statement_errors(lines[1:])):
        found_any = True
        yield error
    if not found_any:
        yield from _errors(lines)


def _statement_errors(lines: Sequence[Line]) -> Iterator[Diagnostic]:
    resume = 0
    for position, line in enumerate(lines):
        if position >= resume and (errors := _line_errors(line, is_statement=True)):
            yield from errors
            resume = layout.after_continuation(lines, position)


def _line_errors(line: Line, *, is_statement: bool) -> Sequence[Diagnostic]:
    """Parses one line, with just enough around it to make it a whole item."""
    if malformed := list(islice(_token_errors(line), limits.ERRORS + 1)):
        return malformed
    depths = list(accumulate(((token.kind == "{") - (token.kind == "}") for token in line.tokens), initial=0))
    closed = min(-min(depths), limits.DEPTH // 2)
    before = ["fn f() {", *["if c {"] * closed] if is_statement else []
    after = ["}"] * (len(before) + depths[-1])
    return _errors([*map(_scaffold, before), line, *map(_scaffold, after)])


def _token_errors(line: Line) -> Iterator[Diagnostic]:
    for token in line.tokens:
        try:
            leaf(token)
        except SpecError as error:
            yield from error.diagnostics


def _errors(lines: Sequence[Line]) -> Sequence[Diagnostic]:
    try:
        _parse_lines(lines)
    except SpecError as error:
        return error.diagnostics
    return ()


@cache
def _scaffold(text: str) -> Line:
    return Line(list(tokenize(Source("", text))))
