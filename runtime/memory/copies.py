"""Copies between stores of one communicator, which move only what a rank lacks. All are collective."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise, zip_longest
from math import prod
from operator import mul

from krn.compiler.boxes import Boxes, Shape, clip, coalesce, extents, flat_range, hull, volume, whole, without
from krn.compiler.signature import Box
from krn.runtime.arrays.host import dense_strides
from krn.runtime.devices import host
from krn.runtime.memory import access, sliced
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.lattice import Lattice
from krn.runtime.memory.store import DATA, MARKS, Store
from krn.runtime.planning.directory import BLANK, Entry
from krn.runtime.planning.moves import Demand, plan
from krn.runtime.planning.slicing import Slicing
from krn.runtime.planning.splits import is_even

_ROWS_PER_RANK = 4  # with fewer, `reshaped` also cuts the next axis


def _fetch(store: Store, slicing: Slicing, wanted: Sequence[Boxes]) -> None:
    """Each rank gets what it lacks of some boxes of a view."""
    if store.communicator.size == 1:
        return
    device = sliced.device_holding(store, slicing) or store.device
    for boxes in zip_longest(*wanted):
        directory = store.placement.directory
        needs = tuple(
            without(
                (piece for piece, holder in entries if sliced.is_rank(holder) and holder != rank),
                directory.copies[rank],
            )
            for rank, box in enumerate(boxes)
            for entries in [() if box is None else directory.entries_in(slicing.hull(box))]
        )
        if any(needs):
            mine = needs[store.communicator.rank]
            moves = plan(store.placement, Demand(needs, ((),) * len(needs), device.name, hull(mine) if mine else None))
            carry_out(store, moves, device)
            store.finish(moves)


def _copy(store: Store, slicing: Slicing, target: Lattice, plane: int = DATA) -> None:
    """From what this rank has. The view is broadcast as in NumPy."""
    added = len(target.shape) - len(slicing.shape)

    def spread(box: Box) -> Lattice:
        axes = zip(box, slicing.shape, target.shape[added:], strict=True)
        spans = (span if own == length else (0, length) for span, own, length in axes)
        return target.part((*whole(target.shape[:added]), *spans))

    rest: Boxes = (whole(slicing.shape),)
    for box, source in sliced.held(store, slicing, target.plane.device.name, plane):
        spread(box).copy_from(source)
        rest = without(rest, [box])
    for piece, holder in sliced.entries_of(store, slicing) if rest else ():
        for box in clip(rest, piece) if isinstance(holder, bytes) else ():
            spread(box).fill(sliced.pattern_in(store, plane, holder))  # type: ignore[arg-type]


def _copy_planes(store: Store, slicing: Slicing, places: Sequence[Lattice]) -> None:
    """A new store may have begun to keep marks, though its source has none."""
    _copy(store, slicing, places[DATA])
    if store.placement.tracked:
        _copy(store, slicing, places[MARKS], MARKS)
    else:
        sliced.mark(places)


def _contents(source: Store, slicing: Slicing) -> list[Entry]:
    """As the directory has them, less its holes. Asking for those may make the store keep marks."""
    holes = [box for own in source.holes() if (box := slicing.within(own)) is not None]
    written = [(own, holder) for box, holder in sliced.entries_of(source, slicing) for own in without([box], holes)]
    return written + [(box, BLANK) for box in holes]


def _blank(source: Store, shape: Shape) -> Store:
    made = Store(shape, source.dtype, source.communicator, source.kind, source.counted)
    access.fill(made, BLANK)
    made.suspect = source.suspect
    return made


def _follow(target: Store, source: Store, slicing: Slicing) -> None:
    """Give a new store the home of the view that it copies, unless that would leave it to few ranks."""
    home = tuple(own[0] if own else None for own in sliced.homes_in(source, slicing))
    if source.placement.home is not None and is_even(home, slicing.shape):
        target.placement = target.placement.but(home=home, settled=source.placement.settled)


def compacted(source: Store, slicing: Slicing) -> Store:
    """A view's elements in a store of their own. Each stays where it lies, and unwritten if it was."""
    made = _blank(source, slicing.shape)
    if slicing.is_empty:
        return made
    access.adopt_outside_writes(source)
    _follow(made, source, slicing)
    contents = _contents(source, slicing)
    if source.placement.tracked:
        made.track()
    for box, holder in contents:
        if isinstance(holder, bytes):
            made.note_fill(box, holder)
    stored = coalesce(box for box, holder in contents if isinstance(holder, int))
    shares = [coalesce(piece for box in own for piece in clip(stored, box)) for own in sliced.holdings(source, slicing)]

    def put(box: Box, places: list[Lattice]) -> None:
        _copy_planes(source, slicing.part(box), places)

    sliced.update(made, Slicing.whole(made.shape), shares, sliced.device_holding(source, slicing) or host(), put)
    return made


