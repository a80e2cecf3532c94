"""Reads and writes of a view's elements, which leave its gaps alone. Boxes are in the view's coordinates.

As in `access`, the calls are collective unless they say otherwise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from krn.backends.device import Device
from krn.compiler.boxes import Boxes, coalesce, extents, slabs, volume, whole, without
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, as_raw, converted, view_of
from krn.runtime.devices import host
from krn.runtime.memory import access
from krn.runtime.memory import plane as planes
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.lattice import Lattice
from krn.runtime.memory.store import DATA, MARKS, Store
from krn.runtime.planning.directory import BLANK, EVERYONE, Entry, Holder
from krn.runtime.planning.moves import Demand, plan, room_for, sources
from krn.runtime.planning.placement import encloses, use_of
from krn.runtime.planning.slicing import Slicing


def is_rank(holder: Holder) -> bool:
    return isinstance(holder, int) and holder != EVERYONE


def entries_of(store: Store, slicing: Slicing) -> Iterator[Entry]:
    """The directory, as a view that is not empty sees it."""
    entries = store.placement.directory.entries_in(slicing.hull())
    return ((box, holder) for piece, holder in entries if (box := slicing.within(piece)) is not None)


def pattern_in(store: Store, plane: int, holder: bytes) -> bytes:
    """What a plane has where the directory has an element's bytes."""
    size = store.plane_dtypes[plane].itemsize
    return bytes(size) if holder == BLANK else holder if plane == DATA else b"\1" * size


def held(store: Store, slicing: Slicing, memory: str, plane: int = DATA) -> Iterator[tuple[Box, Lattice]]:
    """What this rank's blocks have of a view, with those in `memory` first. Not collective."""
    for index, piece in sources(store.placement.blocks, slicing.hull(), memory):
        if (box := slicing.within(piece)) is not None:
            yield box, Lattice.of(store.chunks[index][plane], slicing.part(box))


def device_holding(store: Store, slicing: Slicing) -> Device | None:
    """Where this rank has most of a view, if it has any. Of equals, that is not the host."""
    if store.exported is not None:
        return store.exported
    amounts: Counter[Device] = Counter()
    for (data, *_), block in zip(store.chunks, store.placement.blocks, strict=True):
        amounts[data.device] += sum(volume(box) for own in block.valid if (box := slicing.within(own)) is not None)
    return max(+amounts, key=lambda device: (amounts[device], device is not host()), default=None)


def homes_in(store: Store, slicing: Slicing) -> list[Boxes]:
    """For each rank, its home's part of a view."""
    boxes = (None if part is None else slicing.within(part) for part in access.home_of(store))
    return [() if box is None else (box,) for box in boxes]


def holdings(store: Store, slicing: Slicing) -> list[Boxes]:
    """For each rank, the part of a view that it owns. What no one rank owns falls to its home."""
    owned = [(box, holder) for box, holder in entries_of(store, slicing) if is_rank(holder)]
    taken = coalesce(box for box, _ in owned)
    return [
        coalesce([*(box for box, holder in owned if holder == rank), *without(home, taken)])
        for rank, home in enumerate(homes_in(store, slicing))
    ]


def read_local(store: Store, slicing: Slicing) -> Array:
    """What this rank has of a view that is not empty, as raw elements. Not collective."""
    access.adopt_outside_writes(store)
    out = access.host_array(everything := whole(slicing.shape), store.plane_dtypes[DATA])
    for box, holder in entries_of(store, slicing):
        if isinstance(holder, bytes) and holder != BLANK:
            view_of(out, box, everything)[...] = np.frombuffer(holder, out.dtype)[0]
    _read_held(store, slicing, out)
    return out


def _read_held(store: Store, slicing: Slicing, out: Array) -> None:
    for box, lattice in held(store, slicing, host().name):
        lattice.read(view_of(out, box, whole(slicing.shape)))


def read(store: Store, slicing: Slicing, root: int | None = None) -> Array | None:
    """A view's raw elements, on every rank or on `root` alone."""
    everything, is_wanted = whole(slicing.shape), root in (None, store.communicator.rank)
    if slicing.is_empty:
        return access.host_array(everything, store.plane_dtypes[DATA]) if is_wanted else None
    if slicing.is_box:
        data = access.read(store, slicing.hull(), root)
        return None if data is None else data.reshape(slicing.shape)
    out = read_local(store, slicing) if is_wanted else None
    if store.communicator.size > 1:
        entries = entries_of(store, slicing)
        for box, data in access.gathered(
            store, entries, root, DATA, lambda own, staged: _read_held(store, slicing.part(own), staged)
        ):
            assert out is not None
            view_of(out, box, everything)[...] = data
    return out


