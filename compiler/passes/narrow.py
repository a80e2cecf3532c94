"""Does i64 arithmetic in 32 bits where the values are known to fit. It follows `flatten`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval, whole, within
from krn.compiler.intervals import interval
from krn.compiler.nest.allocation import Workspace
from krn.compiler.traverse import MemoryAccess, map_blocks, map_expressions
from krn.dsl.types import I32, I64, U32

# The low half of these results depends only on the low halves of the operands.
_WRAPPING = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor", "not"})
_NEED_FIT = frozenset({"min", "max", "div", "mod", "abs", "eq", "ne", "lt", "le", "gt", "ge", "inside"})


def narrow_block(
    block: ir.Block, limits: Mapping[ir.Var, Interval], small: bool
) -> tuple[ir.Block, Mapping[ir.Var, Interval]]:
    """`limits` bounds variables, wherever they are defined; start from `launch_limits`. Also gives the new block's.

    An immutable i64 variable that fits is replaced by an i32 one. So is each index, in a `small` kernel.
    """
    narrowing = _Narrowing(dict(limits), small)
    narrowed = narrowing.block(block)
    return narrowed, {**limits, **{half: narrowing.known[var] for var, half in narrowing.halves.items()}}


class _Narrowing:
    def __init__(self, known: dict[ir.Var, Interval], small: bool) -> None:
        self.known = known
        self.small = small
        self.halves: dict[ir.Var, ir.Var] = {}

    def fits(self, *exprs: ir.Expr) -> bool:
        return all(within(interval(expr, self.known), whole(I32)) for expr in exprs)

    def low(self, expr: ir.Expr) -> ir.Expr:
        """An i64's low half, as an i32."""
        if isinstance(expr, ir.Op):
            if expr.name in _WRAPPING:
                return build.op(expr.name, *map(self.low, expr.args))
            if expr.name == "select":
                return build.select(self.expr(expr.args[0]), *map(self.low, expr.args[1:]))
            if expr.name == "shl" or (expr.name == "shr" and self.fits(expr.args[0])):
                return build.op(expr.name, self.low(expr.args[0]), self.expr(expr.args[1]))
            if expr.name in _NEED_FIT and self.fits(*expr.args):
                return self.on_halves(expr)
        return build.cast(self.operands(expr), I32)

    def on_halves(self, expr: ir.Op) -> ir.Expr:
        halves = [self.low(arg) for arg in expr.args]
        if expr.name in ("div", "mod") and all(interval(arg, self.known)[0] >= 0 for arg in expr.args):
            # Unsigned division needs no correction to round down.
            return build.cast(build.op(expr.name, *(build.cast(half, U32) for half in halves)), I32)
        return build.op(expr.name, *halves)

    def operands(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Op):
            return build.op(expr.name, *map(self.expr, expr.args), type_=expr.type)
        return build.cast(self.halves[expr], I64) if isinstance(expr, ir.Var) and expr in self.halves else expr

    def expr(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Op):
            wide = expr.args[0].type == I64
            if expr.type == I64 and self.fits(expr):
                return build.cast(self.low(expr), I64)
            if wide and expr.name in build.PREDICATES and self.fits(*expr.args):
                return self.on_halves(expr)
            if wide and expr.name == "cast":
                truncates = expr.type.is_integer and expr.type.bits <= 32
                if truncates or self.fits(expr.args[0]):
                    return build.cast(self.low(expr.args[0]), expr.type)
        return self.operands(expr)

    def learn(self, var: ir.Var, bounds: Interval) -> None:
        given = self.known.get(var, bounds)
        self.known[var] = max(bounds[0], given[0]), min(bounds[1], given[1])

    def halve(self, var: ir.Var) -> ir.Var:
        self.halves[var] = ir.Var(var.name, I32)
        return self.halves[var]

    def has_short_indices(self, memory: ir.Memory) -> bool:
        if isinstance(memory, Workspace):
            return self.fits(build.product(memory.extents))
        return self.small or memory.space != ir.Space.BUFFER

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(map(self.statement, block))

    def statement(self, statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.Let(var, value) if var.type.is_integer and not var.mutable:
                self.learn(var, interval(value, self.known))
                if var.type == I64 and self.fits(var):
                    return ir.Let(self.halve(var), self.low(value))
            case ir.For(var, begin, end):
                first = interval(begin, self.known)[0]
                self.learn(var, (first, max(first, interval(end, self.known)[1] - 1)))
                if var.type == I64 and self.fits(begin, end):
                    half, begin, end = self.halve(var), self.low(begin), self.low(end)
                    return replace(statement, var=half, begin=begin, end=end, body=self.block(statement.body))
        narrowed = map_blocks(map_expressions(statement, self.expr), self.block)
        if isinstance(statement, MemoryAccess) and self.has_short_indices(statement.place.memory):
            assert isinstance(narrowed, MemoryAccess)
            indices = tuple(self.low(i) if i.type == I64 else self.expr(i) for i in statement.place.indices)
            return replace(narrowed, place=replace(narrowed.place, indices=indices))
        return narrowed
