from pathlib import Path

import pytest

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import analyse, check_file, check_sources, check_text

USER = "op f(x: f32[N]) -> (y: f32[N]) {{ y = {} }}\n"


def write(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.op").write_text(text)


def diagnostics(path):
    with pytest.raises(SpecError) as caught:
        check_file(path)
    return caught.value.diagnostics


def test_a_file_beside_the_spec_comes_before_the_librarys(tmp_path):
    write(tmp_path, softmax="fn mine(v) = v", main="import softmax\n" + USER.format("mine(x)"))
    assert [name for name, _ in check_file(tmp_path / "main.op").sources] == ["main", "softmax"]


def test_a_file_that_imports_its_own_name_gets_the_librarys(tmp_path):
    write(tmp_path, softmax="import softmax\n" + USER.format("softmax(x)"))
    module = check_file(tmp_path / "softmax.op")
    again = check_sources("softmax", dict(module.sources))
    assert [op.name for op in again.ops] == ["f"]
    assert again.sources == module.sources


def test_the_library_does_not_see_the_users_files(tmp_path):
    names = [name.removeprefix("opkiln.") for name, _ in check_text("import elementwise").sources]
    write(tmp_path, **{name: "not a spec" for name in names if name != "elementwise"})
    assert check_text("import elementwise\n" + USER.format("add(x, x)"), "main", tmp_path).ops


def test_imports_pass_through_and_the_nearest_definition_wins(tmp_path):
    write(tmp_path, base="fn g(v) = v\nfn h(v) = v", left="import base\nfn h(v) = v", right="import base")
    write(tmp_path, main="import left\nimport right\n" + USER.format("g(h(x))"))
    assert check_file(tmp_path / "main.op").ops


def test_a_name_from_two_imports_must_be_qualified(tmp_path):
    write(tmp_path, a="fn g(v) = v", b="fn g(v) = -v", main="import a\nimport b\n" + USER.format("a.g(x) + g(x)"))
    assert [each.message for each in diagnostics(tmp_path / "main.op")] == ["both a and b define g"]


def test_an_import_cycle_is_refused(tmp_path):
    write(tmp_path, a="import b", b="import c", c="import a")
    assert [each.message for each in diagnostics(tmp_path / "a.op")] == ["these imports form a cycle: a -> b -> c -> a"]


def test_an_error_in_an_imported_op_is_reported_once_in_its_file(tmp_path):
    write(tmp_path, other=USER.format("z"), main="import other\n" + USER.format("other.f(other.f(x))"))
    assert [Path(each.span.path).name for each in diagnostics(tmp_path / "main.op")] == ["other.op"]


def test_a_folder_is_not_imported(tmp_path):
    (tmp_path / "other.op").mkdir()
    write(tmp_path, main="import other")
    assert [each.code for each in diagnostics(tmp_path / "main.op")] == ["E022"]


def test_analysis_knows_each_names_meaning_despite_errors(tmp_path):
    write(tmp_path, other="# Doubles.\nfn twice(v) = 2 * v")
    text = "import other\nop f<T: float>(x: T[N]) -> (y: T[N]) { for n in N {\n let v = twice(x[n])\n y[n] = v + w\n} }"
    analysis = analyse(text, tmp_path / "main.op")
    meanings = {span.text: meaning for span, meaning in analysis.symbols.items() if span.path.endswith("main.op")}
    assert [each.code for each in analysis.diagnostics] == ["E020"]
    assert (meanings["x"].description, meanings["v"].description) == ("x: T[N]", "let v: wide(T)")
    assert (meanings["twice"].doc, meanings["twice"].definition.path) == ("Doubles.", str(tmp_path / "other.op"))
