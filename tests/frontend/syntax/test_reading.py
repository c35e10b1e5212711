import os

import pytest

from opkiln.diagnostics import SpecError
from opkiln.frontend.syntax import limits, parse, read_source
from tests.frontend.syntax.specs import EVERY_FORM

CLEAN = EVERY_FORM.replace("the input", "Größe, 入力 😀 \u2028 \f more")


def error_in(path):
    with pytest.raises(SpecError) as caught:
        read_source(path)
    [error] = caught.value.diagnostics
    assert error.span.path == str(path)
    return error


@pytest.mark.parametrize(
    "data",
    [
        *(
            pytest.param((mark + CLEAN).encode(encoding), id=encoding + (" marked" if mark else ""))
            for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
            for mark in ("", "\ufeff")
        ),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r").encode(), id="cr"),
        pytest.param(CLEAN.replace("\n    ", "\n\t").encode(), id="tabs"),
        pytest.param(CLEAN.replace("\n", "  \n").encode(), id="trailing spaces"),
        pytest.param(CLEAN.rstrip().encode(), id="no final newline"),
    ],
)
def test_an_ordinary_file_gives_the_same_tree_on_the_same_lines(tmp_path, data):
    path = tmp_path / "my spec.op"
    path.write_bytes(data)
    file, clean = parse(read_source(path)), parse(CLEAN)
    assert not file.diagnostics
    assert file.items == clean.items
    assert file.items[-1].body[-1].span.line == clean.items[-1].body[-1].span.line


def test_a_byte_that_is_not_utf8_is_pointed_at(tmp_path):
    path = tmp_path / "latin.op"
    path.write_bytes("fn f() = 1\r\n# café\r\n".encode("latin-1"))
    error = error_in(path)
    assert (error.code, error.span.line, error.span.column) == ("E001", 2, 6)
    assert "0xE9" in error.message


def test_what_cannot_be_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.op")
    assert "No such file" in error_in(tmp_path / "missing.op").message
    assert "not a regular file" in error_in(tmp_path).message
    assert "not a regular file" in error_in(tmp_path / "pipe.op").message


def test_a_file_over_the_limit(tmp_path):
    path = tmp_path / "large.op"
    path.write_bytes(b"#" * limits.FILE_BYTES)
    assert len(read_source(path)) == limits.FILE_BYTES
    path.write_bytes(b"#" * (limits.FILE_BYTES + 1))
    assert error_in(path).code == "E002"


@pytest.mark.parametrize("character", ["\0", "\ud800"], ids=["zero", "surrogate"])
def test_what_is_not_text_is_refused_even_in_a_comment(character):
    [error] = parse(f"# a{character}\nfn f() = 1").diagnostics
    assert (error.code, error.span.column) == ("E001", 4)
