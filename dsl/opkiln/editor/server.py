"""The language server: diagnostics, hover, go to definition and formatting."""

from __future__ import annotations

import asyncio
import re
from pathlib import Path

from lsprotocol import types
from pygls import uris
from pygls.lsp.server import LanguageServer

from opkiln.diagnostics import Diagnostic, Source, Span, SpecError
from opkiln.editor.formatting import format_text
from opkiln.frontend.semantics import Analysis, analyse
from opkiln.frontend.syntax import read_source

# Keystrokes that come closer together than this are checked once.
_QUIET_SECONDS = 0.15


class SpecServer(LanguageServer):
    def __init__(self) -> None:
        # Whole documents, because pygls splits lines at a form feed or U+2028, and would misplace a partial change.
        super().__init__("opkiln", "", text_document_sync_kind=types.TextDocumentSyncKind.Full)
        self._analyses: dict[str, Analysis] = {}
        self._pending: asyncio.TimerHandle | None = None

    def refresh(self) -> None:
        """Checks every open document again, since any of them may import the one that changed."""
        self._analyses.clear()
        if self._pending:
            self._pending.cancel()
        self._pending = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._publish)

    def close(self, uri: str) -> None:
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        self.refresh()

    def hover(self, params: types.HoverParams) -> types.Hover | None:
        uri = params.text_document.uri
        if (span := self._name_at(uri, params.position)) is None:
            return None
        symbol = self._analysis(uri).symbols[span]
        text = f"```opkiln\n{symbol.description}\n```\n{symbol.doc}".rstrip()
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), self._range(span))

    def definition(self, params: types.DefinitionParams) -> types.Location | None:
        uri = params.text_document.uri
        name = self._name_at(uri, params.position)
        target = name and self._analysis(uri).symbols[name].definition
        return self._location(target) if target else None

    def formatting(self, params: types.DocumentFormattingParams) -> list[types.TextEdit]:
        before = self.workspace.get_text_document(params.text_document.uri).source
        try:
            after = format_text(before)
        except SpecError:
            return []  # The errors are on screen already, and format-on-save should not add a dialog.
        lines = re.split(r"\r\n?|\n", before)
        end = types.Position(len(lines) - 1, self.workspace.position_codec.client_num_units(lines[-1]))
        return [] if after == before else [types.TextEdit(types.Range(types.Position(0, 0), end), after)]

    def _analysis(self, uri: str) -> Analysis:
        if uri not in self._analyses:
            self._analyses[uri] = analyse(self.workspace.get_text_document(uri).source, _path(uri), self._read)
        return self._analyses[uri]

    def _open_uri(self, path: Path) -> str | None:
        documents = self.workspace.text_documents.values()
        return next((open_.uri for open_ in documents if _path(open_.uri).resolve() == path.resolve()), None)

    def _read(self, path: Path) -> str:
        """An imported spec as the editor has it, saved or not."""
        uri = self._open_uri(path)
        return self.workspace.get_text_document(uri).source if uri else read_source(path)

    def _publish(self) -> None:
        for document in self.workspace.text_documents.values():
            found = [self._diagnostic(document.uri, one) for one in self._analysis(document.uri).diagnostics]
            params = types.PublishDiagnosticsParams(document.uri, found, document.version)
            self.text_document_publish_diagnostics(params)

    def _diagnostic(self, uri: str, error: Diagnostic) -> types.Diagnostic:
        message = f"{error.message}\nhint: {error.hint}" if error.hint else error.message
        place, related = self._range(error.span), None
        if error.span.path != str(_path(uri)):
            # An error in an imported file shows at the top of this one, with a link.
            related = [types.DiagnosticRelatedInformation(self._location(error.span), error.message)]
            place = types.Range(types.Position(0, 0), types.Position(1, 0))
            message = f"in {Path(error.span.path).name}, line {error.span.line}: {message}"
        severity = types.DiagnosticSeverity.Error
        return types.Diagnostic(place, message, severity, error.code, source="opkiln", related_information=related)

    def _name_at(self, uri: str, position: types.Position) -> Span | None:
        path = str(_path(uri))
        for span in self._analysis(uri).symbols:
            if span.path == path and span.line == position.line + 1:
                extent = self._range(span)
                if extent.start <= position <= extent.end:
                    return span
        return None

    def _location(self, span: Span) -> types.Location:
        path = Path(span.path)
        return types.Location(self._open_uri(path) or path.resolve().as_uri(), self._range(span))

    def _range(self, span: Span) -> types.Range:
        return types.Range(self._position(span.source, span.start), self._position(span.source, span.end))

    def _position(self, source: Source, offset: int) -> types.Position:
        line, column = source.position(offset)
        before = source.line_text(line)[: column - 1]
        return types.Position(line - 1, self.workspace.position_codec.client_num_units(before))


def _path(uri: str) -> Path:
    """A buffer that was never saved counts as a file in the working directory."""
    return Path(uris.to_fs_path(uri) or re.sub(r"\W", "_", uri) + ".op").absolute()


def create_server() -> SpecServer:
    server = SpecServer()
    # pygls hands the server to a handler whose first parameter is named `ls`.
    for event in (types.TEXT_DOCUMENT_DID_OPEN, types.TEXT_DOCUMENT_DID_CHANGE, types.TEXT_DOCUMENT_DID_SAVE):
        server.feature(event)(lambda ls, params: ls.refresh())
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(lambda ls, params: ls.close(params.text_document.uri))
    server.feature(types.TEXT_DOCUMENT_HOVER)(lambda ls, params: ls.hover(params))
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(lambda ls, params: ls.definition(params))
    server.feature(types.TEXT_DOCUMENT_FORMATTING)(lambda ls, params: ls.formatting(params))
    return server
