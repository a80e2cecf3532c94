"""Inspectors for a tiled loop. A pipeline has no checks, so those that depend on data are made once, before it.

    failed = false
    for each launch with such checks:   make them for all work-items, and for all turns if they depend on the turn
    for each sparse launch:             list its work-items by their positions
    if not failed:                      the tiled passes

After a failure the launches run as they were, and report the fault themselves. Positions that move with the turn are
listed again before each pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.instance import Instance
from krn.compiler.nest.listings import FIRST_WORD, Listing, Table
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.fusion.binding import Bounds, View, buffers_in
from krn.compiler.program.fusion.kernels import assemble
from krn.compiler.program.fusion.stencils.region import FAILS, Region, Sweep, blaming
from krn.compiler.program.fusion.stencils.sparse import SparsePiece
from krn.compiler.program.fusion.target import Target
from krn.compiler.signature import SMALL
from krn.compiler.traverse import clone, rewrite, used_in
from krn.compiler.writer import Writer
from krn.dsl.types import BOOL, I32, I64

_POSITIONS_FOR_AN_ENTRY = 128  # at least; more entries take longer than the stencils
_MAX_MOVING = 1 << 14  # entries in a turn
_MAX_PASSED = 2048  # entries that an insertion passes; only very many at one position come to that


@dataclass(frozen=True)
class _Limits:
    bin_bits: int
    min_points: int = 0
    cells_for_one: int = 1  # that has entries, at least


def _limits_of(target: Target, axes: int) -> _Limits:
    """A CPU goes through a row's bins. On a GPU each point goes through its own, so a tile with entries is slow."""
    if target.forced_tile or target.backend == "cpu":
        return _Limits(2 if target.forced_tile else 9)
    return _Limits(4, 20 << 20, 64) if axes < 3 else _Limits(4, 1 << 27, 256)


@dataclass(frozen=True)
class _Listed:
    piece: SparsePiece
    table: Table
    buffer: str
    size: str  # the host's variable
    locating: list[ir.Block]  # for each group

    @property
    def entries(self) -> ir.Expr:
        return _entries(self.piece)


def _entries(piece: SparsePiece) -> ir.Expr:
    """In one turn."""
    return build.mul(build.product(build.sub(end, begin) for begin, end in piece.sweep.domain), len(piece.groups))


