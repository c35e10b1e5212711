"""Where faults are planted, and what becomes of them."""

import re

from opkiln.cli import main
from opkiln.testing.mutants import Sites, mutants_of

PROGRAM = """
#define BIGGER(a, b) ((a) > (b) ? (a) : (b))
#define UNUSED(a) ((a) == 1)
static int helper(int a) { return a <= 2; }
static int orphan(int a) { return a >= 3; }
__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void entry(__global int *y, int n) {
    __local int tile[4][5]; // i < 3
    for (int i = 0; i < n; i++) y[i] = BIGGER(helper(i), n);
#if GPU
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
}
"""


def changes(mutants):
    lines = PROGRAM.split("\n")
    return sorted((lines[each.line - 1][each.start : each.stop], each.replacement) for each in mutants)


def test_only_code_that_a_build_compiles_is_mutated():
    sites = Sites({"k.cl": PROGRAM})
    live = [("<", "<="), ("<", ">="), ("<=", ">"), (">", "<="), ("[i]", "[(i) + 1]")]
    assert changes(sites.compiled(["-DGPU=0"])) == live
    assert changes(sites.compiled(["-DGPU=1"])) == [*live, ("barrier(CLK_LOCAL_MEM_FENCE)", "(void)0")]


def test_each_kind_of_fault_changes_one_place():
    text = "const int live = min(VEC, n - i);\ntop = LOWEST(f32), sum = (f32)0.0f, y = SATURATE(a, ADD_SAT(b));"
    found = {(each.kind, each.applied(text).split("\n")[each.line - 1]) for each in mutants_of("k.cl", text)}
    assert found == {
        ("tail dropped", "const int live = 0 * (min(VEC, n - i));"),
        ("wrong identity", "top = 0, sum = (f32)0.0f, y = SATURATE(a, ADD_SAT(b));"),
        ("wrong identity", "top = LOWEST(f32), sum = (f32)1.0f, y = SATURATE(a, ADD_SAT(b));"),
        ("saturation removed", "top = LOWEST(f32), sum = (f32)0.0f, y = CONVERT(a, ADD_SAT(b));"),
        ("saturation removed", "top = LOWEST(f32), sum = (f32)0.0f, y = SATURATE(a, ADD(b));"),
    }


def test_a_sample_is_scored_and_all_but_the_caught_are_listed(tmp_path, capsys):
    spec = tmp_path / "double.op"
    spec.write_text("op double(x: f32[*S]) -> (y: f32[*S]) {\n    y = x * 2\n}\n")
    options = ["--kernel", "general", "--builds", "1", "--examples", "24", "--jobs", "1"]
    assert main(["check", str(spec), "--mutate", "--sample", "6", *options]) == 0
    printed = capsys.readouterr().out
    caught, tried = map(int, re.search(r"caught (\d+) of (\d+) \(.*\) of all mutants", printed).groups())
    assert 0 < caught <= tried <= 6
    assert len(re.findall(r"^(?:survived|set aside): double: ", printed, re.MULTILINE)) == tried - caught
    assert "set aside as equivalent" in printed


def test_only_a_turn_that_the_loop_skips_is_excused():
    text = "for (int n = 0; n < VEC; n++) if (n < live) f(n);\nfor (int n = 0; n < VEC; n++) f(n);"
    excused = [(each.line, each.replacement) for each in mutants_of("k.cl", text) if each.excuse(text)]
    assert excused == [(1, "<=")]
