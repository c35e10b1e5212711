import json
from importlib.resources import files
from pathlib import Path

import pytest

from opkiln.cli import gen


def spec(name, factor=2):
    return f"op {name}(x: f32[N]) -> (y: f32[N]) {{\n    y = {factor} * x\n}}\n"


def ops_in(folder):
    return sorted(json.loads(Path(folder, "manifest.json").read_text())["ops"])


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_files_folders_and_families_are_all_specs(command):
    Path("my specs").mkdir()
    Path("my specs/a.op").write_text(spec("first"))
    Path("my specs/.#a.op").write_text("an editor's lock")
    Path("b.op").write_text(spec("second"))
    assert command("gen", "my specs", "b.op", "softmax", "./b.op", "-o", "out").status == 0
    assert {"first", "second", "softmax"} <= set(ops_in("out"))


def test_check_reports_drift_and_writes_nothing(command):
    Path("a.op").write_text(spec("first"))
    assert command("gen", "a.op", "-o", "out", "--check").status == 1
    assert not Path("out").exists()
    command("gen", "a.op", "-o", "out")
    assert command("gen", "a.op", "-o", "out", "--check").status == 0

    Path("a.op").write_text(spec("second"))
    before = snapshot("out")
    outcome = command("gen", "a.op", "-o", "out", "--check")
    assert outcome.status == 1
    for line in ("manifest.json: differs", "second.cl: is missing", "_first.cl: is no longer generated"):
        assert line in outcome.err
    assert snapshot("out") == before


def test_the_errors_of_all_files_are_reported_and_the_package_stays(command):
    Path("a.op").write_text(spec("first"))
    command("gen", "a.op", "-o", "out")
    before = snapshot("out")
    Path("a.op").write_text(spec("first", "unknown"))
    Path("b.op").write_text(spec("second", "missing"))
    outcome = command("gen", "a.op", "b.op", "-o", "out")
    assert outcome.status == 1
    assert "a.op:2:9: error[" in outcome.err
    assert "b.op:2:9: error[" in outcome.err
    assert snapshot("out") == before


def test_two_ops_of_one_name_are_refused(command):
    for name in ("a.op", "b.op"):
        Path(name).write_text(spec("same"))
    outcome = command("gen", "a.op", "b.op", "-o", "out")
    assert outcome.status == 1
    assert "same" in outcome.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lost.op", "-o", "out"], "lost.op: no such file"),
        (["sofmax", "-o", "out"], "did you mean 'softmax'"),
        (["notes.txt", "-o", "out"], "ends in .op"),
        (["empty", "-o", "out"], "holds no .op file"),
        (["a.op", "-o", "notes.txt"], "is a file"),
        (["a.op", "-o", "notes.txt/out"], "notes.txt"),
        (["a.op", "-o", "taken"], "did not write"),
        (["a.op", "-o", "out", "--templates", "lost"], "lost: no such folder"),
        (["a.op", "-o", "out", "--templates", "taken/.."], "built-in template"),
    ],
)
def test_a_bad_path_is_named(command, words, message):
    Path("a.op").write_text(spec("first"))
    Path("notes.txt").write_text("notes")
    Path("empty").mkdir()
    Path("taken").mkdir()
    Path("taken/__init__.py").write_text("mine")
    before = snapshot(".")
    outcome = command("gen", *words)
    assert outcome.status == 1
    assert message in outcome.err
    assert snapshot(".") == before


def prelude_template():
    built_in = Path(str(files("opkiln.templates")))
    original = next(built_in.glob("opencl/prelude.*"))
    override = "mine" / original.relative_to(built_in)
    override.parent.mkdir(parents=True)
    return override, original.read_text(encoding="utf-8")


def test_one_template_can_be_overridden(command):
    override, text = prelude_template()
    override.write_text("// Made to measure.\n" + text, encoding="utf-8")
    Path("a.op").write_text(spec("first"))
    assert command("gen", "a.op", "-o", "out", "--templates", "mine").status == 0
    assert "// Made to measure." in Path("out/prelude.cl").read_text()


@pytest.mark.parametrize("text", ["{% if %}", "{{ nothing.at_all }}"])
def test_a_broken_template_is_the_users_fault(command, text):
    prelude_template()[0].write_text(text)
    Path("a.op").write_text(spec("first"))
    outcome = command("gen", "a.op", "-o", "out", "--templates", "mine")
    assert outcome.status == 1
    assert ".j2:1: " in outcome.err


def test_watch_follows_imports_and_outlives_a_faulty_save(command, monkeypatch):
    Path("shared.op").write_text("fn factor() = 1234\n")
    Path("a.op").write_text("import shared\n" + spec("first", "factor()"))

    def session():
        assert "1234" in Path("out/_first.cl").read_text()
        yield Path("shared.op").write_text("fn factor() = (\n")
        assert "1234" in Path("out/_first.cl").read_text()
        yield Path("shared.op").write_text("fn factor() = 98765\n")
        assert "98765" in Path("out/_first.cl").read_text()
        yield
        raise KeyboardInterrupt

    steps = session()
    monkeypatch.setattr(gen, "sleep", lambda seconds: next(steps))
    outcome = command("gen", "a.op", "-o", "out", "--watch")
    assert outcome.status == 130
    assert outcome.out.count("written") == 2
    assert "shared.op:" in outcome.err


@pytest.mark.parametrize("argument", ["LOUD.OP", "."])
def test_the_case_of_the_extension_does_not_matter(command, tmp_path, argument):
    (tmp_path / "parts.OP").write_text("fn twice(v) = 2 * v\n")
    (tmp_path / "LOUD.OP").write_text("import parts\nop loud(x: f32[N]) -> (y: f32[N]) { y = twice(x) }\n")
    assert command("gen", argument, "-o", "out").status == 0
    assert sorted(path.name for path in (tmp_path / "out/specs").iterdir()) == ["LOUD.op", "parts.op"]
