"""One rank's ghosts of an accessor: the rows that it touches of other ranks' homes, and its own that they touch.

The lists serve any store with the same homes. A ghost in the near box lies in the store's block, in a place that does
not count as valid. Kernels look the far ones up in memory of their own. No ghost is kept twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from krn.backends.device import Allocation, Device, whole_region
from krn.compiler.boxes import hull, whole
from krn.compiler.ghosts import ENTRIES_PER_BUCKET
from krn.dsl.layout import round_up, size_of
from krn.runtime.arrays.host import Array, raw_dtype
from krn.runtime.devices import host
from krn.runtime.memory import plane as planes
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.rows import Index, Numbers, Rows, as_index, on_device
from krn.runtime.memory.store import Store
from krn.runtime.planning import lists
from krn.runtime.planning.indirect import Subject
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.all_to_all import all_to_all
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.route import STAMP_BYTES, Route
from krn.runtime.recent import Recent

# Changes a home's rows by what a rank sends back, given the rows as they were sent to it, if they were.
Merge = Callable[[Array, Array, Array | None], None]
FEW_BYTES = 1 << 16  # of messages, which then have memory of their own, and may stay under way during other launches
_KEPT_BLOCKS = 4
_ONE_PIECE = 1 << 10  # rows: it takes less time to list so many than to copy each message's


class _Side:
    """A vector with the rows of one end's messages. Before each message is a gap for its stamp."""

    def __init__(self, counts: Mapping[int, int], row: np.dtype[Any]) -> None:
        self.messages: list[tuple[int, slice]] = []  # with their peers
        self.count, self.length = sum(counts.values()), 0
        gap, most = -(-STAMP_BYTES // row.itemsize), max(16 * planes.SLAB_BYTES // row.itemsize, 1)
        for peer, count in counts.items():
            for first in range(0, count, most):
                begin, self.length = self.length + gap, self.length + gap + min(most, count - first)
                self.messages.append((peer, slice(begin, self.length)))
        self.spans = [span for _, span in self.messages]

    def of(self, vector: Array) -> list[tuple[int, Array]]:
        data, size = vector.view(np.uint8), vector.itemsize
        return [(peer, data[span.start * size - STAMP_BYTES : span.stop * size]) for peer, span in self.messages]

    def parted(self) -> Iterator[tuple[slice, slice]]:
        """Each message's places among the rows without gaps, and in the vector."""
        end = 0
        for span in self.spans:
            yield slice(end, end := end + span.stop - span.start), span


class _Post:
    """Both sides' vectors, and the routes between them and other ranks'."""

    def __init__(self, communicator: Communicator, sides: tuple[_Side, _Side], memory: Array) -> None:
        self._communicator, self._sides = communicator, sides
        self.offered, self.wanted = memory[: sides[0].length], memory[sides[0].length :]

    @cached_property
    def forth(self) -> Route:
        return self._route(*zip(self._sides, (self.offered, self.wanted), strict=True))

    @cached_property
    def back(self) -> Route:
        return self._route(*zip(self._sides[::-1], (self.wanted, self.offered), strict=True))

    def _route(self, *ends: tuple[_Side, Array]) -> Route:
        sent, received = (side.count * vector.itemsize for side, vector in ends)
        sends, receives = (side.of(vector) for side, vector in ends)
        return Route(self._communicator, sends, receives, (sent, received))


class _Places(NamedTuple):
    """For blocks with one box on one device. None where there are no such rows."""

    post: _Post
    offered: Rows | None
    near: Rows | None
    distinct: Rows | None  # the offered ones, each once


class Ghosts:
    """Where a method takes a plane, that has the near box of the store or of its `slicing`, and the rank's home."""

    def __init__(self, communicator: Communicator, subject: Subject, pages: Array) -> None:
        """Collective. `pages` are from `merged_pages`, and may have some rows of the rank's own."""
        self._communicator, self.reference, self._host = communicator, weakref.ref(self), host()
        self._shape, self._view = subject.shape[: subject.axes], Slicing.whole(subject.shape)
        self._row = raw_dtype(subject.row * size_of(subject.accessor.element))
        rows, home = lists.rows_of(pages), subject.homes[communicator.rank]
        owners = lists.owners_of(lists.indices_of(rows, self._shape), subject.homes)
        if not (is_ghost := owners != communicator.rank).all():
            rows, owners = rows[is_ghost], owners[is_ghost]

        indices = lists.indices_of(rows, self._shape)
        near = lists.near_box(indices, home, subject.shape)
        if subject.written is not None:  # a work-item must find its own stores
            around = hull([near or subject.written, subject.written])
            near = around[: subject.axes] + whole(subject.shape[subject.axes :])
        is_near = lists.are_inside(indices, near) if near else np.zeros(rows.size, bool)
        self._trade(rows, owners, is_near)
        far, self.near = rows[~is_near], near
        self._table = lists.table_of(far) if subject.is_confined or far.size else None
        room = max(round_up(far.size, 1 << max(far.size.bit_length() - 4, 0)), 1)  # so that plans serve again
        self._far = np.zeros(0 if self._table is None else room, self._row)
        self.table_sizes = None if self._table is None else (room, self._table.size // (1 + ENTRIES_PER_BUCKET))

        self.is_idle = not self._wanted.count and not self._offered.count
        self._length = self._offered.length + self._wanted.length
        self._is_few = self._length * self._row.itemsize <= FEW_BYTES
        self.handles: dict[Device, tuple[Any, Any]] = {}  # see `handles_on`
        self._memories: dict[Device, tuple[Allocation, Allocation]] = {}
        self._posts: dict[Device, _Post] = {}
        self._places: Recent[Hashable, _Places] = Recent(_KEPT_BLOCKS)
        self._layers = (None, []) if not subject.indirection.scatters else _layers(self._offered_rows, self._offered)
        self._fetched: tuple[int, int, Slicing | None] | None = None  # a store, its version and a view, on all ranks
        self._evicted: Array | None = None  # the near ghosts, while no plane has them
        self._uploaded: Device | None = None
        self._arrival: tuple[Device, _Places, Plane | None] | None = None

    def _trade(self, rows: Array, owners: Array, is_near: Array) -> None:
        """Each message has its far rows first."""
        limit, order = prod(self._shape), np.argsort(2 * owners.astype(np.int32) + is_near, kind="stable")
        dtype, counts = np.dtype(np.int32 if limit < 1 << 31 else np.int64), np.bincount(owners)
        peers = np.flatnonzero(counts).tolist()
        wanted, ends = rows[order].astype(dtype), np.cumsum(counts[peers]).tolist()
        outgoing = {peer: wanted[begin:end] for peer, (begin, end) in zip(peers, pairwise([0, *ends]), strict=True)}
        incoming = all_to_all(self._communicator, outgoing, dtype, counted=False)
        self._wanted, self._offered = (
            _Side({peer: own.size for peer, own in side.items()}, self._row) for side in (outgoing, incoming)
        )
        self._offered_rows = Numbers(np.concatenate([*incoming.values(), wanted[:0]]), limit)
        far_places, is_near = (np.cumsum(~is_near) - 1)[order], is_near[order]
        self._near_rows = Numbers(wanted[is_near], limit)
        self._near_spans, self._far_pieces = list[slice](), list[tuple[Index, Index]]()  # in the vector, and in `_far`
        for own, span in self._wanted.parted():
            cut = span.stop - int(np.count_nonzero(is_near[own]))
            self._near_spans += [slice(cut, span.stop)] * (cut < span.stop)
            if cut > span.start:
                self._far_pieces.append((slice(span.start, cut), as_index(far_places[own][: cut - span.start], limit)))
        if len(self._far_pieces) > 1 and self._wanted.length < _ONE_PIECE:
            places = np.empty(np.count_nonzero(~is_near), np.intp)
            for in_vector, in_far in self._far_pieces:
                places[in_far] = np.arange(self._wanted.length)[in_vector]
            self._far_pieces = [(places, slice(places.size))]

    @property
    def nbytes(self) -> int:
        distinct, layers = self._layers
        held: list[Any] = [self._far, self._table, self._evicted, self._offered_rows, self._near_rows, distinct]
        held += [rows for own in self._places.values() for rows in {*own[1:]}]
        held += [places for own in (*self._far_pieces, *layers) for places in own]
        posts = len(self._posts) * self._length * self._row.itemsize * self._is_few
        return sum(getattr(own, "nbytes", 0) for own in held) + posts

    def handles_on(self, device: Device) -> tuple[Any, Any]:
        """Those of `ghosts.pointers`, where there is a table."""
        if device not in self.handles:
            assert self._table is not None
            far, table = device.borrow(self._far) or device.allocate(self._far.nbytes), on_device(device, self._table)
            self._memories[device], self.handles[device] = (far, table), (far.handle, table.handle)
        return self.handles[device]

    def _new_places(self, device: Device, plane: Plane | None, slicing: Slicing | None) -> _Places:
        def placed(rows: Numbers, spans: Sequence[slice], fills: bool = False) -> Rows | None:
            if not spans or self.near is None or plane is None:
                return None
            indices = lists.indices_of(rows.expanded(), self._shape)
            return Rows(plane, slicing or self._view, self.near, indices, spans, fills)

        if (post := self._posts.get(device)) is None:
            # Many bytes lie in the communicator's memory, so their trip ends before the next begins.
            size = self._length * self._row.itemsize
            memory = np.zeros(size, np.uint8) if self._is_few else self._communicator.staging(device, size)[:size]
            sides = self._offered, self._wanted
            post = self._posts[device] = _Post(self._communicator, sides, memory.view(self._row))
        offered, rows = placed(self._offered_rows, self._offered.spans, fills=True), self._layers[0]
        distinct = offered if rows is None else placed(rows, [slice(0, rows.size)])
        found = _Places(post, offered, placed(self._near_rows, self._near_spans), distinct)
        return self._places.add((device, plane and plane.box, slicing), found)

    def _places_in(self, device: Device, plane: Plane | None, slicing: Slicing | None) -> _Places:
        return self._places.get((device, plane and plane.box, slicing)) or self._new_places(device, plane, slicing)

    def fetch(self, device: Device, store: Store, plane: Plane | None, slicing: Slicing | None) -> bool:
        """For loads. Collective, unless they are up to date. If it returns true, then `receive` must follow."""
        is_repeated = self._fetched == (contents := (store.number, store.version, slicing))
        if self in self._communicator.postponed.uses and (self._arrival is not None or not is_repeated):
            self._communicator.postponed.finish()
        if is_repeated:
            self._move(device, store, plane, slicing)
            return False
        self._fetched, self._evicted, places = contents, None, self._places_in(device, plane, slicing)
        if places.offered is not None and plane is not None:
            places.offered.take(plane, places.post.offered)
        places.post.forth.start()
        self._arrival = device, places, plane
        if store.ghosts.get(self.reference, self) is not plane:
            store.lodge(self.reference, plane)
        if not self._is_few:
            self.receive()
        return self._is_few

    def receive(self) -> None:
        assert self._arrival is not None
        (device, places, plane), self._arrival = self._arrival, None
        places.post.forth.wait()
        self._place(device, places, plane)

    def _move(self, device: Device, store: Store, plane: Plane | None, slicing: Slicing | None) -> None:
        """They are up to date, but this launch may have another block or device than the last."""
        if (last := store.ghosts.get(self.reference)) is not plane:
            self.evict(store, last)
            if plane and self._evicted is not None and (near := self._places_in(device, plane, slicing).near):
                near.put(plane, self._evicted)
            self._evicted = None
            store.lodge(self.reference, plane)
        if self._uploaded is not device:
            self._upload(device)

    def evict(self, store: Store, plane: Plane | None) -> None:
        """Saves the near ghosts from a plane that has them, since no rank can fetch them again by itself."""
        if self._fetched is None or self._fetched[:2] != (store.number, store.version) or plane is None:
            return
        if near := self._places_in(plane.device, plane, self._fetched[2]).near:
            self._evicted = np.empty(self._wanted.length, self._row)
            near.take(plane, self._evicted)

    def _place(self, device: Device, places: _Places, plane: Plane | None) -> None:
        """Puts the ghosts where a kernel looks for them."""
        wanted = places.post.wanted
        if places.near is not None and plane is not None:
            places.near.put(plane, wanted)
        for in_vector, in_far in self._far_pieces:
            self._far[in_far] = wanted[in_vector] if isinstance(in_vector, slice) else wanted.take(in_vector)
        if device is not self._host:
            self._upload(device)
        self._uploaded = device

    def _upload(self, device: Device) -> None:
        if (region := self._region(device)) is not None:
            device.upload(region, self._far)
            COUNTERS.bytes_to_device += self._far.nbytes
        self._uploaded = device

    def _region(self, device: Device) -> Any:
        """The device's copy of the far ghosts, if it has one."""
        if not self._far_pieces or (memory := self._memories[device][0]).owner is self._far:
            return None
        return whole_region(memory, self._far.nbytes)

    def lend(
        self,
        device: Device,
        store: Store,
        plane: Plane | None,
        slicing: Slicing | None,
        fetches: bool,
        reset: Callable[[Array], None],
    ) -> Array | None:
        """For stores and updates. The ghosts start as `reset` leaves them. Returns the rows that it has sent."""
        self._fetched = self._evicted = sent = None
        places = self._places_in(device, plane, slicing)
        if store.ghosts.get(self.reference, self) is not None:
            store.lodge(self.reference, None)
        if fetches:
            if places.offered is not None and plane is not None:
                places.offered.take(plane, places.post.offered)
            places.post.forth.start()
            places.post.forth.wait()
            sent = places.post.offered.copy()
        if self._wanted.count:
            reset(places.post.wanted)
            self._place(device, places, plane)
        return sent

    def send_back(
        self, device: Device, plane: Plane | None, slicing: Slicing | None, merge: Merge, sent: Array | None
    ) -> None:
        """Collective. Merges what a kernel has left in the ghosts into their homes."""
        post, _, near, homes = self._places_in(device, plane, slicing)
        if device is not self._host and (region := self._region(device)) is not None:
            device.download(region, self._far)
            COUNTERS.bytes_from_device += self._far.nbytes
        for in_vector, in_far in self._far_pieces:
            post.wanted[in_vector] = self._far[in_far]
        if near is not None and plane is not None:
            near.take(plane, post.wanted)
        post.back.start()
        post.back.wait()
        if homes is not None and plane is not None:
            homes.take(plane, rows := np.zeros(self._offered.length, self._row))
            if self._layers[0] is None:
                merge(rows, post.offered, sent)
            for own, targets in self._layers[1]:
                merge(changed := rows[targets], post.offered[own], None if sent is None else sent[own])
                rows[targets] = changed
            homes.put(plane, rows)


def _layers(offered: Numbers, side: _Side) -> tuple[Numbers | None, list[tuple[Index, Index]]]:
    """If some rows are there twice: the distinct ones, and each message's span with its rows' places among those."""
    rows = offered.expanded()
    distinct, places = np.unique(rows, return_inverse=True) if len(side.spans) > 1 else (rows, rows)
    if distinct.size == rows.size:
        return None, []
    layers: list[tuple[Index, Index]] = [(span, as_index(places[own], rows.size)) for own, span in side.parted()]
    return Numbers(distinct, int(distinct[-1]) + 1), layers
