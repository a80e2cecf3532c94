"""Combines the ranks' private copies of a `reduce` buffer with its old contents."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import zip_longest

import numpy as np

from krn.backends.device import Device
from krn.compiler.boxes import clip, extents, hull, intersect, slabs, volume
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, as_raw, raw_dtype, view_of
from krn.runtime.launching.partials import Partials
from krn.runtime.memory import access
from krn.runtime.memory import plane as planes
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.store import DATA, MARKS, Store
from krn.runtime.planning.moves import Demand, plan, plan_replicas
from krn.runtime.planning.placement import Layout, pieces
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.route import STAMP_BYTES, Route
from krn.runtime.tracing import span

REPLICATED_BYTES = 1 << 16  # if all copies together are no larger, every rank works out the whole result


def marks_of_copy(store: Store, boxes: Layout, device: Device) -> Plane | None:
    """Which elements under this rank's copy have been written, as full checks need to know. Collective."""
    communicator, marks = store.communicator, None
    if (mine := boxes[communicator.rank]) is not None:
        marks = Plane.allocate(device, store.shape, mine, store.plane_dtypes[MARKS].itemsize, counted=False)
    communicator.share(b"")
    for rank, box in enumerate(boxes):
        for piece in () if box is None else pieces(box, store.shape):
            if (data := access.read(store, piece, rank, MARKS)) is not None and marks is not None:
                marks.write(piece, data)
    return marks


def combine(store: Store, boxes: Layout, copy: Plane | None, partials: Partials, device: Device) -> None:
    """`boxes` are those of the ranks' copies. Collective. It is left to the caller to note what counts as written."""
    placement = store.placement
    with span("message", "reduce"):
        if not placement.shape and placement.is_on_all_ranks and not placement.tracked and not store.may_have_holes:
            return _combine_scalar(store, boxes, copy, partials)
        present = [box for box in boxes if box is not None]
        inside = [piece for box in present for piece in pieces(box, store.shape)]
        around = hull(inside) if store.shape else ()
        sizes = (partials.dtype(rank).itemsize for rank, box in enumerate(boxes) if box is not None)
        is_small = inside == present and volume(around) * sum(sizes) <= REPLICATED_BYTES
        if not store.shape or (is_small and not store.holes() and not store.placement.tracked):
            return _combine_everywhere(store, boxes, around, copy, partials)
        return _combine_at_home(store, boxes, around, copy, partials, device)


def _read(plane: Plane | None, box: Box) -> Array:
    assert plane is not None
    data = np.empty(extents(box), plane.dtype)
    plane.read(box, data)
    return data


def _shared(communicator: Communicator, copy: Plane | None) -> list[bytes]:
    mine = b"" if copy is None else _read(copy, copy.box).tobytes() if copy.bytes is None else bytes(copy.bytes)
    payloads = communicator.share(mine)
    COUNTERS.bytes_sent += len(mine) * (communicator.size - 1)
    COUNTERS.bytes_received += sum(map(len, payloads)) - len(mine)
    return payloads


def _combine_scalar(store: Store, boxes: Layout, copy: Plane | None, partials: Partials) -> None:
    """A solver does this in each step, with cold caches. Arrays would then take far longer than the message."""
    payloads, placement = _shared(store.communicator, copy), store.placement
    moves = plan_replicas(placement, (), store.device.name)
    if not moves.only_messages or (plane := store.chunks[moves.targets[0]][DATA]).bytes is None or store.exported:
        total = partials.combined_scalar(access.read_local(store, ()).tobytes(), boxes, payloads)
        return access.write_replicas(store, (), np.frombuffer(total, store.dtype).reshape(()))
    if placement.blocks[moves.targets[0]].valid:
        old = bytes(plane.bytes)
    elif (owners := placement.directory.owners) and isinstance(filling := owners[0][1], bytes) and filling:
        old = filling
    else:
        old = access.read_local(store, ()).tobytes()
    plane.bytes[:] = partials.combined_scalar(old, boxes, payloads)
    store.placement = moves.after
    store.version += 1
    return None


def _combine_everywhere(store: Store, boxes: Layout, around: Box, copy: Plane | None, partials: Partials) -> None:
    payloads = _shared(store.communicator, copy)
    total = access.read_everywhere(store, around).view(store.dtype)
    partials.combine(total, around, boxes, payloads)
    access.write_replicas(store, around, total)


def _combine_at_home(
    store: Store, boxes: Layout, around: Box, copy: Plane | None, partials: Partials, device: Device
) -> None:
    """In turn each rank sends to the one that is one place further on, two places, and so on."""
    communicator = store.communicator
    home = access.home_of(store)
    owned = [None if part is None else intersect(part, around) for part in home]
    parts = tuple(() if part is None else (part,) for part in owned)
    mine = owned[communicator.rank]
    store.placement = store.placement.but(home=home)
    moves = plan(store.placement, Demand(parts, parts, device.name, None if mine is None else home[communicator.rank]))
    carry_out(store, moves, device)
    chunk = [] if moves.target is None else store.chunks[moves.target]
    per_slab = max(1, planes.SLAB_BYTES // partials.dtype(None).itemsize)

    def shared(source: int, target: int) -> list[Box]:
        sent, kept = boxes[source], owned[target]
        common = () if sent is None or kept is None else clip(pieces(sent, store.shape), kept)
        return [slab for box in common for slab in slabs(box, per_slab)]

    def message_for(box: Box, source: int) -> Array:
        return np.empty(STAMP_BYTES + volume(box) * partials.dtype(source).itemsize, np.uint8)

    def contents(message: Array, box: Box, source: int) -> Array:
        return np.ndarray(extents(box), raw_dtype(partials.dtype(source).itemsize), message, STAMP_BYTES)

    merged = None if mine is None else partials.start(extents(mine))

    def update(box: Box, change: Callable[[Array], None]) -> None:
        total = _read(chunk[DATA], box).view(store.dtype)
        change(total)
        chunk[DATA].write(box, as_raw(total))

    def fold_in(box: Box, part: Array, source: int) -> None:
        copies = {source: part.view(partials.dtype(source))}
        if merged is not None and mine is not None:
            partials.merge(view_of(merged, box, mine), copies)
        else:
            update(box, lambda total: partials.merge(total, copies))

    for box in shared(communicator.rank, communicator.rank):
        fold_in(box, _read(copy, box), communicator.rank)
    for distance in range(1, communicator.size):
        target, source = (
            (communicator.rank + distance) % communicator.size,
            (communicator.rank - distance) % communicator.size,
        )
        for outgoing, incoming in zip_longest(shared(communicator.rank, target), shared(source, communicator.rank)):
            sends = [] if outgoing is None else [(target, message_for(outgoing, communicator.rank))]
            receives = [] if incoming is None else [(source, message_for(incoming, source))]
            if copy and outgoing is not None:
                copy.read(outgoing, contents(sends[0][1], outgoing, communicator.rank))
            sent, received = (sum(own.size - STAMP_BYTES for _, own in side) for side in (sends, receives))
            route = Route(communicator, sends, receives, (sent, received))
            route.start()
            route.wait()
            if incoming is not None:
                fold_in(incoming, contents(receives[0][1], incoming, source), source)
    if merged is not None and mine is not None:
        for box in slabs(mine, per_slab):
            update(box, partial(partials.commit, view_of(merged, box, mine)))
    store.finish(moves, is_write=False)
    access.note_change(store)