class Surveys:
    def __init__(self, region: Region, pieces: Sequence[SparsePiece], lengths: Sequence[ir.Expr]) -> None:
        """Raises `Refused`. The `lengths` are those of the pipeline's domain."""
        self._region, self._context, self._lengths = region, region.context, tuple(lengths)
        self._limits = _limits_of(region.context.target, len(lengths))
        self._position = [ir.Var("position", I64, mutable=True) for _ in lengths]
        self._sweeps: dict[Sweep, list[_Listed]] = {}
        self._moving: set[Sweep] = set()
        self._tables: dict[SparsePiece, Table] = {}
        for sweep in region.surveyed:
            with blaming(sweep.launch):
                self._add(sweep, [piece for piece in pieces if piece.sweep is sweep])

    def __bool__(self) -> bool:
        return bool(self._sweeps)

    @property
    def min_points(self) -> int:
        return self._limits.min_points if self._all else 0

    def table(self, piece: SparsePiece) -> Table:
        return self._tables[piece]

    def moves(self, piece: SparsePiece) -> bool:
        return piece.sweep in self._moving

    def _add(self, sweep: Sweep, pieces: list[SparsePiece]) -> None:
        region, names = self._region, self._region.names
        locating = [[own.locating(each, self._lengths, self._position, FAILS) for each in own.groups] for own in pieces]
        code = (*sweep.checks, *(statement for own in locating for block in own for statement in block))
        if changing := sorted({names.views[own].buffer for own in buffers_in(code, ir.Load)} & region.changing):
            needs = "has an index or a check that depends" if pieces else "needs a check that depends"
            raise Refused(f"{needs} on {changing[0]}, which the loop changes")
        used = used_in(code)
        if region.turn in used:
            if not pieces and not used.isdisjoint(sweep.axes) and len(sweep.axes) >= region.axes:
                raise Refused("needs a check for each position in each turn")
            self._moving.add(sweep)
        elif twin := next((own for own in self._sweeps if own.launch is sweep.launch), None):
            self._tables |= {piece: own.table for piece, own in zip(pieces, self._sweeps[twin], strict=True)}
            return
        self._sweeps[sweep] = [self._listed(*pair) for pair in zip(pieces, locating, strict=True)]

    def _listed(self, piece: SparsePiece, locating: list[ir.Block]) -> _Listed:
        context, names = self._context, self._region.names
        buffer = context.temporary(
            f"{'receivers' if piece.is_sink else 'sources'}_{piece.sweep.launch.span.line}", I32, 1
        )
        size = context.fresh(f"{buffer}_size")
        memory = names.memory(View(buffer, (), I32, (names.scalar(size),)))
        words = FIRST_WORD + len(piece.words(0, self._region.turn if self.moves(piece) else None))
        self._tables[piece] = Table(Listing(memory.name, self._lengths, self._limits.bin_bits, words), memory)
        return _Listed(piece, self._tables[piece], buffer, size, locating)

    def uses(self) -> ir.Block:
        """Code that names each listing, so that the pipeline's kernel takes them all."""
        out = Writer()
        for own in self._all:
            own.table.load(out, build.ZERO)
        return out.draft.block

    def note(self) -> str:
        lines = sorted({sweep.launch.span.line for sweep in self._sweeps})
        text = f"; the data for line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))} is inspected first" * bool(
            lines
        )
        most = f", and may list one position in {_POSITIONS_FOR_AN_ENTRY}"
        most += f", in at most 1/{self._limits.cells_for_one} of the grid's cells" * self._limits_cells
        return text + most * bool(self._all)

    # The host's part

    @property
    def _all(self) -> list[_Listed]:
        return [own for listed in self._sweeps.values() for own in listed]

    def _size(self, listed: _Listed, depth: int) -> Formula:
        entries = build.mul(listed.entries, depth if self.moves(listed.piece) else 1)
        return self._region.names.formula(listed.table.listing.size(entries))

    @property
    def _limits_cells(self) -> bool:
        return self._limits.cells_for_one > 1

    def _max_cells(self, listed: _Listed) -> ir.Expr:
        return build.op("div", build.product(listed.table.listing.cells), self._limits.cells_for_one)

    def fits(self, depth: int) -> list[Formula]:
        """Whether the entries are few enough."""
        formula, conditions = self._region.names.formula, list[Formula]()
        most = ("div", formula(build.product(self._lengths)), _POSITIONS_FOR_AN_ENTRY)
        for sweep, listed in self._sweeps.items():
            # What the host knows of a launch's domain holds only in the turns that make it.
            count: ir.Expr = build.ONE
            for begin, end in sweep.domain if listed or sweep.condition != ir.TRUE else ():
                count = build.mul(count, build.sub(end, begin))
                conditions += ("ge", formula(begin), -SMALL), ("lt", formula(begin), formula(end))
                conditions += ("le", formula(end), SMALL), ("le", formula(count), SMALL)
        for own in self._all:
            conditions += [("le", formula(own.entries), most)] * (not self._context.target.forced_tile)
            if self.moves(own.piece):
                conditions += [("le", formula(own.entries), _MAX_MOVING)]
                conditions += [("le", formula(own.entries), formula(self._max_cells(own)))] * self._limits_cells
            conditions += [("le", self._size(own, depth), SMALL)]
        return list(map(Facts({}).simplified, conditions))

    def bytes_at_a_position(self) -> int:
        """At most, but for a little that moving entries may take."""
        return len(self._all)

    def around(self, passes: host.Block, turns: Formula, depth: int) -> host.Block:
        """The passes take so many `turns` in all, from the one that the loop's variables have here."""
        if not self:
            return passes
        context, block = self._context, list[host.Statement]()
        cell, failed = context.temporary("failed", BOOL, 0, is_cell=True), context.fresh("has_failed")
        block += host.Allocate(cell, ()), host.Fill(cell)
        for own in self._all:
            block += host.Set(own.size, self._size(own, depth)), host.Allocate(own.buffer, (own.size,))
            block += [host.Fill(own.buffer)] * (not self.moves(own.piece))
        block += (self._launch(sweep, turns, cell) for sweep in self._sweeps)
        frees = (host.Free(own.buffer) for own in self._all)
        return *block, host.Fetch(failed, cell), host.If(("eq", failed, 0), passes), *frees

    def before_a_pass(self, turns: Formula) -> host.Block:
        moving = {sweep: listed for sweep, listed in self._sweeps.items() if listed and sweep in self._moving}
        fills = (host.Fill(own.buffer) for listed in moving.values() for own in listed)
        return *fills, *(self._launch(sweep, turns, None) for sweep in moving)

    # The kernels

    def _launch(self, sweep: Sweep, turns: Formula, cell: str | None) -> host.Launch:
        """With a `cell` it checks, and lists what does not move. Without, it lists what does."""
        region, names, out, moves = self._region, self._region.names, Writer(), sweep in self._moving
        domain = dict[ir.Var, Bounds]({region.turn: (build.ZERO, names.scalar(turns))} if moves else {})
        used = used_in(sweep.checks)
        domain |= {
            var: own for var, own in zip(sweep.axes, sweep.domain, strict=True) if self._sweeps[sweep] or var in used
        }
        axes = [replace(var) for var in domain]
        # Later work-items get lesser keys, and on a CPU are inserted first.
        for var, own, (begin, end) in zip(domain, axes, domain.values(), strict=True):
            out.emit(ir.Let(var, build.sub(build.sub(build.add(begin, end), 1), own) if self._sweeps[sweep] else own))
        offsets = [build.sub(own, begin) for own, (begin, _) in zip(axes, domain.values(), strict=True)]
        item = build.row_major(offsets, [build.sub(end, begin) for begin, end in domain.values()])
        out.emit(ir.Let(FAILS, ir.FALSE))
        with out.when(sweep.condition if moves else ir.TRUE):
            out.emit(*_in_bounds(sweep.checks if cell else ()))
            for listed in self._sweeps[sweep]:
                self._list(out, listed, item, inserts=(cell is None) == moves)
        if cell:
            out.emit(
                ir.If(FAILS, (ir.Store(ir.Place(names.memory(View(cell, (), BOOL, ())), ()), ir.TRUE),), rare=True)
            )
        launch = replace(sweep.launch, loops=sweep.launch.loops[:-1])
        name = f"{self._context.kernels[launch.kernel].signature.name[:60]}_survey"
        made = assemble(names, name, launch.span, axes, list(domain.values()), simplify_block(clone(out.draft.block)))
        launch = self._context.launch(made, Instance.of_prepared(made.kernel, made.signature), launch)
        self._context.surveys.add(launch.kernel)
        return launch

    def _list(self, out: Writer, listed: _Listed, item: ir.Expr, inserts: bool) -> None:
        piece, turn = listed.piece, self._region.turn if self.moves(listed.piece) else None
        for rank, (number, locating) in enumerate(reversed(list(enumerate(listed.locating))), 1):
            key = out.let("key", build.add(build.mul(item, len(piece.groups)), rank))
            # A work-item that touches no field may stand anywhere.
            anywhere = (*[build.ZERO] * (len(self._lengths) - 1), build.op("mod", key, self._lengths[-1]))
            position = [out.let("position", own, mutable=True) for own in anywhere]
            out.emit(*_in_bounds(clone(locating, dict(zip(self._position, position, strict=True)))))
            if inserts:
                passed = listed.table.insert(out, key, position, piece.words(number, turn))
                is_crowded = build.op("gt", listed.table.occupy(out, position), self._max_cells(listed))
                out.emit(ir.Assign(FAILS, build.any_of([FAILS, is_crowded, build.op("gt", passed, _MAX_PASSED)])))


def _in_bounds(block: ir.Block) -> ir.Block:
    """A launch's proofs hold only in the turns that make it, and after its earlier checks."""

    def guarded(load: ir.Statement) -> ir.Block:
        if not isinstance(load, ir.Load):
            return (load,)
        place, memory = load.place, load.place.memory
        axes = zip(place.indices, memory.extents, memory.borders or [None] * len(place.indices), strict=True)
        tests = (build.op("inside", build.ZERO if rule else index, extent) for index, extent, rule in axes)
        return (replace(load, place=replace(place, when=build.all_of([place.when, *tests]))),)

    return rewrite(block, guarded)
