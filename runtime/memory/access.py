"""Reads and writes of a store by the host. All are collective, and every rank passes the same box."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from krn.backends.device import Device
from krn.compiler.boxes import (
    Boxes,
    coalesce,
    extents,
    intersect,
    is_empty,
    slabs,
    volume,
    whole,
    without,
)
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, as_raw, converted, host_zeros, view_of
from krn.runtime.memory import plane as planes
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.plane import Plane, mark_written
from krn.runtime.memory.store import DATA, MARKS, Store
from krn.runtime.planning.directory import BLANK, EVERYONE, Entry
from krn.runtime.planning.grids import default_layout
from krn.runtime.planning.moves import Demand, plan, plan_handover, plan_replicas, plan_residence, room_for
from krn.runtime.planning.placement import Layout, Placement, use_of
from krn.runtime.process import COUNTERS

_FRAGMENTS_PER_RANK = 24
_FRAGMENTS_PER_COPY = 64  # more than the pieces of a halo
_SLABS_PER_GATHER = 16


def host_array(box: Box, dtype: np.dtype[np.generic]) -> Array:
    """Zeros, so that what was never written does not show old memory."""
    return host_zeros(extents(box), dtype)


def home_of(store: Store) -> Layout:
    return store.placement.home or default_layout(store.shape, store.communicator.size)


def read_local(store: Store, box: Box, plane: int = DATA) -> Array:
    """What this rank has of a box, as raw elements. This one is not collective."""
    adopt_outside_writes(store)
    out = host_array(box, store.plane_dtypes[plane])
    for piece, holder in store.placement.directory.entries_in(box):
        if isinstance(holder, bytes) and holder != BLANK:
            pattern = holder if plane == DATA else b"\1" * out.itemsize
            view_of(out, piece, box)[...] = np.frombuffer(pattern, out.dtype)[0]
    store.read_local(box, out, plane)
    return out


def read(store: Store, box: Box, root: int | None = None, plane: int = DATA) -> Array | None:
    """A box's raw elements, on every rank or on `root` alone."""
    communicator = store.communicator
    out = read_local(store, box, plane) if root in (None, communicator.rank) else None
    if communicator.size > 1 and not store.placement.is_on_all_ranks:
        entries = store.placement.directory.entries_in(box)
        for slab, data in gathered(store, entries, root, plane, partial(store.read_local, plane=plane)):
            assert out is not None
            view_of(out, slab, box)[...] = data
    return out


def gathered(
    store: Store, entries: Iterable[Entry], root: int | None, plane: int, read_own: Callable[[Box, Array], None]
) -> Iterator[tuple[Box, Array]]:
    """The entries that single ranks own, in pieces, on every rank or on `root` alone. All ranks must exhaust it."""
    communicator, dtype = store.communicator, store.plane_dtypes[plane]
    is_wanted = root in (None, communicator.rank)
    owned = [(holder, piece) for piece, holder in entries if isinstance(holder, int) and holder not in (EVERYONE, root)]
    for batch in _batches(sorted(owned), dtype.itemsize):
        sizes = [0] * communicator.size
        for owner, slab in batch:
            sizes[owner] += volume(slab) * dtype.itemsize
        mine = np.empty(sizes[communicator.rank], np.uint8)
        for slab, staged in _unpacked([slab for owner, slab in batch if owner == communicator.rank], mine, dtype):
            read_own(slab, staged)
        joined = communicator.gather(mine, sizes, root)
        if plane == DATA:
            COUNTERS.bytes_sent += mine.size * (communicator.size - 1 if root is None else 1)
            COUNTERS.bytes_received += joined.size - mine.size if is_wanted else 0
        if is_wanted:
            yield from _unpacked([slab for _, slab in batch], joined, dtype)


def read_everywhere(store: Store, box: Box, plane: int = DATA) -> Array:
    out = read(store, box, None, plane)
    assert out is not None
    return out


