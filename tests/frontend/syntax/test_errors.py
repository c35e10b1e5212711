import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.frontend.syntax import limits, parse
from opkiln.frontend.syntax.tokens import RESERVED
from tests.frontend.syntax.specs import EVERY_FORM, damaged


def in_op(body):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return f"fn before() = 1\nop f(x: T[N]) -> (y: T[N]) {{\n{lines}}}\nfn after() = 1\n"


@pytest.mark.parametrize(
    ("body", "code", "marked", "words"),
    [
        ("require a, “no (way”", "E003", "“no (way”", "LEFT DOUBLE QUOTATION MARK"),
        ('require a, "half”', "E003", "”", "RIGHT DOUBLE QUOTATION MARK"),
        ("y = −x", "E003", "−", "MINUS SIGN"),
        ("y =\xa0x", "E003", "\xa0", "NO-BREAK SPACE"),
        ("y = x\u200b", "E003", "\u200b", "ZERO WIDTH SPACE"),
        ("y = f（x)", "E003", "（", "write `(`"),
        ("y = α", "E003", "α", "names use ASCII"),
        ("y = 'a'", "E003", "'a'", "double quotes"),
        ("y = x;", "E003", ";", "end of its line"),
        ("y = x + \\\n    1", "E003", "\\", "parentheses"),
        ('require a, "oops', "E004", '"oops', "not closed"),
        (r'require a, "C:\data"', "E004", r"\d", "escape"),
        ("y = 1.0f", "E005", "1.0f", "no suffix"),
        ("y = 007", "E005", "007", "leading zero"),
        ("y = 1.2.3", "E005", "1.2.3", "not a number"),
        (f"y = {2**64}", "E006", str(2**64), "64 bits"),
        ("y = 1e999", "E006", "1e999", "`inf`"),
        ("y = x +\n    1", "E007", "", "parentheses"),
        ("y = x\n    + 1", "E007", "+", "parentheses"),
        ("y += x", "E007", "+", "plain `=`"),
        ("y = a && b", "E007", "&", "write `and`"),
        ("y = a @ b", "E007", "@", "`sum`"),
        ("y = a ? b : c", "E007", "?", "a if condition else b"),
        ("y = 1 if x", "E007", "", "expected `else`"),
        ("// note", "E007", "//", "`#`"),
        ("for i in N:\n    y[i] = 1", "E007", ":", "between `{` and `}`"),
        ("for i in N\n    y[i] = 1\n}", "E007", "", "between `{` and `}`"),
        ("for i in 0.. {\n}", "E007", "{", "both ends"),
        ("if a = 1 {\n}", "E007", "=", "`==`"),
        ("if a {\n} elif b {\n}", "E007", "elif", "`else if`"),
        ("requre a > 1", "E007", "requre", "did you mean `require`?"),
        ("let a: f32 = 1", "E007", ":", "cast"),
        ("law y == x", "E007", "y", 'law "name": claim'),
        ("example (1) -> (y = 1)", "E007", "1", "names each value"),
        ("y = (x + 1\nlet z = 1", "E008", "(", "never closed"),
        ("y = f(\n    x,\n    1,\nz = 1", "E008", "(", "never closed"),
        ("y = x[1)", "E008", ")", "expected `]`"),
        ("y = x)", "E008", ")", "closes nothing"),
        ("y = max(0, x[k] for k in N)", "E011", "for", "only argument"),
        ("y = f(a = 1, 2)", "E011", "2", "before `a`"),
    ],
)
def test_one_mistake_gives_one_error_and_spares_the_other_items(body, code, marked, words):
    file = parse(in_op(body))
    [error] = file.diagnostics
    assert (error.code, error.span.text) == (code, marked)
    assert words in f"{error.message} {error.hint}"
    assert [item.name.text for item in file.items] == ["before", "after"]
    assert file.broken == {"f"}


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("def f(x):\n    return x", 1, "did you mean `fn`?"),
        ("op f(x) -> (y: T) {\n}", 1, "a type must follow"),
        ("op f(x: T) {\n}", 1, "names its outputs"),
        ("op f(\n    x: T\n    z: T,\n) -> (y: T) {\n    y = x\n}", 3, "`,`"),
        ("op f(\n    x: T,\n -> (y: T) {\n    y = x\n}", 1, "`(` is never closed"),
        ("op f() -> (y: T) {\n    for i in N {\n        y[i] = 1\n}", 2, "`{` is never closed"),
        ("op f() -> (y: T) {\n    for i in N {\n        y[i] = 1\n    }", 1, "`{` is never closed"),
        ("fn f(x) =\n    x + 1", 1, "parentheses"),
        ("import f.op", 1, "`import name`"),
    ],
)
def test_a_mistake_in_an_items_frame(text, line, words):
    file = parse(f"{text}\nfn after() = 1")
    [error] = file.diagnostics
    assert error.span.line == line
    assert words in f"{error.message} {error.hint}"
    assert ([item.name.text for item in file.items], file.broken) == (["after"], {"f"})


