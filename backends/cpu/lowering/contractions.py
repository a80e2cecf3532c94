"""Finds a contraction: a loop that combines values from a row's axis with values from a column's."""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.backends.cpu.lowering.cost import own_cost
from krn.backends.cpu.lowering.plan import fixed_extent, index, unravel
from krn.compiler import build, ir
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.passes.dealing import is_across
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    defined_by,
    exits_of,
    map_expressions,
    used_in,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation

_MIN_EXTENT = 8
_MAX_TOTALS = 4
_MAX_COST_PER_TOTAL = 40


@dataclass(frozen=True)
class Operands:
    """What the loop needs of one side. It does not depend on the other side's axis."""

    body: ir.Block  # for one step, from the kernel's scalars, its axes and the step's number
    values: tuple[ir.Var, ...]


@dataclass(frozen=True)
class Contraction:
    row: ir.Axis
    column: ir.Axis
    before: ir.Block  # has no effect, and defines the totals
    totals: tuple[ir.Var, ...]
    step: ir.Var  # from 0
    steps: ir.Expr  # of the kernel's scalars
    of_row: Operands
    of_column: Operands
    update: ir.Block  # assigns the totals from the operands, without a branch or an access
    after: ir.Block


def find_contraction(kernel: ir.Kernel) -> Contraction | None:
    body = kernel.body
    at = next((at for at, statement in enumerate(body) if isinstance(statement, ir.For)), None)
    if at is None or len(kernel.axes) < 2 or not _only_computes(body[: at + 1]):
        return None
    before, loop, after = body[:at], body[at], body[at + 1 :]
    assert isinstance(loop, ir.For)
    step = index("step")
    flat = _flattened(loop, step, set(kernel.scalars))
    if flat is None or not _is_long(build.integer_value(flat[0])):
        return None
    steps, inner = flat
    own = [defined_by(statement) for statement in before]
    totals = tuple(var for var in own if var and var in assigned_in(inner))
    if not 0 < len(totals) <= _MAX_TOTALS or not assigned_in(before + inner) <= {
        *map(defined_by, walk(before + inner))
    }:
        return None
    *rows, column = kernel.axes
    for row in reversed(rows):
        if _is_long(fixed_extent(row)) and _is_long(fixed_extent(column)):
            sides = _Sides(kernel, before, inner, totals, row, column)
            if sides.separate():
                return Contraction(row, column, before, totals, step, steps, *sides.operands(), sides.update, after)
    return None


def _is_long(count: int | None) -> bool:
    return count is None or count >= _MIN_EXTENT


def _only_computes(block: ir.Block) -> bool:
    only_loads = all(isinstance(each, ir.Load) for each in accesses_in(block))
    return only_loads and not exits_of(block) and not any(map(is_across, walk(block)))


def _flattened(loop: ir.For, step: ir.Var, scalars: set[ir.Var]) -> tuple[ir.Expr, ir.Block] | None:
    """A nest of loops as one: its length, and its body for a step."""
    nest, body = [loop], _without_lines(loop.body)
    while len(body) == 1 and isinstance(body[0], ir.For):
        nest.append(body[0])
        body = _without_lines(body[0].body)
    if not all(variables_in(each.begin, each.end) <= scalars and each.var.type == step.type for each in nest):
        return None
    counts = [build.sub(build.op("max", each.end, each.begin), each.begin) for each in nest]
    block: list[ir.Statement] = []
    for each, offset in zip(nest, unravel(block, step, counts), strict=True):
        block.append(ir.Let(each.var, build.add(each.begin, offset)))
    return build.product(counts), (*block, *body)


def _without_lines(block: ir.Block) -> ir.Block:
    return tuple(statement for statement in block if not isinstance(statement, ir.Line))


class _Sides:
    """Sorts a step's statements into those of each side, and those that need both."""

    def __init__(
        self, kernel: ir.Kernel, before: ir.Block, inner: ir.Block, totals: tuple[ir.Var, ...], *axes: ir.Axis
    ) -> None:
        self._scalars, self._before, self._inner, self._totals = set(kernel.scalars), before, inner, totals
        self._rows, self._columns = (variation(before + inner, [axis.var, *totals]) for axis in axes)
        self._shared: list[ir.Statement] = []
        self._of_row: dict[ir.Expr, ir.Var] = {}
        self._of_column: dict[ir.Expr, ir.Var] = {}
        self.update: ir.Block = ()

    def _needs_both(self, expr: ir.Expr) -> bool:
        return self._rows.varies(expr) and self._columns.varies(expr)

    def separate(self) -> bool:
        for statement in self._inner:
            block = (statement,)
            touched = {var for var in map(defined_by, walk(block)) if var} | assigned_in(block)
            if not any(map(self._needs_both, touched)):
                self._shared.append(statement)
            elif isinstance(statement, ir.Let | ir.Assign):
                self.update += (map_expressions(statement, self._from_operands),)
            else:
                return False
        given = {*self._of_row.values(), *self._of_column.values(), *self._totals, *self._scalars}
        is_closed = used_in(self.update) <= given.union(map(defined_by, self.update))
        is_light = own_cost(self.update) <= _MAX_COST_PER_TOTAL * len(self._totals)
        return is_closed and is_light and bool(self._of_row and self._of_column)

    def _from_operands(self, expr: ir.Expr) -> ir.Expr:
        if self._needs_both(expr):
            return replace(expr, args=tuple(map(self._from_operands, expr.args))) if isinstance(expr, ir.Op) else expr
        if variables_in(expr) <= self._scalars:
            return expr
        side = self._of_column if self._columns.varies(expr) else self._of_row
        # A variable may have changed since the expression was last seen, so each use of one gets its own operand.
        key = ir.Var("changing", expr.type) if any(var.mutable for var in variables_in(expr)) else expr
        if key not in side:
            side[key] = ir.Var("operand", expr.type)
            self._shared.append(ir.Let(side[key], expr))
        return side[key]

    def operands(self) -> tuple[Operands, Operands]:
        block = (*self._before, *self._shared)
        of_row, of_column = (tuple(side.values()) for side in (self._of_row, self._of_column))
        return Operands(remove_dead_code(block, of_row), of_row), Operands(
            remove_dead_code(block, of_column), of_column
        )
