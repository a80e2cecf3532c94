"""A stage that plans a program's launches for all ranks at once: what each sends, and the most memory that it holds.

It makes the choices that `launching.planner` makes, from the same pure functions, with rank 0's placements.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from krn.compiler.boxes import Boxes, Shape, clip, disjoint, hull, intersect, total_volume, volume, whole, without
from krn.compiler.signature import Box
from krn.dsl.layout import dtype_of
from krn.runtime.compiled.launch_shape import LaunchShape
from krn.runtime.launching.arrangement import Arrangement
from krn.runtime.launching.partials import partials_of
from krn.runtime.launching.reductions import REPLICATED_BYTES
from krn.runtime.launching.slots import Integers, SliceNames
from krn.runtime.launching.steps import Steps, Stretch
from krn.runtime.memory import plane as planes
from krn.runtime.planning.directory import EVERYONE, Directory, Entry
from krn.runtime.planning.excess import Excess, worst_excesses
from krn.runtime.planning.grids import default_layout
from krn.runtime.planning.indirect import without_ghosts
from krn.runtime.planning.launches import LaunchPlan, SharedPlan, demand_of, plan_launch
from krn.runtime.planning.moves import (
    Demand,
    Moves,
    Room,
    Transfer,
    kept_blocks,
    make_rooms,
    plan,
    plan_replicas,
    receives_of,
)
from krn.runtime.planning.placement import Block, Layout, Placement
from krn.runtime.planning.sweeps import choose_sweep
from krn.runtime.planning.uses import Use
from krn.runtime.programs.linking import Link
from krn.runtime.programs.rehearsal import Rehearsal, Stage

Amounts: TypeAlias = NDArray[np.int64]  # one for each rank
_MEMORY = "device"
_PLAN_WORK, _FOOTPRINT_WORK = 100, 15  # for each rank


@dataclass(eq=False)
class Effect:
    sent: Amounts  # bytes
    received: Amounts
    messages: int = 0  # from one rank to another
    collectives: int = 0


@dataclass(frozen=True, eq=False)
class _State:
    """Of a buffer. Equal ones are one object."""

    placement: Placement
    blocks: tuple[tuple[Block, ...], ...]  # each rank's

    @cached_property
    def bytes(self) -> Amounts:
        elements = [sum(volume(block.box) for block in own) for own in self.blocks]
        return np.array(elements, np.int64) * self.placement.dtype.itemsize


@dataclass
class _Ghost:
    """What planning asks of a `Store`."""

    number: int
    state: _State
    is_counted: bool
    version: int = 0

    @property
    def placement(self) -> Placement:
        return self.state.placement


@dataclass
class Planned:
    """One launch on all ranks. Keys are the numbers of accessors."""

    parts: Layout
    unsplit: str | None
    effect: Effect
    afters: dict[int, _State] = field(default_factory=dict)
    blocks: dict[int, Layout] = field(default_factory=dict)  # that the kernel works on
    private: dict[int, Amounts] = field(default_factory=dict)  # the bytes of the copies that ranks reduce into
    lacking: dict[int, list[tuple[Transfer, ...]]] = field(default_factory=dict)  # see `SharedPlan.stepwise`
    steps: dict[Integers, Effect] = field(default_factory=dict)  # what each step has fetched of that
    excesses: tuple[Excess, ...] = ()


class Forecast(Stage):
    def __init__(self, rehearsal: Rehearsal, ranks: int, filled: Collection[str] = ()) -> None:
        """The `filled` parameters start as one value. Ranks start with their parts of the others, as from a file."""
        super().__init__()
        self._ranks, self._calls, self._numbers = ranks, rehearsal.calls, count()
        self._cells = {own.name for own in self._calls.program.temporaries if own.is_cell}
        self._held: dict[str, _Ghost] = {}
        self._states: dict[Hashable, _State] = {}
        self._plans: dict[Hashable, Planned | None] = {}
        self._fetches: dict[_State, Effect] = {}
        self._steps: dict[Hashable, Steps] = {}
        self._measured: set[Hashable] = set()
        self.peak = self._zeros()
        self.first: dict[int, Planned] = {}  # by the `id` of each launch
        self.has_ghosts = False  # some launch has indices from data, whose ghosts are not counted
        for name, shape in rehearsal.launch_shape.shapes.items():
            self.allocate(name, shape)
            if name in filled or not prod(shape):
                self.fill(name, b"\0")
            else:
                self._held[name].state = self._loaded(self._held[name].state)
        self._measure()

    def _zeros(self) -> Amounts:
        return np.zeros(self._ranks, np.int64)

    def _effect(self) -> Effect:
        return Effect(self._zeros(), self._zeros())

    def _state(self, placement: Placement, blocks: Iterable[tuple[Block, ...]]) -> _State:
        key = placement, tuple(blocks)
        return self._states.setdefault(key, _State(*key))

    def state(self) -> Hashable:
        return frozenset((name, own.state) for name, own in self._held.items())

    def _measure(self, extra: Amounts | None = None, key: Hashable = None) -> None:
        states = [own.state for own in self._held.values() if own.is_counted]
        if (key := (key, *states)) not in self._measured:
            self._measured.add(key)
            now = sum((own.bytes for own in states), self._zeros() if extra is None else extra)
            self.peak = np.maximum(self.peak, now)

    def allocate(self, name: str, shape: Shape) -> None:
        if name not in self._held or self._held[name].placement.shape != shape:
            placement = Placement.unwritten(shape, dtype_of(self._calls.elements[name]), 0, self._ranks)
            blocks = (Block(_MEMORY, whole(shape), ()),) * (self._ranks == 1)
            state = self._state(placement, [blocks] * self._ranks)
            self._held[name] = _Ghost(next(self._numbers), state, name not in self._cells)
            self._measure()

    def free(self, name: str) -> None:
        self._held.pop(name, None)

    def swap(self, first: str, second: str) -> None:
        self._held[first], self._held[second] = self._held[second], self._held[first]

    def fill(self, name: str, pattern: bytes) -> None:
        ghost = self._held[name]
        if self._ranks > 1 and 0 not in (shape := ghost.placement.shape):
            directory = Directory(((whole(shape), pattern),), ((),) * self._ranks)
            blocks = [tuple(block._replace(valid=()) for block in own) for own in ghost.state.blocks]
            ghost.state = self._state(ghost.placement.but(directory=directory, blocks=blocks[0]), blocks)
            ghost.version += 1
            self.work += self._ranks // 8

    def fetch(self, name: str) -> Iterable[Hashable]:
        if (state := self._held[name].state) not in self._fetches:
            self._fetches[state] = effect = self._effect()
            self._gather(state, whole(state.placement.shape), effect)
        return (self._fetches[state],)

    def _reshape(self, link: Link, integers: Integers) -> None:
        """What a reshape moves is not counted: it is taken to find each rank's elements in place."""
        shapes, named = link.arrangement.launch_shape(integers).shapes, link.arrangement.named(integers)
        for own in (own for own in link.launch.operands if own.buffer in self._calls.reshaped):
            names = SliceNames.of(own.accessor, self._calls.pattern(own) or ()).shape
            shape = tuple(named[name] for name in names) if own.subscripts else shapes[own.accessor]
            if self._held[own.buffer].placement.shape != shape:
                self.allocate(own.buffer, shape)
                if prod(shape):
                    self._held[own.buffer].state = self._loaded(self._held[own.buffer].state)

    def launch(self, link: Link, integers: Integers) -> Iterable[Hashable]:
        if self._ranks == 1:
            return ()
        arrangement, names = link.arrangement, link.arrangement.names
        if self._calls.shapes(link.launch):
            self._reshape(link, integers)
        ghosts = [self._held.get(operand.buffer) for operand in link.launch.operands]
        stores = {number: ghost for number, _ in arrangement.stores if (ghost := ghosts[number])}
        planned, states = None, tuple(own.state for own in stores.values())
        if names.free and not arrangement.setting.is_full:
            if (key := (arrangement.digest, integers[: len(names.fixed)])) not in self._steps:
                self._steps[key] = Steps()
            free = integers[len(names.fixed) : len(names.fixed + names.free)]
            if stretch := self._steps[key].stretch_of(arrangement, integers, free, ghosts):
                planned = self._planned(link, stretch, states, ghosts)
        planned = planned or self._planned(link, integers, states, ghosts)
        assert planned is not None
        self.first.setdefault(id(link.launch), planned)
        effects = [planned.effect]
        if planned.lacking:
            if integers not in planned.steps:
                planned.steps[integers] = self._stepwise(arrangement, integers, ghosts, planned)
            effects.append(planned.steps[integers])
        for number, is_written in arrangement.stores:
            if number in planned.afters:
                stores[number].state = planned.afters[number]
                stores[number].version += is_written
        copies = [own for number, own in planned.private.items() if stores[number].is_counted]
        self._measure(sum(copies, self._zeros()) if copies else None, id(planned) if copies else None)
        return effects

    def _planned(self, link: Link, what: Stretch | Integers, states: Hashable, ghosts: Sequence[Any]) -> Planned | None:
        if (key := (link, what, states)) in self._plans:
            return self._plans[key]
        arrangement, setting = link.arrangement, link.arrangement.setting
        self.work += _PLAN_WORK * self._ranks
        if isinstance(what, Stretch):
            launch_shape: LaunchShape = what.launch_shape
            numbered = arrangement.uses(what.first, ghosts, what.ranges)
            uses, at_first = [use for _, use in numbered], [use for _, use in arrangement.uses(what.first, ghosts)]
            tables = [number in what.tables for number, _ in numbered]
            if (found := choose_sweep(what.launch_shape, uses, at_first, tables, setting.axes)) is None:
                return self._plans.setdefault(key, None)
            split, stepwise = found
        else:
            numbered, stepwise = arrangement.uses(what, ghosts), []
            launch_shape, split = arrangement.split(what, uses := [use for _, use in numbered], self._ranks)
        self.has_ghosts |= bool(launch_shape.inspected)
        split = without_ghosts(launch_shape, uses, split)
        launch = plan_launch(launch_shape, uses, split, 0, _MEMORY, stepwise, setting.is_full)
        planned = self._plans[key] = self._for_all(arrangement, launch_shape, numbered, launch, ghosts)
        if id(link.launch) not in self.first:
            planned.excesses = worst_excesses(launch_shape, uses, split, arrangement.obstacles)
        return planned

    def _for_all(
        self,
        arrangement: Arrangement,
        launch_shape: LaunchShape,
        numbered: Sequence[tuple[int, Use]],
        launch: LaunchPlan,
        ghosts: Sequence[_Ghost],
    ) -> Planned:
        split, exchanged = launch.split, Counter[tuple[int, int]]()
        planned = Planned(split.parts, split.unsplit, self._effect())
        numbers = {own.name: number for number, own in enumerate(arrangement.signature.accessors)}
        for (first, use), own in zip(numbered, launch.uses, strict=True):
            state = planned.afters.get(first, ghosts[first].state)
            if isinstance(own, SharedPlan):
                state, home = self._state(own.before, state.blocks), own.before.home
                if own.handover is not None and home is not None:
                    rooms = [box if needs else None for box, needs in zip(home, own.handover.demand.needs, strict=True)]
                    state = self._alone(state, own.handover, rooms, planned.effect)
                is_full, ranks = arrangement.setting.is_full, range(self._ranks)
                asked = [demand_of(launch_shape, use, split, rank, home, is_full)[1] for rank in ranks]
                if any(lacking := _lacking(launch_shape, use, launch, state, own)):
                    planned.lacking[first] = lacking
                state, blocks = self._moved(state, own.moves, asked, exchanged)
            else:
                blocks = own.boxes
                partials = partials_of(
                    use.accessors[0], _never, launch_shape, arrangement.aliased, split.parts, arrangement.setting.device
                )
                sizes = [0 if box is None else partials.dtype(rank).itemsize for rank, box in enumerate(blocks)]
                copies = [size and size * volume(box or ()) for size, box in zip(sizes, blocks, strict=True)]
                planned.private[first] = np.array(copies, np.int64)
                state = self._combined(state, blocks, sizes, planned.private[first], planned.effect)
            planned.afters[first] = state
            planned.blocks |= {numbers[accessor.name]: blocks for accessor in use.accessors}
        _send(exchanged, planned.effect)
        return planned

    def _moved(
        self, state: _State, moves: Moves, rooms: Sequence[Sequence[Room]], exchanged: Counter[tuple[int, int]]
    ) -> tuple[_State, Layout]:
        """From rank 0's moves: the state after all ranks', and the blocks that they work on."""
        placement, demand, blocks, targets = state.placement, moves.demand, [], []
        for rank, transfers in enumerate(_receives(placement.directory, demand.needs)):
            for peer, box in transfers:
                exchanged[peer, rank] += volume(box) * placement.dtype.itemsize
            own, used, _ = make_rooms(placement.shape, state.blocks[rank], _MEMORY, [room.box for room in rooms[rank]])
            targets.append(own[used[0]].box if used else None)
            lost = moves.changed + moves.forgotten[rank]
            for index, block in enumerate(own):
                here = [room for room, target in zip(rooms[rank], used, strict=True) if target == index]
                gained = (piece for room in here for box in room.touched for piece in clip(demand.needs[rank], box))
                written = (box for room in here for box in room.writes)
                own[index] = block._replace(valid=disjoint([*without([*block.valid, *gained], lost), *written]))
            blocks.append(tuple(own[index] for index in kept_blocks(own, used, bool(lost), None)))
        return self._state(moves.after, blocks), tuple(targets)

    def _alone(self, state: _State, moves: Moves, rooms: Sequence[Box | None], effect: Effect) -> _State:
        """Moves that have an exchange of their own."""
        sides = zip(rooms, moves.demand.needs, moves.demand.writes, strict=True)
        asked = [() if box is None else (Room(box, needs, writes),) for box, needs, writes in sides]
        state, _ = self._moved(state, moves, asked, exchanged := Counter[tuple[int, int]]())
        _send(exchanged, effect)
        return state

    def _loaded(self, state: _State) -> _State:
        placement = state.placement
        if not placement.shape:
            return self._replicated(state, ())
        home = default_layout(placement.shape, self._ranks)
        placement = placement.but(home=home)
        moves = plan(placement, Demand(((),) * self._ranks, _as_boxes(home), _MEMORY, home[0]))
        return self._alone(self._state(placement, state.blocks), moves, home, self._effect())

    def _replicated(self, state: _State, box: Box) -> _State:
        return self._alone(state, plan_replicas(state.placement, box, _MEMORY), [box] * self._ranks, self._effect())

    def _gather(self, state: _State, box: Box, effect: Effect) -> None:
        """As `access.read_everywhere`."""
        owned = self._zeros()
        for piece, holder in state.placement.directory.entries_in(box):
            if isinstance(holder, int) and holder != EVERYONE:
                owned[holder] += volume(piece) * state.placement.dtype.itemsize
        if owned.any():
            _share(owned, effect)

    def _combined(self, state: _State, boxes: Layout, sizes: list[int], copies: Amounts, effect: Effect) -> _State:
        """As `reductions.combine`."""
        placement, around = state.placement, hull([box for box in boxes if box is not None])
        if not placement.shape or volume(around) * sum(sizes) <= REPLICATED_BYTES:
            _share(copies, effect)
            self._gather(state, around, effect)
            return self._replicated(state, around)
        home = placement.home or default_layout(placement.shape, self._ranks)
        owned = [None if part is None else intersect(part, around) for part in home]
        rooms = [None if own is None else part for own, part in zip(owned, home, strict=True)]
        placement, parts = placement.but(home=home), _as_boxes(owned)
        moves = plan(placement, Demand(parts, parts, _MEMORY, rooms[0]))
        state = self._alone(self._state(placement, state.blocks), moves, rooms, effect)
        sent = Counter[tuple[int, int]]()
        for source, transfers in enumerate(
            _receives(Directory(_entries(owned), ((),) * self._ranks), _as_boxes(boxes))
        ):
            sent.update({(source, target): volume(box) * sizes[source] for target, box in transfers})
        _send(sent, effect)
        return state

    def _stepwise(
        self, arrangement: Arrangement, integers: Integers, ghosts: Sequence[Any], planned: Planned
    ) -> Effect:
        """As `Stepwise.exchange`."""
        launch_shape, exchanged = arrangement.launch_shape(integers), Counter[tuple[int, int]]()
        uses = [(first, use) for first, use in arrangement.uses(integers, ghosts) if not use.is_private]
        for rank, wide in enumerate(planned.parts):
            if wide is None or (part := intersect(wide, launch_shape.domain)) is None:
                continue
            if lacking := [
                (use, own[rank]) for first, use in uses if (own := planned.lacking.get(first)) and own[rank]
            ]:
                footprints = launch_shape.footprints(part)
                self.work += _FOOTPRINT_WORK
                for use, transfers in lacking:
                    reads, size = use.reads(footprints), use.placement.dtype.itemsize
                    for peer, box in transfers:
                        exchanged[peer, rank] += total_volume(disjoint(clip(reads, box))) * size
        _send(exchanged, effect := self._effect())
        return effect


