"""From a source to its syntax tree, going on after a syntax error to find the next."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import Any

from krn.dsl import hints, syntax, tables
from krn.dsl.builder import PRECEDENCE, Builder
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_NESTING
from krn.dsl.mistakes import Mistakes, did_you_mean, mistake
from krn.dsl.source import Source, Span
from krn.dsl.tokens import KEYWORDS, SOFT_KEYWORDS, Token, opens_construct, tokenize

_END = "$END"
_UPDATES = ("+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
_ONLY_AT_TOP_LEVEL = ("kernel", "fn", "struct", "import", "program")
_STRAY = {"#": "a comment starts with `//`", "'": 'a string is written between `"`'}
_MAX_HINTED_TOKENS = 200


def parse(source: Source) -> syntax.File:
    tokens: list[Token] = []
    comments = []
    depth = -1  # A body is not nested in anything.
    for token in tokenize(source):
        if token.type != "COMMENT":
            tokens.append(token)
        elif not tokens or tokens[-1].span.end_line < token.span.line:
            comments.append(token.span)
        depth += _brace(token)
        if depth > MAX_NESTING:
            raise mistake(f"this block is nested deeper than the limit of {MAX_NESTING}", token.span)
    end = _after(tokens[-1].span) if tokens else Span(source, 1, 1, 1, 1)
    return syntax.File(_Parser([*tokens, Token(_END, "", end)]).run(), tuple(comments))


def _after(span: Span) -> Span:
    return Span(span.source, span.end_line, span.end_column, span.end_line, span.end_column + 1)


def _brace(value: object) -> int:
    return (value.text == "{") - (value.text == "}") if isinstance(value, Token) else 0


class _Automaton:
    """Runs the LALR tables. A rule without a node of its own leaves a list, which its parent splices in."""

    def __init__(self) -> None:
        self.actions, self.rules = tables.stored()["states"], tables.stored()["rules"]
        self.builder = Builder()
        self.states = [0]
        self.values: list[Any] = []

    def accepts(self, terminal: str) -> bool:
        height, top = len(self.states) - 1, [self.states[-1]]  # the stack is states[:height] + top
        while (action := self.actions[top[-1]].get(terminal)) is not None:
            if action >= 0 or self.rules[~action]["origin"] == "start":
                return True
            rule = self.rules[~action]
            kept = len(top) - rule["length"]
            if kept < 1:
                height += kept - 1
            top = top[:kept] if kept >= 1 else [self.states[height]]
            top.append(self.actions[top[-1]][rule["origin"]])
        return False

    def feed(self, terminal: str, token: Token) -> bool:
        """False if the terminal cannot come next. After the end, the one value is the file's."""
        while (action := self.actions[self.states[-1]].get(terminal)) is not None:
            if action >= 0:
                self.states.append(action)
                self.values.append(token)
                return True
            self._reduce(self.rules[~action])
            if self.rules[~action]["origin"] == "start":
                return True
        return False

    def _reduce(self, rule: tables.Rule) -> None:
        kept = len(self.values) - rule["length"]
        children: list[Any] = []
        for value in self.values[kept:]:
            if not isinstance(value, list):
                children.append(value)
            elif children:
                children += value
            else:
                children = value  # not a copy, so that a long list takes linear time
        if rule["passes_one"] and len(children) == 1:
            result = children[0]
        else:
            result = getattr(self.builder, rule["node"])(children) if rule["node"] else children
        self.truncate(kept)
        self.states.append(self.actions[self.states[-1]][rule["origin"]])
        self.values.append(result)

    def truncate(self, count: int) -> None:
        del self.values[count:], self.states[count + 1 :]


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.at = 0
        self.automaton = _Automaton()
        self.mistakes = Mistakes()
        self.terminals = dict.fromkeys(PRECEDENCE, "OPERATOR") | dict.fromkeys(_UPDATES, "UPDATE")
        self.terminals |= tables.stored()["terminals"]

    def run(self) -> tuple[syntax.Item, ...]:
        while self.at < len(self.tokens):
            token = self.tokens[self.at]
            if token.text in SOFT_KEYWORDS and (not self.accepts("NAME") or self.starts_construct()):
                token = token._replace(type="KEYWORD")
            try:
                if self.automaton.feed(self.terminal(token), token):
                    self.at += 1
                elif self.lacks_semicolon(token):
                    previous = self.tokens[self.at - 1].span
                    self.mistakes.add(mistake("expected `;`", _after(previous), self.semicolon_hint(token)))
                    self.automaton.feed(self.terminals[";"], Token("SYMBOL", ";", previous))
                else:
                    raise self.unexpected(token)
            except CompileError as error:
                self.mistakes.add(error)
                self.recover()
        self.mistakes.raise_any()
        items: tuple[syntax.Item, ...] = self.automaton.values[0]
        return items

    def accepts(self, symbol: str) -> bool:
        return self.automaton.accepts(self.terminals.get(symbol, symbol))

    def starts_construct(self) -> bool:
        return opens_construct(self.tokens[self.at : self.at + 4]) and self.at_statement()

    def terminal(self, token: Token) -> str:
        return self.terminals[token.text] if token.type in ("KEYWORD", "SYMBOL") else token.type

    def in_braces(self) -> bool:
        return sum(map(_brace, self.automaton.values)) > 0

    def at_statement(self) -> bool:
        return self.accepts("const") and self.accepts(";")

    def lacks_semicolon(self, token: Token) -> bool:
        if self.at == 0 or token.type == "ERROR":
            return False
        starts_anew = token.span.line > self.tokens[self.at - 1].span.end_line or token.text in ("}", "")
        return starts_anew and self.accepts(";") and not self.at_statement()

    def statement_so_far(self) -> list[str]:
        texts = (token.text for token in reversed(self.tokens[max(0, self.at - _MAX_HINTED_TOKENS) : self.at]))
        return list(takewhile(lambda text: text not in (";", "{", "}"), texts))[::-1]

    def semicolon_hint(self, token: Token) -> str:
        previous = self.tokens[self.at - 1].span
        if re.match(r"\s*//\s*[\w.(][^;]*;\s*$", previous.source.line(previous.end_line)[previous.end_column - 1 :]):
            return "`//` starts a comment; `/` on integers rounds down"
        statement = self.statement_so_far()
        is_value = token.text == "}" and not any(text in (*KEYWORDS, "=", *_UPDATES) for text in statement)
        return "a statement ends with `;`" + ", and a function's result needs `return`" * is_value

    def unexpected(self, token: Token) -> CompileError:
        hint = hints.for_syntax(self.statement_so_far(), token.text)
        if token.type == "ERROR":
            if token.text.startswith(('"', "/*")):
                return mistake(f"this {'comment' if token.text[0] == '/' else 'string'} is never closed", token.span)
            stray = next((character for character in token.text if not f"a{character}".isidentifier()), token.text[0])
            return mistake(f"unexpected character {stray!r}", token.span, _STRAY.get(token.text, ""))
        if token.type == "KEYWORD" and self.accepts("NAME") and not self.accepts("NUMBER") and not hint:
            return mistake(f"`{token.text}` is a reserved word", token.span, "choose another name")
        if token.type == "NAME" and not hint:
            hint = did_you_mean(token.text, filter(self.accepts, sorted(KEYWORDS | SOFT_KEYWORDS)))
            if self.at and self.tokens[self.at - 1].type == "NAME" and self.accepts(";"):
                hint = hint or f"declare it with `let {token.text} = ...;` or `var {token.text} = ...;`"
        if token.text in ("if", "else", "for") and self.accepts(")"):
            hint = "a fold has one filter, after all its ranges; a choice is written `c ? a : b`"
        elif token.text == "for" and self.accepts("]"):
            hint = "a fold takes no square brackets: `sum(a[k] for k in 0..N)`"
        found = f"`{token.text}`" if token.text else "the end of the source"
        return mistake(f"expected {self.expected()}, found {found}", token.span, hint)

    def expected(self) -> str:
        if self.at_statement():
            definitions = "`kernel`, `program`, `fn`, `struct`, `id`, `const` or `import`"
            return "a statement or `}`" if self.in_braces() else definitions
        if self.accepts("NUMBER"):
            return "an expression"
        options = ["a name"] if self.accepts("NAME") else []
        closing = (";", ",", ")", "]", "}", ":", "=", "..", "in", "over", "group", "{")
        for texts in (closing, ("(", ".", ">")):
            options += [f"`{text}`" for text in texts if self.accepts(text)]
            if options:
                break
        return " or ".join(filter(None, [", ".join(options[:-1]), *options[-1:]]))

    def recover(self) -> None:
        """Drop the statement or the definition that holds the error."""
        unclosed = self.unwind()
        in_block = self.in_braces()
        while (token := self.tokens[self.at]).type != _END:
            if token.text in _ONLY_AT_TOP_LEVEL and self.tokens[self.at + 1].type in ("NAME", "STRING"):
                self.automaton.truncate(0)
                return
            if token.text == "}" and in_block and not unclosed:
                return
            self.at += 1
            unclosed = max(0, unclosed + _brace(token))
            if not unclosed and token.text in (";", "}") and self.tokens[self.at].text != "else":
                return
        self.at += 1

    def unwind(self) -> int:
        """Go back to the start of the innermost open block, or of the file. Returns the other braces left open."""
        values, unclosed = self.automaton.values, 0
        while values and not (_brace(values[-1]) > 0 and unclosed >= 0 and self.at_statement()):
            unclosed += _brace(values[-1])
            self.automaton.truncate(len(values) - 1)
        return max(0, unclosed)
