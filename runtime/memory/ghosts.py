"""One rank's ghosts of an accessor: the rows that it touches of other ranks' homes, and its own that they touch.

The lists serve any store with the same homes. A ghost in the near box lies in the store's block, in a place that does
not count as valid. Kernels look the others up in memory of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from krn.backends.device import Allocation, Device, whole_region
from krn.compiler.boxes import hull, whole
from krn.compiler.ghosts import ENTRIES_PER_BUCKET
from krn.dsl.layout import round_up, size_of
from krn.runtime.arrays.host import Array, raw_dtype
from krn.runtime.memory import plane as planes
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.rows import Index, Rows, compact, on_device
from krn.runtime.planning import lists
from krn.runtime.planning.indirect import Subject, listed
from krn.runtime.planning.slicing import Slicing
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.all_to_all import all_to_all
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.route import STAMP_BYTES, Route
from krn.runtime.recent import Recent

# Changes a home's rows by what a rank sends back, given the rows as they were sent to it, if they were.
Merge = Callable[[Array, Array, Array | None], None]
_KEPT_BLOCKS = 4


class _Message(NamedTuple):
    peer: int
    places: Index  # of its rows, among the ghosts or among the offered rows
    rows: int


class _Trip:
    """The messages of one direction. Their memory is the communicator's, so one trip ends before the next begins."""

    def __init__(
        self,
        communicator: Communicator,
        device: Device,
        row: np.dtype[Any],
        sent: list[_Message],
        received: list[_Message],
    ) -> None:
        sizes = [STAMP_BYTES + own.rows * row.itemsize for own in sent + received]
        staging, begin, messages = communicator.staging(device, sum(sizes) + 16 * len(sizes)), 0, []
        for own, size in zip(sent + received, sizes, strict=True):
            messages.append((own.peer, staging[begin : begin + size]))
            begin += round_up(size, 16)
        rows = [
            (own.places, data[STAMP_BYTES:].view(row)) for own, (_, data) in zip(sent + received, messages, strict=True)
        ]
        self._sent, self._received = rows[: len(sent)], rows[len(sent) :]
        self._route = Route(communicator, messages[: len(sent)], messages[len(sent) :])
        self._sent_bytes, self._received_bytes = (
            sum(own.rows for own in side) * row.itemsize for side in (sent, received)
        )

    def make(self, source: Array, target: Array) -> None:
        for places, staged in self._sent:
            staged[:] = source[places]
        self._route.start()
        self._route.wait()
        for places, staged in self._received:
            target[places] = staged
        COUNTERS.bytes_sent += self._sent_bytes
        COUNTERS.bytes_received += self._received_bytes


class _Places(NamedTuple):
    """In blocks with one box. None where there are no such rows."""

    offered: Rows | None
    near: Rows | None
    distinct: Rows | None  # the offered ones, each once


