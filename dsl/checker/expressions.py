"""Expressions and written types."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from krn.dsl import syntax, tree
from krn.dsl.checker import access, aggregates, calls, conversions, folds, operators, powers
from krn.dsl.checker.exact import as_float
from krn.dsl.checker.inference import Probed
from krn.dsl.checker.scope import Body, KernelName, Meaning, Namespace, Scope
from krn.dsl.checker.untyped import Literal, Open, Operand, Untyped, is_complex, resolve, shape_of, shaped
from krn.dsl.errors import CompileError
from krn.dsl.limits import MAX_AXES
from krn.dsl.mistakes import did_you_mean, each, mistake
from krn.dsl.source import Span
from krn.dsl.types import BOOL, I64, NUMERICS, RANGE, U32, Array, Id, Results, Type

NEEDS_A_MODE = "an accessor starts with a mode, as in `read f32[N]`"


class Expressions:
    """Checks expressions in one scope."""

    def __init__(self, scope: Scope, body: Body) -> None:
        self.scope = scope
        self.body = body

    def inner(self) -> Expressions:
        return Expressions(Scope(self.scope), self.body)

    def value(self, node: syntax.Expr) -> Operand:
        return self.loaded(self.meaning(node), node)

    def values(self, nodes: Sequence[syntax.Expr]) -> list[Operand]:
        return each(self.value, nodes)

    def condition(self, node: syntax.Expr) -> tree.Expr:
        return conversions.condition(self.value(node))

    def extent(self, node: syntax.Expr, what: str) -> tree.Expr:
        return conversions.extent(self.value(node), what)

    def constant_integer(self, node: syntax.Expr, what: str, least: int) -> int:
        value = conversions.integer(self.value(node), what)
        if not isinstance(value, tree.Constant) or not isinstance(value.value, int):
            hint = "a parameter is one if its type starts with `const`, and a shape symbol is not"
            raise mistake(f"{what} must be a constant", node.span, hint)
        if value.value < least:
            raise mistake(f"{what} must be at least {least}, not {value.value}", node.span)
        return value.value

    def loaded(self, meaning: Meaning, node: syntax.Expr) -> Operand:
        value = self.operand(meaning, node)
        access.require_load(value)
        return value

    def operand(self, meaning: Meaning, node: syntax.Expr) -> Operand:
        """A value or a place, before it is known whether it is read or written."""
        if isinstance(meaning, Operand):
            return meaning
        if isinstance(meaning, tree.Whole):
            return access.element(meaning.accessor, (), node.span)
        if isinstance(meaning, tree.Row):
            raise access.wrong_index_count(meaning.accessor, len(meaning.indices), node.span)
        if isinstance(meaning, tree.View):
            raise mistake("a span is not a value", node.span, "give it a name with `let`, and index that")
        if isinstance(meaning, Type):
            raise mistake(f"{meaning} is a type, not a value", node.span, f"make one with `{meaning}(...)`")
        kind = "an import" if isinstance(meaning, Namespace) else "a function"
        if isinstance(meaning, KernelName):
            kind = f"a {meaning.node.keyword}"
        raise mistake(f"`{node.span.text}` is {kind}, not a value", node.span)

    def meaning(self, node: syntax.Expr) -> Meaning:
        self.body.size.grow(1, node.span)
        match node:
            case syntax.Name():
                return _used_at(self.scope.look_up(node), node.span)
            case syntax.Literal(span, value):
                return _literal(value, span)
            case syntax.Array(span, items):
                return aggregates.array(self.values(items), span)
            case syntax.Unary(span, "!", operand):
                return operators.logical_not(self.value(operand), span)
            case syntax.Unary(span, symbol, operand):
                return operators.builtin("neg" if symbol == "-" else "not", [self.value(operand)], span)
            case syntax.Chain():
                return self._chain(node)
            case syntax.Conditional(span, conditions, values):
                parts = self.values((*conditions, *values))
                tests = each(conversions.conditions, parts[: len(conditions)])
                return aggregates.conditional(tests, parts[len(conditions) :], span)
            case syntax.Member():
                return self.member(self.meaning(node.base), node)
            case syntax.Index():
                return self.subscripted(self.meaning(node.base), node)
            case syntax.Call():
                result = calls.call(self, node)
                if isinstance(result, tree.Statement):
                    raise mistake(f"`{node.callee.span.text}` returns no value", node.span)
                if isinstance(result, tree.Call) and isinstance(result.type, Results):
                    names = ", ".join("abcdefgh"[: len(result.type.fields)])
                    message = f"`{node.callee.span.text}` returns {len(result.type.fields)} values"
                    raise mistake(message, node.span, f"name them first: `let ({names}) = {node.span.text};`")
                return result
            case syntax.Fold():
                return folds.fold(self, node)
            case syntax.Named(_, name, _):
                raise mistake(f"`{name.text} =` names an argument, which a built-in does not take", name.span)
            case syntax.Several():
                message = "several values can only be returned, or given to as many names"
                raise mistake(message, node.span, "an array is written `[a, b]`, and an index `a[i, j]`")
        hint = "a span is `a[i, begin..end]`; for a column, pass the whole accessor and the column's index"
        raise mistake("a range can only be the last index of an accessor", node.span, hint)

    def _chain(self, node: syntax.Chain) -> Operand:
        if node.symbols[0] in ("&&", "||"):
            return aggregates.logical(node.symbols[0], each(self._conditions, node.operands), node.span)
        if node.symbols == ("**",):
            base, exponent = self.values(node.operands)
            return powers.power(base, exponent, node.span)
        ops = [operators.OPS[symbol] for symbol in node.symbols]
        if ops[0] in ("eq", "ne", "lt", "le", "gt", "ge"):
            return operators.builtin(ops[0], self.values(node.operands), node.span)
        return operators.chain(ops, self.values(node.operands), node.span)

    def _conditions(self, node: syntax.Expr) -> tree.Expr:
        return conversions.conditions(self.value(node))

    def probed(self, place: syntax.Expr) -> Probed | None:
        """The `var` that a place lies in, if its type is being inferred."""
        while isinstance(place, syntax.Index | syntax.Member):
            place = place.base
        return self.body.typing.probed(self.scope.find(place.text)) if isinstance(place, syntax.Name) else None

    def output(self, place: syntax.Expr) -> Open | None:
        """Such a place, as an argument that the callee changes."""
        probed = self.probed(place)
        return probed.as_output(value) if probed and isinstance(value := self.value(place), Open) else None

    def member(self, base: Meaning, node: syntax.Member) -> Meaning:
        if isinstance(base, Namespace):
            return _used_at(_member_of(base, node.name), node.span)
        if isinstance(base, Id):
            if node.name.text != "none":
                raise mistake(
                    f"{base} has no member `{node.name.text}`", node.name.span, f"did you mean `{base}.none`?"
                )
            return tree.Constant(node.span, base, U32.highest)
        if isinstance(base, tree.View) and node.name.text in ("shape", "size", "length", "len"):
            hint = f"use the shape symbols of its declaration, or `len({node.base.span.text})`"
            raise mistake(f"`{node.base.span.text}` has no field `{node.name.text}`", node.name.span, hint)
        value = self.operand(base, node.base)
        if is_complex(value) and (isinstance(value, Untyped) or shape_of(value)) and node.name.text in ("re", "im"):
            access.require_load(value)
            return operators.builtin(node.name.text, [value], node.span)
        return aggregates.field_of(value, node.name, node.span)

    def subscripted(self, base: Meaning, node: syntax.Index) -> Meaning:
        if not isinstance(base, tree.View):
            array, indices = self.operand(base, node.base), self.values(node.subscripts)
            if isinstance(array, tree.Element) and len(array.indices) < len(array.accessor.dims):
                return access.element(array.accessor, (*array.indices, *indices), node.span)
            return aggregates.item_of(array, [conversions.integer(index, "an index") for index in indices], node.span)
        given: Sequence[Operand] = ()
        if isinstance(base, tree.Row):
            given, base = base.indices, tree.Whole(base.span, base.accessor)
        accessor, written = access.accessor_of(base), list(node.subscripts)
        if len(given) + len(written) == len(accessor.dims):
            while len(written) > 1 and written[-1] == syntax.Interval(node.span, ()):  # `a[i, ..]` is `a[i]`
                written.pop()
        subscripts: list[Operand] = [*given, *each(self._subscript, written)]
        leading, last = subscripts[:-1], subscripts[-1]
        if isinstance(last, Untyped) or last.type != RANGE:
            if isinstance(base, tree.Whole):
                return access.element_or_row(accessor, (*leading, last), node.span)
            return calls.element_of_span(base, (*leading, last), node.span)
        if accessor.mode == "push":
            raise access.against_mode("index", accessor, node.span)
        if len(leading) + 1 != len(accessor.dims):
            raise access.wrong_index_count(accessor, len(leading) + 1, node.span)
        access.index_for(accessor, len(leading), tree.Constant(last.span, I64, 0))
        fixed = [access.index_for(accessor, axis, index) for axis, index in enumerate(leading)]
        return tree.Slice(node.span, base, tuple(fixed), last)

    def _subscript(self, node: syntax.Expr) -> Operand:
        if isinstance(node, syntax.Interval) and node.bounds:
            begin, end = each(lambda bound: self.extent(bound, "a bound"), node.bounds)
            return aggregates.construct(RANGE, [("begin", begin), ("end", end)], node.span)
        return self.value(node)

    def range(self, node: syntax.Range, into: Scope) -> tree.Range:
        """The variable is declared in `into`, even if the bounds are wrong."""
        variable = tree.Variable(node.name.span, node.name.text, I64)
        try:
            bounds = each(lambda bound: self.extent(bound, "a bound"), filter(None, (node.begin, node.end, node.step)))
        finally:
            into.declare(node.name, tree.Name(node.name.span, I64, variable))
        return tree.Range(variable, *bounds)

    def base_type(self, node: syntax.Type) -> Type:
        """A written type without its dimensions."""
        first, *rest = node.path
        meaning = self.scope.look_up(first, "type")
        if rest and isinstance(meaning, Namespace):
            meaning, rest = _member_of(meaning, rest[0]), []
        if rest or not isinstance(meaning, Type):
            raise mistake(f"`{'.'.join(name.text for name in node.path)}` is not a type", node.span)
        return meaning

    def type(self, node: syntax.Type) -> Type:
        base = self.base_type(node)
        if node.dims is None:
            return base
        if not node.dims or any(dim.by for dim in node.dims):
            raise mistake("a fixed array needs a plain size for each axis", node.span, NEEDS_A_MODE)
        shape = each(lambda dim: self.constant_integer(dim.size, "the size of a fixed array", 1), node.dims)
        array = shaped(base, tuple(shape), node.span)
        if isinstance(array, Array) and len(array.shape) > MAX_AXES:
            raise mistake(f"an array has at most {MAX_AXES} axes", node.span)
        return array

    def constant(self, node: syntax.Declare) -> Operand:
        assert node.value is not None
        value = self.value(node.value)
        if node.type:
            value = conversions.converted(value, self.type(node.type))
        if not operators.is_constant(value):
            hint = "a constant is made of literals, constants, operators and built-ins, and cannot divide by zero"
            raise mistake(f"the value of `{node.name.text}` is not a constant", node.value.span, hint)
        return remembered(value)


def remembered(value: Operand) -> Operand:
    """Work a named value out for every type now, so that a long row of such names costs no depth."""
    if isinstance(value, Open):
        for type_ in NUMERICS.values():
            with suppress(CompileError):
                resolve(value, type_)
    return value


def _literal(value: bool | int | Fraction | syntax.Imaginary | str, span: Span) -> Operand:
    if isinstance(value, syntax.Imaginary):
        return Literal(span, ((0.0, as_float(value.factor)),))
    if isinstance(value, str):
        raise mistake("a string can only be given to `print` or `assert`", span)
    if isinstance(value, bool):
        return tree.Constant(span, BOOL, value)
    return Literal(span, (value if isinstance(value, int) else as_float(value),))


def _used_at(meaning: Meaning, span: Span) -> Meaning:
    return replace(meaning, span=span) if isinstance(meaning, Operand | tree.Whole) else meaning


def _member_of(namespace: Namespace, name: syntax.Name) -> Meaning:
    if name.text not in namespace.scope.bindings:
        hint = did_you_mean(name.text, namespace.scope.bindings)
        raise mistake(f"`{namespace.name}` has nothing named `{name.text}`", name.span, hint)
    return namespace.scope.look_up(name)
