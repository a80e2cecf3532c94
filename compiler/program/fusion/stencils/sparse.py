"""Cuts a sparse launch into visits: its work-items touch the fields at positions that data or the turn decides.

    over (s in 0..S) { u[at[s, 0], at[s, 1]] += w[t, s]; }
    over (r in 0..R) { heard[t, r] = u[at[r, 0], at[r, 1]]; }

A *group* is those of a work-item's stores that belong to one position. Each work-item has an entry in a listing for
each group, and a tile runs the entries that lie in it. Distances are only guessed here; `surveys` tests them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from krn.compiler import build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.nest.listings import FIRST_WORD, Table
from krn.compiler.nest.model import Refused
from krn.compiler.nest.pipelines import hull
from krn.compiler.outline import Reach
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program.fusion.stencils.indices import Values
from krn.compiler.program.fusion.stencils.region import Region, Sweep, blaming
from krn.compiler.traverse import MemoryAccess, accesses_in, clone, rewrite, walk
from krn.compiler.writer import Writer

_MAX_GROUPS = 32
_MAX_CHOICES = 256  # a group's loads times the positions in its reach, since a GPU selects each among those


@dataclass(frozen=True, eq=False)
class Group:
    body: ir.Block
    offsets: tuple[int, ...]  # of its position, from its first access of a field
    reach: Reach


@dataclass(frozen=True, eq=False)
class SparsePiece:
    region: Region
    sweep: Sweep
    groups: tuple[Group, ...]
    is_sink: bool  # it stores to no field, and else only to fields

    def accesses(self) -> Iterator[MemoryAccess]:
        """Of fields."""
        return (own for group in self.groups for own in _of_fields(self.region, group.body))

    def words(self, number: int, turn: ir.Expr | None) -> list[ir.Expr]:
        """What an entry's record says of it. The `turn` is there only where positions move."""
        return [*self.sweep.axes, *[build.const(number)] * (len(self.groups) > 1), *filter(None, [turn])]

    def visit(
        self, table: Table, key: ir.Var, turn: ir.Var | None, access: Callable[[Group, ir.Statement], ir.Block]
    ) -> ir.Block:
        """The code for one entry, where `access` has rewritten each statement."""
        out, axes, words = Writer(), self.sweep.axes, len(self.words(0, turn))
        record = [table.load(out, table.listing.word(key, FIRST_WORD + number)) for number in range(words)]
        with out.when(build.op("and", self.sweep.condition, build.op("eq", record[-1], turn) if turn else ir.TRUE)):
            for number, group in enumerate(self.groups):
                body = rewrite(group.body, lambda own, group=group: access(group, own))  # type: ignore[misc]
                with out.when(build.op("eq", record[len(axes)], number) if len(self.groups) > 1 else ir.TRUE):
                    out.emit(*clone(body, dict(zip(axes, record, strict=False))))
        return out.draft.block

    def locating(self, group: Group, lengths: Sequence[ir.Expr], position: Sequence[ir.Var], fails: ir.Var) -> ir.Block:
        """Assigns a work-item's position, and sets `fails` if it touches a field out of reach from there."""
        region, first = self.region, next(_of_fields(self.region, group.body), None)

        def tested(own: ir.Statement) -> ir.Block:
            if not isinstance(own, MemoryAccess) or not region.buffer_of(own.place):
                return (own,)
            kept, out = (own,) * isinstance(own, ir.Load), Writer()
            if not region.slot_of(own.place):
                return kept
            if first and own.place is first.place:
                for var, index, offset, length in zip(
                    position, _grid(region, own.place), group.offsets, lengths, strict=True
                ):
                    out.emit(ir.Assign(var, build.clamp(build.add(index, offset), 0, build.sub(length, 1))))
            indices, when = mapped(out, region, own.place)
            for var, index, (low, high) in zip(position, indices, group.reach, strict=True):
                is_near = build.op("inside", build.sub(build.sub(index, var), low), high - low + 1)
                out.emit(ir.Assign(fails, build.op("or", fails, build.op("and", when, build.negate(is_near)))))
            return *out.draft.block, *kept

        return clone(simplify_block(rewrite(group.body, tested)))


