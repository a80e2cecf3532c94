"""Lowers a fold to a loop for each range, with its filter as an `If` around the rest of the innermost body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from krn.compiler import build, ir
from krn.compiler.lowering import complexes, operators, values
from krn.compiler.lowering.values import Ref, Registers
from krn.compiler.writer import Writer
from krn.dsl import arithmetic, tree
from krn.dsl.checker.untyped import element_of
from krn.dsl.types import I64, Type, is_half

if TYPE_CHECKING:
    from krn.compiler.lowering.expressions import ExpressionLowering


def fold(lowering: ExpressionLowering, node: tree.Fold) -> Ref:
    match node.op:
        case tree.Function():
            return _by_function(lowering, node, node.op)
        case "argmin" | "argmax":
            return _search(lowering, node)
        case op:
            return _by_operator(lowering, node, op)


@contextmanager
def _each_term(
    lowering: ExpressionLowering, node: tree.Fold, ranges: Sequence[tree.Range], mark: ir.Fold | None = None
) -> Iterator[Ref]:
    with ExitStack() as nest:
        for range_ in ranges:
            nest.enter_context(lowering.stepping(lowering.steps(range_), mark))
        if node.condition:
            nest.enter_context(lowering.out.when(lowering.scalar(node.condition)))
        yield lowering.value(node.value)


def _by_operator(lowering: ExpressionLowering, node: tree.Fold, op: tree.FoldOperator) -> Ref:
    """Halves are combined in f32, and rounded once."""
    out, name = lowering.out, {"add": "sum", "mul": "prod", "or": "any", "and": "all"}.get(op, op)
    totals = _registers(out, name, node.type)
    totals.variables = {path: replace(var, type=var.type.computed_in) for path, var in totals.variables.items()}
    for total in totals.variables.values():
        out.emit(ir.Let(total, build.const(arithmetic.identity(op, total.type), total.type)))
    with _each_term(lowering, node, node.ranges, ir.Fold(op, tuple(totals.variables.values()))) as term:
        for path, total in totals.variables.items():
            value = build.widened(term.read(path))
            if complexes.holds(node.type):
                out.emit(ir.Assign(total, complexes.accumulated(total, value)))
            else:
                out.emit(ir.Assign(total, operators.binary(out, op, total, value, node.span)))
    result, element = totals.current("total", node.type), element_of(node.type)
    return operators.converted(out, result, element) if is_half(element) else result


def _by_function(lowering: ExpressionLowering, node: tree.Fold, function: tree.Function) -> Ref:
    """A share of the terms starts empty, so the identity is used once and never meets itself: -inf - -inf is NaN."""
    assert node.identity
    out, identity = lowering.out, lowering.value(node.identity)

    def combined(first: Ref, second: Ref) -> Ref:
        result = lowering.inline(function, [first, second])
        assert result
        return values.named(out, "combined", result)

    if values.is_large(node.type):
        total = values.variable(out, "total", node.type, identity.read)
        with _each_term(lowering, node, node.ranges) as term:
            values.assign(out, total, combined(lowering.copy(total), term))
        return lowering.copy(total)

    totals, first, second = (_registers(out, name, node.type) for name in ("total", "first", "second"))
    with out.into() as body:
        result = combined(first.current("first", node.type), second.current("second", node.type))
        values.assign(out, Ref(first, node.type), result)
    combiner = ir.Combiner(tuple(first.variables.values()), tuple(second.variables.values()), body.block)
    for path, var in totals.variables.items():
        out.emit(ir.Let(var, identity.read(path)))
    has_value = out.let("has_value", ir.TRUE, mutable=True)
    mark = ir.Fold("function", (*totals.variables.values(), has_value), combiner=combiner)
    with _each_term(lowering, node, node.ranges, mark) as term:
        term = values.named(out, "term", term)
        result = combined(totals.current("total", node.type), term)
        for path, var in totals.variables.items():
            out.emit(ir.Assign(var, build.select(has_value, result.read(path), term.read(path))))
        out.emit(ir.Assign(has_value, ir.TRUE))
    return totals.current("total", node.type)


def _registers(out: Writer, name: str, type_: Type) -> Registers:
    paths = values.scalar_paths(type_)
    return Registers(
        out, {path: ir.Var(values.part_name(name, path), values.scalar_at(type_, path), mutable=True) for path in paths}
    )


def _search(lowering: ExpressionLowering, node: tree.Fold) -> Ref:
    """`argmax` has `>`, and starts at the least value.

        var best = the greatest value;  var where = end;
        for k in begin..end { if v < best || (v == best && where == end) { best = v;  where = k; } }

    The second case takes a first value that equals the start. No NaN passes either.
    """
    out, (range_,), type_ = lowering.out, node.ranges, values.scalar_at(node.value.type, ()).computed_in
    op, comparison = ("min", "lt") if node.op == "argmin" else ("max", "gt")
    best, where = ir.Var("best", type_, mutable=True), ir.Var("where", I64, mutable=True)
    steps = lowering.steps(range_)
    out.emit(ir.Let(best, build.const(arithmetic.identity(op, type_), type_)), ir.Let(where, steps.last))
    with lowering.stepping(steps, ir.Fold(f"arg{op}", (best, where))), _each_term(lowering, node, ()) as term:
        value = out.named("value", build.widened(term.read()))
        is_first = build.op("and", build.op("eq", value, best), build.op("eq", where, steps.last))
        with out.when(build.op("or", build.op(comparison, value, best), is_first)):
            out.emit(ir.Assign(best, value), ir.Assign(where, steps.counter))
    found = out.let("found", where)
    if steps.step == build.ONE:
        return values.single(out, found)
    return values.single(out, build.select(build.op("eq", found, steps.last), steps.end, steps.value_at(found)))
