"""A stage whose points each run in one thread.

A thread may take several: adjacent ones for 16-byte accesses, and rows that share a stencil's loads.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from itertools import product
from math import prod

from krn.backends.cfamily.entry import ALIGNED, WARP, Rolled
from krn.backends.cfamily.lowering.addresses import buffer_accesses, cost
from krn.backends.cfamily.lowering.common_work import without_common_work
from krn.backends.cfamily.lowering.jamming import Item, Jam, jammed
from krn.backends.cfamily.lowering.layout import Layout, loop_counts
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.tiles import Offsets, PhaseWriter
from krn.backends.cfamily.lowering.vectors import ADJACENT_HALVES
from krn.compiler import build, ir
from krn.compiler.nest.effects import has_loop
from krn.compiler.nest.model import Axis, Stage, Temporary, with_body
from krn.compiler.traverse import clone
from krn.dsl.types import I64, is_half

_RESIDENT_THREADS = 512  # on a multiprocessor, which limits each one's registers
_STREAM_LOADS = 16
_FETCH_COST = 24
_MAX_BLOCKS = 16  # that every multiprocessor holds
_LARGE_BLOCK = 256  # one of a wide stencil, whose threads share loads through the cache and need fewer registers


def lower_points(writer: PhaseWriter, stage: Stage) -> None:
    layout = Layout.of(stage, writer.threads)
    positions, has_place = writer.positions(writer.thread, layout.threads, writer.threads)
    stage = with_body(stage, lambda body: in_one_thread(stage, body))
    with writer.when(has_place), writer.cut(layout.sizes):
        if prod(layout.items.values()) == 1:
            writer.emit(ir.If(writer.holds(positions), clone(stage.body, writer.at(positions))))
            if loop_counts(stage, "unroll") and writer.threads >= WARP:
                # Without a stated aim, the compiler saves registers and overlaps few iterations.
                writer.min_blocks = max(writer.min_blocks, min(_MAX_BLOCKS, _RESIDENT_THREADS // writer.grid.threads))
        elif _takes_halves_in_turn(writer, stage, layout):
            _halves_in_turn(writer, stage, layout, positions)
        else:
            loads = _Coarsening(writer, stage, layout).emit(positions)
            if len(stage.axes) == 1 and loads <= _STREAM_LOADS and not has_loop(stage.usual_body):
                return  # a plain stream does best with the fewest registers
            threads = _RESIDENT_THREADS * (2 if len(stage.axes) > 2 and writer.grid.threads >= _LARGE_BLOCK else 1)
            writer.min_blocks = max(writer.min_blocks, threads // writer.grid.threads)


def _moves_halves(stage: Stage) -> bool:
    return any(is_half(each.place.memory.element) for each in buffer_accesses(stage.body))


def _takes_halves_in_turn(writer: PhaseWriter, stage: Stage, layout: Layout) -> bool:
    """As the stage after a row's folds does, whose tile may begin anywhere."""
    is_loose = writer.spans[list(layout.items)[-1]].multiple == 1 and layout.vector == prod(layout.items.values())
    return is_loose and layout.vector % ADJACENT_HALVES == 0 and not stage.interior and _moves_halves(stage)


def _halves_in_turn(writer: PhaseWriter, stage: Stage, layout: Layout, positions: Offsets) -> None:
    """Threads take vectors in turn where the tile holds whole ones, and else single points, a few at a time."""
    kernel, last, turn = writer.kernel, list(layout.items)[-1], ir.Var("turn", I64)
    span, threads = writer.spans[last], layout.threads[last]

    def thread(first: ir.Expr, shares: int, adjacent: int) -> tuple[ir.Block, Jam]:
        with writer.into() as own:
            values, items = writer.at(positions), list[Item]()
            start = writer.let(last.name, build.add(span.origin, first))
            for offset in range(0, shares * adjacent * threads, adjacent * threads):
                active = writer.named("active", writer.holds({**positions, last: build.add(first, offset)}))
                items += (Item(values | {last.var: build.add(start, offset + at)}, active) for at in range(adjacent))
            jam = Jam(items, kernel.aliased, multiples={start: adjacent} if adjacent > 1 else {}, outer=kernel.scalars)
            jam.vectors.only, jam.names_values = kernel.buffers, True
            writer.emit(*without_common_work(kernel, jammed(kernel, stage.body, jam)))
        return own.block, jam

    vectors = layout.vector // ADJACENT_HALVES
    wide, jam = thread(build.mul(positions[last], ADJACENT_HALVES), vectors, ADJACENT_HALVES)
    single, _ = thread(build.add(build.mul(turn, ADJACENT_HALVES * threads), positions[last]), ADJACENT_HALVES, 1)
    are_whole = (build.op("eq", build.op("and", end, ADJACENT_HALVES - 1), 0) for end in (span.origin, span.count))
    otherwise = Rolled(turn, build.ZERO, build.const(vectors), single)
    writer.emit(ir.If(build.all_of([ALIGNED, *are_whole, *jam.vectors.conditions]), wide, (otherwise,)))