def _batches(owned: Sequence[tuple[int, Box]], itemsize: int) -> Iterator[list[tuple[int, Box]]]:
    batch: list[tuple[int, Box]] = []
    size = 0
    for owner, box in owned:
        for slab in slabs(box, planes.SLAB_BYTES // itemsize):
            batch.append((owner, slab))
            size += volume(slab) * itemsize
            if size >= _SLABS_PER_GATHER * planes.SLAB_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _unpacked(boxes: Sequence[Box], packed: Array, dtype: np.dtype[np.generic]) -> Iterator[tuple[Box, Array]]:
    offset = 0
    for box in boxes:
        yield box, np.ndarray(extents(box), dtype, packed, offset)
        offset += volume(box) * dtype.itemsize


def write_parts(store: Store, parts: Layout, source: Callable[[Box], Array]) -> None:
    """Each rank becomes the owner of its part, and asks `source` for the elements a slab at a time."""
    adopt_outside_writes(store)
    placement, device = store.placement, store.device
    mine, home = parts[placement.rank], home_of(store)[placement.rank]
    # Room for all of the home at once, so that many small writes do not each grow a block.
    room = home if mine is not None and home is not None and intersect(mine, home) == mine else mine
    writes = tuple(() if part is None else (part,) for part in parts)
    moves = plan(placement, Demand(((),) * len(parts), writes, device.name, room_for(placement, room)))
    carry_out(store, moves, device)
    if mine is not None and moves.target is not None:
        _write_chunk(store, store.chunks[moves.target], mine, source)
    store.finish(moves)
    note_change(store)


def _write_chunk(store: Store, chunk: list[Plane], box: Box, source: Callable[[Box], Array]) -> None:
    for slab in slabs(box, 8 * planes.SLAB_BYTES // store.dtype.itemsize):
        chunk[DATA].write(slab, as_raw(converted(source(slab), store.dtype)))
    if store.placement.tracked:
        mark_written(chunk[MARKS], box)


def write(store: Store, box: Box, data: Array) -> None:
    """Every rank has all the data, and keeps its part."""
    if is_empty(box):
        return
    adopt_outside_writes(store)
    if box == whole(store.shape):
        store.untrack()
    else:
        defragment(store)
    if not store.shape:
        write_replicas(store, box, data)
        return
    home = home_of(store)
    store.placement = store.placement.but(home=home)
    parts = tuple(None if part is None else intersect(part, box) for part in home)
    write_parts(store, parts, lambda piece: view_of(data, piece, box))


def write_replicas(store: Store, box: Box, data: Array) -> None:
    """Every rank keeps all the data."""
    moves = plan_replicas(store.placement, box, store.device.name)
    carry_out(store, moves, store.device)
    _write_chunk(store, store.chunks[moves.target or 0], box, lambda piece: view_of(data, piece, box))
    store.finish(moves)
    note_change(store)


def fill(store: Store, pattern: bytes, box: Box | None = None) -> None:
    if is_empty(everything := whole(store.shape)):
        return
    if box is None or box == everything:
        store.untrack()
    else:
        adopt_outside_writes(store)
        defragment(store)
    store.note_fill(everything if box is None else box, pattern)
    note_change(store)


def tidy(store: Store, device: Device) -> None:
    """Once many small writes have cut up a filled buffer, give all of it memory, so that the pieces join again."""
    owners = store.placement.directory.owners
    if len(owners) > _FRAGMENTS_PER_RANK * store.communicator.size and (
        fills := tuple(box for box, holder in owners if isinstance(holder, bytes))
    ):
        _bring_home(store, fills, device)


def defragment(store: Store) -> None:
    """Before a write to a part of it."""
    if _is_fragmented(store.placement):
        _bring_home(store, (whole(store.shape),), store.device)


def _is_fragmented(placement: Placement) -> bool:
    """The same on all ranks. Each write takes longer with the number of boxes that describe a buffer."""
    directory = placement.directory
    copies = directory.copies if placement.ranks > 1 else [block.valid for block in placement.blocks]
    return len(directory.owners) > _FRAGMENTS_PER_RANK * placement.ranks or any(
        len(boxes) > _FRAGMENTS_PER_COPY for boxes in copies
    )


def _bring_home(store: Store, boxes: Boxes, device: Device) -> None:
    moves = plan_handover(store.placement, boxes, home_of(store), device.name)
    carry_out(store, moves, device)
    store.finish(moves, is_write=False)


def resident(store: Store, device: Device, written: bool) -> Plane:
    """All of a one-rank store, up to date on a device."""
    box = whole(store.shape)
    if is_empty(box):
        return Plane.allocate(device, store.shape, box, store.dtype.itemsize)
    moves = plan_residence(store.placement, device.name, written)
    carry_out(store, moves, device)
    chunk = store.chunks[moves.target or 0]
    store.finish(moves)
    return chunk[DATA]


def bring_whole(store: Store, device: Device, written: bool) -> Plane:
    """As `resident`, for launches that will say themselves what they write."""
    adopt_outside_writes(store)
    if (block := store.placement.ready.get(use_of(device.name, written))) is not None:
        return store.chunks[block][DATA]
    holes = store.holes()
    plane = resident(store, device, written)
    store.set_holes(holes)
    return plane


def note_change(store: Store) -> None:
    """Memory that another library sees must show a change at once."""
    store.version += 1
    if store.exported is not None:
        resident(store, store.exported, written=True)


def adopt_outside_writes(store: Store) -> None:
    """Another library may have written to exported memory, so no other copy can be trusted."""
    if store.exported is not None and len(store.chunks) > 1:
        resident(store, store.exported, written=True)


def untrack_if_written(store: Store) -> None:
    """Launches of a store with marks cannot list its ghosts."""
    if store.placement.tracked and store.marks_read_at != store.version:
        store.marks_read_at, most = store.version, planes.SLAB_BYTES // store.plane_dtypes[MARKS].itemsize
        pieces = (slab for box in owned_parts(store) for slab in slabs(box, most))
        is_written = all(read_local(store, box, MARKS).reshape(-1).view(np.uint8).all() for box in pieces)
        if all(store.communicator.share(b"1" * is_written)):
            store.untrack()


def owned_parts(store: Store) -> Boxes:
    """What no one rank owns, being unwritten, filled or on all ranks, falls to its home."""
    directory, rank = store.placement.directory, store.communicator.rank
    home = home_of(store)[rank]
    owned = (box for box, holder in directory.owners if isinstance(holder, int) and holder != EVERYONE)
    return coalesce([*directory.owned_by(rank), *without([] if home is None else [home], coalesce(owned))])