@pytest.mark.parametrize("word", sorted(RESERVED))
def test_a_reserved_word_is_no_name(word):
    for text in (in_op(f"let {word} = 1"), f"op f({word}: T) -> (y: T) {{}}", f"fn {word}() = 1"):
        assert [(error.code, error.span.text) for error in parse(text).diagnostics] == [("E009", word)]


def test_one_run_reports_every_error():
    text = in_op("y = (1\nfor i in N {\n    y[i] = 1 1\n    y[i] = 1\n    y[i] = 2x − 1\n}\nlet = 1") + "type T =\n"
    found = [(error.span.line, error.code) for error in parse(text).diagnostics]
    assert found == [(3, "E008"), (5, "E007"), (7, "E005"), (7, "E003"), (9, "E007"), (12, "E007")]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        pytest.param("#" * limits.FILE_BYTES, "E002", id="file"),
        pytest.param("y = " + "1+" * 400_000 + "1", "E002", id="line"),
        pytest.param("y = [" + "1,\n" * limits.ITEM_TOKENS + "]", "E002", id="item"),
        pytest.param("y = " + "a" * 101, "E006", id="name"),
        pytest.param("y = " + "9" * 10_000, "E006", id="number"),
        pytest.param('y = "' + "a" * 1001 + '"', "E006", id="string"),
        pytest.param("y = " + "(" * 5000 + "1" + ")" * 5000, "E010", id="parentheses"),
        pytest.param("y = " + "-" * 2000 + "1", "E010", id="signs"),
        pytest.param("y = " + "1 + " * 2000 + "1", "E010", id="sum"),
        pytest.param("y = " + "1 < " * 2000 + "1", "E010", id="comparisons"),
        pytest.param("y = " + "1 if a else " * 200 + "1", "E010", id="conditionals"),
        pytest.param("y = sum(1 for " + "k in 2, " * 200 + "k in 2)", "E010", id="loops"),
        pytest.param("y = x" + "[0]" * 200, "E010", id="subscripts"),
        pytest.param("if a {\n" * 200 + "}\n" * 200, "E010", id="blocks"),
        pytest.param("if a {} else " * 200 + "{}", "E010", id="else-if"),
        pytest.param("y = " + '"\\' * 400_000, "E004", id="unclosed strings"),
        pytest.param("y = $\n" * 5000, "E012", id="errors"),
    ],
)
def test_limits(body, code):
    errors = parse(in_op(body)).diagnostics
    assert errors[-1].code == code
    assert len(errors) == (limits.ERRORS + 1 if code == "E012" else 1)
    assert len(str(errors[-1])) < 1000


def test_just_inside_the_limits():
    assert not parse(in_op("y = " + "1 + " * 95 + "a" * 100 + "\ny = [" + "1, " * 5000 + "]")).diagnostics


@given(damaged([EVERY_FORM]) | st.text() | st.text('()[]{}\n "#a1=,.', max_size=30).map(in_op))
@settings(max_examples=250, derandomize=True, deadline=None)
def test_any_text_gives_a_tree_or_errors_that_point_into_it(text):
    file = parse(text, "fuzz.op")
    assert file.diagnostics or not file.broken
    for error in file.diagnostics:
        assert 0 <= error.span.start <= error.span.end <= len(file.source.text)
        assert str(error).startswith("fuzz.op:")
