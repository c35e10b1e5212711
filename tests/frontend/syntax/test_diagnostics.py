import pickle

from opkiln.diagnostics import Diagnostic, Source, Span, SpecError
from opkiln_runtime.errors import Error


def at(text, marked, hint=None):
    start = text.index(marked)
    return Diagnostic("E099", "wrong", Span(Source("pool.op", text), start, start + len(marked)), hint)


def test_an_error_quotes_its_line():
    assert str(at("first\n    y[n] = x[n, i]\nlast", "x[n, i]", "try this")).split("\n") == [
        "pool.op:2:12: error[E099]: wrong",
        "    y[n] = x[n, i]",
        "           ^^^^^^^",
        "hint: try this",
    ]


def test_carets_stop_at_the_end_of_the_first_line():
    assert str(at("y = f(\n  a)", "f(\n  a)")).split("\n")[1:] == ["y = f(", "    ^^"]


def test_carets_allow_for_tabs_and_wide_characters():
    assert str(at('\t"入力" x', "x")).split("\n")[1:] == ['    "入力" x', "           ^"]


def test_control_characters_do_not_reach_the_terminal():
    assert "\x1b" not in str(at("x # \x1b[2J", "x"))


def test_a_long_line_is_quoted_around_the_fault():
    _, quote, carets = str(at("a" * 5000 + "X" + "b" * 5000, "X")).split("\n")
    assert len(quote) < 200
    assert quote.index("X") == carets.index("^")


def test_spec_error_sorts_drops_repeats_and_pickles():
    first, second = at("a b", "a"), at("a b", "b")
    error = pickle.loads(pickle.dumps(SpecError([second, first, second])))
    assert isinstance(error, Error)
    assert error.diagnostics == (first, second)
    assert str(error) == f"{first}\n\n{second}"
