"""Gives each fold of minima, maxima or products the derivative of a sum, which needs no order and no checkpoints.

| The fold | Changes as the sum of |
|---|---|
| `min`, `max` | Its term at the first position that `argmin` or `argmax` finds |
| `prod` | Each term times the product of the others, from the product of those that are not zero and a count of zeros |

The fold itself stays for its value, with no derivative. A `for` loop that only takes minima or maxima counts as a fold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import inf, nan

from krn.compiler import build, ir
from krn.compiler.gradients.kernels.model import carried_by, is_private, outer_arrays
from krn.compiler.gradients.kernels.slopes import is_flat, linearised
from krn.compiler.traverse import (
    accesses_in,
    clone,
    expressions_of,
    has_barrier,
    map_blocks,
    rewrite,
    subexpressions,
    walk,
)
from krn.compiler.writer import Writer
from krn.dsl.types import I64

_Change = Callable[[ir.Expr], ir.Block]  # what to do with a term


def as_sums(block: ir.Block) -> ir.Block:
    out = Writer()
    for statement in block:
        if isinstance(statement, ir.For) and (totals := _totals(statement)):
            _Fold(out, statement, totals).emit()
        else:
            out.emit(map_blocks(statement, as_sums))
    return out.draft.block


def _totals(loop: ir.For) -> dict[ir.Var, str]:
    """Those to rewrite, with their operators. The loop must do nothing but accumulate."""
    carried = carried_by(loop.body)
    updates = [each for each in walk(loop.body) if isinstance(each, ir.Assign) and each.var in carried]
    found = {own.var: own.value.name for own in updates if isinstance(own.value, ir.Op) and own.var.type.is_float}
    wanted = {var: op for var, op in found.items() if op in ("min", "max") or (op == "mul" and loop.fold)}
    terms = {own.var for own in updates if isinstance(own.value, ir.Op) and not is_flat(own.value.args[-1])}
    wanted = {var: op for var, op in wanted.items() if var in terms}
    if not wanted or (loop.fold and loop.fold.op not in ("min", "max", "mul")) or has_barrier(loop.body):
        return {}
    writes = (own for own in accesses_in(loop.body) if not isinstance(own, ir.Load))
    if outer_arrays(loop.body, ir.Store) or not all(is_private(own.place.memory) for own in writes):
        return {}
    nodes = (node for each in walk(loop.body) for expr in expressions_of(each) for node in subexpressions(expr))
    reads, counts = Counter(node for node in nodes if isinstance(node, ir.Var)), Counter(own.var for own in updates)
    for own in updates:
        args = own.value.args if isinstance(own.value, ir.Op) else ()
        is_plain = args[:1] == (own.var,) and getattr(own.value, "name", "") == wanted.get(own.var)
        if reads[own.var] != counts[own.var] or not (is_plain if own.var in wanted else own.var in args):
            return {}
    return wanted


def _with_terms(block: ir.Block, total: ir.Var, change: _Change, dropped: list[ir.Var]) -> ir.Block:
    def changed(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Assign) and statement.var is total:
            assert isinstance(statement.value, ir.Op)
            return change(statement.value.args[1])
        return () if isinstance(statement, ir.Assign) and statement.var in dropped else (statement,)

    return rewrite(block, changed)


def _marked(block: ir.Block, totals: list[ir.Var], fold: ir.Fold | None) -> ir.Block:
    """The loops that were folds of some of the totals become this one."""

    def marked(loop: ir.Statement) -> ir.Block:
        is_own = isinstance(loop, ir.For) and loop.fold and not set(totals).isdisjoint(loop.fold.totals)
        return (replace(loop, fold=fold) if isinstance(loop, ir.For) and is_own else loop,)

    return rewrite(block, marked)


class _Fold:
    def __init__(self, out: Writer, loop: ir.For, totals: dict[ir.Var, str]) -> None:
        self.out, self.loop, self.totals, self.carried = out, loop, totals, carried_by(loop.body)

    def emit(self) -> None:
        out, body = self.out, self.loop.body
        starts = {total: out.let("start", total) for total in self.totals}
        for total, op in self.totals.items():
            out.emit(ir.Assign(total, linearised(total)))

            def flat(term: ir.Expr, total: ir.Var = total, op: str = op) -> ir.Block:
                return (ir.Assign(total, build.op(op, total, linearised(term))),)

            body = _with_terms(body, total, flat, [])
        copies = {total: out.let(total.name, total, mutable=True) for total in self.totals}
        out.emit(*clone((replace(self.loop, body=as_sums(body)),), copies))
        for total, op in self.totals.items():
            terms = self.of_product(total, starts[total]) if op == "mul" else self.of_extreme(total, starts[total], op)
            out.emit(ir.Assign(total, linearised(copies[total], terms)))

    def run(self, body: ir.Block, op: str, *totals: ir.Var) -> None:
        """A copy of the loop, for other totals."""
        fold = ir.Fold(op, totals)
        body = _marked(body, self.carried, None if op.startswith("arg") else fold)
        self.out.emit(*clone((replace(self.loop, body=as_sums(body), fold=fold),)))

    def fold_terms(self, total: ir.Var, op: str, start: ir.Expr, term: Callable[[ir.Expr], ir.Expr]) -> ir.Var:
        result = self.out.let(op, start, mutable=True)

        def change(own: ir.Expr) -> ir.Block:
            return (ir.Assign(result, build.op(op, result, term(own))),)

        body = _with_terms(self.loop.body, total, change, self.carried)
        self.run(body, op, result)
        return self.out.let(result.name, result)

    def of_product(self, total: ir.Var, start: ir.Var) -> list[tuple[ir.Expr | float, ir.Expr]]:
        one, zero = build.const(1, total.type), build.const(0, total.type)
        zeros = self.fold_terms(total, "add", build.ZERO, lambda own: build.cast(build.op("eq", own, 0), I64))
        rest = self.out.let("rest", one, mutable=True)

        def change(own: ir.Expr) -> ir.Block:
            return (ir.Assign(rest, build.mul(rest, linearised(unless_zero(own)))),)

        fold = ir.Fold("mul", (rest,))
        body = _marked(_with_terms(self.loop.body, total, change, self.carried), self.carried, fold)
        self.out.emit(*clone((replace(self.loop, body=body, fold=fold),)))
        product = self.out.let("product", rest)
        moved = self.fold_terms(total, "add", zero, lambda own: linearised(zero, [(others(own, product, zeros), own)]))
        return [(start, moved), (build.select(build.op("eq", zeros, 0), product, 0), start)]

    def of_extreme(self, total: ir.Var, start: ir.Var, op: str) -> list[tuple[ir.Expr | float, ir.Expr]]:
        out, loop, type_ = self.out, self.loop, total.type
        end = out.named("end", loop.end)
        best = out.let("best", build.const(inf if op == "min" else -inf, type_), mutable=True)
        where = out.let("where", end, mutable=True)

        def compared(term: ir.Expr) -> ir.Block:
            value = ir.Var("value", type_)
            is_first = build.op("and", build.op("eq", value, best), build.op("eq", where, end))
            wins = build.op("or", build.op("lt" if op == "min" else "gt", value, best), is_first)
            return ir.Let(value, linearised(term)), ir.If(wins, (ir.Assign(best, value), ir.Assign(where, loop.var)))

        self.run(self.with_one_term(total, op, compared), f"arg{op}", best, where)
        found, picked = out.let("found", where), out.let("picked", build.const(0, type_), mutable=True)
        body = self.with_one_term(total, op, lambda term: (ir.Assign(picked, build.add(picked, term)),))
        self.run((ir.If(build.op("eq", loop.var, found), body),), "add", picked)
        if loop.fold:  # it starts from the identity
            return [(1.0, picked)]
        stays = build.op("or", build.op("le" if op == "min" else "ge", start, best), build.op("eq", found, end))
        return [(1.0, build.select(stays, start, picked))]

    def with_one_term(self, total: ir.Var, op: str, change: _Change) -> ir.Block:
        """A turn's several terms are combined first. With none, that gives NaN, which is passed over."""
        body = self.loop.body
        updates = [each for each in walk(body) if isinstance(each, ir.Assign) and each.var is total]
        if len(updates) == 1 and not any(
            isinstance(each, ir.For) and total in carried_by(each.body) for each in walk(body)
        ):
            return _with_terms(body, total, change, self.carried)
        own = ir.Var(total.name, total.type, mutable=True)
        body = _with_terms(body, total, lambda term: (ir.Assign(own, build.op(op, own, term)),), self.carried)
        return ir.Let(own, build.const(nan, own.type)), *_marked(body, self.carried, None), *change(own)


def unless_zero(factor: ir.Expr) -> ir.Expr:
    return build.select(build.op("eq", factor, 0), 1, factor)


def others(factor: ir.Expr, product: ir.Expr, zeros: ir.Expr) -> ir.Expr:
    """The product of all other factors, from that of the factors that are not zero and a count of those that are."""
    is_alone = build.op("eq", zeros, build.cast(build.op("eq", factor, 0), zeros.type))
    return linearised(build.select(is_alone, build.op("div", product, unless_zero(factor)), 0))
