import json
from pathlib import Path

import pytest

from opkiln.writing import LEDGER, FolderError, apply, compare

OLD = {"a.py": "a = 1\n", "a.cl": "// a\n", "specs/a.op": "# a\n", "manifest.json": '{"format": 1}\n'}
NEW = {"a.py": "a = 2\n", "b.py": "b = 'é'\n", "manifest.json": '{"format": 1, "b": 1}\n'}


def write(folder, files):
    apply(compare(folder, files))


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def package(folder):
    return {name: text for name, text in contents(folder).items() if name != LEDGER}


def test_a_new_folder_gets_the_files_and_is_then_up_to_date(tmp_path):
    folder = tmp_path / "deep" / "my ops"
    write(folder, OLD)
    assert package(folder) == OLD
    assert not compare(folder, OLD)


def test_only_its_own_stale_files_are_removed(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / "mine.cl").write_text("mine")
    write(tmp_path, NEW)
    assert package(tmp_path) == NEW | {"mine.cl": "mine"}
    assert not (tmp_path / "specs").exists()


def test_an_unchanged_file_is_not_touched(tmp_path):
    write(tmp_path, OLD)
    before = (tmp_path / "a.cl").stat().st_ino
    write(tmp_path, OLD | {"a.py": "a = 3\n"})
    assert (tmp_path / "a.cl").stat().st_ino == before


def test_a_lost_file_is_restored(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / "a.cl").unlink()
    write(tmp_path, OLD)
    assert package(tmp_path) == OLD


@pytest.mark.parametrize("files", [OLD, NEW], ids=["replaced", "removed"])
@pytest.mark.parametrize("name", ["a.cl", "specs/a.op", "manifest.json"])
def test_an_edited_file_stops_the_whole_write_until_it_is_deleted(tmp_path, name, files):
    write(tmp_path, OLD)
    (tmp_path / name).write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(FolderError, match=f"edited after opkiln wrote them: {name};"):
        write(tmp_path, files)
    assert contents(tmp_path) == before
    (tmp_path / name).unlink()
    write(tmp_path, files)
    assert package(tmp_path) == files


def test_windows_line_ends_and_permissions_are_no_edit(tmp_path):
    write(tmp_path, OLD)
    for name in (*OLD, LEDGER):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "a.py").chmod(0o600)
    assert not compare(tmp_path, OLD)
    write(tmp_path, NEW)
    assert package(tmp_path) == NEW
    assert (tmp_path / "a.py").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("files", [OLD, NEW])
def test_a_write_that_was_killed_is_no_edit(tmp_path, files):
    write(tmp_path, OLD)
    (tmp_path / LEDGER).write_bytes(compare(tmp_path, NEW).interim_ledger)
    (tmp_path / "a.py").write_text(NEW["a.py"])
    write(tmp_path, files)
    assert package(tmp_path) == files


def test_a_foreign_file_stops_the_whole_write(tmp_path):
    write(tmp_path, OLD)
    (tmp_path / "b.py").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FolderError, match="did not write.*b.py"):
        write(tmp_path, NEW)
    assert contents(tmp_path) == before


def test_a_foreign_file_with_the_right_text_stays_foreign(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.op").write_text(OLD["specs/a.op"])
    write(tmp_path, OLD)
    assert not compare(tmp_path, OLD)
    write(tmp_path, NEW)
    assert (tmp_path / "specs/a.op").read_text() == OLD["specs/a.op"]


def test_a_linked_subfolder_is_not_written_through(tmp_path):
    folder, elsewhere = tmp_path / "package", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    (folder / "specs").symlink_to(elsewhere)
    with pytest.raises(FolderError, match="specs/a.op"):
        write(folder, OLD)
    assert contents(elsewhere) == {}


def test_the_ledger_reaches_nothing_outside_its_folder(tmp_path):
    folder, outside = tmp_path / "package", tmp_path / "outside.txt"
    outside.write_text("keep")
    write(folder, OLD)
    (folder / LEDGER).write_text(json.dumps({"written by opkiln gen": [*OLD, "../outside.txt", str(outside)]}))
    write(folder, NEW)
    assert outside.read_text() == "keep"
    assert {name: text for name, text in package(folder).items() if name[0] != "."} == NEW


@pytest.mark.parametrize("name", ["manifest.json", LEDGER])
def test_a_newer_format_is_refused(tmp_path, name):
    write(tmp_path, OLD)
    (tmp_path / name).write_text('{"format": 3}')
    with pytest.raises(FolderError, match="format 3.*upgrade opkiln"):
        compare(tmp_path, NEW)


def test_a_damaged_ledger_is_refused(tmp_path):
    (tmp_path / LEDGER).write_text("[1, 2")
    with pytest.raises(FolderError, match="damaged"):
        compare(tmp_path, NEW)


@pytest.mark.parametrize("failing", range(5))
def test_an_interrupt_at_any_step_leaves_the_old_package(tmp_path, monkeypatch, failing):
    write(tmp_path, OLD)
    before = contents(tmp_path)
    replace, steps = Path.replace, iter(range(100))

    def interrupted(source, target):
        if next(steps) == failing:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, NEW)
    assert contents(tmp_path) == before
