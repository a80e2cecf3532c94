"""The protocol: each request goes to the module that answers it, and positions are converted on the way."""

from __future__ import annotations

import asyncio
import os
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from krn.cli.lsp.completion import completions
from krn.cli.lsp.document import Document
from krn.cli.lsp.hover import hover
from krn.cli.lsp.outline import Position
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.formatter import format_source
from krn.dsl.loading import source_from_text
from krn.dsl.source import Source, Span

_PAUSE = 0.2  # seconds without typing, before a file is checked
_SYMBOLS = {
    "kernel": lsp.SymbolKind.Function, "program": lsp.SymbolKind.Function,
    "fn": lsp.SymbolKind.Function, "struct": lsp.SymbolKind.Struct,
    "id": lsp.SymbolKind.Class, "const": lsp.SymbolKind.Constant, "import": lsp.SymbolKind.Module,
}  # fmt: skip

# Whole texts, since pygls counts a form feed as a line end when it applies an edit.
server = LanguageServer("krn", version("krn"), lsp.TextDocumentSyncKind.Full)
_documents = lru_cache(maxsize=32)(Document)


def _document(uri: str) -> Document:
    """A text that has never been saved imports from the workspace's folder."""
    path = to_fs_path(uri) or os.path.join(server.workspace.root_path or os.getcwd(), "<untitled>")
    return _documents(server.workspace.get_text_document(uri).source, Path(path))


def _position(document: Document, position: lsp.Position) -> Position:
    lines = [f"{line}\n" for line in document.outline.source.text.split("\n")]
    converted = server.workspace.position_codec.position_from_client_units(lines, position)
    return converted.line + 1, converted.character + 1


def _point(source: Source, line: int, column: int) -> lsp.Position:
    return lsp.Position(line - 1, server.workspace.position_codec.client_num_units(source.line(line)[: column - 1]))


def _range(span: Span) -> lsp.Range:
    return lsp.Range(_point(span.source, span.line, span.column), _point(span.source, span.end_line, span.end_column))


def _location(span: Span, uri: str) -> lsp.Location:
    """`uri` is the document of the request, as the editor spells it."""
    is_same = span.source.name == str(_document(uri).path)
    return lsp.Location(uri if is_same else Path(os.path.abspath(span.source.name)).as_uri(), _range(span))


def _diagnostic(found: Diagnostic, uri: str) -> lsp.Diagnostic:
    """A mistake in another file is shown at the import that leads to it."""
    document, span, related = _document(uri), found.span, None
    remarks = [f"{kind}: {text}" for kind, text in (("hint", found.hint), ("note", found.note)) if text]
    message = "\n".join([found.message, *remarks])
    if found.file != str(document.path):
        imports = [own for own in document.outline.definitions if own.kind == "import"]
        direct = [own for own in imports if Path(own.path).name == Path(found.file).name]
        span = (direct or imports)[0].declaration
        related = [lsp.DiagnosticRelatedInformation(_location(found.span, uri), found.message)]
        message = f"{found.span}: {message}"
    return lsp.Diagnostic(
        _range(span), message, lsp.DiagnosticSeverity.Error, source="krn", related_information=related
    )


def _publish(uri: str) -> None:
    diagnostics = [_diagnostic(found, uri) for found in _document(uri).diagnostics]
    edition = server.workspace.get_text_document(uri).version
    server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, diagnostics, edition))


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: lsp.DidOpenTextDocumentParams) -> None:
    _documents.cache_clear()
    _publish(params.text_document.uri)


@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
async def _changed(params: lsp.DidChangeTextDocumentParams) -> None:
    await asyncio.sleep(_PAUSE)
    if server.workspace.get_text_document(params.text_document.uri).version == params.text_document.version:
        _publish(params.text_document.uri)


@server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)
def _saved(params: lsp.DidSaveTextDocumentParams) -> None:
    """Any open file may import this one."""
    _documents.cache_clear()
    for document in list(server.workspace.text_documents.values()):
        _publish(document.uri)


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: lsp.DidCloseTextDocumentParams) -> None:
    server.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(params.text_document.uri, []))


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
def _hover(params: lsp.HoverParams) -> lsp.Hover | None:
    document = _document(params.text_document.uri)
    text = hover(document, _position(document, params.position))
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.Markdown, text)) if text else None


@server.feature(lsp.TEXT_DOCUMENT_DEFINITION)
def _definition(params: lsp.DefinitionParams) -> lsp.Location | None:
    document = _document(params.text_document.uri)
    found = document.definition_at(_position(document, params.position))
    if found is None:
        return None
    owner, definition = found
    imported = owner.imported(definition) if definition.kind == "import" else None
    return _location(
        Span(imported.outline.source, 1, 1, 1, 1) if imported else definition.span, params.text_document.uri
    )


@server.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=[".", "@"]))
def _completion(params: lsp.CompletionParams) -> lsp.CompletionList:
    document = _document(params.text_document.uri)
    return lsp.CompletionList(False, completions(document, _position(document, params.position)))


@server.feature(lsp.TEXT_DOCUMENT_DOCUMENT_SYMBOL)
def _symbols(params: lsp.DocumentSymbolParams) -> list[lsp.DocumentSymbol]:
    definitions = _document(params.text_document.uri).outline.definitions
    return [
        lsp.DocumentSymbol(own.name, _SYMBOLS[own.kind], _range(own.declaration), _range(own.span), detail=own.kind)
        for own in definitions
        if own.top_level and own.kind in _SYMBOLS and own.name
    ]


@server.feature(lsp.TEXT_DOCUMENT_FORMATTING)
def _formatting(params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit] | None:
    text = _document(params.text_document.uri).text
    try:
        source = source_from_text(text)
        formatted = format_source(source)
    except CompileError:
        return None  # which is among the diagnostics
    lines = source.text.split("\n")
    whole = _range(Span(source, 1, 1, len(lines), len(lines[-1]) + 1))
    return [] if formatted == source.text else [lsp.TextEdit(whole, formatted)]
