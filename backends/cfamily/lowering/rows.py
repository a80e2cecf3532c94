"""A stage in which adjacent threads share each point: they split its bound loops, and all repeat the rest.

    top = max(x[r, c] for c);  for c { y[r, c] = x[r, c] - top; }

Each thread takes the same elements in every loop, so a row that needs one turn is loaded once and stays in registers.
The first thread alone has the effects outside those loops.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

from krn.backends.cfamily.entry import ALIGNED, ALL_THAT_FIT, WARP, underlying
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.common_work import without_common_work
from krn.backends.cfamily.lowering.layout import Layout, loop_counts
from krn.backends.cfamily.lowering.loops import in_one_thread
from krn.backends.cfamily.lowering.teams import Team, has_halves, limits_in, max_width, short_length
from krn.backends.cfamily.lowering.tiles import PhaseWriter
from krn.compiler import build, ir
from krn.compiler.interval_arithmetic import whole, within
from krn.compiler.intervals import interval
from krn.compiler.nest.distribution import lead_up
from krn.compiler.nest.effects import (
    Effect,
    Iterations,
    accumulators_of,
    carried_by,
    changed_arrays,
    leaves,
    loaded,
    storage,
    written,
)
from krn.compiler.nest.faults import is_suspicion
from krn.compiler.nest.interleaving import can_interleave
from krn.compiler.nest.model import Refused, Stage
from krn.compiler.nest.order import fold_of, is_fold
from krn.compiler.nest.reuse import without_repeated_loads
from krn.compiler.traverse import (
    accesses_in,
    blocks_of,
    clone,
    exits_of,
    map_blocks,
    usual_statements,
    walk,
)
from krn.dsl.types import I32

_RESIDENT_THREADS = 1024  # without a stated aim, the compiler saves registers and has few loads in flight
_LIGHT_COST = 40  # such a body mostly waits for its gathers, so more threads are worth fewer registers
_SHORT_TURNS = 4  # a ragged row that would take a few threads more turns than this gets a thread for each lane
_LONG_ROW = 2048  # and one that is longer than this to the whole block


def why_unshared(kernel: ir.Kernel, stage: Stage, loop: ir.For) -> str | None:
    """None if threads can split this loop of a stage."""
    if any(isinstance(each, ir.Atomic) for each in usual_statements(stage.body)):
        return "its work-item has an atomic, a push or a print"
    if not is_fold(loop):
        return Iterations(kernel, stage.body, loop).why_ordered()
    return None if can_interleave(loop, max(2, fold_of(loop).order.lanes)) else "its terms are added in order"


def team_size(kernel: ir.Kernel, stage: Stage) -> int:
    """How many threads share a point: a power of two."""
    counts = loop_counts(stage, "thread")
    loops = (each for each in usual_statements(stage.body) if isinstance(each, ir.For) and each.var.name in counts)
    wanted = max((counts[loop.var.name] for loop in loops if not why_unshared(kernel, stage, loop)), default=1)
    return 1 << wanted.bit_length() - 1


def lower_rows(writer: PhaseWriter, stage: Stage, size: int) -> None:
    width = max_width(stage)
    if size > width or not writer.machine.shuffles:
        size = writer.threads  # it meets at the block's barriers, so the block runs one point at a time
    length = _ragged_length(writer, stage) if size <= width < writer.threads else None
    if length is None:
        if size > WARP or (has_halves(stage) and writer.machine.shuffles):
            writer.min_blocks = max(writer.min_blocks, _RESIDENT_THREADS // writer.threads)
        _pass(writer, stage, size, Layout.of(stage, writer.threads // size))
        return
    # Each row gets a team that suits its length. The larger teams run only in the blocks that have rows for them.
    longest = writer.let("longest", build.const(0, I32), mutable=True)
    low, limits = -1, {size: _SHORT_TURNS * WARP} | {width: _LONG_ROW, writer.threads: I32.highest}
    found: ir.Expr = longest
    for team, high in limits.items():
        layout = Layout.of(stage, writer.threads // team)
        block, count = length
        suits = build.op("and", build.op("gt", count, low), build.op("le", count, high))
        note = (ir.Assign(longest, build.op("max", longest, count)),) if low < 0 else ()
        is_block, is_needed = team == writer.threads, build.op("gt", found, low) if low >= 0 else ir.TRUE
        with writer.when(is_needed), writer.apart() if is_block else nullcontext():
            _pass(writer, stage, team, layout, (*block, *note), suits, None if is_block else high)
        if low < 0:
            found = ir.Var("longest", I32)
            writer.emit(ir.Collective(found, "max", longest))
        low = high
    plain = tuple(each for each in usual_statements(stage.body) if not blocks_of(each))
    totals = (total for each in usual_statements(stage.body) if is_fold(each) for total in fold_of(each).totals)
    if cost(plain) <= _LIGHT_COST and sum(total.type.bits for total in totals) <= 32:
        writer.min_blocks = ALL_THAT_FIT


def _ragged_length(writer: PhaseWriter, stage: Stage) -> tuple[ir.Block, ir.Var] | None:
    """Statements that find the length of a point's first ragged fold, and may run at any time."""
    bound, count = loop_counts(stage, "thread"), ir.Var("length", I32, mutable=True)
    kernel, limits = writer.kernel, limits_in(writer, stage)
    for position, loop in enumerate(leaves(stage.body)):
        if isinstance(loop, ir.For) and loop.fold and loop.fold.ragged and loop.var.name in bound:
            is_short = all(within(interval(bound, limits), whole(I32)) for bound in (loop.begin, loop.end))
            length = build.cast(
                build.op("min", short_length(loop) if is_short else build.length(loop), I32.highest), I32
            )
            try:
                block = lead_up(kernel, stage.body, position, (ir.Assign(count, length),))
            except Refused:
                return None
            if loaded(kernel, block) & written(kernel, stage.body) or exits_of(block):
                return None
            return (ir.Let(count, build.const(0, I32)), *block), count
    return None


