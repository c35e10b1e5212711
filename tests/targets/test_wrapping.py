"""Generated host code fits the screen, whatever its spec holds, and means the same for it."""

import ast
import re
from importlib import resources
from pathlib import Path

import pytest

from opkiln import writing
from opkiln.frontend.semantics import check_text
from opkiln.targets import manifest
from opkiln.targets.package import generate
from opkiln.targets.wrapping import wrap_python
from opkiln_runtime import ArgumentError, layouts
from tests.targets.c.building import needs_c
from tests.targets.c.probing import GPU, Call, Probe, python_answer

GENERATED = Path(__file__).parents[2] / "generated"
LONGEST = 140
OP, T, X, Y, N, P, HOW, TOP = (letter * 100 for letter in "fTxyNphm")
MESSAGE = "it's (long, " * 30 + "é\U0001f600" * 100 + "{0}" * 100
ODD = "é " * 200
DOC = "word " * 300 + "\\" * 300
LONG = f"""
# {DOC}
op {OP}<{T}: float>({X}: {T}[M, {N}], {P}: int[2] = (1, 2), {HOW}: "a" | "{ODD}" = "{ODD}") -> ({Y}: {T}[M, {N}]) {{
    require {N} > {P}[0] + {P}[1], "{MESSAGE}"
    for i in M, j in {N} {{
        let {TOP} = max({X}[i, k] for k in {N})
        {Y}[i, j] = {X}[i, j] - {TOP} if {HOW} == "a" else {"(" * 40}{P}[0]{f" // {N} + 1)" * 40}
    }}
}}
"""


def too_long(files):
    texts = {path: text for path, text in files.items() if path.endswith((".py", ".json", ".c", ".h"))}
    return [(path, line) for path, text in texts.items() for line in text.splitlines() if len(line) > LONGEST]


def library():
    return {each.name: each.read_text() for each in resources.files("opkiln_ops").iterdir() if each.is_file()}


def generated_lines():
    paths = [each for each in GENERATED.rglob("*") if each.is_file() and "__pycache__" not in each.parts]
    return {each.relative_to(GENERATED).as_posix(): each.read_text().splitlines() for each in paths}


@pytest.mark.xfail(strict=True, reason="the goal is missed: docs/architecture.md says where the lines are")
def test_the_library_has_at_most_50_000_lines():
    assert sum(map(len, generated_lines().values())) <= 50_000


def test_the_library_fits_the_screen():
    lines = generated_lines()
    assert not [(path, line) for path, each in lines.items() for line in each if len(line) > LONGEST]
    assert len(lines["opkiln_ops/_softmax.py"]) <= 120
    assert len(lines["opkiln_ops/_add.cl"]) <= 150


def test_no_planner_has_a_numbered_name():
    for name, text in library().items():
        nodes = ast.walk(ast.parse(text)) if name.endswith(".py") else ()
        assert not [each.id for each in nodes if isinstance(each, ast.Name) and re.search(r"_\d+$", each.id)], name


def test_wrapping_keeps_the_meaning():
    for name in ("_conv2d.py", "_qlstm.py", "_pad.py"):
        plan = next(node for node in ast.parse(library()[name]).body if isinstance(node, ast.FunctionDef))
        wrapped = wrap_python(ast.unparse(plan))
        assert not too_long({name: wrapped})
        assert ast.dump(ast.parse(wrapped).body[0]) == ast.dump(plan)


def test_long_names_and_texts_fit_the_screen(tmp_path):
    writing.apply(writing.compare(tmp_path, generate([check_text(LONG, "s" * 100)], hosts=("c",))))
    files = {each.name: each.read_text() for each in tmp_path.iterdir() if each.is_file()}
    assert not too_long(files)
    assert manifest.read(files["manifest.json"])["ops"][OP]["kernels"]


@needs_c
def test_long_names_and_texts_mean_the_same_in_both_hosts(tmp_path):
    probe = Probe(tmp_path, [check_text(LONG)])
    op, short, long = getattr(probe.package, OP), layouts.contiguous("f32", (2, 3)), layouts.contiguous("f32", (2, 4))
    with pytest.raises(ArgumentError) as refusal:
        op.plan(short)
    assert str(refusal.value) == f"{OP}: {MESSAGE}"
    calls = [Call(op, {X: short}), Call(op, {X: long, P: (0, 0)}, GPU, {Y: long})]
    assert probe.answers(calls) == list(map(python_answer, calls))
