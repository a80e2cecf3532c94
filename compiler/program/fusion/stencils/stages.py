"""Makes a pipeline's stages from a region, with a new field each time that a stage changes a buffer.

Every such stage runs over the whole domain: outside a piece's box it passes the old value on. A piece joins the stage
before it where it loads that stage's results only at its own position, as a point source does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from krn.compiler import build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.linear import linear
from krn.compiler.nest import pipelines
from krn.compiler.nest.model import Refused
from krn.compiler.nest.pipelines import Field, Visit
from krn.compiler.outline import Reach
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.fusion.binding import Bounds, View
from krn.compiler.program.fusion.stencils.distances import Ruler
from krn.compiler.program.fusion.stencils.pieces import Piece, pieces_of, require_one_owner
from krn.compiler.program.fusion.stencils.region import RefusedAt, Region, Slot, Sweep, blaming
from krn.compiler.program.fusion.stencils.sparse import Group, SparsePiece, mapped, sparse_pieces_of
from krn.compiler.program.fusion.stencils.surveys import Surveys
from krn.compiler.signature import SMALL
from krn.compiler.traverse import accesses_in, clone, exits_of, rewrite, size
from krn.compiler.writer import Writer
from krn.dsl.types import I64, Scalar

MAX_REACH = 16
_MAX_REPEATED = 80  # statements
Box = tuple[Bounds, ...]


@dataclass
class Draft:
    """A stage, before it is known which of its fields are needed."""

    name: str
    box: Box | None = None  # a sink's
    out: Writer = field(default_factory=Writer)
    values: dict[Slot, ir.Var] = field(default_factory=dict)  # while it is open: what it has made so far
    results: dict[Field, ir.Var] = field(default_factory=dict)
    visited: dict[Slot, Field] = field(default_factory=dict)  # the results that its visits touch
    visits: list[Visit] = field(default_factory=list)
    reaches: dict[Field, Reach] = field(default_factory=dict)  # of the other fields that those load


def gap(a: ir.Expr, b: ir.Expr) -> int | None:
    """`a - b`, if that is a constant."""
    return None if (difference := linear(a) - linear(b)).terms else difference.constant


def _is_at_least(a: ir.Expr, b: ir.Expr) -> bool:
    return (difference := gap(a, b)) is not None and difference >= 0


def contains(outer: Box, inner: Box) -> bool:
    """Whether it surely does."""
    return all(_is_at_least(c, a) and _is_at_least(b, d) for (a, b), (c, d) in zip(outer, inner, strict=True))


class Stages:
    def __init__(self, region: Region) -> None:
        """Raises `Refused`."""
        self.region, self.names = region, region.names
        names = [axis.name for axis in max(region.dense, key=lambda sweep: len(sweep.axes)).axes]
        self.position = tuple(ir.Var(name, I64) for name in names)
        self._own = tuple(ir.Var(name, I64) for name in names)  # the position, wrapped into the domain
        pieces = {id(sweep): pieces_of(region, sweep, self._own) for sweep in region.dense}
        self.pieces = [piece for own in pieces.values() for piece in own]
        self.periodic = tuple(map(self._is_periodic, range(region.axes)))
        self.domain = tuple(map(self._bounds, range(region.axes)))
        sparse = [piece for sweep in region.sparse for piece in sparse_pieces_of(region, sweep)]
        self.surveys = Surveys(region, sparse, [end for _, end in self.domain])
        sinks = [*self.pieces, *(own for piece in sparse for own in self._as_pieces(piece))]
        require_one_owner(region, [piece for piece in sinks if piece.is_sink], self._own, region.turn)

        slots = [slot for buffer, layout in region.layouts.items() for slot in layout.slots(buffer)]
        self.entries = {slot: self._field(slot) for slot in slots}  # the buffers as the turn finds them
        self.versions: dict[Slot, Field | ir.Const] = dict(self.entries)
        self.drafts: list[Draft] = []
        self.reaches: dict[ir.Var, Reach] = {}  # of each load of a field
        self.loaded: set[Field] = set()  # for more than to be passed on
        self.passed: dict[Field, Box] = {}  # on, outside this box, by a piece that replaces all inside it
        self.changed: dict[Slot, list[Box]] = {slot: [] for slot in slots}
        self._open: Draft | None = None
        self._so_far: tuple[ir.Block, dict[Slot, ir.Var]] = (), {}  # of the open stage, as the launch at hand finds it
        for event in region.events:
            if event in region.sparse:
                for piece in (piece for piece in sparse if piece.sweep is event):
                    self._visit(piece)
            elif isinstance(event, Sweep):
                with blaming(event.launch):
                    self._launch(pieces[id(event)])
            elif event.buffer in region.layouts:
                self._reset(event)
        self._close()

    # The grid

    def _rulers(self, piece: Piece) -> list[Ruler]:
        return [Ruler(piece, axis, var) for axis, var in enumerate(self._own)]

    def _field_loads(self, piece: Piece) -> Iterable[tuple[ir.Place, Slot]]:
        loads = (access.place for access in accesses_in(piece.body) if isinstance(access, ir.Load))
        return ((place, slot) for place in loads if (slot := self.region.slot_of(place)))

    def _wrapped_offset(self, ruler: Ruler, place: ir.Place, axis: int) -> int | None:
        memory = place.memory
        rule = memory.borders[axis] if memory.borders else None
        return ruler.wrapped_offset(place.indices[axis], memory.extents[axis], rule)

    def _is_periodic(self, axis: int) -> bool:
        return any(
            self._wrapped_offset(self._rulers(piece)[axis], place, self.region.layouts[slot.buffer].grid[axis])
            for piece in self.pieces
            for place, slot in self._field_loads(piece)
        )

    def _bounds(self, axis: int) -> Bounds:
        """From 0 to past all fields."""
        extents = [layout.shape[axis] for layout in self.region.layouts.values()]
        sinks = [piece.box[axis] for piece in self.pieces if piece.is_sink]
        end = extents[0]
        for other in extents[1:]:
            if self.periodic[axis]:
                self._require("eq", end, other)
            elif gap(end, other) is None:
                end = build.op("max", end, other)
            elif _is_at_least(other, end):
                end = other
        if not self.periodic[axis]:
            end = reduce(lambda end, sink: sink[1] if _is_at_least(sink[1], end) else end, sinks, end)
        for sink in sinks:
            self._require("ge", sink[0], build.ZERO)
            self._require("le", sink[1], end)
        self._require("gt", end, build.ZERO)
        self._require("le", end, build.const(SMALL))
        return build.ZERO, end

    def _require(self, op: str, a: ir.Expr, b: ir.Expr) -> None:
        difference = gap(a, b)
        condition = build.op(op, a, b) if difference is None else build.op(op, difference, 0)
        if condition == ir.FALSE:
            raise Refused("the launches do not fit one grid")
        self.region.require(self.names.formula(condition))

    def extent_of(self, slot: Slot) -> Box:
        return tuple((build.ZERO, end) for end in self.region.layouts[slot.buffer].shape)

    def exists(self, slot: Slot) -> ir.Expr:
        """Whether the buffer has an element at the position."""
        axes = zip(self.position, self.extent_of(slot), self.domain, self.periodic, strict=True)
        short = ((var, own[1]) for var, own, bounds, wraps in axes if not wraps and not contains((own,), (bounds,)))
        return build.all_of(build.op("inside", var, end) for var, end in short)

    def place(self, slot: Slot, position: Sequence[ir.Expr], when: ir.Expr, buffer: str = "") -> ir.Place:
        """In the slot's own buffer for a load, and in another like it for a store."""
        layout = self.region.layouts[slot.buffer]
        wraps = {axis for axis, own in zip(layout.grid, self.periodic, strict=True) if own and not buffer}
        borders = tuple("wrap" if axis in wraps else None for axis in range(len(layout.extents)) if wraps)
        memory = self.names.memory(View(buffer or slot.buffer, (), layout.element, layout.extents, borders))  # type: ignore[arg-type]
        return ir.Place(memory, layout.indices(slot, position), slot.path, when)

    # Stages

    def _type(self, slot: Slot) -> Scalar:
        return self.region.layouts[slot.buffer].type_of(slot)

    def _field(self, slot: Slot) -> Field:
        return pipelines.field(slot.buffer, self._type(slot), self.region.axes)

    def _draft(self, piece: Piece) -> Draft:
        stored = (self.region.buffer_of(own.place) for own in accesses_in(piece.body) if isinstance(own, ir.Store))
        draft = Draft(next(filter(None, stored)), piece.box if piece.is_sink else None)
        for own, var, (_, end), wraps in zip(self._own, self.position, self.domain, self.periodic, strict=True):
            is_wrapped = wraps and not piece.is_sink
            draft.out.emit(ir.Let(own, bordered_index(draft.out, "wrap", var, end)[0] if is_wrapped else var))
        return draft

    def _close(self) -> None:
        if draft := self._open:
            for slot, value in draft.values.items():
                self.versions[slot] = result = draft.visited.get(slot) or self._field(slot)
                draft.results[result] = value
            self.drafts.append(draft)
        self._open = None

    def _reset(self, event: host.Allocate | host.Fill) -> None:
        value = event.value if isinstance(event, host.Fill) else None
        if isinstance(value, tuple):
            raise RefusedAt(event, f"{event.buffer} is filled with a struct or an array")
        for slot in self.region.layouts[event.buffer].slots(event.buffer):
            if self._open and slot in self._open.values:
                self._close()
            self.versions[slot] = build.const(0 if value is None else value, self._type(slot))
            self.changed[slot].append(self.extent_of(slot))

    def _launch(self, pieces: list[Piece]) -> None:
        if (draft := self._open) and (draft.visits or not all(self._can_join(draft, piece) for piece in pieces)):
            self._close()
        self._so_far = (self._open.out.draft.block, dict(self._open.values)) if self._open else ((), {})
        for piece in pieces:
            if piece.is_sink:
                self.drafts.append(draft := self._draft(piece))
                draft.out.emit(*rewrite(piece.body, partial(self._access, piece, {})))
            else:
                self._open = self._open or self._draft(piece)
                self._add(self._open, piece)

    def _can_join(self, draft: Draft, piece: Piece) -> bool:
        """An edge that needs a short stage's result beside it computes that again, which saves a pass over the rest."""
        is_cheap = any(piece.is_thin) and size(draft.out.draft.block) <= _MAX_REPEATED
        for place, slot in self._field_loads(piece):
            if slot in draft.values and (piece.is_sink or not self._is_here(piece, place, slot)):
                if piece.is_sink or not is_cheap:
                    return False
                indices, when, _ = self._indices(piece, place, slot)
                axes = zip(self.position, self._own, self.periodic, strict=True)
                origins = (var if wraps else own for var, own, wraps in axes)
                if when != ir.TRUE or None in map(gap, indices, origins):
                    return False
        return True

    def _repeated(self, var: ir.Var, slot: Slot, indices: Sequence[ir.Expr], reach: Reach) -> ir.Block:
        """Defines the variable as what the open stage had made, before this launch, at another position."""
        block, values = self._so_far
        block = simplify_block((*block, ir.Let(var, values[slot])), keep=[var])
        *copy, last = clone(block, dict(zip(self.position, indices, strict=True)))
        for old, new in zip(accesses_in(block), accesses_in(tuple(copy)), strict=True):
            if isinstance(old, ir.Load) and isinstance(new, ir.Load) and old.var in self.reaches:
                self.reaches[new.var] = pipelines.widened(self.reaches[old.var], reach)
        assert isinstance(last, ir.Let)
        return *copy, ir.Let(var, last.value)

    def _is_here(self, piece: Piece, place: ir.Place, slot: Slot) -> bool:
        grid = self.region.layouts[slot.buffer].grid
        offsets = (ruler.offset(place.indices[axis]) for ruler, axis in zip(self._rulers(piece), grid, strict=True))
        is_inside = not any(place.memory.borders) or contains(self.extent_of(slot), self._clipped(piece.box))
        return is_inside and all(offset == 0 for offset in offsets)

    def _clipped(self, box: Box) -> Box:
        """It holds all of the box that lies in the domain, and is plainly inside that."""
        return tuple(
            own if contains((bounds,), (own,)) else bounds for own, bounds in zip(box, self.domain, strict=True)
        )

    def _add(self, draft: Draft, piece: Piece) -> None:
        out, tests = draft.out, self.tests(piece.box, self._own)
        stores = (access.place for access in accesses_in(piece.body) if isinstance(access, ir.Store))
        here = {slot for place, slot in self._field_loads(piece) if self._is_here(piece, place, slot)}
        replaced = set() if any(piece.is_thin) else self._surely_stored(piece.body) - here
        outside = Writer()
        for slot in dict.fromkeys(filter(None, map(self.region.slot_of, stores))):
            self.changed[slot].append(piece.box)
            if slot in draft.values:
                continue
            old = self.versions[slot]
            first = build.const(0, self._type(slot)) if slot in replaced else self._old(out, slot)
            draft.values[slot] = out.let(slot.buffer, first, mutable=True)
            if slot not in replaced:
                self.loaded |= {old} if isinstance(old, Field) else set()
            elif not contains(piece.box, self.extent_of(slot)):
                outside.emit(ir.Assign(draft.values[slot], self._old(outside, slot)))
                self.passed |= {old: piece.box} if isinstance(old, Field) else {}
        body = rewrite(piece.body, partial(self._access, piece, draft.values))
        if any(piece.is_thin):  # the test of the row comes first, since it is the same for all lanes
            out.emit(*reduce(lambda inner, test: (ir.If(test, inner),), reversed(tests), body))
        else:
            out.emit(ir.If(build.all_of(tests), body, outside.draft.block))

    def tests(self, box: Box, position: Sequence[ir.Var]) -> list[ir.Expr]:
        """For each axis: whether the position is in the box."""
        tests = []
        for var, (begin, end), (low, high) in zip(position, box, self.domain, strict=True):
            above = ir.TRUE if _is_at_least(low, begin) else build.op("ge", var, begin)
            below = ir.TRUE if _is_at_least(end, high) else build.op("lt", var, end)
            tests.append(build.op("eq", var, begin) if gap(end, begin) == 1 else build.op("and", above, below))
        return tests

    def _surely_stored(self, block: ir.Block) -> set[Slot]:
        found: set[Slot] = set()
        for statement in block:
            if isinstance(statement, ir.Store) and statement.place.when == ir.TRUE:
                found |= set(filter(None, [self.region.slot_of(statement.place)]))
            elif isinstance(statement, ir.If):
                found |= self._surely_stored(statement.then) & self._surely_stored(statement.otherwise)
            elif isinstance(statement, ir.Scope):
                found |= self._surely_stored(statement.body)
            if exits_of((statement,)):
                break
        return found

    def _old(self, out: Writer, slot: Slot) -> ir.Expr:
        if isinstance(version := self.versions[slot], ir.Const):
            return version
        value = out.load(slot.buffer, self._type(slot), ir.Place(version, self.position, (), self.exists(slot)))
        self.reaches[value] = pipelines.hull((), self.region.axes)
        return value

    # Sparse launches

    def _as_pieces(self, piece: SparsePiece) -> list[Piece]:
        sweep, anywhere = piece.sweep, (False,) * self.region.axes
        scalars, items = tuple(self.region.scalars), None if self.surveys.moves(piece) else sweep.axes
        return [
            Piece(sweep.launch, self.domain, anywhere, own.body, piece.is_sink, scalars, items) for own in piece.groups
        ]

    def _visit(self, piece: SparsePiece) -> None:
        """A source changes the results of the open stage, which passes on any field that it lacks."""
        accesses = [(slot, own) for own in piece.accesses() if (slot := self.region.slot_of(own.place))]
        if piece.is_sink:
            if self._open and any(slot in self._open.values for slot, _ in accesses):
                self._close()
            self.drafts.append(draft := Draft("receivers", self.domain))
        else:
            draft = self._open = self._open or Draft(accesses[0][0].buffer)
            for slot in dict.fromkeys(slot for slot, own in accesses if not isinstance(own, ir.Load)):
                self.changed[slot].append(self.extent_of(slot))
                if slot not in draft.values:
                    draft.values[slot] = draft.out.let(slot.buffer, self._old(draft.out, slot), mutable=True)
                    self.loaded |= {old} if isinstance(old := self.versions[slot], Field) else set()
            draft.visited |= {
                slot: draft.visited.get(slot) or self._field(slot) for slot, _ in accesses if slot in draft.values
            }
        table, key = self.surveys.table(piece), ir.Var("key", I64)
        body = piece.visit(
            table, key, self.region.turn if self.surveys.moves(piece) else None, partial(self._in_visit, draft)
        )
        draft.visits.append(Visit(table.listing, key, body))

    def _in_visit(self, draft: Draft, group: Group, access: ir.Statement) -> ir.Block:
        if not isinstance(access, ir.Load | ir.Store | ir.Reduce) or not (slot := self.region.slot_of(access.place)):
            return (access,)
        out = Writer()
        indices, when = mapped(out, self.region, access.place)
        if slot in draft.visited:
            value = old = out.load(slot.buffer, self._type(slot), here := ir.Place(draft.visited[slot], self.position))
            if not isinstance(access, ir.Load):
                new = build.op(access.op, old, access.value) if isinstance(access, ir.Reduce) else access.value
                return *out.draft.block, ir.Store(here, build.select(when, new, old))
        elif isinstance(version := self.versions[slot], Field):
            self.loaded.add(version)
            axes = zip(indices, self.position, group.reach, strict=True)
            at = tuple(index if low < high else var for index, var, (low, high) in axes)
            value = out.load(slot.buffer, self._type(slot), ir.Place(version, at, (), when))
            draft.reaches[version] = pipelines.hull((group.reach, draft.reaches.get(version, group.reach)), len(at))
        else:
            value = out.let(slot.buffer, version)
        assert isinstance(access, ir.Load)
        return *out.draft.block, ir.Let(access.var, build.select(when, value, 0))

    # Accesses

    def _access(self, piece: Piece, values: dict[Slot, ir.Var], statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, ir.Load | ir.Store) or not self.region.buffer_of(place := statement.place):
            return (statement,)
        if (slot := self.region.slot_of(place)) is None:
            is_load = isinstance(statement, ir.Load)
            return (replace(statement, place=self._around(piece, place)) if is_load else statement,)
        if isinstance(statement, ir.Store):
            return (ir.Assign(values[slot], build.select(place.when, statement.value, values[slot])),)
        if slot in values and self._is_here(piece, place, slot):
            return (ir.Let(statement.var, build.select(place.when, values[slot], 0)),)
        indices, when, reach = self._indices(piece, place, slot)
        if slot in self._so_far[1]:
            return self._repeated(statement.var, slot, indices, reach)
        if isinstance(version := self.versions[slot], ir.Const):
            return (ir.Let(statement.var, build.select(when, version, 0)),)
        self.loaded.add(version)
        self.reaches[statement.var] = reach
        return (ir.Load(statement.var, ir.Place(version, indices, (), when)),)

    def _indices(self, piece: Piece, place: ir.Place, slot: Slot) -> tuple[tuple[ir.Expr, ...], ir.Expr, Reach]:
        axes = zip(self._rulers(piece), self.region.layouts[slot.buffer].grid, strict=True)
        indices, conditions, reach = zip(*(self._index(ruler, place, axis) for ruler, axis in axes), strict=True)
        return indices, build.all_of((place.when, *conditions)), reach

    def _index(self, ruler: Ruler, place: ir.Place, axis: int) -> tuple[ir.Expr, ir.Expr, tuple[int, int]]:
        """The position to load from, whether there is anything to load, and the reach."""
        memory, own, var, domain = place.memory, ruler.var, self.position[ruler.axis], self.domain[ruler.axis]
        index, rule = place.indices[axis], memory.borders[axis] if memory.borders else None
        extent = self.region.layouts[self.region.buffer_of(place) or ""].extents[axis]
        offset = self._wrapped_offset(ruler, place, axis)
        is_wrapped = offset is not None and (self.periodic[ruler.axis] or _is_at_least(extent, domain[1]))
        offset = offset if is_wrapped else None if rule == "wrap" else ruler.offset(index)
        index = index if offset is None else build.add(own, offset)
        exists: ir.Expr = ir.TRUE
        box = (ruler.piece.box[ruler.axis],) if offset is None else (_moved(ruler.piece.box[ruler.axis], offset),)
        is_inside = offset is not None and contains(((build.ZERO, extent),), box)
        low, high = ruler.span(index, domain)
        if is_wrapped or is_inside or not rule:
            pass
        elif rule == "zero":
            exists = build.op("inside", index, extent)
        elif rule == "clamp":
            low, high = ruler.span(index := build.clamp(index, 0, build.sub(extent, 1)), domain)
        elif rule == "mirror" and offset is not None:
            last = build.sub(extent, 1)
            far = abs(offset) + 2 * max(0, -ruler.span(last, domain)[0])
            self._require("gt", extent, build.const(min(far, MAX_REACH)))
            index, low, high = build.sub(build.mul(build.clamp(index, 0, last), 2), index), -far, far
        else:
            low = -MAX_REACH - 1
        if not -MAX_REACH <= low <= high <= MAX_REACH:
            raise Refused(f"loads {self.region.buffer_of(place)} at no fixed distance, or one of more than {MAX_REACH}")
        if self.periodic[ruler.axis]:
            distance = gap(index, own)
            index = build.add(index, build.sub(var, own)) if distance is None else build.add(var, distance)
        return index, exists, (min(int(low), 0), max(int(high), 0))

    def _around(self, piece: Piece, place: ir.Place) -> ir.Place:
        """On a periodic axis a coefficient is loaded at the position, by a border. A rank then needs only its halo."""
        view = self.names.views[place.memory]
        indices, borders = list(place.indices), list(view.borders or [None] * len(place.indices))
        for ruler in self._rulers(piece):
            for axis, extent in enumerate(view.extents if self.periodic[ruler.axis] else ()):
                offset = self._wrapped_offset(ruler, place, axis)
                if offset is None:
                    offset = ruler.offset(place.indices[axis])
                    offset = offset if not borders[axis] or offset == 0 else None
                if (
                    offset is not None
                    and not piece.is_thin[ruler.axis]
                    and gap(extent, self.domain[ruler.axis][1]) == 0
                ):
                    indices[axis], borders[axis] = build.add(self.position[ruler.axis], offset), "wrap"
        memory = self.names.memory(replace(view, borders=tuple(borders) if any(borders) else ()))  # type: ignore[arg-type]
        return replace(place, memory=memory, indices=tuple(indices))


def _moved(bounds: Bounds, offset: int) -> Bounds:
    return build.add(bounds[0], offset), build.add(bounds[1], offset)
