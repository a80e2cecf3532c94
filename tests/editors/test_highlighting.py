"""The Pygments lexer and the TextMate grammar, against the compiler's own lexer and vocabulary."""

import json
from typing import get_args

import pytest
import regex
from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.token import Comment, Error, Keyword, Name, Number, String

from krn.dsl.checker.calls import BUILTIN_NAMES
from krn.dsl.tokens import RESERVED
from krn.dsl.types import Border
from krn.highlighting import KrnLexer
from support.machine import ROOT

EXTENSION = ROOT / "editors" / "vscode"
MANIFEST = json.loads((EXTENSION / "package.json").read_text())["contributes"]
GRAMMAR = json.loads((EXTENSION / MANIFEST["grammars"][0]["path"]).read_text())
# A text, a part of it, its token type in Pygments, and how its TextMate scope begins.
CASES = [
    *((word, word, Keyword, ("keyword", "storage", "support.type", "constant.language")) for word in sorted(RESERVED)),
    *((f"{name}(x)", name, Name.Builtin, "support.function") for name in BUILTIN_NAMES),
    *((f"border {rule}", rule, Keyword.Constant, "constant.language") for rule in (*get_args(Border), "fill")),
    ("kernel höhe(", "höhe", Name.Function, "entity.name.function"),
    ("program relax<T>(", "relax", Name.Function, "entity.name.function"),
    ("buffer next: f32[N];", "buffer", Keyword, "storage"),
    ("x = buffer + program;", "buffer", Name, None),
    ("x = buffer + program;", "program", Name, None),
    ("swap(a, b);", "swap", Name.Builtin, "support.function"),
    ("id Cell;", "Cell", Name.Class, "entity.name.type"),
    ("a: read T[N]", "read", Keyword, "storage"),
    ("a: reduce(+) T", "reduce", Keyword, "storage"),
    ("k in 9..0 step -1", "step", Keyword, "keyword"),
    ("let step = read + 1;", "step", Name, None),
    ("let step = read + 1;", "read", Name, None),
    ("x[1..20]", "1", Number, "constant.numeric"),
    ("x[1..20]", "20", Number, "constant.numeric"),
    ("x * 1_0.5e-3", "1_0.5e-3", Number, "constant.numeric"),
    ("x // if", "// if", Comment, "comment"),
    ("x /* if\n */ y", "/* if\n */", Comment, "comment"),
    ('print("// if")', '"// if"', String, "string"),
]


def scopes(text):
    """TextMate's rule for flat patterns: the earliest match wins, and then the first in the list."""
    found, at = {}, 0
    rules = [(rule.get("match") or f"{rule['begin']}(?s:.*?)(?:{rule['end']})", rule) for rule in GRAMMAR["patterns"]]
    while matches := [(match, rule) for pattern, rule in rules if (match := regex.search(pattern, text, pos=at))]:
        match, rule = min(matches, key=lambda pair: pair[0].start())
        found |= {match[int(group)]: own["name"] for group, own in rule.get("captures", {"0": rule}).items()}
        at = match.end()
    return found


def test_pygments_types():
    for text, part, token_type, _ in CASES:
        types = {value: own for own, value in KrnLexer().get_tokens(text)}
        assert types[part] in token_type, text


def test_textmate_scopes():
    for text, part, _, scope in CASES:
        assert scopes(text)[part].startswith(scope) if scope else part not in scopes(text), text


@pytest.mark.parametrize("folder", ["stdlib", "samples"])
def test_every_source_lexes_without_an_error(folder):
    text = "".join(path.read_text("utf-8") for path in (ROOT / folder).rglob("*.krn"))
    tokens = list(KrnLexer().get_tokens(text))
    assert "".join(value for _, value in tokens) == text
    assert Error not in dict(tokens)


def test_pygments_finds_the_lexer():
    assert type(get_lexer_by_name("krn")) is type(get_lexer_for_filename("wave.krn")) is KrnLexer
