"""One version of a file, and what the compiler finds in it. Each answer is worked out when it is first needed."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from krn.cli.lsp.outline import LAUNCHED, Definition, Outline, Position, holds
from krn.compiler.modules import check_module
from krn.dsl.errors import CompileError, Diagnostic
from krn.dsl.loading import read_source, source_from_text
from krn.dsl.module import Module, check_source
from krn.dsl.source import Source

_MOST_STEPS = 16  # from a name to its type; a broken source may go in circles


class Document:
    def __init__(self, text: str, path: Path) -> None:
        self.text, self.path = text, path
        self._imports: dict[Path, Document | None] = {}

    @cached_property
    def outline(self) -> Outline:
        try:
            return Outline(source_from_text(self.text, str(self.path)))
        except CompileError:
            return Outline(Source(str(self.path), ""))

    @cached_property
    def module(self) -> Module | CompileError:
        try:
            return check_source(source_from_text(self.text, str(self.path)), self.path.parent)
        except CompileError as error:
            return error

    @cached_property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        if isinstance(self.module, CompileError):
            return self.module.diagnostics
        try:
            check_module(self.module)
        except CompileError as error:
            return error.diagnostics
        return ()

    def imported(self, definition: Definition) -> Document | None:
        """As it is saved, which is how the compiler reads it."""
        path = self.path.parent / definition.path
        if path not in self._imports:
            try:
                self._imports[path] = Document(read_source(path).text, path) if path.is_file() else None
            except CompileError:
                self._imports[path] = None
        return self._imports[path]

    def definition_at(self, position: Position) -> Found | None:
        imports = (own for own in self.outline.definitions if own.kind == "import")
        if statement := next((own for own in imports if holds(own.declaration, position)), None):
            return self, statement
        at = self.outline.name_at(position)
        return None if at is None else self.meaning(at)

    def meaning(self, at: int, steps: int = _MOST_STEPS) -> Found | None:
        """The definition of the name at a token."""
        outline, name = self.outline, self.outline.text(at)
        bracket = outline.inside[at]
        if outline.text(at - 1) == ".":
            candidates = self.members(at - 2, steps)
        elif outline.text(at + 1) == "=" and bracket is not None and outline.text(bracket) == "(":
            callee = self.meaning(bracket - 1, steps - 1) if steps > 0 and outline.is_name(bracket - 1) else None
            candidates = [(callee[0], own) for own in callee[1].fields] if callee else []  # a named argument
        else:
            definition = outline.look_up(name, at)
            return (self, definition) if definition else None
        return next((found for found in candidates if found[1].name == name), None)

    def members(self, at: int, steps: int = _MOST_STEPS) -> list[Found]:
        """What may follow a dot after this token: an import's definitions, or a struct's fields."""
        outline = self.outline
        while at in outline.opens:
            at = outline.opens[at] - 1
        found = self.meaning(at, steps - 1) if steps > 0 and outline.is_name(at) else None
        if found is None:
            return []
        document, definition = found
        if definition.kind == "import":
            other = document.imported(definition)
            own = other.outline.definitions if other else []
            hidden = ("import",) if outline.starts_launch(at) else ("import", *LAUNCHED)
            return [(other, each) for each in own if other and each.top_level and each.kind not in hidden]
        if definition.type_at is not None:
            return document.members(definition.type_at, steps - 1)
        return [(document, each) for each in definition.fields if definition.kind != "fn"]


Found = tuple[Document, Definition]
