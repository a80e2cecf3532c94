"""Lowers a fold to a loop for each range, with its filter as an `If` around the rest of the innermost body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from krn.compiler import build, ir
from krn.compiler.lowering import operators, values
from krn.compiler.lowering.values import Path, Ref, Registers
from krn.dsl import arithmetic, tree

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
            nest.enter_context(lowering.ranging(range_, mark))
        if node.condition:
            nest.enter_context(lowering.out.when(lowering.scalar(node.condition)))
        yield lowering.value(node.value)


def _by_operator(lowering: ExpressionLowering, node: tree.Fold, op: tree.FoldOperator) -> Ref:
    out, totals = lowering.out, dict[Path, ir.Var]()
    name = {"add": "sum", "mul": "prod", "or": "any", "and": "all"}.get(op, op)
    for path in values.scalar_paths(node.type):
        scalar = values.scalar_at(node.type, path)
        start = build.const(arithmetic.identity(op, scalar), scalar)
        totals[path] = ir.Var(values.part_name(name, path), scalar, mutable=True)
        out.emit(ir.Let(totals[path], start))
    with _each_term(lowering, node, node.ranges, ir.Fold(op, tuple(totals.values()))) as term:
        for path, total in totals.items():
            out.emit(ir.Assign(total, operators.binary(out, op, total, term.read(path), node.span)))
    return Registers(out, totals).current("total", node.type)


def _by_function(lowering: ExpressionLowering, node: tree.Fold, function: tree.Function) -> Ref:
    assert node.identity
    total = values.variable(lowering.out, "total", node.type, lowering.value(node.identity).read)
    with _each_term(lowering, node, node.ranges) as term:
        combined = lowering.inline(function, [lowering.copy(total), term])
        assert combined
        values.assign(lowering.out, total, combined)
    return lowering.copy(total)


def _search(lowering: ExpressionLowering, node: tree.Fold) -> Ref:
    """Always in this shape, which schedulers recognise. `argmax` has `gt`, and starts at the least value.

        var best = the greatest value;  var where = end;
        for k in begin..end {
            if or(lt(v, best), and(eq(v, best), eq(where, end))) { best = v;  where = k; }
        }

    The second case takes a first value that equals the start. No NaN passes either, and `k` is never `end`.
    """
    out, (range_,), type_ = lowering.out, node.ranges, values.scalar_at(node.value.type, ())
    op, comparison = ("min", "lt") if node.op == "argmin" else ("max", "gt")
    with lowering.ranging(range_) as (before, end):
        with out.into(before):
            best = out.let("best", build.const(arithmetic.identity(op, type_), type_), mutable=True)
            where = out.let("where", end, mutable=True)
        with _each_term(lowering, node, ()) as term:
            value = out.named("value", term.read())
            is_first = build.op("and", build.op("eq", value, best), build.op("eq", where, end))
            with out.when(build.op("or", build.op(comparison, value, best), is_first)):
                out.emit(ir.Assign(best, value), ir.Assign(where, lowering.variables[range_.variable].read()))
    return values.single(out, out.let("found", where))
