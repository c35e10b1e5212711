"""`opkiln check`."""

import pytest

from opkiln.cli import main

SPEC = """
op double(x: f32[*S]) -> (y: f32[*S]) {
    y = x * 2
}

op wrong(x: f32[*S]) -> (y: f32[*S]) {
    y = x * 2
    example (x = [1.0]) -> (y = [3.0])
}
"""
BRIEF = ["--profile", "quick", "--kernel", "general", "--builds", "1", "--examples", "8"]


@pytest.fixture
def spec(tmp_path):
    path = tmp_path / "mine.op"
    path.write_text(SPEC)
    return str(path)


def test_each_op_gets_a_plain_line_and_a_failure_sets_the_status(spec, capsys):
    assert main(["check", spec, *BRIEF, "--jobs", "2", "--seed", "4"]) == 1
    printed, errors = capsys.readouterr()
    assert "with seed 4" in printed
    assert "double: ok (8 cases, 1 build, 1 kernel" in printed
    assert "wrong: FAILED" in printed and "mine.op:8: the example has y[0] = 3.0" in printed
    assert "1 of 2 failed: wrong" in printed
    assert "\r" not in printed + errors


def test_one_op_can_be_chosen(spec, capsys):
    assert main(["check", spec, "--op", "double", *BRIEF, "--jobs", "1"]) == 0
    assert "1 passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--op", "doubel"], 1, "did you mean 'double'?"),
        (["--kernel", "nothing"], 1, "no op has the kernels"),
        (["--device", "no such device"], 1, "no device matches"),
        (["--examples", "0"], 2, "must be a whole number above 0"),
        (["--sample", "5"], 2, "--sample goes with --mutate"),
    ],
)
def test_a_wrong_option_is_explained(spec, capsys, options, status, message):
    assert main(["check", spec, *options]) == status
    assert message in capsys.readouterr().err


def test_a_type_leaves_the_type_of_an_index_open(tmp_path, capsys):
    path = tmp_path / "typed.op"
    path.write_text("op shift<T: float, I: i32 | i64>(x: T[N], i: I[N]) -> (y: T[N]) {\n y = x if i > 0 else 0\n}")
    assert main(["check", str(path), *BRIEF, "--jobs", "1", "--type", "f16"]) == 0
    assert "shift: ok (8 cases" in capsys.readouterr().out
    assert main(["check", str(path), *BRIEF, "--jobs", "1", "--type", "u8"]) == 1
    assert "no op has the kernels and types" in capsys.readouterr().err