def mapped(out: Writer, region: Region, place: ir.Place) -> tuple[list[ir.Expr], ir.Expr]:
    """The position that an access of a field means under its border, and whether it takes effect."""
    memory, indices, when = place.memory, [], place.when
    for axis in region.layouts[region.buffer_of(place) or ""].grid:
        index, rule = place.indices[axis], memory.borders[axis] if memory.borders else None
        if rule:
            index, exists = bordered_index(out, rule, index, memory.extents[axis])
            when = build.op("and", when, exists)
        indices.append(index)
    return indices, when


def _grid(region: Region, place: ir.Place) -> list[ir.Expr]:
    return [place.indices[axis] for axis in region.layouts[region.buffer_of(place) or ""].grid]


def _of_fields(region: Region, block: ir.Block) -> Iterator[MemoryAccess]:
    return (own for own in accesses_in(block) if region.slot_of(own.place))


def sparse_pieces_of(region: Region, sweep: Sweep) -> list[SparsePiece]:
    """The sinks come first."""
    with blaming(sweep.launch):
        return _Cutter(region, sweep).pieces()


class _Cutter:
    def __init__(self, region: Region, sweep: Sweep) -> None:
        self.region, self.sweep, self.values = region, sweep, Values(sweep.plain)
        self.accesses = [own for own in accesses_in(sweep.plain) if region.buffer_of(own.place)]
        self.stores = [own for own in self.accesses if not isinstance(own, ir.Load)]

    def pieces(self) -> list[SparsePiece]:
        region, pieces = self.region, list[SparsePiece]()
        for is_sink in (True, False):
            groups: dict[Hashable, list[MemoryAccess]] = {}
            for store in (own for own in self.stores if (region.slot_of(own.place) is None) == is_sink):
                first = next(_of_fields(region, self._only([store])), None) if is_sink else store
                forms = map(self.values.guess, _grid(region, first.place) if first else ())
                groups.setdefault(tuple(forms), []).append(store)
            if len(groups) > _MAX_GROUPS:
                raise Refused(f"touches more than {_MAX_GROUPS} scattered positions in a work-item")
            made = tuple(self._group(stores, is_sink, len(groups)) for stores in groups.values())
            pieces += [SparsePiece(region, self.sweep, made, is_sink)] * bool(made)
        return pieces

    def _only(self, stores: Sequence[MemoryAccess]) -> ir.Block:
        others = set(map(id, self.stores)) - set(map(id, stores))
        return simplify_block(rewrite(self.sweep.plain, lambda own: (own,) * (id(own) not in others)))

    def _group(self, stores: list[MemoryAccess], is_sink: bool, groups: int) -> Group:
        region, body = self.region, self._only(stores)
        touched = list(_of_fields(region, body))
        self._keep_apart({own.var for own in touched if isinstance(own, ir.Load)}, is_sink, groups)
        forms = [[self.values.guess(index) for index in _grid(region, own.place)] for own in touched]
        offsets, reach = list[int](), list[tuple[int, int]]()
        for column in zip(*forms, strict=True):
            gaps = [form - column[0] for form in column]
            low, high = min(gap.constant for gap in gaps), max(gap.constant for gap in gaps)
            if any(gap.terms for gap in gaps) or (low < high and not is_sink):
                raise Refused("combines the fields at several scattered positions")
            offsets.append(middle := (low + high) // 2)
            reach.append((low - middle, high - middle))
        if len(touched) * prod(high - low + 1 for low, high in reach) > _MAX_CHOICES:
            raise Refused("loads too many elements around a scattered position")
        return Group(body, tuple(offsets), tuple(reach) or hull((), region.axes))

    def _keep_apart(self, loaded: set[ir.Var], is_sink: bool, groups: int) -> None:
        """A work-item's groups may run in any order, and its sinks run first."""
        region, is_straight = self.region, not any(isinstance(own, ir.For) for own in walk(self.sweep.plain))
        for at, load in enumerate(self.accesses if is_sink or groups > 1 else ()):
            if isinstance(load, ir.Load) and load.var in loaded:
                earlier = self.accesses[:at] if is_sink and is_straight else self.accesses
                stored = {region.slot_of(own.place) for own in earlier if not isinstance(own, ir.Load)}
                if region.slot_of(load.place) in stored:
                    raise Refused(f"may load an element of {region.buffer_of(load.place)} that it has stored")