def _without_gaps(source: Store, slicing: Slicing) -> tuple[Store, Slicing]:
    """Messages carry whole boxes, so ranks first pack what they have."""
    if source.communicator.size > 1 and slicing.has_gaps:
        return compacted(source, slicing), Slicing.whole(slicing.shape)
    access.adopt_outside_writes(source)
    return source, slicing


def assign(target: Store, into: Slicing, source: Store, slicing: Slicing) -> None:
    """The source's shape can be broadcast to the target's, and has no more axes. The two may overlap."""
    if into.is_empty:
        return
    if source is target and slicing.meets(into):
        source, slicing = compacted(source, slicing), Slicing.whole(slicing.shape)
    source, slicing = _without_gaps(source, slicing)
    added = len(into.shape) - len(slicing.shape)

    def read_for(box: Box) -> Box:
        return tuple(span if length > 1 else (0, 1) for span, length in zip(box[added:], slicing.shape, strict=True))

    def put(box: Box, places: list[Lattice]) -> None:
        _copy(source, slicing.part(read_for(box)), places[DATA])
        sliced.mark(places)

    target.suspect = max(filter(None, (source.suspect, target.suspect)), key=lambda each: each[1], default=None)
    place = sliced.in_place(target, into)
    if place is not None and all(chunk[DATA].device is place.plane.device for chunk in source.chunks):
        _copy(source, slicing, place)
        target.version += 1
        return
    if into == Slicing.whole(target.shape):
        target.untrack()
        if target.placement.home is None and slicing.shape == into.shape:
            _follow(target, source, slicing)
    sliced.prepare_write(target, into)
    shares = sliced.shares_to_write(target, into)
    _fetch(source, slicing, [tuple(map(read_for, own)) for own in shares])
    own, other = sliced.device_holding(target, into), sliced.device_holding(source, slicing)
    if own is None or (own is host() and not into.has_gaps and target.exported is None):
        own = other or target.device
    sliced.update(target, into, shares, own, put)


def _position(box: Box, shape: Shape) -> int:
    return sum(begin * stride for (begin, _), stride in zip(box, dense_strides(shape), strict=True))


def reshaped(source: Store, slicing: Slicing, shape: Shape) -> Store:
    """A view's elements in row-major order, of which each rank takes one range."""
    made, ranks = _blank(source, shape), source.communicator.size
    if slicing.is_empty:
        return made
    holders = [holder for _, holder in _contents(source, slicing)]
    if len(set(holders)) == 1 and isinstance(holders[0], bytes):
        access.fill(made, holders[0])
        return made
    source, slicing = _without_gaps(source, slicing)
    if source.placement.tracked or BLANK in holders:
        source.track()
        made.track()
    counts = accumulate(shape, mul)
    rows = next((n for n in counts if n % ranks == 0 or n >= _ROWS_PER_RANK * ranks), prod(shape))
    ranges = list(pairwise(rank * rows // ranks * (prod(shape) // rows) for rank in range(ranks + 1)))
    shares = [tuple(flat_range(shape, *own)) for own in ranges]
    if all(len(own) == 1 for own in shares):
        made.placement = made.placement.but(home=tuple(box for (box,) in shares))
    _fetch(source, slicing, [tuple(flat_range(slicing.shape, *own)) for own in ranges])

    def put(box: Box, places: list[Lattice]) -> None:
        begin = _position(box, shape)
        for run in flat_range(slicing.shape, begin, begin + volume(box)):
            offset, lengths = _position(run, slicing.shape) - begin, extents(run)
            twins = [Lattice(own.plane, own.offset + offset, lengths, dense_strides(lengths)) for own in places]
            _copy_planes(source, slicing.part(run), twins)

    sliced.update(made, Slicing.whole(shape), shares, sliced.device_holding(source, slicing) or host(), put)
    return made


def copy_holes(target: Store, source: Store, slicing: Slicing) -> None:
    """Make those elements of a store unwritten that are so in a view of its shape. They hold zeros."""
    if slicing.is_empty:
        return
    contents = _contents(source, slicing)
    if source.placement.tracked:
        source, slicing = _without_gaps(source, slicing)
        target.track()
        shares = sliced.holdings(target, everything := Slicing.whole(target.shape))
        _fetch(source, slicing, shares)

        def put(box: Box, places: list[Lattice]) -> None:
            _copy(source, slicing.part(box), places[MARKS], MARKS)

        sliced.update(target, everything, shares, sliced.device_holding(target, everything) or host(), put, keeps=True)
    for box, holder in contents:
        if holder == BLANK:
            target.note_fill(box, BLANK)
