"""From a source to its syntax tree, going on after a syntax error to find the next."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from lark import Lark, UnexpectedToken

from krn.dsl import syntax
from krn.dsl.builder import PRECEDENCE, Builder
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_NESTING
from krn.dsl.mistakes import Mistakes, did_you_mean, mistake
from krn.dsl.source import Source, Span
from krn.dsl.tokens import KEYWORDS, SOFT_KEYWORDS, Token, tokenize

_ONLY_AT_TOP_LEVEL = ("kernel", "fn", "struct", "import")
_FROM_OTHER_LANGUAGES = {
    "and": "write `&&`",
    "or": "write `||`",
    "elif": "write `else if`",
    "#": "a comment starts with `//`",
    "'": 'a string is written between `"`',
}


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", keep_all_tokens=True, transformer=Builder())


@cache
def _terminals() -> dict[str, str]:
    """The terminal of each keyword and symbol."""
    operators = dict.fromkeys(PRECEDENCE, "OPERATOR")
    updates = {f"{symbol}=": "UPDATE" for symbol in ("+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>")}
    return operators | updates | {terminal.pattern.value: terminal.name for terminal in _lark().terminals}


def parse(source: Source) -> syntax.File:
    tokens: list[Token] = []
    comments = []
    for token in tokenize(source):
        if token.type != "COMMENT":
            tokens.append(token)
        elif not tokens or tokens[-1].span.end_line < token.span.line:
            comments.append(token.span)
    end = _after(tokens[-1].span) if tokens else Span(source, 1, 1, 1, 1)
    _check_block_depth(tokens)
    return syntax.File(_Parser([*tokens, Token("$END", "", end)]).run(), tuple(comments))


def _after(span: Span) -> Span:
    return Span(span.source, span.end_line, span.end_column, span.end_line, span.end_column + 1)


def _check_block_depth(tokens: list[Token]) -> None:
    depth = -1  # a body is not nested in anything
    for token in tokens:
        depth += (token.text == "{") - (token.text == "}")
        if depth > MAX_NESTING:
            raise mistake(f"this block is nested deeper than the limit of {MAX_NESTING}", token.span)


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.at = 0
        self.state: Any = _lark().parse_interactive().parser_state
        self.mistakes = Mistakes()

    def run(self) -> tuple[syntax.Item, ...]:
        items: tuple[syntax.Item, ...] = ()
        while self.at < len(self.tokens):
            token = self.tokens[self.at]
            try:
                items = self.feed(self.terminal(token), token)
                self.at += 1
            except UnexpectedToken:
                if not self.supply_semicolon(token):
                    self.mistakes.add(self.unexpected(token))
                    self.recover()
            except CompileError as error:
                self.mistakes.add(error)
                self.recover()
        self.mistakes.raise_any()
        return items

    def feed(self, terminal: str, token: Token) -> Any:
        return self.state.feed_token(Token(terminal, token.text, token.span), terminal == "$END")

    def choices(self) -> Any:
        return self.state.parse_conf.states[self.state.position]

    def terminal(self, token: Token) -> str:
        if token.type in ("KEYWORD", "SYMBOL") or (token.text in SOFT_KEYWORDS and self.wants_keyword(token.text)):
            return _terminals()[token.text]
        return token.type

    def wants_keyword(self, word: str) -> bool:
        if word == "id":  # After a `}` or a `;` the table cannot yet tell a new definition from a new statement.
            return _terminals()[word] in self.choices() and not self.open_braces()
        return "NAME" not in self.choices()

    def open_braces(self) -> int:
        texts = [value.text for value in self.state.value_stack if isinstance(value, Token)]
        return texts.count("{") - texts.count("}")

    def accepts(self, terminal: str, token: Token) -> bool:
        """Try a terminal on a copy of the parser that builds nothing."""
        states, stack = self.state.parse_conf.states, list(self.state.state_stack)
        while terminal in states[stack[-1]]:
            _, target = states[stack[-1]][terminal]
            if isinstance(target, int):
                return True
            del stack[len(stack) - len(target.expansion) :]
            stack.append(states[stack[-1]][target.origin.name][1])
        return False

    def supply_semicolon(self, token: Token) -> bool:
        if self.at == 0 or token.type == "ERROR":
            return False
        previous = self.tokens[self.at - 1]
        starts_anew = token.span.line > previous.span.end_line or token.text in ("}", "")
        if not starts_anew or self.accepts("SKIPPED", token) or not self.accepts(_terminals()[";"], token):
            return False
        self.mistakes.add(mistake("expected `;`", _after(previous.span), "a statement ends with `;`"))
        try:
            self.feed(_terminals()[";"], Token("SYMBOL", ";", previous.span))
        except CompileError as error:
            self.mistakes.add(error)
            self.recover()
        return True

    def unexpected(self, token: Token) -> CompileError:
        hint = _FROM_OTHER_LANGUAGES.get(token.text, "")
        if token.type == "ERROR":
            if token.text.startswith(('"', "/*")):
                return mistake(
                    f"this {'string' if token.text[0] == chr(34) else 'comment'} is never closed", token.span
                )
            stray = next(c for c in token.text if not f"a{c}".isidentifier() or token.text == c or c == token.text[-1])
            return mistake(f"unexpected character {stray!r}", token.span, hint)
        if token.type == "KEYWORD" and self.accepts("NAME", token) and not self.accepts("NUMBER", token):
            return mistake(f"`{token.text}` is a reserved word", token.span, "choose another name")
        if token.type == "NAME" and not hint:
            words = [word for word in sorted(KEYWORDS | SOFT_KEYWORDS) if self.accepts(_terminals()[word], token)]
            hint = did_you_mean(token.text, words)
        found = f"`{token.text}`" if token.text else "the end of the source"
        return mistake(f"expected {self.expected(token)}, found {found}", token.span, hint)

    def expected(self, token: Token) -> str:
        if self.accepts("SKIPPED", token):
            return "a statement or `}`" if self.open_braces() else "`kernel`, `fn`, `struct`, `id`, `const` or `import`"
        if self.accepts("NUMBER", token):
            return "an expression"
        options = ["a name"] if self.accepts("NAME", token) else []
        texts = (";", ",", ")", "]", "}", ":", "=", "..", "in", "over", "group", "{")
        options += [f"`{text}`" for text in texts if self.accepts(_terminals()[text], token)]
        options = options or [f"`{text}`" for text in ("(", ".", ">") if self.accepts(_terminals()[text], token)]
        return " or ".join(filter(None, [", ".join(options[:-1]), *options[-1:]])) or "something else"

    def recover(self) -> None:
        """Drop the statement or the definition that holds the error."""
        unclosed = self.unwind()
        while (token := self.tokens[self.at]).type != "$END":
            if token.text in _ONLY_AT_TOP_LEVEL and self.starts_definition():
                del self.state.state_stack[1:], self.state.value_stack[:]
                return
            if token.text == "}" and not unclosed and self.open_braces():
                return
            self.at += 1
            unclosed = max(0, unclosed + (token.text == "{") - (token.text == "}"))
            if not unclosed and token.text in (";", "}") and self.tokens[self.at].text != "else":
                return
        self.at += 1

    def starts_definition(self) -> bool:
        return self.tokens[self.at + 1].type in ("NAME", "STRING")

    def unwind(self) -> int:
        """Go back to the start of the innermost open block, or of the file. Returns the other braces left open."""
        states, values = self.state.state_stack, self.state.value_stack
        unclosed = 0
        while values:
            text = values[-1].text if isinstance(values[-1], Token) else ""
            if text == "{" and unclosed >= 0 and "SKIPPED" in self.choices():
                break
            unclosed += (text == "{") - (text == "}")
            del states[-1], values[-1]
        return max(0, unclosed)
