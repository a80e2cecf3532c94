"""Operand staging: what a product needs of each side is computed once for a tile, and used at all of its points.

    stage body over i, j:   if j <= i { c[i, j] = sum((a[i, k] - m[i]) * b[k, j] for k in i..K) }

    rows:     x[i, k] = a[i, k] - m[i]          columns:  y[k, j] = b[k, j]
    update:   if k >= i { total += x * y }      for every point of a tile in which `j <= i` can hold
    body:     if j <= i { c[i, j] = total }

Each accumulator still takes its terms in order, so no bit changes. Under a guard the operands are computed
regardless, with loads that give zero outside their memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.linear import expression
from krn.compiler.nest.affine import Affine, compares_positions
from krn.compiler.nest.distribution import in_range, lead_up
from krn.compiler.nest.effects import carried_by, find_loop, has_effect, has_loop, in_place_of, path_to, writes_in
from krn.compiler.nest.faults import is_suspicion, movable
from krn.compiler.nest.model import Axis, Bounds, Nest, Refused, Stage, Staging, unannotated
from krn.compiler.nest.order import is_exact, merged, ranges_of
from krn.compiler.nest.reuse import without_repeated_loads
from krn.compiler.passes.dead_code import remove_dead_code
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    accesses_in,
    assigned_in,
    clone,
    defined_in,
    exits_of,
    map_expressions,
    perfect_nest,
    rewrite,
    used_in,
    variables_in,
    without_lines,
)
from krn.compiler.uniformity import variation
from krn.dsl.types import BOOL, I64

_MAX_ACCUMULATORS, _MAX_OPERANDS = 4, 8


@dataclass(frozen=True)
class Side:
    """The body uses the ranges' counters, and any of the stage's axes but the other side's."""

    axes: tuple[Axis, ...]
    body: ir.Block
    values: tuple[ir.Var, ...]


