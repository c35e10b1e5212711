import subprocess
import sys

import pytest
from hypothesis import given, settings

from opkiln.cli import main
from opkiln.diagnostics import SpecError
from opkiln.editor.formatting import format_text
from opkiln.frontend.syntax import parse
from opkiln.frontend.syntax.tokens import tokenize
from tests.frontend.syntax.specs import EVERY_FORM, damaged, respaced

MESSY, TIDY = "fn  f( a,b )=a*-b # é\n", "fn f(a, b) = a * -b  # é\n"


def test_every_form_is_left_alone():
    assert format_text(EVERY_FORM) == EVERY_FORM


def test_every_form_is_restored_from_spaces_between_all_tokens():
    spread = " ".join(token.text for token in tokenize(parse(EVERY_FORM).source))
    assert format_text(spread) == EVERY_FORM


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("\n\n# only  \n\n", "# only\n"),
        ("fn f() {\n\n\treturn 1\n\n}\nfn g() = 1\n\n\n\n# end", "fn f() {\n    return 1\n}\n\nfn g() = 1\n\n# end\n"),
        ("fn f()\n{\nif a {\n}\nelse {\n# why\n}\n}", "fn f() {\n    if a {\n    } else {\n        # why\n    }\n}\n"),
        ("fn f() # why\n{\nreturn 1\n}", "fn f()  # why\n{\n    return 1\n}\n"),
        ("fn f() = g(h(\n1,\n[2,\n3],\n))", "fn f() = g(h(\n    1,\n    [2,\n        3],\n))\n"),
        ("fn f(in,by)=in -by*by [in]", "fn f(in, by) = in - by * by[in]\n"),
        ("fn f() = [1 .a for k in 1. .. 2]", "fn f() = [1 .a for k in 1. ..2]\n"),
    ],
)
def test_layout(before, after):
    assert format_text(before) == after


@given(respaced([EVERY_FORM]) | damaged([EVERY_FORM]))
@settings(max_examples=80, derandomize=True, deadline=None)
def test_formatting_keeps_the_tree_and_the_comments_and_is_idempotent(text):
    def words(file):
        return [token.text.rstrip() for token in tokenize(file.source) if token.kind != "NEWLINE"]

    before = parse(text)
    if before.diagnostics:
        with pytest.raises(SpecError):
            format_text(text)
        return
    formatted = format_text(text)
    after = parse(formatted)
    assert after == before
    assert words(after) == words(before)
    assert format_text(formatted) == formatted


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_command_keeps_encoding_line_ends_mode_and_links(tmp_path, encoding, newline):
    target, link = tmp_path / "my spec.op", tmp_path / "link.op"
    target.write_text(MESSY, encoding=encoding, newline=newline)
    target.chmod(0o640)
    link.symlink_to(target)
    assert main(["fmt", str(link)]) == 0
    assert target.read_bytes() == TIDY.replace("\n", newline).encode(encoding)
    assert target.stat().st_mode & 0o777 == 0o640
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, target]
    assert main(["fmt", "--check", str(target)]) == 0


def test_check_shows_the_changes_and_writes_nothing(tmp_path, capsys):
    (tmp_path / "a.op").write_text(MESSY, encoding="utf-8")
    assert main(["fmt", "--check", str(tmp_path)]) == 1
    assert f"-{MESSY}+{TIDY}" in capsys.readouterr().out
    assert (tmp_path / "a.op").read_text(encoding="utf-8") == MESSY


def test_a_broken_file_is_reported_and_the_others_are_formatted(tmp_path, capsys):
    (tmp_path / "a.op").write_text("fn  f( = 1")
    (tmp_path / "b.op").write_text(MESSY, encoding="utf-8")
    assert main(["fmt", str(tmp_path)]) == 1
    assert "a.op:1:6: error[E008]" in capsys.readouterr().err
    assert (tmp_path / "a.op").read_text() == "fn  f( = 1"
    assert (tmp_path / "b.op").read_text(encoding="utf-8") == TIDY


def test_the_installed_library_is_not_found_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["fmt", "--check", "softmax"]) == 1
    assert "no such file" in capsys.readouterr().err


def test_a_dash_filters_standard_input():
    done = subprocess.run([sys.executable, "-m", "opkiln", "fmt", "-"], input=MESSY.encode(), capture_output=True)
    assert (done.returncode, done.stdout) == (0, TIDY.encode())