def update(
    store: Store,
    slicing: Slicing,
    shares: Sequence[Boxes],
    device: Device,
    put: Callable[[Box, list[Lattice]], None],
    keeps: bool = False,
) -> None:
    """Each rank becomes the owner of its share, and calls `put` with each box of that and its place in each plane.

    Those places have the old contents if `keeps` is set, and so do the gaps between them always.
    """
    rank = store.communicator.rank
    for parts in zip_longest(*shares):
        writes = tuple(() if part is None else (slicing.hull(part),) for part in parts)
        needs = writes if keeps or slicing.has_gaps else ((),) * len(parts)
        room, home = next(iter(writes[rank]), None), store.placement.home and store.placement.home[rank]
        if room and home and encloses(home, room, store.shape):
            room = home  # so that many small writes do not each grow a block
        moves = plan(store.placement, Demand(needs, writes, device.name, room_for(store.placement, room)))
        carry_out(store, moves, device)
        if moves.target is not None:
            put(parts[rank], [Lattice.of(plane, slicing.part(parts[rank])) for plane in store.chunks[moves.target]])
        store.finish(moves)
    if slicing.has_gaps:  # also those between the shares, so that the holes do not depend on the ranks
        store.note_written((slicing.hull(),))
    access.note_change(store)


def in_place(store: Store, slicing: Slicing) -> Lattice | None:
    """Where to write a view with no plan, if one block has all of the store. Launches then find it as they left it."""
    if len(store.chunks) != 1 or store.may_have_holes:
        return None
    plane = store.chunks[0][DATA]
    return Lattice.of(plane, slicing) if use_of(plane.device.name, True) in store.placement.ready else None


def prepare_write(store: Store, slicing: Slicing, is_partial: bool = False) -> None:
    """With `is_partial`, some of the view's elements will not count as written."""
    access.adopt_outside_writes(store)
    if (is_partial or slicing.has_gaps) and store.holes():  # holes are boxes
        store.track()
    access.defragment(store)
    store.placement = store.placement.but(home=access.home_of(store))


def shares_to_write(store: Store, slicing: Slicing) -> list[Boxes]:
    """A view with gaps is written where it lies, so that they need not move."""
    return holdings(store, slicing) if slicing.has_gaps else homes_in(store, slicing)


def mark(places: Sequence[Lattice]) -> None:
    for marks in places[MARKS:]:
        marks.fill(b"\1" * marks.plane.dtype.itemsize)


def write(store: Store, slicing: Slicing, data: Array, stored: Array | None = None) -> None:
    """Every rank has all the data, and keeps its part. Where `stored` is false, `data` has the old contents."""
    if slicing.is_empty:
        return
    if data.nbytes <= planes.SLAB_BYTES and (place := in_place(store, slicing)) is not None:
        place.write(as_raw(converted(data, store.dtype)))
        store.version += 1
        return
    is_partial = stored is not None and not stored.all() and bool(store.holes() or store.placement.tracked)
    if slicing.is_box and not is_partial:
        access.write(store, box := slicing.hull(), data.reshape(extents(box)))
        return
    everything = whole(slicing.shape)

    def put(box: Box, places: list[Lattice]) -> None:
        own = view_of(data, box, everything)
        for slab in slabs(whole(own.shape), 8 * planes.SLAB_BYTES // store.dtype.itemsize):
            places[DATA].part(slab).write(as_raw(converted(view_of(own, slab, whole(own.shape)), store.dtype)))
        if stored is None or not is_partial:
            mark(places)
            return
        places[MARKS].read(marks := np.empty(own.shape, store.plane_dtypes[MARKS]))
        marks[view_of(stored, box, everything)] = np.frombuffer(b"\1" * marks.itemsize, marks.dtype)[0]
        places[MARKS].write(marks)

    prepare_write(store, slicing, is_partial)
    shares = holdings(store, slicing) if is_partial else shares_to_write(store, slicing)
    update(store, slicing, shares, device_holding(store, slicing) or store.device, put, keeps=is_partial)


def fill(store: Store, slicing: Slicing, pattern: bytes) -> None:
    if slicing.is_empty:
        return
    if (place := in_place(store, slicing)) is not None:
        place.fill(pattern)
        store.version += 1
        return
    if not slicing.has_gaps:
        access.fill(store, pattern, slicing.hull())
        return

    def put(_: Box, places: list[Lattice]) -> None:
        places[DATA].fill(pattern)
        mark(places)

    prepare_write(store, slicing)
    update(store, slicing, holdings(store, slicing), device_holding(store, slicing) or store.device, put)
