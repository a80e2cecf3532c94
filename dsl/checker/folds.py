"""Folds over ranges."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Literal

from krn.dsl import hints, syntax, tree
from krn.dsl.checker import conversions, operators, untyped
from krn.dsl.checker.scope import Callee
from krn.dsl.checker.untyped import (
    Open,
    Operand,
    Traits,
    Untyped,
    default_type,
    describe,
    is_complex,
    settle,
    shape_of,
    shaped,
)
from krn.dsl.mistakes import did_you_mean, each, mistake
from krn.dsl.types import I64, Numeric

if TYPE_CHECKING:
    from krn.dsl.checker.expressions import Expressions

_SEARCHES: dict[str, Literal["argmin", "argmax"]] = {"argmin": "argmin", "argmax": "argmax"}
_NAMES = (*operators.FOLDS, *_SEARCHES, "fold")


def fold(checker: Expressions, node: syntax.Fold) -> Operand:
    """No definition hides a fold's name."""
    name = node.callee.span.text
    if name not in _NAMES:
        hint = hints.for_name(name) or did_you_mean(name, _NAMES, f"the folds are {', '.join(_NAMES)}")
        raise mistake(f"`{name}` does not fold over a range", node.callee.span, hint)
    leading = ["f", "identity"] * (name == "fold")
    if len(node.arguments) != len(leading) + 1:
        hint = f"write it as `{name}({', '.join([*leading, 'x[k]'])} for k in 0..N)`"
        raise mistake(f"`{name}` takes {'three arguments' if leading else 'one argument'}", node.span, hint)
    since = len(checker.body.effects)
    checked = _Fold(checker, name, node)
    result = checked.with_function() if leading else checked.search() if name in _SEARCHES else checked.with_operator()
    checked.require_pure(since)
    return result


class _Fold:
    def __init__(self, checker: Expressions, name: str, node: syntax.Fold) -> None:
        self.checker, self.name, self.node = checker, name, node
        inner = checker.inner()
        self.ranges = tuple(each(lambda range_: inner.range(range_, inner.scope), node.ranges))
        self.condition = inner.condition(node.condition) if node.condition else None
        self.value = inner.value(node.arguments[-1])

    def require_pure(self, since: int) -> None:
        if effects := self.checker.body.effects[since:]:
            message = f"`{self.name}` cannot have side effects, but this {effects[0].what}"
            raise mistake(message, effects[0].span, "use a `for` loop, which keeps its order")

    def with_operator(self) -> Operand:
        op, value = operators.FOLDS[self.name], self.value
        operators.require_kind(self.name, operators.FOLD_KINDS[op], value, value.span)

        def build(type_: Numeric | None) -> tree.Expr:
            since = len(self.checker.body.effects)
            term = settle(value, type_)
            self.require_pure(since)
            if op == "mul" and is_complex(term):
                span, shape = self.node.span, shape_of(term)
                one = conversions.converted(untyped.Literal(span, (1,) * prod(shape), shape), term.type)
                return tree.Fold(
                    span, term.type, operators.multiplier(term.type, span), self.ranges, term, self.condition, one
                )
            return tree.Fold(self.node.span, term.type, op, self.ranges, term, self.condition)

        if isinstance(value, Untyped):
            return Open(self.node.span, value.shape, value.traits | Traits.RUNS, build)
        return build(None)

    def search(self) -> tree.Fold:
        if len(self.ranges) > 1:
            hint = "fold over a flat index, and take it apart with `/` and `%`"
            raise mistake(f"`{self.name}` takes one range", self.node.ranges[1].span, hint)
        operators.require_kind(self.name, operators.NUMBERS, self.value, self.value.span)
        if shape_of(self.value):
            raise mistake(f"`{self.name}` compares single numbers, not {describe(self.value)}", self.value.span)
        return tree.Fold(self.node.span, I64, _SEARCHES[self.name], self.ranges, settle(self.value), self.condition)

    def with_function(self) -> tree.Fold:
        function_node, identity_node, _ = self.node.arguments
        definition, identity = self.checker.meaning(function_node), self.checker.value(identity_node)
        if not isinstance(definition, Callee):
            own = function_node.span.text
            hint = f"write it as `{own}(x[k] for k in 0..N)`" if own in operators.FOLDS else ""
            raise mistake(f"`{own}` is not a `fn`", function_node.span, hint)
        type_ = definition.plain_result()
        if type_ is None:
            literals = [operand for operand in (identity, self.value) if isinstance(operand, Untyped)]
            element = conversions.common_element([identity, self.value], self.node.span) or default_type(*literals)
            type_ = shaped(element, shape_of(self.value), self.node.span)
        function = definition.combiner(type_, function_node.span, self.checker.body)
        start, term = (conversions.converted(operand, type_) for operand in (identity, self.value))
        return tree.Fold(self.node.span, type_, function, self.ranges, term, self.condition, start)
