"""Makes a syntax node for each rule of grammar.lark. A function has its rule's name, and gets all of its children."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeAlias, TypeVar

from krn.dsl import syntax
from krn.dsl.limits import MAX_ARMS, MAX_NESTING
from krn.dsl.mistakes import mistake
from krn.dsl.source import Span
from krn.dsl.spelling import number_value, string_value
from krn.dsl.tokens import RESERVED, Token

Children: TypeAlias = list[Any]
Kind = TypeVar("Kind")

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_LOOSEST_FIRST = (("||",), ("&&",), COMPARISONS, ("|",), ("^",), ("&",), ("<<", ">>"), ("+", "-"), ("*", "/", "%"))
PRECEDENCE = {symbol: level for level, symbols in enumerate(_LOOSEST_FIRST) for symbol in symbols}


def _span(children: Sequence[Any]) -> Span:
    return syntax.joined(children[0].span, children[-1].span)


def _all(children: Children, kind: type[Kind]) -> tuple[Kind, ...]:
    return tuple([child for child in children if isinstance(child, kind)])


def _first(children: Children, kind: type[Kind]) -> Kind | None:
    return next(iter(_all(children, kind)), None)


def _names(children: Children) -> tuple[syntax.Name, ...]:
    return tuple(syntax.Name(token.span, token.text) for token in _all(children, Token) if token.type == "NAME")


def _clause(children: Children, kind: str) -> syntax.Clause | None:
    found = [clause for clause in _all(children, syntax.Clause) if clause.kind == kind]
    if len(found) > 1:
        raise mistake(f"an accessor has only one {kind}", found[1].span)
    return found[0] if found else None


def _declared(token: Token | syntax.Name) -> syntax.Name:
    if token.text in RESERVED:
        raise mistake(f"`{token.text}` is a reserved word", token.span, "choose another name")
    return syntax.Name(token.span, token.text)


def _depth(children: Children, added: int) -> int:
    depth = added + max([child.depth for child in _all(children, syntax.Expr)], default=0)
    if depth > MAX_NESTING:
        hint = "name some of its parts with `let`"
        raise mistake(f"this expression is nested deeper than the limit of {MAX_NESTING}", _span(children), hint)
    return depth


def _arms(conditions: Sequence[syntax.Expr]) -> tuple[syntax.Expr, ...]:
    if len(conditions) > MAX_ARMS:
        message = f"this chain passes the limit of {MAX_ARMS} conditions"
        raise mistake(message, conditions[MAX_ARMS].span, "look the values up in a `const` array")
    return tuple(conditions)


def _grouped(symbols: list[str], operands: list[syntax.Expr]) -> syntax.Expr:
    """Split at the loosest operators, and group what lies between them."""
    if not symbols:
        return operands[0]
    loosest = min(map(PRECEDENCE.__getitem__, symbols))
    cuts = [at for at, symbol in enumerate(symbols) if PRECEDENCE[symbol] == loosest]
    parts = [
        _grouped(symbols[after + 1 : before], operands[after + 1 : before + 1])
        for after, before in zip([-1, *cuts], [*cuts, len(symbols)], strict=True)
    ]
    if len(cuts) > 1 and symbols[cuts[0]] in COMPARISONS:
        raise mistake("comparisons cannot be chained", _span(parts), "join them with `&&`, as in `a < b && b < c`")
    return syntax.Chain(_span(parts), tuple(symbols[at] for at in cuts), tuple(parts), depth=_depth(parts, 0))


class Builder:
    def start(self, children: Children) -> tuple[syntax.Node, ...]:
        return _all(children, syntax.Node)

    def import_(self, children: Children) -> syntax.Import:
        span, names = _span(children), _names(children)
        if children[1].type == "NAME":
            if names[0].text != "std":
                hint = 'import a file by its path, as in `import "physics.krn";`'
                raise mistake(f"unknown library `{names[0].text}`", names[0].span, hint)
            return syntax.Import(span, _declared(names[-1]), names[1].text, standard=True)
        path = string_value(children[1])
        stem = unicodedata.normalize("NFC", PurePath(path).stem)
        name = _declared(names[0]) if names else syntax.Name(children[1].span, stem)
        return syntax.Import(span, name, path, standard=False)

    def id(self, children: Children) -> syntax.TypeDefinition:
        return syntax.TypeDefinition(_span(children), _declared(children[1]), None)

    def struct(self, children: Children) -> syntax.TypeDefinition:
        return syntax.TypeDefinition(_span(children), _declared(children[1]), _all(children, syntax.Parameter))

    def function(self, children: Children) -> syntax.Routine:
        generics = _clause(children, "generics")
        return syntax.Routine(
            _span(children),
            keyword=children[0].text,
            name=_declared(children[1]),
            generics=_all(list(generics.arguments), syntax.Name) if generics else (),
            parameters=_all(children, syntax.Parameter),
            result=_first(children, syntax.Type) or _first(children, syntax.Results),
            domain=_all(children, syntax.Range),
            group=_clause(children, "group"),
            body=children[-1],
        )

    kernel = program = function

    def results(self, children: Children) -> syntax.Type | syntax.Results:
        types = _all(children, syntax.Type)
        return syntax.Results(_span(children), types) if len(types) > 1 else types[0]

    def generics(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "generics", None, tuple(map(_declared, _names(children))))

    def group(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "group", None, _all(children, syntax.Expr))

    def range(self, children: Children) -> syntax.Range:
        begin, end, *step = _all(children, syntax.Expr)
        return syntax.Range(_span(children), _declared(children[0]), begin, end, step[0] if step else None)

    def parameter(self, children: Children) -> syntax.Parameter:
        qualifier = children[2].text if isinstance(children[2], Token) else ""
        mode, window, border, default = (_clause(children, kind) for kind in ("mode", "window", "border", "default"))
        name, type_ = _declared(children[0]), _all(children, syntax.Type)[0]
        value = default.arguments[0] if default else None
        span = _span(children[:-1] if default else children)
        return syntax.Parameter(span, name, type_, qualifier, mode, window, border, value)

    field = parameter

    def default(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "default", None, (children[1],))

    def mode(self, children: Children) -> syntax.Clause:
        operators = [syntax.Name(token.span, token.text) for token in _all(children, Token) if token.text in PRECEDENCE]
        return syntax.Clause(_span(children), "mode", _names(children)[0], (*operators, *_all(children, syntax.Expr)))

    def window(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "window", next(iter(_names(children)), None), _all(children, syntax.Expr))

    def border(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "border", None, _all(children, syntax.Expr))

    def rule(self, children: Children) -> syntax.Name | syntax.Call:
        (name,), arguments = _names(children), _all(children, syntax.Expr)
        return syntax.Call(_span(children), name, arguments) if arguments else name

    def type(self, children: Children) -> syntax.Type:
        dims = _all(children, syntax.Dimension) if children[-1].text == "]" else None
        return syntax.Type(_span(children), _names(children), dims)

    def dimension(self, children: Children) -> syntax.Dimension:
        return syntax.Dimension(_span(children), children[0], _first(children, syntax.Type))

    def block(self, children: Children) -> syntax.Block:
        return syntax.Block(_span(children), tuple(child for child in children if not isinstance(child, Token)))

    def declare(self, children: Children) -> syntax.Declare:
        type_, value = _first(children, syntax.Type), _first(children, syntax.Expr)
        return syntax.Declare(_span(children), children[0].text, _declared(children[1]), type_, value)

    constant = declare

    def unpack(self, children: Children) -> syntax.Declare | syntax.Unpack:
        span, keyword, names = _span(children), children[0].text, tuple(map(_declared, _names(children)))
        if len(names) == 1:
            return syntax.Declare(span, keyword, names[0], None, children[-2])
        return syntax.Unpack(span, keyword, names, children[-2])

    def buffer(self, children: Children) -> syntax.Buffer:
        return syntax.Buffer(_span(children), _declared(children[1]), children[3], _clause(children, "border"))

    def over(self, children: Children) -> syntax.Over:
        return syntax.Over(_span(children), _all(children, syntax.Range), _clause(children, "group"), children[-1])

    def assign(self, children: Children) -> syntax.Assign:
        return syntax.Assign(_span(children[:-1]), children[0], children[1].text[:-1], children[2])

    def evaluate(self, children: Children) -> syntax.Evaluate:
        return syntax.Evaluate(children[0].span, children[0])

    def if_(self, children: Children) -> syntax.If:
        return syntax.If(_span(children), _arms(_all(children, syntax.Expr)), _all(children, syntax.Block))

    def loop(self, children: Children) -> syntax.Loop:
        return syntax.Loop(_span(children), children[1], children[2])

    def jump(self, children: Children) -> syntax.Jump:
        return syntax.Jump(_span(children[:-1]), children[0].text, _first(children, syntax.Expr))

    def expression(self, children: Children) -> syntax.Conditional:
        conditions, values = children[:-1:4], [*children[2::4], children[-1]]
        depth = _depth(children, any(isinstance(value, syntax.Conditional) for value in values))
        return syntax.Conditional(_span(children), _arms(conditions), tuple(values), depth=depth)

    def binary(self, children: Children) -> syntax.Expr:
        return _grouped([token.text for token in children[1::2]], children[::2])

    def unary(self, children: Children) -> syntax.Unary:
        depth = _depth(children, isinstance(children[1], syntax.Unary))
        return syntax.Unary(_span(children), children[0].text, children[1], depth=depth)

    def power(self, children: Children) -> syntax.Chain:
        return syntax.Chain(_span(children), ("**",), tuple(children[::2]), depth=_depth(children, 1))

    def name(self, children: Children) -> syntax.Name:
        return syntax.Name(children[0].span, children[0].text)

    def number(self, children: Children) -> syntax.Literal:
        return syntax.Literal(children[0].span, number_value(children[0]))

    def boolean(self, children: Children) -> syntax.Literal:
        return syntax.Literal(children[0].span, children[0].text == "true")

    def string(self, children: Children) -> syntax.Literal:
        return syntax.Literal(children[0].span, string_value(children[0]))

    def parentheses(self, children: Children) -> syntax.Expr:
        inner: syntax.Expr = children[1]
        return replace(inner, span=_span(children), depth=_depth(children, 1))

    def several(self, children: Children) -> syntax.Several:
        return syntax.Several(_span(children), _all(children, syntax.Expr), depth=_depth(children, 1))

    def array(self, children: Children) -> syntax.Array:
        return syntax.Array(_span(children), _all(children, syntax.Expr), depth=_depth(children, 1))

    def member(self, children: Children) -> syntax.Member:
        return syntax.Member(_span(children), children[0], _names(children)[0], depth=_depth(children, 1))

    def index(self, children: Children) -> syntax.Index:
        base, *subscripts = parts = _all(children, syntax.Expr)
        nests = not all(isinstance(part, syntax.Name | syntax.Literal) for part in parts)
        return syntax.Index(_span(children), base, tuple(subscripts), depth=_depth(children, nests))

    def interval(self, children: Children) -> syntax.Interval:
        return syntax.Interval(_span(children), _all(children, syntax.Expr), depth=_depth(children, 0))

    def call(self, children: Children) -> syntax.Call:
        callee, *arguments = _all(children, syntax.Expr)
        return syntax.Call(_span(children), callee, tuple(arguments), depth=_depth(children, 1))

    def named(self, children: Children) -> syntax.Named:
        return syntax.Named(_span(children), _names(children)[0], children[2], depth=children[2].depth)

    def filter(self, children: Children) -> syntax.Clause:
        return syntax.Clause(_span(children), "filter", None, (children[1],))

    def fold(self, children: Children) -> syntax.Fold:
        callee, *arguments = _all(children, syntax.Expr)
        ranges, clause = _all(children, syntax.Range), _clause(children, "filter")
        condition = clause.arguments[0] if clause else None
        bounds = [bound for range_ in ranges for bound in (range_.begin, range_.end, range_.step)]
        depth = _depth([*children[:-1], *bounds, condition, children[-1]], len(ranges))
        return syntax.Fold(_span(children), callee, tuple(arguments), ranges, condition, depth=depth)
