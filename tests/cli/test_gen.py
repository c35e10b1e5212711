from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest

from opkiln.cli import gen, parts
from opkiln.frontend.semantics import check_file
from opkiln.targets import manifest
from opkiln.targets.package import Generator, generate


def spec(name, factor=2):
    return f"op {name}(x: f32[N]) -> (y: f32[N]) {{\n    y = {factor} * x\n}}\n"


def ops_in(folder):
    return sorted(manifest.read(Path(folder, "manifest.json").read_text())["ops"])


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_files_folders_and_families_are_all_specs(command):
    Path("my specs").mkdir()
    Path("my specs/a.op").write_text(spec("first"))
    Path("my specs/.#a.op").write_text("an editor's lock")
    Path("b.op").write_text(spec("second"))
    assert command("gen", "my specs", "b.op", "softmax", "./b.op", "-o", "out").status == 0
    assert {"first", "second", "softmax"} <= set(ops_in("out"))


def test_types_and_forms_are_chosen_and_cached_apart(command):
    Path("a.op").write_text("op f<T: float>(x: T[N]) -> (y: T[N]) { y = -x }")
    for options, types, forms in (
        ((), ["f16", "bf16", "f32", "f64"], {"cpu", "gpu", "any"}),
        (("--type", "f32", "--type", "f16"), ["f16", "f32"], {"cpu", "gpu", "any"}),
        (("--type", "f32", "--type", "f16", "--form", "gpu"), ["f16", "f32"], {"gpu", "any"}),
    ):
        assert command("gen", "a.op", "-o", "out", *options).status == 0
        described = manifest.read(Path("out/manifest.json").read_text())["ops"]["f"]
        assert described["options"]["T"] == types
        assert {kernel["form"] for kernel in described["kernels"]} == forms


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


@pytest.mark.parametrize("stray", [False, True])
def test_a_package_around_its_own_specs_leaves_their_folder_alone(command, stray):
    Path("specs").mkdir()
    Path("specs/a.op").write_text("import norms\n" + spec("first"), encoding="utf-16")
    before = snapshot("specs")
    if stray:
        Path("specs/opkiln.norms.op").write_text("# A copy that gen put here.")
        Path("written.json").write_text('{"format": 1, "written by opkiln gen": ["specs/opkiln.norms.op"]}')
    assert command("gen", "specs", "-o", ".").status == 0
    assert snapshot("specs") == before
    assert command("gen", "specs", "-o", ".", "--check").status == 0


def test_a_packages_copy_of_a_spec_becomes_the_users_once_it_is_the_source(command):
    Path("a.op").write_text(spec("first"))
    command("gen", "a.op", "-o", "out")
    Path("out/specs/a.op").write_text(spec("second"))
    assert "specs/a.op: was edited" in command("gen", "a.op", "-o", "out", "--check").err
    assert command("gen", "out/specs/a.op", "-o", "out").status == 0
    assert command("gen", "a.op", "-o", "out").status == 1
    assert (ops_in("out"), Path("out/specs/a.op").read_text()) == (["second"], spec("second"))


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
        (["blank.op", "-o", "out"], "no op in blank.op"),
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
    Path("blank.op").touch()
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


@pytest.mark.parametrize(
    ("template", "old", "new", "file"),
    [
        ("tile/frames/general.tile.j2", "along", "made_to_measure", "frames/*"),
        ("python/schedules/blocks.py.j2", "GENERAL_GROUP = 128", "GENERAL_GROUP = 37", "_schedules.py"),
        ("python/planning.py.j2", "def affine(", "def affine(  # Made to measure.\n", "_planning.py"),
        ("c/source/device.c.j2", "OK_BUCKETS = 256", "OK_BUCKETS = 37", "opkiln.c"),
    ],
)
def test_a_template_of_any_folder_can_be_overridden(command, template, old, new, file):
    Path("mine", template).parent.mkdir(parents=True)
    Path("mine", template).write_text(files("opkiln.templates").joinpath(template).read_text().replace(old, new))
    Path("a.op").write_text(spec("first"))
    assert command("gen", "a.op", "-o", "out", "--host", "c", "--templates", "mine").status == 0
    assert any(new in path.read_text() for path in Path("out").glob(file))


def test_a_template_that_replaces_none_is_refused_unless_it_is_included(command):
    override, text = prelude_template()
    override.write_text(text)
    Path("mine/opencl/map.cl.j2").write_text("// Made to measure.\n")
    Path("a.op").write_text(spec("first"))
    assert "map.cl.j2: replaces no built-in template" in command("gen", "a.op", "-o", "out", "--templates", "mine").err
    override.write_text('{% include "opencl/map.cl.j2" %}' + text)
    assert command("gen", "a.op", "-o", "out", "--templates", "mine").status == 0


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


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The names of the specs that were compiled, and not taken from the cache."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    names, part = [], Generator.part
    monkeypatch.setattr(Generator, "part", lambda self, module: names.append(module.name) or part(self, module))
    return names


def test_only_the_specs_that_an_edit_can_reach_are_compiled_again(command, compiled):
    def again(*words):
        compiled.clear()
        assert command("gen", "a.op", "b.op", "-o", "out", *words).status == 0
        return compiled

    Path("deep.op").write_text("fn factor() = 1234\n")
    Path("near.op").write_text("import deep\nimport norms\n")
    Path("a.op").write_text("import near\n" + spec("first", "factor()"))
    Path("b.op").write_text(spec("second"))
    assert again() == ["a", "b"]
    assert again("--check") == []
    Path("deep.op").write_text("fn factor() = 98765\n")
    assert again() == ["a"]
    assert "98765" in Path("out/_first.cl").read_text()
    # This hides the library's file of that name.
    Path("norms.op").write_text("")
    assert again() == ["a"]
    assert again("--target", "gles") == ["a", "b"]


def test_a_changed_template_of_the_compiler_leaves_no_spec_as_it_was(command, compiled, monkeypatch):
    template = Path("templates/any.j2")
    template.parent.mkdir()
    homes = SimpleNamespace(files=lambda name: template.parent if name == "opkiln.templates" else files(name))
    monkeypatch.setattr(parts, "resources", homes)
    monkeypatch.setattr(parts, "_compiler_as_loaded", parts._compiler)
    Path("a.op").write_text(spec("first"))
    for text in ("old", "old", "new"):
        template.write_text(text)
        assert command("gen", "a.op", "-o", "out").status == 0
    assert compiled == ["a", "a"]


def test_cached_and_fresh_specs_together_give_the_same_package(command, compiled):
    Path("a.op").write_text(spec("first"))
    for factor in 2, 3:
        Path("b.op").write_text(spec("second", factor))
        assert command("gen", ".", "-o", "out").status == 0
    assert compiled == ["a", "b", "b"]
    expected = generate([check_file("a.op"), check_file("b.op")])
    assert {name: Path("out", name).read_text() for name in expected} == expected


def test_specs_compiled_side_by_side_give_the_same_package_and_errors(command, monkeypatch):
    monkeypatch.setattr(parts, "_BYTES_WORTH_SHARING", 0)
    monkeypatch.setattr(parts.os, "cpu_count", lambda: 2)
    Path("a.op").write_text(spec("first"))
    Path("b.op").write_text(spec("second"))
    assert command("gen", ".", "-o", "out").status == 0
    expected = generate([check_file("a.op"), check_file("b.op")])
    assert {name: Path("out", name).read_text() for name in expected} == expected
    Path("a.op").write_text(spec("first", "unknown"))
    Path("b.op").write_text(spec("second", "missing"))
    assert command("gen", ".", "-o", "out").err.count("error[E020]") == 2
