"""What `generate` writes, for specs that try its spelling."""

import json
import keyword
import os
import subprocess
import sys

import numpy as np
import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln_runtime.steering import Steering, steer

ROWS = """
op {op}<{T}: float>({x}: {T}[{M}, {N}], {p}: f32 = 2.0) -> ({y}: {T}[{M}, {N}]) {{
    for {i} in {M}, {j} in {N} {{
        let {top} = max({x}[{i}, {k}] for {k} in {N})
        {y}[{i}, {j}] = {x}[{i}, {j}] * {p} - {top}
    }}
}}
"""
ROLES = ("op", "T", "x", "M", "N", "p", "y", "i", "j", "k", "top")
AWKWARD = [
    "kernel VEC half local NAN lambda global float4 int g class",
    "plan GROUP tile team live self p due slot nest interior",
    "planning ix call len target options out_ math M_PI __x barrier",
    "_ T_t x_at x_reach Nest window geometry min_ x_read value exp_",
]


@pytest.mark.parametrize("names", AWKWARD)
def test_any_legal_name_works(names):
    spelled = dict(zip(ROLES, names.split(), strict=True))
    op = getattr(opkiln.compile(ROWS.format(**spelled)), spelled["op"])
    x = np.arange(40, dtype=np.float32).reshape(2, 20)
    for steering in (Steering(), Steering(kernels=frozenset())):
        result = steer(op, steering)(x, **{spelled["p"]: 3.0})
        np.testing.assert_array_equal(result, x * 3 - x.max(1, keepdims=True))


def test_every_python_keyword_gives_a_valid_module():
    names = [name for name in keyword.kwlist if name not in "and else for if not or return in is with"]
    for name in names:
        files = generate([check_text(f"op {name}(x: f32[N], {name}: int = 1) -> (y: f32[N]) {{ y = x + {name} }}")])
        modules = {
            path: text
            for path, text in files.items()
            if path.endswith(".py") and path not in ("_planning.py", "_schedules.py")
        }
        assert [compile(text, path, "exec") for path, text in modules.items()]


def test_comments_and_messages_stay_text():
    text = 'a */ b /* c """ {{ d }} {% e %} {0} ??/ é \\'
    message = "a */ ''' {{ d }} {0} {} é"
    op = opkiln.compile(
        f'# {text}\nop f(x: f32[N], how: "a b" | "*/" = "*/") -> (y: f32[N]) {{\n'
        f'    require N > 1, "{message}"\n    y = x if how == "a b" else -x\n}}\n'
    ).f
    assert op.__doc__.splitlines()[0] == text
    np.testing.assert_array_equal(op(np.ones(2, np.float32)), [-1, -1])
    with pytest.raises(opkiln.ArgumentError) as refusal:
        op(np.ones(1, np.float32))
    assert message in str(refusal.value)


def test_output_does_not_depend_on_the_hash_seed():
    script = (
        "import json, pathlib; from opkiln.frontend.semantics import check_file;"
        "from opkiln.targets.package import generate;"
        "print(json.dumps(generate([check_file(pathlib.Path('examples/user.op'))])))"
    )
    runs = [
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True
        )
        for seed in "12"
    ]
    assert json.loads(runs[0].stdout) == json.loads(runs[1].stdout)


def test_an_op_in_two_specs_is_refused():
    text = "op f(x: f32[N]) -> (y: f32[N]) { y = x }"
    with pytest.raises(opkiln.Error, match=r"f is defined in both a\.op and b\.op"):
        generate([check_text(text, "a"), check_text(text, "b")])


def test_ops_whose_names_differ_in_case_get_files_that_do_not():
    files = generate(
        [check_text("op f(x: f32[N]) -> (y: f32[N]) { y = x }\nop F(x: f32[N]) -> (y: f32[N]) { y = -x }")]
    )
    assert len({path.lower() for path in files}) == len(files)
    assert len({name.lower() for name in files if name.endswith(".cl") and name[0] == "_"}) == 2
