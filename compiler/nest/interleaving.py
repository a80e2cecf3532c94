"""A fold whose terms go to lanes or threads in turn, with its checks out of the way.

    for k in a..b { check(k); check(at[k]); total += x[at[k]]; }

becomes one test of `a..b`, and a loop whose lanes only note that a check failed. If either fails, the fold runs again
in one thread, which finds the first fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, expression
from krn.compiler.nest.order import OneRun, by_runs, fold_of, fresh, is_exact, merged, ranges_of, starts, without_folds
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.traverse import (
    MemoryAccess,
    assigned_in,
    changing_in,
    clone,
    defined_in,
    exits_of,
    is_fault_path,
    rewrite,
    usual_statements,
    variables_in,
)
from krn.dsl.types import BOOL, I64


@dataclass(frozen=True)
class Shares:
    """Each lane defines `own` as `starts`, and runs its terms. Then, for each of `order.distances`, it defines `others`
    as another lane's `own` and runs `merge`. That leaves the values of `results` in all of them.
    """

    own: tuple[ir.Var, ...]
    starts: tuple[ir.Expr, ...]
    others: tuple[ir.Var, ...]
    merge: ir.Block
    results: tuple[ir.Var, ...]
    may_fail: bool = False  # the last of each is then a flag, which is merged by `or`


# Runs a plain loop in lanes, and defines the shares' results.
InLanes = Callable[[ir.For, Shares], ir.Block]


def can_interleave(loop: ir.For, lanes: int) -> bool:
    """Whether this many lanes keep a fold's bits, and its body only loads, apart from its faults' paths."""
    fold, usual, own = fold_of(loop), usual_statements(loop.body), defined_in(loop.body)
    private = {each.memory for each in usual if isinstance(each, ir.Allocate)}
    return (
        (is_exact(fold) or fold.order.lanes == lanes)
        and len(ranges_of(loop)) == 1
        and not exits_of(loop.body)
        and not any(
            (isinstance(each, MemoryAccess) and not isinstance(each, ir.Load) and each.place.memory not in private)
            or (isinstance(each, ir.Assign) and each.var not in own and each.var not in fold.totals)
            for each in usual
        )
    )


def interleaved(loop: ir.For, in_lanes: InLanes, in_runs: Callable[[ir.For, OneRun], ir.Block] = by_runs) -> ir.Block:
    fold, failed = fold_of(loop), ir.Var("failed", BOOL, mutable=True)
    ranges = range_checks(loop)

    def noted(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.If) and is_fault_path(statement):
            return (ir.Assign(failed, build.op("or", failed, statement.condition)),)
        return (statement,)

    trusted = (ir.Let(each.var, ir.TRUE) if isinstance(each, ir.Let) and each in ranges else each for each in loop.body)
    body = rewrite(simplify_block(tuple(trusted)), noted)
    may_fail = failed in assigned_in(body)

    def one_run(run: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
        shared, count = (*fold.totals, *[failed] * may_fail), len(fold.totals)
        own, others, results = fresh(shared), fresh(shared, mutable=False), fresh(shared, mutable=False)
        merge = merged(fold, own[:count], others[:count])
        merge += tuple(ir.Assign(a, build.op("or", a, b)) for a, b in zip(own[count:], others[count:], strict=True))
        first = (*starts(fold), *[ir.FALSE] * may_fail)
        shares = Shares(tuple(own), first, tuple(others), merge, tuple(results), may_fail)
        (plain,) = clone((ir.For(run.var, run.begin, run.end, body),), dict(zip(shared, own, strict=True)))
        assert isinstance(plain, ir.For)
        note = (ir.Assign(failed, build.op("or", failed, result)) for result in results[count:])
        return (*in_lanes(plain, shares), *note), results[:count]

    usual = in_runs(loop, one_run)
    if not ranges and not may_fail:
        return usual
    earlier = fresh(fold.totals, mutable=False)
    again = (*map(ir.Assign, fold.totals, earlier), *without_folds(clone((loop,)), max_unrolled=0))
    return (
        ir.Let(failed, build.negate(build.all_of(dict.fromkeys(ranges.values())))),
        *map(ir.Let, earlier, fold.totals),
        ir.If(failed, (), usual, rare=True),
        ir.If(failed, again, rare=True),
    )


def range_checks(loop: ir.For) -> dict[ir.Let, ir.Expr]:
    """For each check of an index that steps with the loop, a test for all iterations. An empty loop may fail it."""
    changing = changing_in(loop)
    conditions = [each.condition for each in loop.body if isinstance(each, ir.If) and each.rare]
    definitions, found = Definitions(loop.body, ()), {}
    for statement in loop.body:
        match statement:
            case ir.Let(ok, ir.Op("inside", (index, extent))) if build.negate(ok) in conditions and index.type == I64:
                form = definitions.form(index)
                offset = expression(form.without(loop.var))
                if form.coefficient(loop.var) == 1 and changing.isdisjoint(variables_in(offset, extent)):
                    first, last = build.add(loop.begin, offset), build.add(build.sub(loop.end, 1), offset)
                    no_wrap = ir.TRUE if offset == build.ZERO else build.op("le", first, last)
                    found[statement] = build.all_of([build.op("ge", first, 0), no_wrap, build.op("lt", last, extent)])
    return found
