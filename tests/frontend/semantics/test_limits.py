"""Specs that are too large, or just odd, get a `SpecError` and nothing else."""

import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_file, check_text, session
from opkiln.frontend.semantics.mistakes import did_you_mean
from opkiln.frontend.syntax import automaton, limits
from tests.frontend.semantics.specs import codes, f32, result
from tests.frontend.semantics.test_operators import assert_sound

MAP = "op f(x: f32[N]) -> (y: f32[N]) {{ y = {} }}\n"


def chain(first, following, length):
    return "\n".join([first, *(following.format(this=n + 1, last=n) for n in range(length))]) + "\n"


def in_block(lets, last):
    return f"op f(x: f32[N]) -> (y: f32[N]) {{ for n in N {{\n{lets} y[n] = {last}\n }} }}"


OP = "op g{this}(x: f32[N]) -> (y: f32[N]) {{ y = "
TOO_LARGE = {
    "deep fns": chain("fn g0(v) = v", "fn g{this}(v) = g{last}(v)", 200) + MAP.format("g200(x)"),
    "deep fns, used first": MAP.format("g200(x)") + chain("fn g0(v) = v", "fn g{this}(v) = g{last}(v)", 200),
    "doubling fns": chain("fn g0(v) = v", "fn g{this}(v) = g{last}(g{last}(v))", 30) + MAP.format("g30(x)"),
    "deep ops": chain(MAP.replace("op f", "op g0").format("x"), OP + "g{last}(x) }}", 100),
    "doubling ops": chain(MAP.replace("op f", "op g0").format("x"), OP + "g{last}(g{last}(x)) }}", 30),
    "deep lets": in_block(chain("let v0 = x[n]", "let v{this} = v{last} + 1", 500), "v500"),
    "doubling vectors": in_block(chain("let v0 = [n]", "let v{this} = [*v{last}, *v{last}]", 60), "v60[0]"),
    "doubling tuples": in_block(
        chain("let v0 = 1.0", "let v{this} = (v{last}, v{last}) if n > 0 else (v{last}, v{last})", 60), "0"
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_spec_past_a_limit_is_refused(name):
    assert codes(TOO_LARGE[name]) == ["E024"]


def test_calls_that_are_too_deep_are_refused_whatever_their_order():
    lines = chain("fn g0(v) = v", "fn g{this}(v) = g{last}(v)", 40).splitlines()
    assert codes("\n".join(lines)) == codes("\n".join(reversed(lines))) == ["E024"]
    assert check_text("\n".join(lines[:30]) + "\n" + MAP.format("g29(x)")).ops


PAST_A_LIMIT = {
    "long name": (MAP.format("a" * 101), "E006"),
    "operators": (MAP.format("x" + " + x" * 101), "E010"),
    "cycle": ("fn a(v) = b(v)\nfn b(v) = a(v)\n", "E023"),
    "types": ("op f<A: any, B: any, C: any, D: any>(a: A[N]) -> (y: A[N]) { y = a }", "E024"),
}


def ops(count, value="x"):
    return "".join(MAP.replace("op f", f"op f{n}").format(value) for n in range(count))


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_each_limit_has_its_code(name):
    text, code = PAST_A_LIMIT[name]
    assert codes(ops(2) + text) == [code]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        pytest.param(ops(limits.FILE_TOKENS // 20), "E002", id="file"),
        pytest.param(ops(20) + MAP.format("[" + "1," * 11_000 + "]"), "E002", id="item"),
        pytest.param(ops(20) + MAP.format("(" * 101 + "x" + ")" * 101), "E010", id="brackets"),
    ],
)
def test_what_the_tokens_show_is_refused_before_anything_is_parsed(text, code, monkeypatch):
    monkeypatch.delattr(automaton, "run")
    assert codes(text) == [code]


def test_the_ops_of_a_file_share_a_budget(monkeypatch):
    monkeypatch.setattr(session, "MAX_FILE_EXPRESSIONS", 1000)
    doubling = chain("fn g0(v) = v + 1", "fn g{this}(v) = g{last}(g{last}(v))", 5)
    assert len(check_text(doubling + ops(2, "g5(x)")).ops) == 2
    with pytest.raises(SpecError, match="this file's ops have more than 1000 expressions") as refusal:
        check_text(doubling + ops(20, "g5(x)"))
    assert len(refusal.value.diagnostics) == 1


@pytest.mark.parametrize("line", ["fn f{this}(v) = w", "fn f(v) = v", "import missing{this}"])
def test_checking_stops_after_a_hundred_errors(line):
    found = codes(chain("fn f(v) = v", line, 300))
    assert limits.ERRORS < len(found) <= limits.ERRORS + 3
    assert "E024" in found


def test_a_hint_is_found_among_very_many_names():
    assert did_you_mean("weigth", [*(f"{c}{n}" for c in "az" for n in range(2000)), "weight"]) == "did you mean weight?"


def test_a_table_may_be_written_an_element_at_a_time():
    cells = [f"y[{n * 7 % 20}, {m}] = 1" for m in range(20) for n in range(20)]
    table = "op f() -> (y: f32[20, 20]) {{\n{}\n}}"
    assert check_text(table.format("\n".join(cells))).ops
    assert codes(table.format("\n".join(cells[:150] + cells[151:]))) == ["E052"]


@pytest.mark.parametrize(("last", "races"), [("n, 3, 1", True), ("n, 3, k", True), ("n, 3, 2", False)])
def test_a_race_is_found_among_stores_at_constants(last, races):
    stores = "".join(f"t[{at}] = 1\n" for at in [*(f"n, {a}, {b}" for a in range(5) for b in range(2)), last])
    text = f"op f(x: f32[N], k: int) -> (y: f32[N]) {{ temp t: f32[N, 5, 3]\n for n in N {{ {stores} }}\n y = x }}"
    assert codes(text) == ["E051"] if races else check_text(text).ops


@pytest.mark.parametrize(
    ("first", "step", "last"),
    [
        ("x[n]", "v{last} * v{last}", "v40"),
        ("n", "(v{last} + N) * (v{last} + n)", "x[v40] ?? 0"),
        ("0.5 * n", "v{last} + v{last}", "v40"),
        ("n > 0", "v{last} and not v{last}", "x[n - 1] if v40 else 0"),
        ("i32(x[n])", "max(v{last}, v{last} // 2)", "saturate(v40, i8)"),
        ("saturate(x[n])", "v{last} if n > {this} else v{last}", "v40"),
        ("[n, N]", "v{last} + v{last}", "v40[0]"),
        ("shape(x)", "broadcast(v{last} + 1, v{last} * v{last})", "size(v40)"),
    ],
)
def test_shared_values_are_not_expanded(first, step, last):
    lets = chain(f"let v0 = {first}", "let v{this} = " + step, 40)
    try:
        assert check_text(in_block(lets, last)).ops
    except SpecError as error:
        assert [each.code for each in error.diagnostics] == ["E024"]


def test_imports_have_a_depth_limit(tmp_path):
    for n in range(100):
        (tmp_path / f"m{n}.op").write_text(f"import m{n + 1}" if n < 99 else "")
    with pytest.raises(SpecError, match="imports are nested more than 32 deep"):
        check_file(tmp_path / "m0.op")


@pytest.mark.parametrize("name", ["kernel", "lambda", "size", "exp", "pi", "f32", "float", "whole", "dtype", "_"])
def test_any_name_can_be_a_parameter(name):
    text = f"op f(x: f16[N], {name}: int) -> (y: f16[N]) {{ y = exp(x) * size((2,)) * {name} }}"
    assert result(text, x=f32([0]).astype("float16"), **{name: 3}) == [6]


SEEDS = [path.read_text() for path in sorted((Path(__file__).parents[2] / "ops" / "as_written").glob("*.op"))]
SEEDS += [path.read_text() for path in sorted(Path(__file__).with_name("faulty").glob("*.op"))]
ATOM = re.compile(r'"[^"]*"|\b(?!(?:op|fn|for|in|if|else|let|dim|temp|and|or|not|require|return|repeat|law)\b)[\w.]+')
ODD = [
    "0",
    "-1",
    "1.5",
    "true",
    '"a"',
    "()",
    "(1, 2.5)",
    "[d for d in 3]",
    "u64",
    "int",
    "18446744073709551615",
    "x.scale",
]
ODD += ["saturate(x)", "code(x)", "rank(x)", "sum(x)", "x[0]", "lowest(T)", "(T is float)", "(N > 0)", "shape(x)", "y"]


@st.composite
def mutants(draw):
    text = draw(st.sampled_from(SEEDS))
    for _ in range(draw(st.integers(1, 3))):
        atoms = list(ATOM.finditer(text))
        old = draw(st.sampled_from(atoms))
        text = (
            text[: old.start()]
            + draw(st.sampled_from([atom[0] for atom in atoms]) | st.sampled_from(ODD))
            + text[old.end() :]
        )
    return text


@settings(max_examples=300)
@given(mutants())
def test_only_spec_errors_come_out(text):
    with contextlib.suppress(SpecError):
        module = check_text(text)
        assert len(module.ops) == len(re.findall(r"^op ", text, re.MULTILINE))
        for op in module.ops:
            assert_sound(op)


def test_an_error_where_no_call_gets_counts_only_if_the_value_is_needed():
    assert result(MAP.format('x if true else -"a"'), x=f32([1])) == [1]
    assert codes(MAP.format('sum(-"a" for k in N if false)')) == ["E030"]
