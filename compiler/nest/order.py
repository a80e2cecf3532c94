"""The order in which a fold combines its terms, which every schedule must realise; see `ir.Order`.

`by_runs` does the upper levels for any way of computing one run. `in_order` is the way that needs no help.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import TypeGuard

from krn.compiler import build, ir
from krn.compiler.nest.block_sums import in_blocks
from krn.compiler.nest.effects import has_loop
from krn.compiler.traverse import clone, map_blocks, perfect_nest, size, usual_statements
from krn.dsl import arithmetic
from krn.dsl.types import I64, Scalar

# An f32 sum of 10^9 terms then passes through fewer than 3,350 roundings, which keeps it within 2e-4.
RUN, PRODUCT_RUN, GROUP = 512, 1024, 1280
MATRIX_RUN = 2048  # of a `BlockSum` of 16 terms, which loses less than 2,048 roundings could
MAX_RUN = 1 << 13  # a multiple of the length of every run, on every back end
MAX_UNROLLED = 160  # statements
_BEST_SO_FAR = {"argmin": "lt", "argmax": "gt"}

# Gives statements that fold one run's loop, and the results. The loop's accumulators are not yet defined.
OneRun = Callable[[ir.For], tuple[ir.Block, Sequence[ir.Expr]]]


def is_fold(statement: ir.Statement) -> TypeGuard[ir.For]:
    return isinstance(statement, ir.For) and statement.fold is not None


def fold_of(loop: ir.For) -> ir.Fold:
    assert loop.fold
    return loop.fold


def is_exact(fold: ir.Fold) -> bool:
    """Whether every order gives the same bits."""
    rounds = fold.op in ("add", "mul") and any(total.type.is_float for total in fold.totals)
    return not rounds and not fold.combiner


def starts(fold: ir.Fold) -> list[ir.Expr]:
    """What a share of the terms begins from. A best so far may be counted any number of times."""
    if fold.op in _BEST_SO_FAR:
        return list(fold.totals)
    if fold.combiner:
        return [build.const(0, total.type) for total in fold.totals]
    return [identity(fold.op, total.type) for total in fold.totals]


def identity(op: str, type_: Scalar) -> ir.Const:
    """`min` and `max` pass over NaN, and so even an infinity would change a total that is one."""
    return build.const(nan if type_.is_float and op in ("min", "max") else arithmetic.identity(op, type_), type_)


def merged(fold: ir.Fold, into: Sequence[ir.Var], values: Sequence[ir.Expr]) -> ir.Block:
    """Combines another share's results into some accumulators."""
    if fold.combiner:
        return _by_function(fold.combiner, into, values)
    if fold.op not in _BEST_SO_FAR:
        return tuple(ir.Assign(var, build.op(fold.op, var, value)) for var, value in zip(into, values, strict=True))
    (best, position), (other, other_position) = into, values
    is_earlier = build.op("and", build.op("eq", other, best), build.op("lt", other_position, position))
    wins = build.op("or", build.op(_BEST_SO_FAR[fold.op], other, best), is_earlier)
    flag = ir.Var("wins", wins.type)
    pairs = zip(into, values, strict=True)
    return (ir.Let(flag, wins), *(ir.Assign(var, build.select(flag, value, var)) for var, value in pairs))


def _by_function(combiner: ir.Combiner, into: Sequence[ir.Var], values: Sequence[ir.Expr]) -> ir.Block:
    """What the function makes of an empty share is dropped."""
    (*totals, has_value), (*others, other_has_value), results = into, values, fresh(combiner.first)
    pairs = zip((*combiner.first, *combiner.second), (*results, *others), strict=True)
    return (
        *map(ir.Let, results, totals),
        *clone(combiner.body, dict(pairs)),
        *(
            ir.Assign(total, build.select(other_has_value, build.select(has_value, result, other), total))
            for total, other, result in zip(totals, others, results, strict=True)
        ),
        ir.Assign(has_value, build.op("or", has_value, other_has_value)),
    )


def fresh(variables: Sequence[ir.Var], mutable: bool = True) -> list[ir.Var]:
    return [replace(var, mutable=mutable) for var in variables]


def distances(lanes: int) -> Iterator[int]:
    """In turn, each lane takes in the one whose number differs in this bit."""
    return (lanes >> step for step in range(1, lanes.bit_length()))


def ranges_of(loop: ir.For) -> list[ir.For]:
    """The loops of a fold with several ranges, from the outermost."""
    ranges = perfect_nest(loop)
    totals = [own.fold and own.fold.totals for own in ranges]
    return ranges[: next((at for at, own in enumerate(totals) if own != totals[0]), None)]


