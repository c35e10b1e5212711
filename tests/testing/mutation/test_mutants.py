"""Where faults are planted, and what becomes of them."""

import re
from collections import Counter
from dataclasses import replace

import pytest

import opkiln
from opkiln.cli import main
from opkiln.frontend.semantics import check_text
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.mutation import harm, planting
from opkiln.testing.mutation.mutants import mutants_of
from opkiln.testing.mutation.sites import Sites
from opkiln.testing.mutation.trials import Trial
from opkiln.testing.running import oclgrind
from tests.testing.spoiled import DOUBLE, compiled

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
#elif defined(__OPENCL_VERSION__) && !defined(__no_such_compiler__)
    y[0] = 1;
#endif
}
"""
SIGNS = {"positive": "x & 7", "signed": "x"}
SIGN_OF_NEGATIVE = "sign_##t(t a) { return a < (t)0 ? ~(t)1"


def changes(mutants):
    lines = PROGRAM.split("\n")
    return sorted((lines[each.line - 1][each.start : each.stop], each.rearrangement) for each in mutants)


def test_only_code_that_a_build_compiles_is_mutated():
    sites = Sites({"k.cl": PROGRAM})
    live = [("<", "<="), ("<", ">="), ("<=", ">"), (">", "<="), ("[i]", "[(i) + 1]")]
    assert changes(sites.compiled(None, ["-DGPU=0"])) == sorted([*live, ("[0]", "[(0) + 1]")])
    assert changes(sites.compiled(None, ["-DGPU=1"])) == [*live, ("barrier(CLK_LOCAL_MEM_FENCE)", "(void)0")]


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


def test_an_arrays_length_is_no_index():
    text = "ix rows[SIZE / 2][4], more[3];\nunion { Sums all[2]; } sums[2][PANEL];\nif (a) { b = 1; } sums[i] = 0;"
    assert [(each.line, each.rearrangement) for each in mutants_of("k.cl", text)] == [(3, "[(i) + 1]")]


def test_a_sample_is_scored_and_all_but_the_caught_are_listed(tmp_path, capsys):
    spec = tmp_path / "double.op"
    spec.write_text(DOUBLE)
    options = ["--kernel", "general", "--builds", "1", "--examples", "8", "--jobs", "1"]
    assert main(["check", str(spec), "--mutate", "--sample", "3", *options]) == 0
    printed = capsys.readouterr().out
    caught, tried = map(int, re.search(r"caught (\d+) of (\d+) \(.*\) of all mutants", printed).groups())
    assert 0 < caught <= tried <= 3
    assert len(re.findall(r"^(?:survived|set aside): double: ", printed, re.MULTILINE)) == tried - caught
    assert "set aside as equivalent" in printed


def test_only_a_turn_that_the_loop_skips_is_excused():
    text = "for (int n = 0; n < VEC; n++) if (n < live) f(n);\nfor (int n = 0; n < VEC; n++) f(n);"
    excused = [(each.line, each.rearrangement) for each in mutants_of("k.cl", text) if each.excuse(text)]
    assert excused == [(1, "<=")]


def test_a_turn_is_excused_only_if_the_loop_counts_its_lanes():
    loop = "for (int at = 0; at < end; at += VEC) {\n const int live = %s;\n}"
    for count, excused in (("min(end - at, VEC)", True), ("VEC", False), ("min(other - at, VEC)", False)):
        (longer,) = (each for each in mutants_of("k.cl", loop % count) if each.rearrangement == "<=")
        assert bool(longer.excuse(loop % count)) == excused


def test_a_fault_in_the_prelude_that_one_op_cannot_show_is_caught_by_another():
    specs = [f"op {name}(x: i32[N]) -> (y: i32[N]) {{\n y = sign({value})\n}}\n" for name, value in SIGNS.items()]
    settings = replace(PROFILES["quick"], builds=1, kernels=("general",), device="cpu")
    jobs = [campaign.Job(compiled(spec), Origin("op"), settings) for spec in specs]
    prelude = jobs[0].op.files("prelude.cl")
    # This one makes the sign of a negative number -2.
    (mutant,) = (each for each in mutants_of("prelude.cl", prelude) if SIGN_OF_NEGATIVE in each.applied(prelude))
    batches = [tuple(campaign.batches(job, job.chooser())) for job in jobs]

    second, verdicts = [], []
    Trial(jobs[0], mutant, batches[0])(second.append)
    planted = {name: planting.Planted(0, Counter(), {mutant: held}) for name, held in zip(SIGNS, batches, strict=True)}
    planting._widened(second[-1], planted)(verdicts.append)
    assert (verdicts[-1].fate, verdicts[-1].elsewhere) == ("caught", True)
    assert verdicts[-1].description.endswith("by signed")
    second[-1](verdicts.append)
    assert verdicts[-1].fate == "survived"


def test_only_what_a_mark_encloses_is_excused():
    text = "if (FOR_SPEED(f(a) < 2) && a < 3) y = b ? FILLER((t)0) : (t)0;"
    excuses = [each.excuse(text) for each in mutants_of("k.cl", text)]
    assert [excuse and excuse.split()[1] for excuse in excuses] == ["only", None, "fills", None]


RISKY = """
static f32 larger(f32 a, f32 b) { return a > b ? a : b; }
static i32 least(i32 a, i32 b) { return a < b ? a : b; }
__kernel void entry(__global f32 *y, int n) {
    for (int i = 0; i != least(n, 4); i++) SET(f32, y, AT(at), larger(0, READ(f32_v, y, AT(to), 1)));
    barrier(CLK_LOCAL_MEM_FENCE);
}
"""
RAGGED = "op f(x: f32[N]) -> (y: f32[N]) {\n for n in N {\n y[n] = sum(x[n] for k in int(x[n]))\n }\n}"


@pytest.mark.parametrize(
    ("spec", "expected"), [(DOUBLE, ["<=", "(AT(at) + 1)", "(void)0"]), (RAGGED, [])], ids=["plain", "ragged"]
)
def test_only_mutants_that_move_no_loop_and_no_address_far_are_harmless(spec, expected):
    op, found = check_text(spec).ops[0], Sites({"k.cl": RISKY}).compiled(None, [])
    harmless = [each for each, functions in found.items() if harm.risk(op, each, RISKY, functions) is None]
    assert len(found) == 6
    assert sorted(each.rearrangement for each in harmless) == sorted(expected)


def test_a_gpu_without_oclgrind_gets_only_harmless_mutants(monkeypatch):
    monkeypatch.setattr(oclgrind, "available", lambda: False)
    job = campaign.Job(compiled(DOUBLE), Origin("op"), replace(PROFILES["quick"], builds=1, kernels=("general",)))

    def planted(kind):
        monkeypatch.setattr(opkiln.Device, "kind", kind)
        sent = []
        planting.Planting(job, None)(sent.append)
        (summary,) = (each for each in sent if isinstance(each, planting.Planted))
        return summary, [each.mutant for each in sent if isinstance(each, Trial)]

    (on_cpu, _), (on_gpu, tried) = planted("cpu"), planted("gpu")
    assert not on_cpu.left_out
    assert on_gpu.count + on_gpu.left_out.total() == on_cpu.count
    assert {each.rearrangement for each in tried} == {"(AT(g->x_at) + 1)", "(AT(g->y_at) + 1)"}
