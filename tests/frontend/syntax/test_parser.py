import ast
import logging

import lark
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.frontend.syntax import automaton, parse, tree
from opkiln.frontend.syntax.tokens import RESERVED
from tests.frontend.syntax.specs import EVERY_FORM, PATHS


def items(text):
    file = parse(text)
    assert not file.diagnostics, file.diagnostics[0]
    return file.items


def expression(text):
    return items(f"fn f() = {text}")[0].body[0].value


def grouped(node):
    """An expression as text in which parentheses show the grouping."""
    match node:
        case tree.Name(text=text):
            return text
        case tree.Unary(operator=operator, operand=operand):
            return f"({operator} {grouped(operand)})"
        case tree.Binary(operator=operator, left=left, right=right):
            return f"({grouped(left)} {operator} {grouped(right)})"
        case tree.Conditional(condition=condition, then=then, otherwise=otherwise):
            return f"({grouped(then)} if {grouped(condition)} else {grouped(otherwise)})"
        case tree.Compare(operators=operators, operands=[first, *rest]):
            tail = "".join(f" {operator} {grouped(operand)}" for operator, operand in zip(operators, rest, strict=True))
            return f"({grouped(first)}{tail})"
    raise AssertionError(node)


def test_grammar_has_no_conflicts(caplog):
    # Lark raises for a reduce/reduce conflict, but only logs a shift/reduce one.
    def conflicts(grammar):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, logger="lark"):
            lark.Lark(grammar, parser="lalr", lexer="basic", start="item", debug=True)
        return "conflict" in caplog.text

    assert conflicts('item: item "+" item | "x"')
    assert not conflicts(automaton.grammar())


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_repository_specs_parse(path):
    assert items(path.read_text(encoding="utf-8"))


def test_every_kind_of_node_can_be_written():
    seen = {type(node).__name__ for item in items(EVERY_FORM) for node in tree.walk(item)}
    assert seen == {kind.__name__ for kind in tree.Node.__subclasses__()}


def test_a_span_holds_those_of_its_children():
    for node in (node for item in items(EVERY_FORM) for node in tree.walk(item)):
        for child in tree.children(node):
            assert node.span.start <= child.span.start < child.span.end <= node.span.end
    assert expression("(a + b) * c").left.span.text == "(a + b)"


def test_signature():
    op = items(EVERY_FORM)[-1]
    x, gamma, size, low, axis = op.parameters
    assert [variable.default and variable.default.span.text for variable in op.type_variables] == [None, "wide(T)"]
    assert [type(axis) for axis in x.type.axes] == [tree.Starred, tree.Pinned, tree.Starred]
    assert (x.type.optional, gamma.type.optional, x.const, size.const) == (False, True, False, True)
    assert (size.range.low.value, size.range.high, size.default.span.text) == (1, None, "(1,)")
    assert (low.range.low, low.range.high.value, low.type.axes) == (None, 1e-3, None)
    assert axis.range.high.span.text == "N - 1"
    assert op.outputs[1].type.axes == ()


def test_the_comment_right_above_is_the_docstring():
    *_, twice, _, every = items(EVERY_FORM)
    assert (twice.doc, every.doc) == ("", "First line.\n\n    indented")
    assert items("fn f() = 1  # about f\nfn g() = 2")[1].doc == ""
    assert items("#\xa0Pasted\xa0text.\nfn f() = 1")[0].doc == "Pasted text."


def test_slices_keep_their_parts_apart():
    slices = expression("S[1:, :2, ::3, 4:5:6, :]").indices
    parts = [tuple(part and part.value for part in (one.start, one.stop, one.step)) for one in slices]
    assert parts == [(1, None, None), (None, 2, None), (None, None, 3), (4, 5, 6), (None, None, None)]


def test_a_reduction_keeps_its_parts_apart():
    fold = expression("fold(a if b else c for *s in S, k in 0..n + 1 by 2 for j in J if d with acc = e)")
    assert [loop.span.text for loop in fold.loops] == ["*s in S", "k in 0..n + 1 by 2", "j in J"]
    assert [part.span.text for part in (fold.element, fold.condition, fold.state)] == ["a if b else c", "d", "acc = e"]


