"""The lexer. It accepts any text: what is no token comes out with the type ERROR."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from krn.dsl.source import Source, Span
from krn.dsl.types import NUMERICS

KEYWORDS = frozenset(
    {"kernel", "fn", "struct", "const", "import", "let", "var", "local", "inout"}
    | {"if", "else", "for", "while", "in", "break", "continue", "return", "true", "false"}
)
# These are names wherever a name may stand.
SOFT_KEYWORDS = frozenset({"id", "program", "buffer", "over", "group", "border", "by", "step", "as"})
RESERVED = KEYWORDS | frozenset(NUMERICS)

_TOKEN = re.compile(
    r"""
      (?P<SPACE> \s+ )
    | (?P<COMMENT> //[^\n]* | /\*.*?\*/ )
    | (?P<NUMBER> 0[xXbBoO]\w* | (?: [0-9][0-9_]* (?:\.(?!\.)[0-9_]*)? | \.[0-9][0-9_]* ) (?:[eE][-+][0-9])? \w* )
    | (?P<NAME> (?: \w | [^\0-\x7f\s] )+ )
    | (?P<STRING> "(?: [^"\\\n] | \\[^\n] )*+" )
    | (?P<UNCLOSED> /\*.* | "[^\n]* )
    | (?P<SYMBOL> \.\. | -> | \*\* | && | \|\| | (?: << | >> | [-+*/%&|^<>=!] ) =? | [~?:;,.@()\[\]{}] )
    | (?P<ERROR> . )
    """,
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    type: str  # COMMENT NUMBER NAME KEYWORD STRING SYMBOL ERROR
    text: str
    span: Span


def opens_construct(tokens: Sequence[Token]) -> bool:
    """Whether these start a program, a `buffer` or an `over` block, if they start a statement."""
    texts = [token.text for token in tokens[:4]]
    is_declaration = texts[0] in ("program", "buffer") and [token.type for token in tokens[1:2]] == ["NAME"]
    return is_declaration or (texts[0] == "over" and texts[1::2] == ["(", "in"])


def with_soft_keywords(tokens: Sequence[Token]) -> list[Token]:
    """For tools that do not parse: the words for which `opens_construct` holds get the type KEYWORD."""
    result, code = list(tokens), [at for at, token in enumerate(tokens) if token.type != "COMMENT"]
    for number, at in enumerate(code):
        starts = number == 0 or tokens[code[number - 1]].text in (";", "{", "}")
        if starts and opens_construct([tokens[own] for own in code[number : number + 4]]):
            result[at] = tokens[at]._replace(type="KEYWORD")
    return result


def tokenize(source: Source) -> Iterator[Token]:
    line, column = 1, 1
    for match in _TOKEN.finditer(source.text):
        kind, text = str(match.lastgroup), match[0]
        start = line, column
        if "\n" in text:
            line, column = line + text.count("\n"), len(text) - text.rfind("\n")
        else:
            column += len(text)
        if kind == "NAME":
            text = unicodedata.normalize("NFC", text)
            kind = "KEYWORD" if text in KEYWORDS else "NAME" if text.isidentifier() else "ERROR"
        if kind != "SPACE":
            yield Token("ERROR" if kind == "UNCLOSED" else kind, text, Span(source, *start, line, column))