def _pass(
    writer: PhaseWriter,
    stage: Stage,
    size: int,
    layout: Layout,
    opening: ir.Block = (),
    condition: ir.Expr = ir.TRUE,
    ragged_limit: int | None = None,
) -> None:
    """Teams of one size run the tile's points that meet a condition."""
    teams = writer.threads // size
    number = build.op("div", writer.thread, size) if teams > 1 else build.const(0, writer.thread.type)
    positions, has_place = writer.positions(number, layout.threads, teams)
    team = Team(writer, stage, size, ragged_limit)

    def by(team: Team) -> ir.Block:
        shared = _Sharing(writer, stage, team).block(stage.body)
        body = in_one_thread(stage, without_repeated_loads(writer.kernel, shared, underlying))
        return without_common_work(writer.kernel, body) if team.has_halves else body

    if team.has_halves:
        wide = team.with_wide_accesses()
        aligned = clone(by(wide))
        body: ir.Block = (ir.If(build.all_of([ALIGNED, *(wide.conditions or ())]), aligned, by(team)),)
    else:
        body = by(team)
    with writer.when(has_place), writer.cut(layout.threads), writer.when(writer.holds(positions)):
        values = writer.at(positions)
        values |= {axis.var: writer.let(axis.name, values[axis.var]) for axis in stage.axes}
        # The opening repeats some of the body's definitions.
        writer.emit(*clone((*opening, ir.If(condition, clone(body))), values))


class _Sharing:
    def __init__(self, writer: PhaseWriter, stage: Stage, team: Team) -> None:
        self.kernel, self.team, self.totals = writer.kernel, team, accumulators_of(writer.kernel)
        names = loop_counts(stage, "thread")
        loops = (each for each in usual_statements(stage.body) if isinstance(each, ir.For) and each.var.name in names)
        self.shared = {loop.var for loop in loops if not why_unshared(self.kernel, stage, loop)}
        # Storage that one thread may write and another touch. In a split loop, each iteration keeps to its own.
        accesses = [each for each in accesses_in(stage.body) if each.place.memory.space != ir.Space.PRIVATE]
        users = [storage(self.kernel, each.place.memory) for each in accesses]
        stored = (storage(self.kernel, each.place.memory) for each in accesses if isinstance(each, ir.Store))
        self.contended = {memory for memory in stored if users.count(memory) > 1}
        writer.shares_writes |= bool(self.contended & written(self.kernel, stage.body))

    def _has_effect(self, statement: ir.Statement) -> bool:
        if is_suspicion(statement):
            return False
        if isinstance(statement, Effect):
            return statement.place.memory.space != ir.Space.PRIVATE
        if isinstance(statement, ir.Assign):
            return statement.var in self.totals
        return any(self._has_effect(inner) for block in blocks_of(statement) for inner in block)

    def _fenced(self, statement: ir.Statement, block: ir.Block) -> ir.Block:
        fence = self.team.barrier() if written(self.kernel, (statement,)) & self.contended else ()
        return (*fence, *block, *fence)

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(new for old in block for new in self.statement(old))

    def statement(self, statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.For) and statement.var in self.shared:
            return self.team.fold(statement) if statement.fold else self._fenced(statement, self.team.loop(statement))
        if any(isinstance(each, ir.For) and each.var in self.shared for each in walk((statement,))):
            return (map_blocks(statement, self.block),)
        if not self._has_effect(statement):
            return (statement,)
        if isinstance(statement, ir.Atomic):  # on a fault's path, where the others need not know its result
            leads = build.op("and", self.team.leads, statement.place.when)
            return (replace(statement, place=replace(statement.place, when=leads)),)
        if carried_by(self.kernel, statement) or exits_of((statement,)) or changed_arrays((statement,)):
            return (map_blocks(statement, self.block),)
        return self._fenced(statement, (ir.If(self.team.leads, (statement,)),))