def _never(*_: object) -> None:
    raise AssertionError("a forecast has no values to fold")


def _as_boxes(layout: Sequence[Box | None]) -> tuple[Boxes, ...]:
    return tuple(() if box is None else (box,) for box in layout)


def _entries(layout: Sequence[Box | None]) -> tuple[Entry, ...]:
    return tuple((box, rank) for rank, box in enumerate(layout) if box is not None)


def _lacking(
    launch_shape: LaunchShape, use: Use, launch: LaunchPlan, state: _State, own: SharedPlan
) -> list[tuple[Transfer, ...]]:
    """What each rank may read of the others', and a plan for many steps does not fetch."""
    if not own.is_stepwise:
        return []
    pairs = zip(launch.split.footprints, own.moves.demand.writes, strict=True)
    reads = [without(use.needs(each, launch_shape.may_fault), writes) if each else () for each, writes in pairs]
    return list(_receives(state.placement.directory, reads))


def _receives(directory: Directory, needs: Sequence[Boxes]) -> Iterator[tuple[Transfer, ...]]:
    """For each rank. NumPy first picks the owners near it, or this would take the square of the ranks' number."""
    owners = [own for own in directory.owners if isinstance(own[1], int) and own[1] != EVERYONE]
    bounds = np.array([box for box, _ in owners], np.int64).reshape(len(owners), len(owners[0][0]) if owners else 0, 2)
    begins, ends = bounds.T.copy()
    for rank, boxes in enumerate(needs):
        if not owners or not boxes:
            yield ()
            continue
        lows, highs = np.array(boxes, np.int64).reshape(len(boxes), len(begins), 2, 1).transpose(2, 0, 1, 3)
        near = np.flatnonzero(((begins < highs) & (lows < ends)).all(axis=1).any(axis=0))
        yield receives_of(Directory(tuple(owners[at] for at in near), directory.copies), boxes, rank)


def _send(exchanged: Counter[tuple[int, int]], effect: Effect) -> None:
    """One exchange, from the bytes that each rank has for each other."""
    for (source, target), size in exchanged.items():
        effect.sent[source] += size
        effect.received[target] += size
        effect.messages += -(-size // planes.SLAB_BYTES)


def _share(sizes: Amounts, effect: Effect) -> None:
    """Each rank gives its bytes to all the others."""
    effect.sent += sizes * (len(sizes) - 1)
    effect.received += sizes.sum() - sizes
    effect.collectives += 1
