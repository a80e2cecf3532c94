"""A Pygments lexer. An entry point registers it for the name `krn` and for `*.krn` files."""

from __future__ import annotations

from collections.abc import Iterable
from typing import get_args

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from krn.dsl.checker.calls import BUILTIN_NAMES
from krn.dsl.tokens import KEYWORDS
from krn.dsl.types import NUMERICS, Border, Mode

_NAME = r"[^\W\d](?:\w|[^\0-\x7f\s])*"


def _any_of(words: Iterable[str]) -> str:
    return rf"(?:{'|'.join(sorted(words))})\b"


class KrnLexer(RegexLexer):
    """Words that are not reserved, such as `step` and `read`, are keywords only where they act as such."""

    name = "krn"
    aliases = ["krn"]  # noqa: RUF012
    filenames = ["*.krn"]  # noqa: RUF012
    mimetypes = ["text/x-krn"]  # noqa: RUF012
    tokens = {  # noqa: RUF012
        "root": [
            (r"\s+", Whitespace),
            (r"//.*", Comment.Single),
            (r"/\*(?s:.*?)(?:\*/|\Z)", Comment.Multiline),
            (r'"(?:[^"\\\n]|\\.)*"?', String),
            (r"0[xXbBoO]\w*", Number.Hex),
            (r"(?:\d[\d_]*\.(?!\.)[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?[jJ]?", Number.Float),
            (r"\d[\d_]*(?:[eE][-+]?\d+[jJ]?|[jJ])", Number.Float),
            (r"\d[\d_]*", Number.Integer),
            (rf"(kernel|fn|program(?=\s+{_NAME}\s*[(<]))(\s+)({_NAME})", bygroups(Keyword, Whitespace, Name.Function)),
            (rf"(struct|id(?=\s+{_NAME}\s*;))(\s+)({_NAME})", bygroups(Keyword, Whitespace, Name.Class)),
            (rf"buffer(?=\s+{_NAME}\s*:)", Keyword),
            (_any_of(["true", "false"]), Keyword.Constant),
            (_any_of(KEYWORDS), Keyword),
            (_any_of(NUMERICS), Keyword.Type),
            (
                rf"(border)(\s+)({_any_of([*get_args(Border), 'fill'])})",
                bygroups(Keyword, Whitespace, Keyword.Constant),
            ),
            (rf"{_any_of(get_args(Mode))}(?=\s+(?!in\b){_NAME})|(?:reduce|over|group|border)(?=\s*\()", Keyword),
            (r"(?<=[\w)\]\"]\s)(?:step|by|as)\b(?=\s+(?!in\b)(?:[\w(]|-\S))", Keyword),
            (rf"@(?:\s*{_NAME})?", Name.Decorator),
            (rf"(?<![\w\])]\.){_any_of([*BUILTIN_NAMES, 'swap'])}(?=\s*\()", Name.Builtin),
            (_any_of(["pi", "inf", "nan"]), Name.Constant),
            (_NAME, Name),
            (r"\.\.|->|\*\*|[-+*/%&|^<>=!~?]", Operator),
            (r"[:;,.()\[\]{}]", Punctuation),
        ]
    }
