"""Runs the examples in the README and the manual. docs/contributing.md gives the conventions."""

import re
import shlex
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from opkiln.cli import main
from opkiln.frontend.semantics import check_text
from opkiln.targets.package import generate
from opkiln.targets.text import environment
from opkiln.tile.library import Library
from opkiln.tile.reading import Module
from opkiln_runtime.system import storage
from scripts import excerpts

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    title: str | None
    text: str
    line: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    found = []
    for fence in FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', fence[3])
        line = text.count("\n", 0, fence.start(4))
        found.append(Block(fence[2], title and title[1], textwrap.dedent(fence[4]), line))
    return found


def run_console(text, capsys):
    for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        program, *words = shlex.split(command, comments=True)
        if program != "opkiln":
            continue
        capsys.readouterr()
        status = main(words)
        output = "".join(capsys.readouterr())
        assert status == 0, f"{command}\n{output}"
        for line in shown:
            assert line.strip() in output, command


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("examples", "dsl"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # So that an example of tuning leaves the user's settings alone.
    (tmp_path / "cache").mkdir()
    for shared in filter(Path.is_dir, (storage.folder() / name for name in ("devices", "grammar"))):
        (tmp_path / "cache" / shared.name).symlink_to(shared)
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(block.language in ("python", "py", "op", "console") for block in blocks(page))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, folder, capsys, request):
    if page.name == "gles.md":
        request.getfixturevalue("gles")
    names = {"__name__": "example"}
    for block in blocks(page):
        if block.language == "op":
            assert generate([check_text(block.text, f"line_{block.line}", folder)])
            if block.title:
                (folder / block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            # The blank lines make a traceback point at the page's own line.
            exec(compile("\n" * block.line + block.text, str(page), "exec"), names)
        elif block.title and block.title.endswith(".tile"):
            module = Module(block.title, block.text, Library(environment(None), {}, to_fold=False).shared, {}, False)
            assert [module[name] for name in module.names]
        elif block.language == "console":
            run_console(block.text, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", excerpts.PAGES, ids=lambda page: page.name)
def test_what_is_shown_is_the_compilers_output(page):
    text = page.read_text(encoding="utf-8")
    assert 'shows="output"' in text
    assert text == excerpts.refreshed(page), "run: make docs"
