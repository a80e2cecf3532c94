"""What a source defines, and where each name is visible. It needs only tokens, so it works on half-written code."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import krn.stdlib
from krn.dsl.checker.files import builtin_scope
from krn.dsl.source import Source, Span
from krn.dsl.syntax import joined
from krn.dsl.tokens import Token, tokenize, with_soft_keywords

Position = tuple[int, int]  # a line and a column, from 1
STANDARD_LIBRARY = Path(krn.stdlib.__file__).parent
LAUNCHED = ("kernel", "program")
_ITEMS = (*LAUNCHED, "fn", "struct", "import")
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_MODES = ("read", "write", "readwrite", "reduce", "atomic", "push", "const", "inout")


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    kind: str  # its keyword, or: parameter, field, index, `type parameter`, `shape symbol`
    span: Span  # of the name
    declaration: Span  # without a body
    visible: range  # as numbers of tokens
    top_level: bool = False
    type_at: int | None = None  # the token that names its type, or that ends the name its value starts with
    path: str = ""  # of an import's file
    fields: list[Definition] = field(default_factory=list)  # a struct's, or what a call may name


def text_of(span: Span) -> str:
    lines = span.source.text.split("\n")[span.line - 1 : span.end_line]
    lines[-1] = lines[-1][: span.end_column - 1]
    return "\n".join(lines)[span.column - 1 :]


def start_of(span: Span) -> Position:
    return span.line, span.column


def holds(span: Span, position: Position) -> bool:
    """A cursor just after a span is still on it."""
    return start_of(span) <= position <= (span.end_line, span.end_column)


class Outline:
    def __init__(self, source: Source) -> None:
        self.source = source
        every = with_soft_keywords(list(tokenize(source)))
        self.tokens = [token for token in every if token.type != "COMMENT"]
        self.comments = [token for token in every if token.type == "COMMENT"]
        self._closes: dict[int, int] = {}  # for each opening bracket
        self.opens: dict[int, int] = {}  # for each closing one
        self.inside: list[int | None] = []  # for each token, the innermost open bracket
        self._match_brackets()
        self.definitions: list[Definition] = []
        self._by_name: dict[str, list[Definition]] = {}
        for at in range(len(self.tokens)):
            self._read(at)
        for routine in [own for own in self.definitions if own.kind in (*LAUNCHED, "fn")]:
            self._read_symbols(self.token_before(start_of(routine.span)))

    def text(self, at: int | None) -> str:
        return self.tokens[at].text if at is not None and 0 <= at < len(self.tokens) else ""

    def keyword(self, at: int) -> str:
        return self.text(at) if not self.is_name(at) else ""

    def in_program(self, at: int) -> bool:
        programs = (own for own in self.definitions if own.kind == "program")
        bodies = (self._until(self.token_before(start_of(own.span)), "{") for own in programs)
        return any(body <= at < self.after(body) - 1 for body in bodies)

    def starts_launch(self, at: int) -> bool:
        """Whether a launch may start at this token."""
        return self.text(at - 1) in (";", "{", "}") and self.in_program(at - 1)

    def is_name(self, at: int) -> bool:
        return 0 <= at < len(self.tokens) and self.tokens[at].type == "NAME"

    def token_before(self, position: Position) -> int:
        """The last token that starts no later, or -1."""
        return bisect_right(self.tokens, position, key=lambda token: start_of(token.span)) - 1

    def name_at(self, position: Position) -> int | None:
        at = self.token_before(position)
        named = (k for k in (at, at - 1) if k >= 0 and self.tokens[k].type in ("NAME", "STRING"))
        return next((k for k in named if holds(self.tokens[k].span, position)), None)

    def look_up(self, name: str, at: int) -> Definition | None:
        """The innermost definition that a name has at a token."""
        named = self._by_name.get(name, [])
        if at >= 0 and (own := [each for each in named if each.span is self.tokens[at].span]):
            return own[0]
        visible = (each for each in named if at in each.visible)
        is_launch = self.text(at) == name and self.text(at + 1) == "(" and self.starts_launch(at)
        return min(visible, key=lambda each: ((each.kind in LAUNCHED) != is_launch, len(each.visible)), default=None)

    def doc(self, definition: Definition) -> str:
        """The comments just above a definition, or else the one that ends its line."""
        line, texts = definition.declaration.line, list[str]()
        by_line = {comment.span.end_line: comment for comment in self.comments}
        while definition.top_level and (comment := by_line.get(line - 1)) and self._starts_line(comment):
            texts.insert(0, comment.text)
            line = comment.span.line
        if not texts and (comment := by_line.get(definition.declaration.end_line)):
            texts = [comment.text]
        return "\n".join(line.strip("/* \t") for text in texts for line in text.split("\n")).strip()

    def after(self, at: int) -> int:
        """The next token, past all that this one opens."""
        return self._closes.get(at, at) + 1

    def _starts_line(self, comment: Token) -> bool:
        return not self.source.line(comment.span.line)[: comment.span.column - 1].strip()

    def _match_brackets(self) -> None:
        """A bracket that is never closed ends with its statement, or else before the next definition."""
        opened: list[int] = []
        for at, token in enumerate(self.tokens):
            ends_statement = token.text in (";", "{", "}")
            while opened and (self.keyword(at) in _ITEMS or (ends_statement and self.text(opened[-1]) != "{")):
                self._closes[opened.pop()] = at - 1
            if opened and token.text == _CLOSER[self.text(opened[-1])]:
                self.opens[at] = opened.pop()
                self._closes[self.opens[at]] = at
            self.inside.append(opened[-1] if opened else None)
            if token.text in _CLOSER:
                opened.append(at)
        self._closes |= dict.fromkeys(opened, len(self.tokens) - 1)

    def _until(self, at: int, *stops: str) -> int:
        """The next of `stops` at this level, or where the level ends."""
        while self.text(at) not in (*stops, *_CLOSER.values(), "") and self.keyword(at) not in _ITEMS:
            at = self.after(at)
        return at

    def _span(self, first: int, stop: int) -> Span:
        return joined(self.tokens[first].span, self.tokens[min(max(stop - 1, first), len(self.tokens) - 1)].span)

    def _add(self, at: int, kind: str, declaration: Span, visible: range | None, type_at: int | None = None) -> None:
        token, everywhere = self.tokens[at], range(-1, len(self.tokens) + 1)
        scope = everywhere if visible is None else visible
        self._remember(Definition(token.text, kind, token.span, declaration, scope, visible is None, type_at))

    def _remember(self, definition: Definition) -> None:
        self.definitions.append(definition)
        self._by_name.setdefault(definition.name, []).append(definition)

    def _read(self, at: int) -> None:
        word, block = self.text(at), self.inside[at]
        if word == "import":
            self._read_import(at)
        elif self.is_name(at) and self.text(at + 1) == "in":
            self._read_index(at)
        elif word in ("let", "var") and self.text(at + 1) == "(" and block is not None:
            end = self._until(at, ";")
            for name in filter(self.is_name, range(at + 2, self.after(at + 1))):
                self._add(name, word, self._span(at, end), range(end, self.after(block)))
        elif not self.is_name(at + 1):
            return
        elif self.keyword(at) in (*LAUNCHED, "fn"):
            self._read_routine(at)
        elif word == "struct":
            self._add(at + 1, word, self._span(at, self.after(at + 2)), None)
            struct, count = self.definitions[-1], len(self.definitions)
            self._read_list(at + 2, "field", range(0))
            struct.fields.extend(self.definitions[count:])
        elif word in ("let", "var", "local", "buffer", "const", "id") and self.text(at - 1) in ("", ";", "{", "}"):
            end = self._until(at, ";")
            visible = None if block is None else range(end, self.after(block))
            self._add(at + 1, word, self._span(at, end), visible, self._type_at(at + 3) if end > at + 3 else None)

    def _read_import(self, at: int) -> None:
        end = self._until(at + 1, ";")
        last = min(end, at + 6) - 1
        if self.text(at + 1).startswith('"'):
            path = self.text(at + 1).strip('"').replace("\\\\", "\\")
        elif self.text(at + 2) == "." and self.is_name(at + 3):
            path = str(STANDARD_LIBRARY / f"{self.text(at + 3)}.krn")
        else:
            return
        name = self.text(last) if self.is_name(last) else PurePath(path).stem
        everywhere = range(-1, len(self.tokens) + 1)
        self._remember(
            Definition(name, "import", self.tokens[last].span, self._span(at, end), everywhere, True, path=path)
        )

    def _read_index(self, at: int) -> None:
        """Of a domain, a fold or a loop."""
        bracket = self.inside[at]
        if bracket is not None and self.text(bracket) == "(" and self.text(bracket - 1) == "over":
            kernels = (k for k in range(bracket, -1, -1) if self.text(k) == "kernel")
            first = bracket if self.keyword(bracket - 1) else next(kernels, bracket)
            visible = range(first, self.after(self._until(self.after(bracket), "{")))  # windows use it too
        elif bracket is not None and self.text(bracket) == "(":
            visible = range(bracket, self.after(bracket))
        else:
            body = self._until(at, "{", ";")
            visible = range(body, self.after(body))
        self._add(at, "index", self._span(at, self._until(at, ",", "{", ";", "for", "if")), visible)

    def _read_routine(self, at: int) -> None:
        parameters, body = self._until(at + 1, "("), self._until(at + 1, "{")
        visible, arrow = range(at + 2, self.after(body)), self.after(parameters)
        result = self._type_at(arrow + 1) if self.text(arrow) == "->" else None
        self._add(at + 1, self.text(at), self._span(at, body), None, result)
        routine = self.definitions[-1]
        for generic in filter(self.is_name, range(at + 2, min(parameters, body))):
            self._add(generic, "type parameter", self.tokens[generic].span, visible)
        count = len(self.definitions)
        self._read_list(parameters, "parameter", visible)
        routine.fields.extend(self.definitions[count:])

    def _read_list(self, opener: int, kind: str, visible: range) -> None:
        for at in range(opener + 1, self.after(opener) - 1):
            if self.inside[at] == opener and self.is_name(at) and self.text(at + 1) == ":":
                first = at + 2
                if self.text(first) in _MODES and (self.is_name(first + 1) or self.text(first + 1) == "("):
                    first = self.after(first + 1) if self.text(first + 1) == "(" else first + 1
                self._add(at, kind, self._span(at, self._until(at, ",", "{")), visible, self._type_at(first))

    def _type_at(self, at: int) -> int | None:
        """The last name of `a`, `a.b` or `a[i].b`."""
        while self.is_name(at):
            dot = self.after(at + 1) if self.text(at + 1) == "[" else at + 1
            if self.text(dot) != ".":
                return at
            at = dot + 1
        return None

    def _read_symbols(self, name: int) -> None:
        """A name in a dimension that means nothing else."""
        parameters = self._until(name, "(")
        visible = range(name + 1, self.after(self._until(name, "{")))
        for at in self._dimension_names(parameters):
            if not self.look_up(self.text(at), at) and self.text(at) not in ("by", *builtin_scope().bindings):
                self._add(at, "shape symbol", self.tokens[at].span, visible)

    def _dimension_names(self, parameters: int) -> Iterator[int]:
        for bracket in range(parameters + 1, self.after(parameters)):
            if self.text(bracket) == "[" and self.inside[bracket] == parameters and self.is_name(bracket - 1):
                names = filter(self.is_name, range(bracket, self.after(bracket)))
                yield from (at for at in names if self.text(at - 1) != ".")