class _Coarsening:
    def __init__(self, writer: PhaseWriter, stage: Stage, layout: Layout) -> None:
        self.writer, self.stage, self.layout, self.items = writer, stage, layout, layout.items
        self.last = list(layout.items)[-1]

    def emit(self, positions: Offsets) -> int:
        """Gives the number of a thread's loads."""
        writer, last, lanes = self.writer, self.last, self.layout.vector
        firsts = {axis: build.mul(positions[axis], count) for axis, count in self.items.items()}
        # Where rows are not aligned, a thread's points lie a tile's width apart, so that a warp's are adjacent.
        apart, step = firsts | {last: positions[last]}, self.layout.threads[last]
        block, plain = self.thread(apart, step)
        if lanes > 1 and writer.spans[last].multiple % lanes == 0:
            adjacent, jam = self.thread(firsts, 1, lanes)
            if jam.vectors.joined > 2 * jam.vectors.scattered:
                is_aligned = build.all_of([ALIGNED, writer.spans[last].is_multiple, *jam.vectors.conditions])
                block = (ir.If(is_aligned, adjacent, block),)
        writer.emit(*block)
        if self.stage.interior and len(firsts) > 1:
            # Points at a row's end then go to different threads.
            steps = dict.fromkeys(firsts, 1) | {last: step}
            inside: list[ir.Expr] = []
            for axis, count in self.items.items():
                ends = (build.add(apart[axis], offset) for offset in (0, (count - 1) * steps[axis]))
                inside += (self.in_interior(axis, writer.at({axis: end})[axis.var]) for end in ends)
            writer.emit(ir.If(build.negate(build.all_of(inside)), self.one_by_one(apart, steps, skip_interior=True)))
        return plain.load_count

    def in_interior(self, axis: Axis, coordinate: ir.Expr) -> ir.Expr:
        if not self.stage.interior:
            return ir.TRUE
        begin, end = self.stage.interior.bounds[self.stage.axes.index(axis)]
        return build.op("and", build.op("ge", coordinate, begin), build.op("lt", coordinate, end))

    def thread(self, firsts: Offsets, step: int, lanes: int = 1) -> tuple[ir.Block, Jam]:
        """`step` is the distance between points on the last axis."""
        writer, kernel, body = self.writer, self.writer.kernel, self.stage.usual_body
        steps, outer = dict.fromkeys(firsts, 1) | {self.last: step}, writer.at({})
        with writer.into() as opening:
            starts = {axis: writer.let(axis.name, writer.at(firsts)[axis.var]) for axis in firsts}
            along_axes = []
            for axis, count in self.items.items():
                own, named = [], cache(partial(writer.named, "active"))
                for offset in range(0, count * steps[axis], steps[axis]):
                    is_whole = lanes > 1 and writer.spans[axis].is_multiple != ir.TRUE  # its lanes all exist, or none
                    exists = writer.holds({axis: build.add(firsts[axis], 0 if is_whole else offset)})
                    at = build.add(starts[axis], offset)
                    own.append((at, named(build.op("and", exists, self.in_interior(axis, at)))))
                along_axes.append(own)
        items = []
        for point in product(*along_axes):
            values = {axis.var: at for axis, (at, _) in zip(self.items, point, strict=True)}
            items.append(Item(outer | values, build.all_of(active for _, active in point)))
        multiples = {starts[self.last]: lanes} if lanes > 1 else {}
        if len(firsts) == 1:  # only the ends lack some points, and a vector there could leave the buffer
            jam = Jam([Item(item.values) for item in items], kernel.aliased, True, multiples, kernel.scalars)
            rest = self.one_by_one(firsts, steps, skip_interior=False)
            everyone = build.all_of(active for _, active in along_axes[0])
            return (*opening.block, ir.If(everyone, jammed(kernel, body, jam), rest)), jam
        jam = Jam(items, kernel.aliased, True, multiples, kernel.scalars)
        someone = build.all_of(build.any_of(active for _, active in own) for own in along_axes)
        block: ir.Block = (ir.If(someone, jammed(kernel, body, jam)),)
        if _is_fetch(body) or (lanes > 1 and _moves_halves(self.stage)):
            # Masks take the few predicate registers, for which the assembler then waits for each load in turn.
            whole = Jam([Item(item.values) for item in items], kernel.aliased, True, multiples, kernel.scalars)
            everyone = build.all_of(active for own in along_axes for _, active in own)
            block = (ir.If(everyone, jammed(kernel, body, whole), block),)
        return (*opening.block, *block), jam

    def one_by_one(self, firsts: Offsets, steps: Mapping[Axis, int], skip_interior: bool) -> ir.Block:
        writer, count, turn = self.writer, prod(self.items.values()), ir.Var("turn", I64)
        with writer.into() as body:
            places = writer.positions(turn, self.items, count)[0]
            offsets = {axis: build.add(first, build.mul(places[axis], steps[axis])) for axis, first in firsts.items()}
            values = writer.at(offsets)
            values |= {axis.var: writer.let(axis.name, values[axis.var]) for axis in firsts}
            is_done = build.all_of(self.in_interior(axis, values[axis.var]) for axis in firsts)
            is_due = build.op("and", writer.holds(offsets), build.negate(is_done) if skip_interior else ir.TRUE)
            writer.emit(ir.If(is_due, clone(self.stage.body, values)))
        return ((ir.For if skip_interior else Rolled)(turn, build.ZERO, build.const(count), body.block),)


def _is_fetch(body: ir.Block) -> bool:
    """Whether it does little but load from buffers, as a stage does for a later one."""
    own = [each for each in buffer_accesses(body) if not isinstance(each.place.memory, Temporary)]
    return bool(own) and all(isinstance(each, ir.Load) for each in own) and cost(body) <= _FETCH_COST
