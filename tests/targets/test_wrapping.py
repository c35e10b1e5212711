"""Generated host code fits the screen, whatever its spec holds, and means the same for it."""

import ast
import json
from importlib import resources

import pytest

from opkiln import writing
from opkiln.frontend.semantics import check_text
from opkiln.targets.brackets import wrap_python
from opkiln.targets.package import generate
from opkiln_runtime import ArgumentError, layouts
from tests.targets.c.building import needs_c
from tests.targets.c.probing import GPU, Call, Probe, python_answer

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


def test_the_library_fits_the_screen():
    assert not too_long(library())
    assert len(library()["_softmax.py"].splitlines()) <= 120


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
    assert "".join(json.loads(files["manifest.json"])["ops"][OP]["signature"]) == check_text(LONG).ops[0].signature


@needs_c
def test_long_names_and_texts_mean_the_same_in_both_hosts(tmp_path):
    probe = Probe(tmp_path, [check_text(LONG)])
    op, short, long = getattr(probe.package, OP), layouts.contiguous("f32", (2, 3)), layouts.contiguous("f32", (2, 4))
    with pytest.raises(ArgumentError) as refusal:
        op.plan(short)
    assert str(refusal.value) == f"{OP}: {MESSAGE}"
    calls = [Call(op, {X: short}), Call(op, {X: long, P: (0, 0)}, GPU, {Y: long})]
    assert probe.answers(calls) == list(map(python_answer, calls))