class Product:
    """The loop of a stage with a `Staging`. The axes on neither side keep one value while a product is computed.

    For each step of `ranges`, in order, `update` assigns `accumulators` from the sides' values, at the points where
    `mask` holds. With a `fold`, they start from `order.starts` for each run, the runs are combined by `order.Cascade`
    unless the fold is exact, and counted from `order.origin_of(self.ranges[0])`, or in the flattened ranges from 0.
    Without one they start as `initially` says. The results then go to `finished`.
    """

    def __init__(self, kernel: ir.Kernel, stage: Stage, staging: Staging) -> None:
        """Raises `Refused`."""
        self._kernel, self._stage = kernel, stage
        self._position, loop = find_loop(stage.body, staging.loop)
        self.fold, self.accumulators = loop.fold, tuple(carried_by(kernel, loop))
        if loop.fold and loop.fold.op in ("argmin", "argmax"):  # each point goes on from its own best so far
            self.fold = None
        elif loop.fold and loop.fold.combiner:  # which takes them in its own order
            self.accumulators = loop.fold.totals
        self._tiled = [stage.axis(name) for name in (*staging.rows, *staging.columns)]
        nest = ranges_of(loop) if loop.fold else perfect_nest(loop)
        self._require_plain(nest)
        lead = lead_up(kernel, stage.body, self._position, (loop, *map(_kept, self.accumulators)))
        loop = find_loop(lead, staging.loop)[1]
        nest = perfect_nest(loop)[: len(nest)]
        before, guards = path_to(lead, loop)
        self._affine = affine = Affine(kernel, lead, [axis for axis in stage.axes if axis not in self._tiled])
        self.may_run = affine.may_hold_in_tile(guards, self._tiled)  # else the tile needs no product
        # The loops have no bodies. Their bounds hold for the whole tile.
        self.ranges = tuple(self._hull(own, len(nest) == 1) for own in nest)
        hulls = {own.var: _launch_hull(kernel, lead, own, stage.axes) for own in nest}
        self._steps = Axis(loop.var, *hulls[loop.var], hulls[loop.var])
        is_own = (self.ranges[0].begin, self.ranges[0].end) == (affine.closed(loop.begin), affine.closed(loop.end))
        conditions, body = [] if is_own else [in_range(loop)], nest[-1].body
        if (found := _filter_of(body)) is not None:
            conditions, body = [*conditions, found.condition], tuple(each for each in body if each is not found)
        self._known = {*(own.var for own in nest), *(axis.var for axis in stage.axes), *kernel.scalars}
        conjuncts = [(each, self._comparison(each)) for own in conditions for each in affine.conjuncts(own)]
        self._tests = [test for _, test in conjuncts if test is not None]
        self.mask = build.all_of(self._tests)  # in terms of the axes and counters
        if found is not None:
            others = build.all_of(each for each, test in conjuncts if test is None)
            body += found.then if others == ir.TRUE else (ir.If(others, found.then),)
        elif any(test is None for _, test in conjuncts):
            raise Refused(f"the bounds of loop {staging.loop} are not affine")

        own = [replace(var) for var in self.accumulators]
        body = _if_converted(clone(body, dict(zip(self.accumulators, own, strict=True))), own)
        self.accumulators, self._originals = tuple(own), self.accumulators
        self.fold = self.fold and replace(self.fold, totals=self.accumulators)
        self.ranges = tuple(replace(each, fold=self.fold) for each in self.ranges)
        block = (*before, *without_repeated_loads(kernel, body))
        if conditions or guards or body != _without_selects(body):
            box = {axis.var: axis.domain for axis in stage.axes} | hulls
            block = Affine(kernel, block).speculated(block, box)
        rows, columns = self._tiled[: len(staging.rows)], self._tiled[len(staging.rows) :]
        self.rows, self.columns, self.update = _separated(kernel, block, own, tuple(rows), tuple(columns))

    def _require_plain(self, nest: list[ir.For]) -> None:
        kernel, loop, body = self._kernel, nest[0], nest[-1].body
        if loop.fold and loop.fold.order.lanes > 1 and not is_exact(loop.fold):
            raise Refused(f"fold {loop.var.name} is interleaved")
        if has_loop(body) or exits_of(body) or any(own.var.type != I64 for own in nest):
            raise Refused(f"loop {loop.var.name} holds another, or may end early")
        stores = (each for each in accesses_in(_without_suspicions(body)) if not isinstance(each, ir.Load))
        if any(stores) or writes_in(body) or has_effect(kernel, body):
            raise Refused(f"loop {loop.var.name} writes")
        if not 0 < len(self.accumulators) <= _MAX_ACCUMULATORS:
            raise Refused(f"loop {loop.var.name} carries more than {_MAX_ACCUMULATORS} values")

    def _hull(self, loop: ir.For, may_vary: bool) -> ir.For:
        affine = self._affine
        begin, end = affine.closed(loop.begin), affine.closed(loop.end)
        shares_runs = not self.fold or is_exact(self.fold) or not self.fold.order.runs or self.fold.aligned
        if begin is None and may_vary and shares_runs:
            begin = (affine.over_tiles(affine.definitions.form(loop.begin), self._tiled) or (None,))[0]
        if end is None and may_vary:
            end = (affine.over_tiles(affine.definitions.form(loop.end), self._tiled) or (None, None))[1]
        if begin is None or end is None:
            raise Refused(f"the bounds of loop {loop.var.name} come from data, or are not affine")
        return ir.For(loop.var, begin, end, ())

    def _comparison(self, condition: ir.Expr) -> ir.Op | None:
        """In terms of the axes and counters, if it compares two affine values of those."""
        if not compares_positions(condition):
            return None
        sides = tuple(expression(self._affine.definitions.form(arg)) for arg in condition.args)
        return replace(condition, args=sides) if variables_in(*sides) <= self._known else None

    def may_count(self, steps: Bounds) -> ir.Expr:
        """False only if `mask` holds nowhere in the tile, for these values of the first range's counter."""
        return self._may_hold(self._tests, steps)

    def all_count(self, steps: Bounds) -> ir.Expr:
        """True only if `mask` holds all over the tile, for these values of the first range's counter."""
        return build.all_of(build.negate(self._may_hold([build.negate(test)], steps)) for test in self._tests)

    def _may_hold(self, tests: Sequence[ir.Expr], steps: Bounds) -> ir.Expr:
        return self._affine.may_hold_in_tile(tests, [*self._tiled, self._steps], {self._steps.var: steps})

    def initially(self, keep: Callable[[Sequence[ir.Var]], ir.Block]) -> ir.Block:
        """For one point: runs `keep` on the accumulators' first values, unless a guard skips the loop."""
        return lead_up(self._kernel, self._stage.body, self._position, keep(self._originals))

    def finished(self, opening: ir.Block, results: Sequence[ir.Expr]) -> ir.Block:
        """The stage's body for one point, given statements that define its results."""
        fold = self.fold
        assigns = merged(fold, self._originals, results) if fold else map(ir.Assign, self._originals, results)
        return simplify_block(in_place_of(self._stage.body, self._position, (*opening, *assigns)))


def _launch_hull(kernel: ir.Kernel, body: ir.Block, loop: ir.For, axes: Sequence[Axis]) -> Bounds:
    """Where none is known, one about which nothing can be proved."""
    try:
        return Affine(kernel, body).hull(loop, axes)[0]
    except Refused:
        return build.const(I64.lowest), build.const(I64.highest)


def _kept(var: ir.Var) -> ir.Statement:
    """Keeps a variable alive."""
    return ir.Assign(replace(var), var)


def _without_suspicions(block: ir.Block) -> ir.Block:
    return rewrite(block, lambda each: () if is_suspicion(each) else (each,))


def _filter_of(body: ir.Block) -> ir.If | None:
    """A last branch that holds all of a step's updates."""
    *before, last = without_lines(body)
    is_filter = isinstance(last, ir.If) and not last.otherwise and not last.rare
    return (
        last
        if isinstance(last, ir.If) and is_filter and assigned_in(tuple(before)) <= defined_in(tuple(before))
        else None
    )