def nested(ranges: Sequence[ir.For], body: ir.Block) -> ir.For:
    """Plain loops over a fold's ranges."""
    inner = (nested(ranges[1:], body),) if ranges[1:] else body
    return ir.For(ranges[0].var, ranges[0].begin, ranges[0].end, inner)


def unravel(block: list[ir.Statement], number: ir.Expr, extents: Sequence[ir.Expr]) -> list[ir.Expr]:
    """The indices that have a row-major number, which is not negative."""
    indices: list[ir.Expr] = []
    for extent in reversed(extents[1:]):
        rest = ir.Var("rest", I64)
        block.append(ir.Let(rest, build.quotient(number, extent)))
        indices.append(build.sub(number, build.mul(rest, extent)))
        number = rest
    return [number, *reversed(indices)] if extents else []


def flattened(loop: ir.For) -> ir.For:
    """A fold's ranges as one."""
    ranges = ranges_of(loop)
    if len(ranges) == 1:
        return loop
    step, lengths, block = replace(loop.var), list(map(build.length, ranges)), list[ir.Statement]()
    offsets = unravel(block, step, lengths)
    block += (ir.Let(own.var, build.add(own.begin, offset)) for own, offset in zip(ranges, offsets, strict=True))
    return ir.For(step, build.ZERO, build.product(lengths), (*block, *ranges[-1].body), loop.fold)


def usual_order(fold: ir.Fold) -> ir.Order:
    return ir.Order(1, (PRODUCT_RUN if fold.kind == "product" else RUN,))


def with_orders(block: ir.Block, order_of: Callable[[ir.Fold], ir.Order]) -> ir.Block:
    """Gives each fold the order that its device chooses, which must not depend on a launch."""

    def ordered(loop: ir.Statement) -> ir.Statement:
        if not is_fold(loop):
            return map_blocks(loop, lambda inner: with_orders(inner, order_of))
        fold, ranges = fold_of(loop), ranges_of(loop)
        body = with_orders(ranges[-1].body, order_of)
        # An unrolled range puts several terms into one iteration.
        terms = max(1, *(_updates(body, total) for total in fold.totals))
        order = order_of(fold)
        run = max(order.lanes * order.adjacent, order.runs[0] >> (terms - 1).bit_length())
        fold = replace(fold, order=replace(order, runs=(run, GROUP)))
        if (count := build.integer_value(build.product(map(build.length, ranges)))) is not None:
            fold = bounded(fold, count)
        for own in reversed(ranges):
            body = (replace(own, body=body, fold=fold),)
        return body[0]

    return tuple(map(ordered, block))


