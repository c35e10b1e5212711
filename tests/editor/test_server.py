"""Drives `opkiln lsp` as an editor does: another process, over standard input and output."""

import asyncio
import sys
from collections import defaultdict

import pytest
from lsprotocol import types
from pygls.lsp.client import LanguageClient

SHARED = """\
# Twice its argument.
fn twice(v) = v + v
"""
SPEC = """\
import shared
import softmax

op scaled<T: float>(x: T[M, N]) -> (y: T[M, N], z: T[M, N]) {
    for i in M, j in N {
        let top = max(x[i, k] for k in N)
        y[i, j] = twice(x[i, j]) / top
    }
    z = softmax(x)
}
"""


class Editor:
    def __init__(self):
        self.client = LanguageClient("editor", "1")
        self.loop = asyncio.new_event_loop()
        self.published = defaultdict(asyncio.Queue)
        self.version = 0
        self.complaints = []

        @self.client.feature(types.WINDOW_SHOW_MESSAGE)
        def complain(params):
            self.complaints.append(params.message)

        @self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def receive(params):
            self.published[params.uri].put_nowait(params.diagnostics)

    def wait(self, start):
        async def run():
            return await asyncio.wait_for(start(), 60)

        return self.loop.run_until_complete(run())

    def open(self, uri, text):
        item = types.TextDocumentItem(uri, "opkiln", 0, text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def change(self, uri, text):
        self.version += 1
        document = types.VersionedTextDocumentIdentifier(version=self.version, uri=uri)
        changes = [types.TextDocumentContentChangeWholeDocument(text)]
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, changes))

    def close(self, uri):
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))

    def diagnostics(self, uri, count):
        """The next report that has `count` errors; earlier states of the documents may be reported before it."""
        while len(found := self.wait(self.published[uri].get)) != count:
            pass
        return found

    def hover(self, uri, position):
        params = types.HoverParams(types.TextDocumentIdentifier(uri), position)
        found = self.wait(lambda: self.client.text_document_hover_async(params))
        return found and found.contents.value

    def definition(self, uri, position):
        params = types.DefinitionParams(types.TextDocumentIdentifier(uri), position)
        return self.wait(lambda: self.client.text_document_definition_async(params))

    def format(self, uri):
        params = types.DocumentFormattingParams(types.TextDocumentIdentifier(uri), types.FormattingOptions(4, True))
        return self.wait(lambda: self.client.text_document_formatting_async(params))


@pytest.fixture(scope="module")
def editor():
    editor = Editor()
    client = editor.client
    editor.wait(lambda: client.start_io(sys.executable, "-m", "opkiln", "lsp", "--stdio"))
    editor.wait(lambda: client.initialize_async(types.InitializeParams(types.ClientCapabilities())))
    client.initialized(types.InitializedParams())
    yield editor
    editor.wait(lambda: client.shutdown_async(None))
    client.exit(None)
    editor.wait(client.stop)
    editor.loop.close()
    assert editor.complaints == []


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my spécs"
    folder.mkdir()
    (folder / "shared.op").write_text(SHARED)
    return folder


@pytest.fixture
def uri(editor, folder):
    uri = (folder / "main.op").as_uri()
    editor.open(uri, SPEC)
    yield uri
    editor.close(uri)


def at(text, marked):
    before = text[: text.index(marked)].split("\n")
    return types.Position(len(before) - 1, len(before[-1].encode("utf-16-le")) // 2)


def test_diagnostics_follow_the_edits(editor, uri):
    editor.diagnostics(uri, 0)
    wrong = SPEC.replace("/ top", "/ tpo") + "fn broken( = 1\n"
    editor.change(uri, wrong)
    unknown, syntax = editor.diagnostics(uri, 2)
    assert unknown.range == types.Range(at(wrong, "tpo"), at(wrong, "\n    }"))
    assert "hint:" in unknown.message
    assert (syntax.code, syntax.range.start) == ("E008", at(wrong, "( = 1"))
    editor.change(uri, SPEC)
    editor.diagnostics(uri, 0)


def test_columns_count_utf16_units(editor, uri):
    text = 'fn f() = g("😀😀", $)\n'
    editor.change(uri, text.replace("\n", "\r\n"))
    assert editor.diagnostics(uri, 1)[0].range.start == at(text, "$")


def test_hover_gives_types_shapes_and_documentation(editor, uri):
    assert "T[M, N]" in editor.hover(uri, at(SPEC, "x[i, k]"))
    assert "wide(T)" in editor.hover(uri, at(SPEC, "top\n"))
    assert "Twice its argument." in editor.hover(uri, at(SPEC, "twice("))
    assert editor.hover(uri, at(SPEC, "for i")) is None
    assert editor.hover(uri, types.Position(500, 0)) is None


def test_go_to_definition(editor, uri, folder):
    def target(marked):
        found = editor.definition(uri, at(SPEC, marked))
        return found and (found.uri, found.range.start)

    assert target("top\n") == (uri, at(SPEC, "top ="))
    assert target("x[i, k]") == (uri, at(SPEC, "x: T"))
    assert target("k] for") == (uri, at(SPEC, "k in N"))
    assert target("twice(") == ((folder / "shared.op").as_uri(), at(SHARED, "twice("))
    assert target("softmax(x)")[0].endswith("/softmax.op")
    assert target("max(x[") is None


def test_an_unsaved_import_counts(editor, uri, folder):
    shared = (folder / "shared.op").as_uri()
    editor.open(shared, SHARED.replace("v + v", "v +"))
    [error] = editor.diagnostics(uri, 1)
    assert error.message.startswith("in shared.op, line 2: ")
    assert error.related_information[0].location.uri == shared
    editor.diagnostics(shared, 1)
    editor.close(shared)
    editor.diagnostics(shared, 0)
    editor.diagnostics(uri, 0)


def test_a_buffer_without_a_file(editor):
    editor.open("untitled:Untitled-1", "fn f() = 1 1")
    assert editor.diagnostics("untitled:Untitled-1", 1)[0].range.start == types.Position(0, 11)
    editor.close("untitled:Untitled-1")


def test_formatting(editor, uri):
    assert not editor.format(uri)
    editor.change(uri, "fn f()=1\r\nfn g()=2 # 😀")
    [edit] = editor.format(uri)
    assert edit.range == types.Range(types.Position(0, 0), types.Position(1, 13))
    assert edit.new_text == "fn f() = 1\r\nfn g() = 2  # 😀\r\n"
    editor.change(uri, "fn f(=1")
    assert not editor.format(uri)
