"""The names that can stand at the cursor."""

from __future__ import annotations

from typing import get_args

from lsprotocol.types import CompletionItem
from lsprotocol.types import CompletionItemKind as Kind

from krn.cli.lsp.document import Document
from krn.cli.lsp.outline import LAUNCHED, STANDARD_LIBRARY, Definition, Outline, Position, holds, start_of, text_of
from krn.dsl.checker.calls import BUILTIN_NAMES
from krn.dsl.tokens import KEYWORDS, SOFT_KEYWORDS
from krn.dsl.types import NUMERICS, Border, Mode

_KINDS = {
    "kernel": Kind.Function, "program": Kind.Function,
    "fn": Kind.Function, "struct": Kind.Struct, "id": Kind.Class, "const": Kind.Constant, "import": Kind.Module,
    "field": Kind.Field, "type parameter": Kind.TypeParameter, "shape symbol": Kind.Constant,
}  # fmt: skip
_AFTER = {"border": (*get_args(Border), "fill"), "@": ("one_to_one", "neighborhood", "slice", "all")}
_EVERYWHERE = {
    **dict.fromkeys(sorted({*KEYWORDS, *SOFT_KEYWORDS, *get_args(Mode)}), Kind.Keyword),
    **dict.fromkeys([*NUMERICS, "range"], Kind.Class),
    **dict.fromkeys(BUILTIN_NAMES, Kind.Function),
    **dict.fromkeys(["pi", "inf", "nan"], Kind.Constant),
}


def completions(document: Document, position: Position) -> list[CompletionItem]:
    """The editor narrows them down by what has been typed."""
    outline = document.outline
    if any(holds(comment.span, position) and start_of(comment.span) < position for comment in outline.comments):
        return []
    at = outline.token_before((position[0], position[1] - 1))
    if at >= 0 and holds(outline.tokens[at].span, position) and outline.tokens[at].type != "SYMBOL":
        if outline.tokens[at].type not in ("NAME", "KEYWORD"):
            return []
        at -= 1
    if outline.text(at) == ".":
        return _members(document, at - 1)
    if outline.text(at) in _AFTER:
        return [CompletionItem(word, kind=Kind.Keyword) for word in _AFTER[outline.text(at)]]

    names = dict.fromkeys(own.name for own in outline.definitions if at in own.visible)
    launches = outline.starts_launch(at + 1)
    visible = [own for name in names if (own := outline.look_up(name, at)) and (launches or own.kind not in LAUNCHED)]
    items = [_item(outline, own) for own in visible] + [CompletionItem("swap", kind=Kind.Function)] * launches
    hidden = {own.name for own in visible}
    return items + [CompletionItem(word, kind=kind) for word, kind in _EVERYWHERE.items() if word not in hidden]


def _members(document: Document, at: int) -> list[CompletionItem]:
    outline = document.outline
    if outline.text(at - 1) == "import":
        return [CompletionItem(file.stem, kind=Kind.Module) for file in sorted(STANDARD_LIBRARY.glob("*.krn"))]
    if (found := document.meaning(at) if outline.is_name(at) else None) is not None:
        owner, definition = found
        if definition.kind == "parameter" and text_of(definition.declaration).partition(":")[2].split()[:1] == ["push"]:
            return [CompletionItem(method, kind=Kind.Method) for method in ("push", "alloc")]
        if definition.kind == "id":
            return [CompletionItem("none", kind=Kind.Constant)]
        if owner.outline.text(definition.type_at) == "range":
            return [CompletionItem(name, kind=Kind.Field) for name in ("begin", "end")]
    return [_item(owner.outline, own) for owner, own in document.members(at)]


def _item(outline: Outline, definition: Definition) -> CompletionItem:
    return CompletionItem(
        definition.name,
        kind=_KINDS.get(definition.kind, Kind.Variable),
        detail=" ".join(text_of(definition.declaration).split()),
        documentation=outline.doc(definition) or None,
    )
