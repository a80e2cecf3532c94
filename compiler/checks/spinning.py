"""Ends the loops that a fault's substituted zero could keep running, and those that a wild bound takes past a buffer.

They are not ended at once, so that a short loop still has the result that its zeros give.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, linear
from krn.compiler.traverse import (
    changing_in,
    exits_of,
    expressions_of,
    has_barrier,
    map_blocks,
    used_in,
    variables_in,
    walk,
)
from krn.compiler.uniformity import Variation, variation
from krn.compiler.writer import Writer
from krn.dsl.types import I32, I64, U32, U64

_GRACE = 256  # iterations after a work-item's own fault
_PATIENCE = 1 << 16  # iterations before it asks whether another, whose zero may have reached it, has faulted

Poll = Callable[[Writer], ir.Expr]


def stop_spinning(kernel: ir.Kernel, faulted: ir.Var, poll: Poll) -> tuple[ir.Block, bool]:
    """The new body, and whether it polls for the faults of others."""
    stopper = _Stopper(kernel, faulted, poll, together=lambda loop: has_barrier(loop.body))
    body = stopper.block(kernel.body)
    if has_barrier(body) and _missed_barriers(kernel, body, faulted):
        # A barrier depends on what a loop computes. So a group leaves together every loop that it runs together.
        stopper = _Stopper(kernel, faulted, poll, together=lambda _: True)
        missed = _missed_barriers(kernel, stopper.block(kernel.body), faulted)
        apart = {
            stopper.loop_of[barrier.var]
            for barrier in missed
            if isinstance(barrier, ir.Collective) and barrier.var in stopper.loop_of
        }
        stopper = _Stopper(kernel, faulted, poll, together=lambda loop: id(loop) not in apart)
        body = stopper.block(kernel.body)
    return body, stopper.has_polled


def _missed_barriers(kernel: ir.Kernel, body: ir.Block, faulted: ir.Var) -> tuple[ir.Barrier | ir.Collective, ...]:
    seeds = [var for axis in kernel.axes for var in (axis.var, axis.local_id)]
    return variation(body, [faulted, *seeds]).divergent_barriers


class _Stopper:
    def __init__(
        self, kernel: ir.Kernel, faulted: ir.Var, poll: Poll, together: Callable[[ir.For | ir.Loop], bool]
    ) -> None:
        self.faulted, self.poll, self.together = faulted, poll, together
        statements = list(walk(kernel.body))
        self.tainted = variation(kernel.body, (each.var for each in statements if isinstance(each, ir.Require)))
        self.unsettled = _unsettled(kernel.body)
        loaded = (each.var for each in statements if isinstance(each, ir.Load))
        self.wild = variation(kernel.body, (var for var in loaded if var.type in (I64, U64)))
        self.communicates = has_barrier(kernel.body) or any(
            isinstance(each, ir.Atomic) and each.place.site is not None for each in statements
        )
        self.may_have_faulted = self.has_polled = False
        self.loop_of: dict[ir.Var, int] = {}  # for the result of each group's vote

    def block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for statement in block:
            is_loop = isinstance(statement, ir.For | ir.Loop)
            before = self.may_have_faulted
            inside = walk((statement,)) if is_loop and not before else (statement,)
            self.may_have_faulted |= any(isinstance(each, ir.Require) for each in inside)
            new = map_blocks(statement, self.block)
            if not (isinstance(statement, ir.For | ir.Loop) and isinstance(new, ir.For | ir.Loop)):
                result.append(new)
            elif self.may_have_faulted and _is_open_ended(statement) and self.may_be_misled(statement):
                result += self.counted(statement, new)
            elif before and isinstance(new, ir.For) and any(map(self.tainted.varies, (new.begin, new.end))):
                result += self.shortened(statement, new)
            elif isinstance(new, ir.For) and any(map(self.wild.varies, (linear(new.end) - linear(new.begin)).terms)):
                result += _within_its_axis(new)
            else:
                result.append(new)
        return tuple(result)

    def may_be_misled(self, loop: ir.For | ir.Loop) -> bool:
        exits = exits_of(loop.body)
        if self.unsettled is None or not exits:
            return True
        return bool(exits & self.unsettled.divergent_labels) or any(map(self.unsettled.varies, expressions_of(loop)))

    def agreed(self, out: Writer, loop: ir.For | ir.Loop, stops: ir.Expr) -> ir.Expr:
        if not self.together(loop):
            return stops
        vote = ir.Var("stops", I32)
        self.loop_of[vote] = id(loop)
        out.emit(ir.Collective(vote, "max", build.cast(stops, I32)))
        return build.op("ne", vote, 0)

    def shortened(self, original: ir.For | ir.Loop, loop: ir.For) -> ir.Block:
        out = Writer()
        last = build.op("min", loop.end, build.add(loop.begin, _PATIENCE))
        out.emit(
            replace(loop, end=out.let("end", build.select(self.agreed(out, original, self.faulted), last, loop.end)))
        )
        return out.draft.block

    def counted(self, original: ir.For | ir.Loop, loop: ir.For | ir.Loop) -> ir.Block:
        out, stopped = Writer(), ir.Label("stopped")
        laps = ir.Var("laps", U32, mutable=True)

        def every(period: int) -> ir.Expr:
            return build.op("eq", build.op("and", laps, period - 1), 0)

        out.emit(ir.Assign(laps, build.add(laps, 1)))
        with out.when(every(_GRACE), rare=True):
            stops = out.let("stops", self.faulted, mutable=True)
            if self.communicates:
                self.has_polled = True
                with out.when(every(_PATIENCE)):
                    out.emit(ir.Assign(stops, build.op("or", stops, self.poll(out))))
            out.emit(ir.If(self.agreed(out, original, stops), (ir.Exit(stopped),)))
        counted = replace(loop, body=out.draft.block + loop.body)
        return (ir.Let(laps, build.const(0, U32)), ir.Scope(stopped, (counted,)))


def _within_its_axis(loop: ir.For) -> ir.Block:
    """A loop that walks along an axis has faulted once it has had more turns than that has elements."""
    extent = _walked_extent(loop)
    if extent is None:
        return (loop,)
    out = Writer()
    most = build.add(extent, _PATIENCE)
    end, turns = out.let("end", loop.end, mutable=True), build.cast(build.sub(loop.end, loop.begin), U64)
    is_wild = build.op("and", build.op("gt", turns, build.cast(most, U64)), build.op("lt", loop.begin, loop.end))
    # A select would delay the end of every short row.
    out.emit(ir.If(is_wild, (ir.Assign(end, build.add(loop.begin, most)),), rare=True, kept=True))
    out.emit(replace(loop, end=out.let("end", end)))
    return out.draft.block


def _walked_extent(loop: ir.For) -> ir.Expr | None:
    """That of an axis on which each turn checks another index."""
    changing, definitions = changing_in(loop), Definitions(loop.body, ())
    for statement in takewhile(lambda own: not exits_of((own,)), loop.body if loop.var.type == I64 else ()):
        for test in build.conjuncts(statement.condition) if isinstance(statement, ir.Require) else ():
            match test:
                case ir.Op("inside", (index, extent)) if index.type == I64:
                    form = definitions.form(index)
                    others = variables_in(extent, *form.without(loop.var).terms)
                    if form.coefficient(loop.var) and changing.isdisjoint(others):
                        return extent
    return None


def _unsettled(body: ir.Block) -> Variation | None:
    """What a fault can change. None if that may be anything, as after a division by zero or a failed `assert`."""
    statements = list(walk(body))
    checks = {each.var for each in statements if isinstance(each, ir.Require)}
    if not checks <= used_in(body):
        return None
    loaded = (each.var for each in statements if isinstance(each, ir.Load) and each.place.memory.writable)
    return variation(body, (*checks, *loaded, *(each.var for each in statements if isinstance(each, ir.Collective))))


def _is_open_ended(loop: ir.For | ir.Loop) -> bool:
    if isinstance(loop, ir.Loop):
        return not loop.always_ends
    trips = build.integer_value(build.sub(loop.end, loop.begin))
    return bool(exits_of(loop.body)) and (trips is None or trips > _PATIENCE)