def bounded(fold: ir.Fold, max_terms: int) -> ir.Fold:
    """Without the levels and lanes that would hold only the identity."""
    order = fold.order
    if order.runs and (max_terms > order.runs[0] or fold.aligned):
        return fold
    lanes = min(order.lanes, 1 << (max(max_terms - 1, 0) // order.adjacent).bit_length())
    return replace(fold, order=ir.Order(lanes, (), order.adjacent if lanes > 1 else 1, order.block))


def _updates(body: ir.Block, total: ir.Var) -> int:
    return sum(isinstance(each, ir.Assign) and each.var is total for each in usual_statements(body))


@dataclass(frozen=True)
class Cascade:
    """The accumulators above a run's, from the lowest level."""

    fold: ir.Fold
    levels: list[list[ir.Var]]

    @staticmethod
    def of(fold: ir.Fold) -> Cascade:
        return Cascade(fold, [fresh(fold.totals) for _ in fold.order.runs])

    @property
    def variables(self) -> list[ir.Var]:
        return [var for level in self.levels for var in level]

    def start(self) -> ir.Block:
        return tuple(ir.Let(*pair) for level in self.levels for pair in zip(level, starts(self.fold), strict=True))

    def add(self, values: Sequence[ir.Expr], run: ir.Expr) -> ir.Block:
        """Takes in the results of the run with this number."""
        fold, (group, *top) = self.fold, self.levels
        if not top:
            return merged(fold, group, values)
        ends_group = build.op("eq", build.op("mod", build.add(run, 1), fold.order.runs[1]), 0)
        carry = (*merged(fold, top[0], group), *map(ir.Assign, group, starts(fold)))
        return (*merged(fold, group, values), ir.If(ends_group, carry))

    def finish(self, *last_run: ir.Expr) -> ir.Block:
        """Into the fold's own accumulators, with the results of a last run that has not been added."""
        levels = [*([last_run] if last_run else []), *self.levels]
        uppers = [*self.levels, self.fold.totals][0 if last_run else 1 :]
        return tuple(each for pair in zip(uppers, levels, strict=True) for each in merged(self.fold, *pair))


def origin_of(loop: ir.For) -> ir.Expr:
    """The value of the counter with which run 0 begins."""
    fold = fold_of(loop)
    if not (fold.aligned and fold.order.runs):
        return loop.begin
    return build.sub(loop.begin, build.op("mod", loop.begin, fold.order.runs[0] * GROUP))


def with_accumulators(loop: ir.For, own: Sequence[ir.Var]) -> ir.For:
    """A copy of a fold that updates other variables."""
    (copy,) = clone((loop,), dict(zip(fold_of(loop).totals, own, strict=True)))
    assert isinstance(copy, ir.For)
    return copy


def run_of(loop: ir.For, number: ir.Expr, block: list[ir.Statement]) -> ir.For:
    """One run of a fold with one range, which must not lie past its end."""
    fold, first = fold_of(loop), ir.Var("run_begin", I64)
    block.append(ir.Let(first, build.add(origin_of(loop), build.mul(number, fold.order.runs[0]))))
    begin = build.op("max", first, loop.begin) if fold.aligned else first
    end = build.add(first, build.op("min", build.sub(loop.end, first), fold.order.runs[0]))
    return replace(loop, begin=begin, end=end, fold=replace(fold, order=replace(fold.order, runs=())))


def run_numbers(loop: ir.For) -> tuple[ir.Expr, ir.Expr]:
    run, skipped = fold_of(loop).order.runs[0], build.sub(loop.begin, origin_of(loop))
    count = build.add(skipped, build.length(loop))
    end = build.parts(count, run) if run & run - 1 == 0 else build.pieces(count, run)
    return build.quotient(skipped, run), end


def by_runs(loop: ir.For, one_run: OneRun) -> ir.Block:
    """A whole fold with one range."""
    fold = fold_of(loop)
    if is_exact(fold) or not fold.order.runs:
        block, values = one_run(loop)
        return (*block, *merged(fold, fold.totals, values))
    if fold.ragged and not has_loop(loop.body):  # most rows are then short, and the levels would cost more than they do
        run = fold.order.runs[0]
        long, short = (replace(loop, fold=own) for own in (replace(fold, ragged=False), bounded(fold, run)))
        return (ir.If(build.op("gt", build.length(loop), run), by_runs(long, one_run), by_runs(short, one_run)),)
    cascade, number, body = Cascade.of(fold), ir.Var("run", I64), list[ir.Statement]()
    block, values = one_run(run_of(loop, number, body))
    runs = ir.For(number, *run_numbers(loop), (*body, *block, *cascade.add(values, number)))
    return (*cascade.start(), runs, *cascade.finish())


def with_run_tests(loop: ir.For) -> tuple[ir.Block, ir.For, ir.Block]:
    """A fold with one lane as the same loops, which test for a run's end; and what comes before and after them."""
    fold = fold_of(loop)
    if is_exact(fold):
        return (), nested(ranges_of(loop), ranges_of(loop)[-1].body), ()
    own, cascade, ranges = fresh(fold.totals), Cascade.of(fold), ranges_of(loop)
    body = clone(ranges[-1].body, dict(zip(fold.totals, own, strict=True)))
    if fold.order.runs:
        offsets = [build.sub(each.var, origin_of(each)) for each in ranges]
        term, run = build.row_major(offsets, list(map(build.length, ranges))), fold.order.runs[0]
        carry = (*cascade.add(own, build.quotient(term, run)), *map(ir.Assign, own, starts(fold)))
        body += (ir.If(build.op("eq", build.op("mod", term, run), run - 1), carry),)
    return (*map(ir.Let, own, starts(fold)), *cascade.start()), nested(ranges, body), cascade.finish(*own)


def in_order(loop: ir.For, max_unrolled: int = MAX_UNROLLED) -> ir.Block:
    """One fold as plain loops in one thread. Folds inside it stay. Lanes get a copy each, up to that size."""
    fold = fold_of(loop)
    if is_exact(fold):  # whose inner ranges are folds by themselves, and may get lanes
        return (replace(loop, fold=None),)
    if fold.order.block:
        return by_runs(flattened(loop), in_blocks)
    if len(ranges_of(loop)) > 1:
        before, plain, after = with_run_tests(loop)
        return (*before, plain, *after)
    lanes = fold.order.lanes
    if lanes == 1:
        return by_runs(loop, _in_one_lane)
    is_short = lanes * size(loop.body) <= max_unrolled
    return by_runs(loop, _in_variables if is_short else _in_an_array)


def without_folds(block: ir.Block, max_unrolled: int = MAX_UNROLLED) -> ir.Block:
    """Every fold that is left, in one thread."""
    result: list[ir.Statement] = []
    for statement in block:
        if is_fold(statement):
            result += without_folds(in_order(statement, max_unrolled), max_unrolled)
        else:
            result.append(map_blocks(statement, lambda inner: without_folds(inner, max_unrolled)))
    return tuple(result)


def _in_one_lane(loop: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
    own = fresh(fold_of(loop).totals)
    return (*map(ir.Let, own, starts(fold_of(loop))), replace(with_accumulators(loop, own), fold=None)), own


def in_rotation(loop: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
    """One run of a sum or product: each term goes to the first lane, which then moves to the end.

    That needs no test for each lane. The lanes end up rotated, which changes only the order of a merge's two operands.
    """
    fold = fold_of(loop)
    assert fold.order.adjacent == 1
    lanes, own = [fresh(fold.totals) for _ in range(fold.order.lanes)], fresh(fold.totals)
    term = with_accumulators(loop, own)
    moves = (
        ir.Assign(*pair) for to, of in zip(lanes, (*lanes[1:], own), strict=True) for pair in zip(to, of, strict=True)
    )
    return (
        *(ir.Let(*pair) for lane in lanes for pair in zip(lane, starts(fold), strict=True)),
        replace(term, body=(*map(ir.Let, own, lanes[0]), *term.body, *moves), fold=None),
        *_butterfly(fold, lanes),
    ), lanes[0]


def _butterfly(fold: ir.Fold, lanes: Sequence[Sequence[ir.Var]]) -> Iterator[ir.Statement]:
    for far in distances(len(lanes)):
        for at in range(far):
            yield from merged(fold, lanes[at], lanes[at + far])


def _in_variables(loop: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
    fold, turn, count = fold_of(loop), ir.Var("turn", I64), ir.Var("count", I64)
    lanes = [fresh(fold.totals) for _ in range(fold.order.lanes)]
    terms, adjacent = list[ir.Statement](), fold.order.adjacent
    for number, own in enumerate(lanes):
        offset, near = build.mul(build.add(build.mul(turn, len(lanes)), number), adjacent), ir.Var("near", I64)
        offset = build.add(offset, near) if adjacent > 1 else offset
        values = {loop.var: build.add(loop.begin, offset), **dict(zip(fold.totals, own, strict=True))}
        term = ir.If(build.op("lt", offset, count), clone(loop.body, values))
        terms.append(ir.For(near, build.ZERO, build.const(adjacent), (term,)) if adjacent > 1 else term)
    return (
        *(ir.Let(*pair) for own in lanes for pair in zip(own, starts(fold), strict=True)),
        ir.Let(count, build.length(loop)),
        ir.For(turn, build.ZERO, build.parts(count, len(lanes) * adjacent), tuple(terms)),
        *_butterfly(fold, lanes),
    ), lanes[0]


def _in_an_array(loop: ir.For) -> tuple[ir.Block, Sequence[ir.Expr]]:
    fold = fold_of(loop)
    lanes = build.const(fold.order.lanes)
    arrays = [ir.Memory("lanes", ir.Space.PRIVATE, total.type, (lanes,), (build.ONE,)) for total in fold.totals]

    def loads(lane: ir.Expr) -> tuple[list[ir.Var], ir.Block]:
        held, own = fresh(fold.totals, mutable=False), fresh(fold.totals)
        return own, (
            *(ir.Load(var, ir.Place(a, (lane,))) for var, a in zip(held, arrays, strict=True)),
            *map(ir.Let, own, held),
        )

    def stores(lane: ir.Expr, values: Sequence[ir.Expr]) -> ir.Block:
        return tuple(ir.Store(ir.Place(array, (lane,)), value) for array, value in zip(arrays, values, strict=True))

    at = ir.Var("lane", I64)
    block: list[ir.Statement] = [*map(ir.Allocate, arrays), ir.For(at, build.ZERO, lanes, stores(at, starts(fold)))]
    counter = replace(loop.var)
    share = build.op("shr", build.sub(counter, loop.begin), fold.order.adjacent.bit_length() - 1)
    lane = build.op("and", share, fold.order.lanes - 1)
    own, opening = loads(lane)
    term = clone(loop.body, {loop.var: counter, **dict(zip(fold.totals, own, strict=True))})
    block.append(ir.For(counter, loop.begin, loop.end, (*opening, *term, *stores(lane, own))))
    for distance in distances(fold.order.lanes):
        at = ir.Var("lane", I64)
        (here, first), (there, second) = loads(at), loads(build.add(at, distance))
        step = (*first, *second, *merged(fold, here, there), *stores(at, here))
        block.append(ir.For(at, build.ZERO, build.const(distance), step))
    results, closing = loads(build.ZERO)
    return (*block, *closing), results
