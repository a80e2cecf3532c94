"""Loops whose iterations go to adjacent threads in turn, and folds that keep their order while they do.

A warp, or a part of one, takes a run at a time. With fewer threads than lanes, each holds several lanes. With several
warps, each takes a run of its own, and all then add the runs' results in order. Halves go to a thread
eight at a time, so that it can load and store them at once where the rows are aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product

from krn.backends.cfamily.entry import WARP, Shuffle, Unrolled, WarpBarrier
from krn.backends.cfamily.lowering.addresses import buffer_accesses, cost
from krn.backends.cfamily.lowering.jamming import Item, Jam, jammed
from krn.backends.cfamily.lowering.loops import in_one_thread, rolled_if_rare
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.backends.cfamily.lowering.vectors import ADJACENT_HALVES
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import Interval, whole, within
from krn.compiler.intervals import interval
from krn.compiler.linear import expression, linear
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.faults import is_suspicion
from krn.compiler.nest.interleaving import Shares, interleaved, range_checks
from krn.compiler.nest.model import Stage
from krn.compiler.nest.order import RUN, Cascade, OneRun, distances, fold_of, fresh, is_exact, is_fold, merged
from krn.compiler.traverse import (
    MemoryAccess,
    assigned_in,
    blocks_of,
    clone,
    defined_by,
    defined_in,
    expressions_of,
    rewrite,
    rewrite_expressions,
    substitute,
    usual_statements,
    variables_in,
    walk,
)
from krn.compiler.uniformity import variation
from krn.dsl.types import BOOL, I32, I64, U32

_MAX_IN_FLIGHT = 16  # iterations that a thread loads for before it uses the first
_MAX_REGISTERS = 64  # that those loads take together
_FEW_REGISTERS = 32  # where they would take more: the row cannot be held anyway, and the rest would be spilled
_MAX_COST = 2400
_RAGGED_IN_FLIGHT = 4
RAGGED_LANES = 16
_MAX_HELD_ROUNDS = 2
RUN_OF_HALVES = 2 * RUN  # as many bytes as one of f32s


def has_halves(stage: Stage) -> bool:
    return any(is_fold(each) and fold_of(each).of_halves for each in walk(stage.body))


@dataclass(frozen=True)
class _Spread:
    """How a loop's iterations go to a team."""

    is_short: bool  # its bounds fit an i32
    adjacent: int = 1  # that a thread takes at a time
    is_aligned: bool = False  # it begins at a multiple of that
    is_whole: bool = False  # and ends at one
    may_skip: bool = False  # a thread's last items need not be jammed with the others


# Gives the statements for some of a thread's iterations.
_Together = Callable[[Jam], ir.Block]


def max_width(stage: Stage) -> int:
    """Of the threads that share a run. Ragged rows are mostly short, and so have fewer lanes."""
    folds = (fold_of(each) for each in walk(stage.body) if is_fold(each))
    is_ragged = any(fold.ragged and fold.kind == "row" for fold in folds)
    return RAGGED_LANES if is_ragged else WARP


def limits_in(writer: PhaseWriter, stage: Stage) -> dict[ir.Var, Interval]:
    limits = dict(writer.limits)
    for each in walk(stage.body):
        if isinstance(each, ir.Let) and each.var.type.is_integer and not each.var.mutable:
            limits[each.var] = interval(each.value, limits)
    return limits