@dataclass(frozen=True)
class _Chosen(ir.Assign):
    """An assignment that a branch used to guard."""


def _without_selects(body: ir.Block) -> ir.Block:
    return tuple(each for each in body if not isinstance(each, _Chosen))


def _if_converted(body: ir.Block, accumulators: Sequence[ir.Var], when: ir.Expr = ir.TRUE) -> ir.Block:
    """The branches that assign accumulators become choices between values."""
    result: list[ir.Statement] = []
    outer = assigned_in(body) - defined_in(body)
    for statement in body:
        assigned = assigned_in((statement,))
        carries = assigned & {*accumulators} or (when != ir.TRUE and assigned & outer)
        if isinstance(statement, ir.If) and (carries or _is_short_circuit(statement)):
            taken = ir.Var("taken", statement.condition.type)
            result.append(ir.Let(taken, statement.condition))
            for arm, condition in ((statement.then, taken), (statement.otherwise, build.negate(taken))):
                result += _if_converted(arm, accumulators, build.op("and", when, condition))
        elif isinstance(statement, ir.Assign) and when != ir.TRUE:
            result.append(_Chosen(statement.var, build.select(when, statement.value, statement.var)))
        else:
            result.append(statement)
    return tuple(result)


def _is_short_circuit(branch: ir.If) -> bool:
    """As in `a[i, k] > 0 && b[k, j] > 0`, whose loads belong to different sides."""
    results = assigned_in((branch,)) - defined_in((branch,))
    return not branch.rare and not branch.otherwise and {var.type for var in results} == {BOOL}


def _separated(
    kernel: ir.Kernel,
    block: ir.Block,
    accumulators: Sequence[ir.Var],
    rows: tuple[Axis, ...],
    columns: tuple[Axis, ...],
) -> tuple[Side, Side, ir.Block]:
    """Sorts a step's statements into those of each side, and the update, which needs both."""
    of_rows, of_columns = (variation(block, [*(a.var for a in axes), *accumulators]) for axes in (rows, columns))
    one_sided, update = list[ir.Statement](), list[ir.Statement]()
    operands: dict[bool, dict[ir.Expr, ir.Var]] = {False: {}, True: {}}

    def from_operands(expr: ir.Expr) -> ir.Expr:
        if of_rows.varies(expr) and of_columns.varies(expr):
            return replace(expr, args=tuple(map(from_operands, expr.args))) if isinstance(expr, ir.Op) else expr
        if variables_in(expr) <= {*kernel.scalars}:
            return expr
        side = operands[of_columns.varies(expr)]
        if expr not in side or any(var.mutable for var in variables_in(expr)):
            side[expr] = var = ir.Var("operand", expr.type)
            one_sided.append(ir.Let(var, expr))
            values[of_columns.varies(expr)].append(var)
        return side[expr]

    values: dict[bool, list[ir.Var]] = {False: [], True: []}
    checks: dict[bool, list[ir.Statement]] = {False: [], True: []}
    for statement in simplify_block(block):
        touched = defined_in((statement,)) | assigned_in((statement,)) | used_in((statement,))
        if is_suspicion(statement) and not (touched & of_rows.varying and touched & of_columns.varying):
            checks[bool(touched & of_columns.varying)].append(statement)
        elif not (touched & of_rows.varying and touched & of_columns.varying):
            one_sided.append(statement)
        elif isinstance(statement, ir.Let | ir.Assign):
            plain = ir.Assign(statement.var, statement.value) if isinstance(statement, ir.Assign) else statement
            update.append(map_expressions(plain, from_operands))
        elif is_suspicion(statement):
            raise Refused("a check depends on both of its sides")
        else:
            raise Refused("a load or a branch depends on both of its sides")
    given = {*values[False], *values[True], *accumulators, *kernel.scalars} | defined_in(tuple(update))
    if not used_in(tuple(update)) <= given or not all(0 < len(own) <= _MAX_OPERANDS for own in values.values()):
        raise Refused("its terms do not come from two sides")

    def side(axes: tuple[Axis, ...], is_columns: bool) -> Side:
        kept = tuple(values[is_columns])
        return Side(axes, remove_dead_code((*one_sided, *checks[is_columns]), kept), kept)

    return side(rows, False), side(columns, True), tuple(update)


def stage_operands(
    nest: Nest, name: str, loop_name: str, rows: Sequence[str], columns: Sequence[str], depth: int
) -> Nest:
    """`depth` is a power of two."""
    nest = movable(nest, name)
    stage, staging = unannotated(nest.stage(name)), Staging(loop_name, tuple(rows), tuple(columns), depth)
    if not rows or not columns or len({*rows, *columns}) < len(rows) + len(columns):
        raise Refused("each side needs axes of its own")
    Product(nest.kernel, stage, staging)
    return nest.replaced(stage, replace(stage, staging=staging))