_PREFIXES = st.sampled_from(["", "", "-", "+", "~"])
_INFIXES = st.sampled_from(["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "==", ">="])


@given(st.lists(st.tuples(_PREFIXES, _INFIXES | st.sampled_from(["and not", "or", "if c else"])), max_size=6))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_precedence_is_pythons(pieces):
    class Nest(ast.NodeTransformer):
        def visit_BoolOp(self, node):
            *rest, last = self.generic_visit(node).values
            return ast.BoolOp(node.op, [self.visit(ast.BoolOp(node.op, rest)), last]) if len(rest) > 1 else node

    text = "".join(f"{prefix}a {infix} " for prefix, infix in pieces) + "z"
    assert ast.dump(ast.parse(grouped(expression(text)))) == ast.dump(Nest().visit(ast.parse(text)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a ?? b + c < d", "((a ?? (b + c)) < d)"),
        ("a | b ?? c ?? d", "((a | b) ?? (c ?? d))"),
        ("not a ~= b ?? c", "(not (a ~= (b ?? c)))"),
    ],
)
def test_precedence_of_the_operators_that_python_lacks(text, expected):
    assert grouped(expression(text)) == expected


@pytest.mark.parametrize("text", ["0", "1_000", "0xFE", "0b101", "1.", ".5", "1e5", "1E-30", "2.5e+3", str(2**64 - 1)])
def test_numbers_are_pythons(text):
    assert repr(expression(text).value) == repr(ast.literal_eval(text))


@pytest.mark.parametrize(("text", "low", "high"), [("0..1", 0, 1), ("1e-12..1.0", 1e-12, 1.0), ("0.5...75", 0.5, 0.75)])
def test_a_number_never_swallows_a_range(text, low, high):
    bounds = items(f"op f(a: f32 in {text}) -> (y: T) {{}}")[0].parameters[0].range
    assert (bounds.low.value, bounds.high.value) == (low, high)


def test_string_escapes():
    assert expression(r'"a\"b\\n\n\t # é"').value == 'a"b\\n\n\t # é'


_NAMES_EVERYWHERE = """
import NAME
type NAME = NAME
fn NAME(NAME) = NAME(NAME = NAME)
op NAME<NAME: NAME = NAME>(NAME: NAME[NAME @ NAME] in NAME..NAME = NAME, const NAME: int in 0.., NAME: T) -> (NAME: T) {
    NAME = NAME
    NAME, NAME = NAME is NAME
    NAME.NAME = (
NAME is NAME,
NAME if NAME else NAME)
    dim NAME = NAME
    temp NAME: NAME
    repeat NAME in NAME while NAME {
        for NAME in NAME..NAME by NAME, *NAME in NAME {
            NAME[NAME] = fold(NAME for NAME in NAME with NAME = NAME)
        }
    }
    law "" if NAME: NAME
    example (NAME = NAME) fails ""
}
"""
_KEYWORDS = sorted(word for word in automaton._terminals() if word.isalpha() and word not in RESERVED)


@pytest.mark.parametrize("word", [*_KEYWORDS, "kernel", "half", "lambda", "count", "_", "NAME", "iffy"])
def test_any_word_but_the_reserved_is_a_name(word):
    expected = repr(items(_NAMES_EVERYWHERE.replace("NAME", "plain"))).replace("'plain'", repr(word))
    assert repr(items(_NAMES_EVERYWHERE.replace("NAME", word))) == expected


def test_newlines_are_free_where_no_statement_can_end():
    loose = "op f<\n  T: float,\n  U: any\n>(x: T)\n-> (y: T)\n{\n  if a\n  {\n  }\n  else\n  { y = x }\n}"
    assert items(loose) == items("op f<T: float, U: any>(x: T) -> (y: T) { if a {} else { y = x } }")


@pytest.mark.parametrize("text", ["", "\n\n", "# only a comment"])
def test_a_spec_may_be_empty(text):
    assert items(text) == ()
