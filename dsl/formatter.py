"""Lays out a source. Only the space between tokens changes, so neither the meaning nor a comment can.

The author's line breaks within a statement stay, and more are added where a line is too long. The result depends only
on the tokens and their breaks, and breaks are added until none is called for, so a second run changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from krn.dsl.builder import PRECEDENCE
from krn.dsl.limits import deep_recursion
from krn.dsl.parser import parse
from krn.dsl.source import Source
from krn.dsl.tokens import SOFT_KEYWORDS, Token, tokenize, with_soft_keywords

WIDTH = 120
_INDENT = 4
_OPENERS, _CLOSERS = ("(", "[", "{"), (")", "]", "}")
_BREAK_BEFORE = {
    "over": -3,
    "for": -3,
    "filter if": -3,
    "?": -1,
    "ternary :": -1,
} | PRECEDENCE  # the least is tried first
_AFTER_COMMA = -2


@dataclass(eq=False)
class _Piece:
    """A token, and what stands before it."""

    text: str
    role: str  # its text, or else: operand, unary, comment, or its text after `ternary`, `filter` or `generic`
    breaks: int  # 1 starts a line, and 2 leaves an empty one too
    inside: _Piece | None  # the innermost open bracket; a closing one is outside its own
    depth: int
    spaces: int = 1
    starts_statement: bool = False
    opener: _Piece | None = None  # of a closing bracket
    contents: slice = field(default_factory=lambda: slice(0))  # of an opening one: up to and with its closing one
    end: int = 0  # the column after it, as last laid out


def format_source(source: Source) -> str:
    """Raises `CompileError` for bad syntax. Names and types need not be right."""
    with deep_recursion():
        parse(source)
    pieces = _pieces(with_soft_keywords(list(tokenize(source))))
    _set_spaces(pieces)
    _separate_statements(pieces)
    while True:
        _open_blocks(pieces)
        text = _laid_out(pieces)
        wraps = [piece for line in _lines(pieces) for piece in _wraps(line, pieces)]
        if not wraps:
            return text
        for piece in wraps:
            piece.breaks = 1


def _role(token: Token, previous: str, before_previous: str, questions: int) -> str:
    """`previous` and `before_previous` are roles, and `questions` counts the `?`s that wait for their `:`."""
    after_operand = previous in ("operand", ")", "]")
    if token.text in SOFT_KEYWORDS - {"id", "program", "buffer"} and after_operand:
        return token.text
    if token.type in ("NAME", "NUMBER", "STRING") or token.text in ("true", "false"):
        return "operand"
    if token.text in ("-", "!", "~") and not after_operand:
        return "unary"
    if token.text == "<" and before_previous in ("kernel", "program", "fn"):
        return "generic <"
    if token.text == "if" and after_operand:
        return "filter if"
    return "ternary :" if token.text == ":" and questions else token.text


def _pieces(tokens: list[Token]) -> list[_Piece]:
    pieces: list[_Piece] = []
    brackets: list[_Piece] = []
    roles, questions, in_generics, line = ["", ";"], 0, False, 1
    for token in tokens:
        role = "comment" if token.type == "COMMENT" else _role(token, roles[-1], roles[-2], questions)
        if in_generics and role in (",", ">"):
            role = f"generic {role}"
        opener = brackets.pop() if role in _CLOSERS else None
        inside = brackets[-1] if brackets else None
        text = "\n".join(map(str.rstrip, token.text.split("\n")))
        piece = _Piece(text, role, min(token.span.line - line, 2), inside, len(brackets), opener=opener)
        at_start = roles[-1] in (";", "{", "}", ",") and (inside is None or inside.role == "{")
        piece.starts_statement = at_start and not opener
        pieces.append(piece)
        if opener:
            opener.contents = slice(opener.contents.stop, len(pieces))
        if role in _OPENERS:
            piece.contents = slice(len(pieces))
            brackets.append(piece)
        if role != "comment":
            roles = [roles[-1], role]
        questions += (role == "?") - (role == "ternary :")
        in_generics = role == "generic <" or (in_generics and role != "generic >")
        line = token.span.end_line
    return pieces


def _set_spaces(pieces: list[_Piece]) -> None:
    for left, right in pairwise(pieces):
        if right.role == "comment":
            right.spaces = 2 if right.text.startswith("//") else int(left.role not in ("(", "["))
        elif left.text[0] in "0123456789." and left.role == "operand" and "." in (left.text[-1], right.role):
            right.spaces = int(right.text[0] == "." or not _touch(left, right))  # `1. ..2` is not `1...2`
        else:
            right.spaces = int(not _touch(left, right))


def _touch(left: _Piece, right: _Piece) -> bool:
    if right.role in (",", ";", ":", ")", "]", ".", "generic <", "generic ,", "generic >"):
        return True
    if left.role in ("(", "[", ".", "..", "unary", "generic <") or (left.role, right.role) == ("{", "}"):
        return True
    return right.role in ("(", "[", "..") and left.role in ("operand", ")", "]", "generic >")


def _break_at(pieces: list[_Piece], at: int, breaks: int = 1) -> None:
    """A comment at the end of a line stays there."""
    while at < len(pieces) and pieces[at].role == "comment" and not pieces[at].breaks:
        at += 1
    if at < len(pieces):
        pieces[at].breaks = max(pieces[at].breaks, breaks)


def _separate_statements(pieces: list[_Piece]) -> None:
    for at, (left, right) in enumerate(pairwise(pieces), 1):
        joins = right.role in ("else", ",", ";") or (right.role == "{" and not right.starts_statement)
        if left.role != "comment" and (joins or left.role == "else"):
            right.breaks = 0
        elif left.role in _OPENERS or right.role in _CLOSERS:
            right.breaks = min(right.breaks, int((left.role, right.role) != ("{", "}")))
        elif left.role in (";", "}"):
            following = next((pieces[k].role for k in range(at, len(pieces)) if pieces[k].role != "comment"), "")
            if following not in ("else", ";", "}"):
                _break_at(pieces, at)


def _open_blocks(pieces: list[_Piece]) -> None:
    """A block stays on one line if it is written so and holds no other. The arms of an `if` go together."""
    arms: dict[_Piece | None, list[_Piece]] = {}
    chains = []
    for piece in pieces:
        if piece.starts_statement and piece.role not in ("else", "comment"):
            arms[piece.inside] = []
            chains.append(arms[piece.inside])
        if piece.role == "{":
            arms[piece.inside].append(piece)
    for chain in chains:
        if any(inner.breaks or inner.role == "{" for block in chain for inner in pieces[block.contents]):
            for block in chain:
                first, last = block.contents.start, block.contents.stop - 1
                if first < last:
                    _break_at(pieces, first)
                    _break_at(pieces, last)
                if block.inside is None and last + 1 < len(pieces) and pieces[last + 1].role != ";":
                    _break_at(pieces, last + 1, 2)


def _laid_out(pieces: list[_Piece]) -> str:
    parts: list[str] = []
    margins: dict[_Piece | None, int] = {None: 0}  # of the lines within each bracket
    outer_margins: dict[_Piece, int] = {}  # of its closing one
    column = margin = 0
    for piece, following in zip(pieces, [*pieces[1:], None], strict=False):
        if piece.breaks or not parts:
            in_statement = not piece.starts_statement and (piece.inside is None or piece.inside.role == "{")
            hangs = in_statement and piece.role not in ("{", "else")
            margin = outer_margins[piece.opener] if piece.opener else margins[piece.inside] + _INDENT * hangs
            parts.append("\n" * piece.breaks * bool(parts) + " " * margin)
            column = margin
        else:
            parts.append(" " * piece.spaces)
            column += piece.spaces
        parts.append(piece.text)
        column = piece.end = len(piece.text.rpartition("\n")[2]) + column * ("\n" not in piece.text)
        if piece.role in _OPENERS and following:
            outer_margins[piece] = margins[piece.inside] if piece.role == "{" else margin
            aligns = piece.role != "{" and not following.breaks and not following.text.startswith("//")
            margins[piece] = column if aligns else outer_margins[piece] + _INDENT
    return "".join(parts) + "\n" * bool(parts)


def _lines(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    starts = [at for at, piece in enumerate(pieces) if piece.breaks or at == 0]
    return (pieces[start:stop] for start, stop in pairwise([*starts, len(pieces)]))


def _wraps(line: list[_Piece], pieces: list[_Piece]) -> list[_Piece]:
    """The pieces that should start lines of their own. A comment alone does not make a line too long."""
    code = [piece for piece in line if piece.role != "comment"]
    if not code or code[-1].end <= WIDTH or line[0].end > WIDTH * 2 // 3:
        return []
    for piece in code[1:]:
        if piece.role == "}" and piece.opener and len(pieces[piece.opener.contents]) > 1:
            return [piece]  # which opens the block

    depth = min(piece.depth + (piece.role in _CLOSERS) for piece in code)
    ranks = {
        right: _AFTER_COMMA if left.role == "," else _BREAK_BEFORE[right.role]
        for left, right in pairwise(code)
        if right.depth <= depth and not right.opener and left.end <= WIDTH and left.role != "("
        if left.role == "," or right.role in _BREAK_BEFORE
    }
    if ranks:
        best = min(reversed(ranks), key=ranks.__getitem__)
        return _filled(code, best) if ranks[best] == _AFTER_COMMA else [best]

    brackets = [pieces[left.contents] for left in code[:-1] if left.role in ("(", "[") and left.end <= WIDTH]
    widest = max((inner for inner in brackets if len(inner) > 2 and inner[0].role != "comment"), key=len, default=None)
    return [widest[0], *widest[-1:] * (not widest[-1].breaks)] if widest else []


def _filled(code: list[_Piece], first: _Piece) -> list[_Piece]:
    """Breaks a whole list at once if it has lines of its own, so that a long table takes linear time."""
    wraps = [first]
    if code[0].inside is first.inside:
        margin = code[0].end - len(code[0].text)
        shift, candidate = first.end - len(first.text) - margin, first
        for left, right in pairwise(code[code.index(first) :]):
            if left.role == "," and right.inside is first.inside:
                candidate = right
            if right.end - shift > WIDTH and candidate is not wraps[-1]:
                wraps.append(candidate)
                shift = candidate.end - len(candidate.text) - margin
    return wraps