class Team:
    """The threads that share a point."""

    def __init__(self, writer: PhaseWriter, stage: Stage, size: int, ragged_limit: int | None) -> None:
        """`ragged_limit` bounds the length of the first ragged fold."""
        self.writer, self.stage, self.size, self.ragged_limit = writer, stage, size, ragged_limit
        self.in_flight = (
            _MAX_IN_FLIGHT
            if not any(is_fold(each) and fold_of(each).ragged for each in walk(stage.body))
            else _RAGGED_IN_FLIGHT
        )
        self.width = min(size, max_width(stage))  # of the threads that share a run
        self.warps = size // self.width
        self.lane = writer.let("lane", build.cast(build.op("mod", writer.thread, self.width), I64))
        self.warp = writer.named(
            "warp", build.cast(build.op("div", writer.thread, self.width), I64) if self.warps > 1 else build.ZERO
        )
        self.leads = writer.let("leads", build.op("eq", build.op("mod", writer.thread, size), 0))
        self.limits = limits_in(writer, stage)
        self.has_halves = has_halves(stage)
        self.run = RUN_OF_HALVES if self.has_halves else RUN  # of a loop whose order is free
        # If not None, accesses are joined, and the code holds only where all of these do.
        self.conditions: dict[ir.Expr, None] | None = None

    def with_wide_accesses(self) -> Team:
        team = copy(self)
        team.conditions, team.in_flight = {}, 2 * self.in_flight
        return team

    def barrier(self) -> ir.Block:
        return (ir.Barrier() if self.size == self.writer.threads else WarpBarrier(lanes=self.size),)

    def loop(self, loop: ir.For) -> ir.Block:
        """One whose iterations are independent."""
        kernel, body = self.writer.kernel, in_one_thread(self.stage, loop.body)
        together = partial(jammed, kernel, body)
        spread = replace(self._spread(loop), may_skip=self.writer.machine.shuffles)
        return self._in_turns(replace(loop, body=body), self._max_length(loop), spread, together)

    def fold(self, loop: ir.For) -> ir.Block:
        """A check of data that need not come in order only raises its thread's flag."""
        failed, of_ranges = ir.Var("failed", BOOL, mutable=True), [build.negate(let.var) for let in range_checks(loop)]
        suspicions: list[ir.If] = []

        def noted(check: ir.Statement) -> ir.Block:
            if not isinstance(check, ir.If) or not is_suspicion(check) or check.condition in of_ranges:
                return (check,)
            suspicions.append(check)
            return (ir.Assign(failed, build.op("or", failed, check.condition)),)

        block = rewrite(self._fold(replace(loop, body=rewrite(loop.body, noted))), rolled_if_rare)
        return (ir.Let(failed, ir.FALSE), *block, replace(suspicions[0], condition=failed)) if suspicions else block

    def _fold(self, loop: ir.For) -> ir.Block:
        fold, longest = fold_of(loop), self._max_length(loop)
        if fold.ragged and self.ragged_limit is not None:
            longest, self.ragged_limit = min(longest, self.ragged_limit), None
        if is_exact(fold):
            return interleaved(loop, partial(self._exact, longest, self._spread(loop)))
        run = fold.order.runs[0] if fold.order.runs else RUN_OF_HALVES if fold.of_halves else RUN
        longest = longest if fold.order.runs else min(longest, run)
        in_lanes = partial(self._one_run, min(longest, run), self._spread(loop, fold.order.adjacent), fold)
        return interleaved(loop, in_lanes, partial(self._by_runs, longest, run))

    def _max_length(self, loop: ir.For) -> int:
        longest = interval(self._length(loop), self.limits)[1]
        return min(longest, dict(self.stage.lengths).get(loop.var.name, longest))

    def _length(self, loop: ir.For) -> ir.Expr:
        difference = expression(linear(loop.end) - linear(loop.begin))
        cannot_wrap = all(
            within(interval(bound, self.limits), (-(1 << 61), 1 << 61)) for bound in (loop.begin, loop.end)
        )
        return build.op("max", difference, 0) if cannot_wrap else build.length(loop)

    def _is_short(self, loop: ir.For) -> bool:
        return all(within(interval(bound, self.limits), whole(I32)) for bound in (loop.begin, loop.end))

    def _spread(self, loop: ir.For, adjacent: int | None = None) -> _Spread:
        """`adjacent` is given where the order of a fold fixes it."""
        is_short, scalars = self._is_short(loop), {*self.writer.kernel.scalars}
        if self.conditions is None or adjacent == 1 or not variables_in(loop.begin) <= scalars:
            return _Spread(is_short, adjacent or 1)
        bounds = (loop.begin, loop.end) if variables_in(loop.end) <= scalars else (loop.begin,)
        tests = [build.op("eq", build.op("and", bound, ADJACENT_HALVES - 1), 0) for bound in bounds]
        if tests[0] == ir.FALSE:
            return _Spread(is_short, adjacent or 1)
        tests = [test for test in tests if test != ir.FALSE]
        self.conditions |= dict.fromkeys(tests)
        return _Spread(is_short, ADJACENT_HALVES, is_aligned=True, is_whole=len(tests) > 1)

    # Iterations

    def _rounds(self, loop: ir.For, longest: int, run: int, each: Callable[[ir.For, ir.Expr], ir.Block]) -> ir.Block:
        """Each warp takes `run` iterations a round. `each` gets them as a loop, which may be empty, and the round."""
        length, round_ = ir.Var("length", I64), ir.Var("round", I64)

        def one_round(number: ir.Expr) -> ir.Block:
            first, count = ir.Var("first", I64), ir.Var("count", I64)
            offset = build.mul(build.add(build.mul(number, self.warps), self.warp), run)
            return (
                ir.Let(first, build.add(loop.begin, offset)),
                ir.Let(count, build.op("min", build.sub(length, offset), run)),
                *each(replace(loop, begin=first, end=build.add(first, count)), number),
            )

        rounds = max(1, -(-longest // (run * self.warps)))
        if rounds == 1 or (rounds <= _MAX_HELD_ROUNDS and loop.var.name in dict(self.stage.lengths)):
            # Out of a loop, what they load can be reused.
            body = tuple(statement for number in range(rounds) for statement in one_round(build.const(number)))
        else:
            body = (ir.For(round_, build.ZERO, build.pieces(length, run * self.warps), one_round(round_)),)
        known = self._length(loop)
        if longest <= I32.highest < interval(known, self.limits)[1] and self._is_short(loop):
            known = build.cast(build.cast(short_length(loop), I32), I64)
        return (ir.Let(length, known), *body)

    def _in_turns(self, loop: ir.For, longest: int, spread: _Spread, together: _Together) -> ir.Block:
        """All of a loop, by all warps."""
        share = partial(self._share, spread=spread, min_shares=1, together=together)
        # As one round, a loop has the masks of a fold in order, and so shares that one's loads.
        if self.warps == 1 and not (self.has_halves and longest <= self.run):
            return share(loop, self._length(loop), longest)
        return self._rounds(loop, longest, self.run, lambda own, _: share(own, _count(own), min(longest, self.run)))

    def _share(
        self, loop: ir.For, count: ir.Expr, longest: int, *, spread: _Spread, min_shares: int, together: _Together
    ) -> ir.Block:
        """One thread's shares of adjacent iterations. It takes a multiple of `min_shares` at once, or all."""
        adjacent, stride = spread.adjacent, spread.adjacent * self.width
        moving = variation(loop.body, [loop.var])
        accesses = (each for each in buffer_accesses(loop.body) if any(map(moving.varies, each.place.indices)))
        registers = sum({each.place: _registers(each, spread.is_aligned) for each in accesses}.values())
        needed = -(-longest // stride)
        room = min(1 if has_loop(loop.body) else self.in_flight, _MAX_COST // max(1, cost(tuple(_usual(loop.body)))))
        room = 1 << max(room, 1).bit_length() - 1
        if min(room, needed * adjacent) * registers > _MAX_REGISTERS:
            room = 1 << max(int(_FEW_REGISTERS / registers), 1).bit_length() - 1
        shares = min(max(min_shares, room // adjacent), max(needed, 1))
        turn, left, first = (ir.Var(name, I64) for name in ("turn", "left", "first"))
        skipped = build.add(build.mul(self.lane, adjacent), build.mul(turn, shares * stride) if shares < needed else 0)
        opening = [ir.Let(left, build.sub(count, skipped)), ir.Let(first, build.add(loop.begin, skipped))]
        if spread.is_short:
            opening = [replace(let, value=build.cast(build.cast(let.value, I32), I64)) for let in opening]
        items = []
        for start, near in product(range(0, shares * stride, stride), range(adjacent)):
            tested = start if spread.is_whole else start + near
            is_due = build.op("gt", left, tested) if tested or shares >= needed else ir.TRUE
            items.append(Item({loop.var: build.add(first, start + near)}, is_due))
        multiples = {first: adjacent} if spread.is_aligned else {}
        # Idle items compute too, so a warp skips the quarters that the row does not reach. That also saves registers.
        may_skip = spread.may_skip and spread.is_whole and shares == needed and shares % 4 == 0
        cuts = range(0, len(items) + 1, len(items) // (4 if may_skip else 1))
        block: ir.Block = ()
        for begin, end in reversed(list(pairwise(cuts))):
            block = (*self._jammed(items[begin:end], multiples, together), *block)
            block = (ir.If(items[begin].active, block),) if begin else (*opening, *block)
        if shares >= needed:  # without a branch around them, later loops can reuse these loads
            return block
        rest = build.sub(count, build.mul(self.lane, adjacent))
        return (
            ir.For(turn, build.ZERO, build.op("div", build.add(rest, shares * stride - 1), shares * stride), block),
        )

    def _jammed(self, items: Sequence[Item], multiples: dict[ir.Var, int], together: _Together) -> ir.Block:
        kernel = self.writer.kernel
        jam = Jam(items, kernel.aliased, multiples=multiples, outer=kernel.scalars)
        jam.vectors.only, jam.names_values = kernel.buffers, self.has_halves
        block = together(jam)
        if self.conditions is not None:
            self.conditions |= jam.vectors.conditions
        return block

    def _terms(self, loop: ir.For, lanes: Sequence[Sequence[ir.Var]], adjacent: int, jam: Jam) -> ir.Block:
        """The items go to the lanes in turn. The first lane has the loop's own accumulators."""
        body, items = in_one_thread(self.stage, loop.body), jam.items
        are_apart = adjacent == 1 and len(items) <= len(lanes)
        front, rest = (body, ()) if are_apart or _commutes(body, lanes[0]) else _loads_apart(body)
        own = (dict(zip(lanes[0], lanes[at // adjacent % len(lanes)], strict=True)) for at in range(len(items)))
        copies = [clone((*front, *rest), {**item.values, **totals}) for item, totals in zip(items, own, strict=True)]
        block = jam.merged([copy[: len(front)] for copy in copies])
        updates = (ir.If(item.active, copy[len(front) :]) for item, copy in zip(items, copies, strict=True))
        return (*block, *rewrite_expressions(tuple(updates), lambda expr: substitute(expr, jam.same)))

    # Folds

    def _exact(self, longest: int, spread: _Spread, loop: ir.For, shares: Shares) -> ir.Block:
        terms = self._in_turns(loop, longest, spread, partial(self._terms, loop, [shares.own], spread.adjacent))
        block = (*map(ir.Let, shares.own, shares.starts), *terms, *self._across_lanes(shares))
        if self.warps > 1:
            of_warp = fresh(shares.own, mutable=False)
            block += (*map(ir.Let, of_warp, shares.own), *map(ir.Assign, shares.own, shares.starts))
            block += self._across_warps(of_warp, lambda values, _: _merged(shares, shares.own, values))
        return (*block, *map(ir.Let, shares.results, shares.own))

    def _one_run(self, longest: int, spread: _Spread, fold: ir.Fold, loop: ir.For, shares: Shares) -> ir.Block:
        count = len(fold.totals)  # one flag for failed checks serves all lanes
        totals, flag = shares.own[:count], shares.own[count:]
        lanes = [shares.own, *((*fresh(totals), *flag) for _ in range(fold.order.lanes // self.width - 1))]
        together = partial(self._terms, loop, lanes, spread.adjacent)
        return (
            *map(ir.Let, shares.own, shares.starts),
            *(let for lane in lanes[1:] for let in map(ir.Let, lane[:count], shares.starts)),
            *self._share(loop, _count(loop), longest, spread=spread, min_shares=len(lanes), together=together),
            *(
                each
                for far in distances(len(lanes))
                for at in range(far)
                for each in merged(fold, lanes[at][:count], lanes[at + far][:count])
            ),
            *self._across_lanes(shares),
            *map(ir.Let, shares.results, shares.own),
        )

    def _by_runs(self, longest: int, run: int, loop: ir.For, one_run: OneRun) -> ir.Block:
        fold = fold_of(loop)
        # One run needs no levels above it: they would add it to the identity.
        cascade = Cascade.of(fold) if fold.order.runs and longest > run else Cascade(fold, [list(fold.totals)])
        flags: set[ir.Var] = set()

        def each_round(own: ir.For, number: ir.Expr) -> ir.Block:
            block, values = one_run(own)
            flags.update(assigned_in(block) - defined_in(block))
            if self.warps == 1:
                return (*block, *cascade.add(values, number))
            first = build.mul(number, self.warps)
            return (*block, *self._across_warps(values, lambda its, warp: cascade.add(its, build.add(first, warp))))

        block = self._rounds(loop, longest, run, each_round)
        if cascade.levels[0] != list(fold.totals):
            block = (*cascade.start(), *block, *cascade.finish())
        for flag in flags if self.warps > 1 else ():  # a check may have failed in one warp alone
            block += self._across_warps([flag], partial(_raised, flag))
        return block

    def _across_lanes(self, shares: Shares) -> ir.Block:
        """A butterfly, after which all threads of a run have its results."""
        block: list[ir.Statement] = []
        thread = build.cast(self.writer.thread, I64)
        slots = [] if self.writer.machine.shuffles else [self._slots(var, self.size) for var in shares.own]
        for distance in distances(self.width):
            others = fresh(shares.own, mutable=False)
            if slots:
                block += (
                    *(ir.Store(ir.Place(a, (thread,)), var) for a, var in zip(slots, shares.own, strict=True)),
                    ir.Barrier(),
                )
                there = build.op("xor", thread, distance)
                block += (
                    *(ir.Load(var, ir.Place(a, (there,))) for a, var in zip(slots, others, strict=True)),
                    ir.Barrier(),
                )
            else:
                pairs = zip(others, shares.own, strict=True)
                block += (Shuffle.of(other, own, distance, self.width) for other, own in pairs)
            block += _merged(shares, shares.own, others)
        return tuple(block)

    def _across_warps(
        self, values: Sequence[ir.Expr], take: Callable[[Sequence[ir.Var], ir.Expr], ir.Block]
    ) -> ir.Block:
        """All threads take in each warp's values, in order."""
        slots, warp = [self._slots(value, self.warps) for value in values], ir.Var("warp", I64)
        stores = tuple(
            ir.Store(ir.Place(array, (self.warp,)), value) for array, value in zip(slots, values, strict=True)
        )
        loads = [
            ir.Load(ir.Var("other", value.type), ir.Place(array, (warp,)))
            for array, value in zip(slots, values, strict=True)
        ]
        each = Unrolled(warp, build.ZERO, build.const(self.warps), (*loads, *take([load.var for load in loads], warp)))
        return (ir.If(build.op("eq", self.lane, 0), stores), ir.Barrier(), each, ir.Barrier())

    @staticmethod
    def _slots(value: ir.Expr, count: int) -> ir.Memory:
        return ir.Memory("slots", ir.Space.LOCAL, value.type, (build.const(count),), (build.ONE,))


def short_length(loop: ir.For) -> ir.Expr:
    """As a u32, where both bounds fit an i32."""
    return build.cast(build.sub(build.op("max", loop.end, loop.begin), loop.begin), U32)


def _registers(access: MemoryAccess, is_packed: bool) -> float:
    value = access.var if isinstance(access, ir.Load | ir.Atomic) else access.value
    return value.type.bits / 32 if is_packed else -(-value.type.bits // 32)


def _count(loop: ir.For) -> ir.Expr:
    """Of a loop from `Team._rounds`. It is negative past the end."""
    return expression(linear(loop.end) - linear(loop.begin))


def _raised(flag: ir.Var, others: Sequence[ir.Var], warp: ir.Expr) -> ir.Block:
    return (ir.Assign(flag, build.op("or", flag, others[0])),)


def _usual(block: ir.Block) -> list[ir.Statement]:
    return [each for each in usual_statements(block) if not blocks_of(each)]


def _merged(shares: Shares, into: Sequence[ir.Var], values: Sequence[ir.Expr]) -> ir.Block:
    return clone(shares.merge, dict(zip((*shares.own, *shares.others), (*into, *values), strict=True)))


def _commutes(body: ir.Block, accumulators: Sequence[ir.Var]) -> bool:
    """Whether iterations may take turns statement by statement: each accumulator is touched by one update alone."""
    for var in accumulators:
        users = [each for each in walk(body) if var in variables_in(*expressions_of(each)) or _assigns(each, var)]
        if not all(_assigns(each, var) for each in users) or (var.type.is_float and len(users) > 1):
            return False
    return not has_loop(body)


def _assigns(statement: ir.Statement, var: ir.Var) -> bool:
    return isinstance(statement, ir.Assign) and statement.var is var


def _loads_apart(body: ir.Block) -> tuple[ir.Block, ir.Block]:
    """What follows from the counter alone, and the rest."""
    front, rest, unknown = list[ir.Statement](), list[ir.Statement](), set[ir.Var | None](assigned_in(body))
    for each in body:
        is_pure = isinstance(each, ir.Let) or (
            isinstance(each, ir.Load) and each.place.memory.space != ir.Space.PRIVATE
        )
        if is_pure and unknown.isdisjoint({defined_by(each), *variables_in(*expressions_of(each))}):
            front.append(each)
        else:
            rest.append(each)
            unknown |= defined_in((each,))
    return tuple(front), tuple(rest)