class Ghosts:
    def __init__(self, communicator: Communicator, subject: Subject, pages: Array) -> None:
        """Collective. `pages` are from `merged_pages`, and may have some rows of the rank's own."""
        self._communicator, self._shape, self._view = (
            communicator,
            subject.shape[: subject.axes],
            Slicing.whole(subject.shape),
        )
        self._row = raw_dtype(subject.row * size_of(subject.accessor.element))
        rows, home, limit = lists.rows_of(pages), subject.homes[communicator.rank], prod(self._shape)
        owners = lists.owners_of(lists.indices_of(rows, self._shape), subject.homes)
        if not (is_ghost := owners != communicator.rank).all():
            rows, owners = rows[is_ghost], owners[is_ghost]
        self._trade(rows, owners, limit)

        indices, self.count = lists.indices_of(rows, self._shape), rows.size
        near = lists.near_box(indices, home, subject.shape)
        if subject.written is not None:  # a work-item must find its own stores
            near = hull([near or subject.written, subject.written])[: subject.axes] + whole(
                subject.shape[subject.axes :]
            )
        is_near = lists.are_inside(indices, near) if near else np.zeros(rows.size, bool)
        self._near_rows, self._near_places = (
            compact(rows[is_near], limit),
            _as_index(compact(np.flatnonzero(is_near), limit)),
        )
        self._table = lists.table_of(rows, ~is_near) if subject.is_confined or not is_near.all() else None
        room = max(round_up(rows.size, 1 << max(rows.size.bit_length() - 3, 0)), 1)  # so that plans serve again
        self.values = np.zeros(
            rows.size if self._table is None else room, self._row
        )  # of all ghosts, in the order of their numbers
        sizes = None if self._table is None else (room, self._table.size // (1 + ENTRIES_PER_BUCKET))
        self.reach = listed(subject, near, sizes)
        self._memories: dict[Device, tuple[Allocation, Allocation]] = {}
        self._trips: dict[tuple[Device, bool], _Trip] = {}
        self._places: Recent[Hashable, _Places] = Recent(_KEPT_BLOCKS)
        self._layers: tuple[Array, list[tuple[Index, Index]]] | None = None
        self._fetched: Hashable = None  # what `values` have, alike on all ranks
        self._uploaded: Device | None = None
        # Alike on all ranks. While each launch has needed new `values`, those that lie in a block are not kept twice.
        self._is_reused = self._is_fleeting = False

    def _trade(self, rows: Array, owners: Array, limit: int) -> None:
        order = None if (owners[1:] >= owners[:-1]).all() else np.argsort(owners, kind="stable")
        counts = np.bincount(owners)
        peers = np.flatnonzero(counts).tolist()
        dtype = np.dtype(np.int32 if limit < 1 << 31 else np.int64)
        wanted, ends = (rows if order is None else rows[order]).astype(dtype), np.cumsum(counts[peers]).tolist()
        outgoing = {peer: wanted[begin:end] for peer, (begin, end) in zip(peers, pairwise([0, *ends]), strict=True)}
        incoming = all_to_all(self._communicator, outgoing, dtype, counted=False)
        self._offered_rows = np.concatenate([*incoming.values(), wanted[:0]])
        self._wanted, self._offered = list(self._messages(outgoing, order)), list(self._messages(incoming, None))

    def _messages(self, rows: dict[int, Array], order: Array | None) -> Iterator[_Message]:
        first, most = 0, max(16 * planes.SLAB_BYTES // self._row.itemsize, 1)
        for peer, own in rows.items():
            for begin in range(first, first := first + own.size, most):
                end = min(begin + most, first)
                yield _Message(peer, slice(begin, end) if order is None else order[begin:end], end - begin)

    @property
    def nbytes(self) -> int:
        arrays = self.values, self._table, self._offered_rows, self._near_rows, self._near_places
        places = (rows for own in self._places.values() for rows in dict.fromkeys(own))
        return sum(getattr(own, "nbytes", 0) for own in (*arrays, *places, *(own.places for own in self._wanted)))

    def handles(self, device: Device) -> tuple[Any, Any]:
        """Those of `ghosts.pointers`, where the reach has a table."""
        if device not in self._memories:
            assert self._table is not None
            values = device.borrow(self.values) or device.allocate(self.values.nbytes)
            self._memories[device] = values, on_device(device, self._table)
        values, table = self._memories[device]
        return values.handle, table.handle

    def _places_in(self, plane: Plane | None, slicing: Slicing | None) -> _Places:
        if plane is None or (near := self.reach.near) is None:
            return _Places(None, None, None)

        def placed(rows: Array) -> Rows | None:
            return Rows(plane, slicing or self._view, near, lists.indices_of(rows, self._shape)) if rows.size else None

        if (found := self._places.get(key := (plane.box, plane.device, slicing))) is None:
            found = self._places.add(key, _Places(placed(self._offered_rows), placed(self._near_rows), None))
        if self._layers is not None and found.distinct is None and found.offered is not None:
            distinct = found.offered if self._layers[0] is self._offered_rows else placed(self._layers[0])
            found = self._places.add(key, found._replace(distinct=distinct))
        return found

    def _travel(self, device: Device, source: Array, target: Array, is_back: bool) -> None:
        if (trip := self._trips.get((device, is_back))) is None:
            if not self._wanted and not self._offered:
                return
            sides = (self._wanted, self._offered) if is_back else (self._offered, self._wanted)
            trip = self._trips[device, is_back] = _Trip(self._communicator, device, self._row, *sides)
        trip.make(source, target)

    # `plane` has the near box of the store or of its `slicing`, and is up to date in the rank's home.

    def fetch(self, device: Device, plane: Plane | None, slicing: Slicing | None, contents: Hashable) -> Array | None:
        """Collective. Returns the rows that it has sent, unless the ghosts already have these `contents`."""
        is_repeated = contents == self._fetched and contents is not None
        self._is_reused |= is_repeated
        if is_repeated and not self._is_fleeting:
            return None
        is_fleeting = contents is not None and self._fetched is not None and not self._is_reused
        self.spoil()
        self._is_fleeting = is_fleeting
        rows = self._places_in(plane, slicing).offered
        sent = self.values[:0] if rows is None or plane is None else rows.take(plane)
        self._travel(device, sent, self.values, is_back=False)
        self._fetched, self._uploaded = contents, None
        return sent

    def spoil(self) -> None:
        """`values` are about to change."""
        self._fetched = self._uploaded = None
        self._is_fleeting = False
        if self.values.size < self.count:
            self.values = np.empty(self.count, self._row)

    def place(self, device: Device, plane: Plane | None, slicing: Slicing | None) -> None:
        """Puts `values` where a kernel looks for them."""
        if (rows := self._places_in(plane, slicing).near) is not None and plane is not None:
            rows.put(plane, self.values[self._near_places])
        if self._uploaded is not device and (region := self._region(device)) is not None:
            device.upload(region, self.values)
            COUNTERS.bytes_to_device += self.values.nbytes
        self._uploaded = device
        if self._is_fleeting and self._table is None:
            self.values = np.empty(0, self._row)

    def _region(self, device: Device) -> Any:
        """The device's copy of `values`, if it has one."""
        if self._table is None or (memory := self._memories[device][0]).owner is self.values:
            return None
        return whole_region(memory, self.values.nbytes)

    def send_back(
        self, device: Device, plane: Plane | None, slicing: Slicing | None, merge: Merge, sent: Array | None
    ) -> None:
        """Collective. Merges what a kernel has left in the ghosts into their homes."""
        if self._layers is None:
            self._layers = _layers(self._offered_rows, self._offered)
        places = self._places_in(plane, slicing)
        if (region := self._region(device)) is not None:
            device.download(region, self.values)
            COUNTERS.bytes_from_device += self.values.nbytes
        if places.near is not None and plane is not None:
            self.values[self._near_places] = places.near.take(plane)
        self._travel(device, self.values, returned := np.empty(self._offered_rows.size, self._row), is_back=True)
        if places.distinct is not None and plane is not None:
            rows = places.distinct.take(plane)
            for own, targets in self._layers[1]:
                merge(changed := rows[targets], returned[own], None if sent is None else sent[own])
                rows[targets] = changed
            places.distinct.put(plane, rows)


def _as_index(places: Array) -> Index:
    """They are in order."""
    is_run = places.size and places[-1] - places[0] + 1 == places.size
    return slice(int(places[0]), int(places[-1]) + 1) if is_run else places


def _layers(rows: Array, messages: Sequence[_Message]) -> tuple[Array, list[tuple[Index, Index]]]:
    """The distinct rows, and pieces of `rows` that have none twice, each with their places among the distinct ones."""
    distinct, places = np.unique(rows, return_inverse=True) if len(messages) > 1 else (rows, rows)
    if distinct.size == rows.size:
        return rows, [(slice(None), slice(None))]
    return distinct, [(own.places, places[own.places]) for own in messages]
