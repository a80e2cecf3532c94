"""One rank's ghosts of an accessor: the rows that it touches of other ranks' homes, and its own that they touch.

The lists serve any store with the same homes. A ghost in the near box lies in the store's block, in a place that does
not count as valid. Kernels look the far ones up in memory of their own. No ghost is kept twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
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
        self._routes: dict[bool, Route] = {}

    def start(self, is_back: bool) -> Route:
        sent, received = self._sides[::-1] if is_back else self._sides
        if (route := self._routes.get(is_back)) is None:
            source, target = (self.wanted, self.offered) if is_back else (self.offered, self.wanted)
            route = self._routes[is_back] = Route(self._communicator, sent.of(source), received.of(target))
        route.start()
        COUNTERS.bytes_sent += sent.count * self.wanted.itemsize
        COUNTERS.bytes_received += received.count * self.wanted.itemsize
        return route


class _Places(NamedTuple):
    """In blocks with one box. None where there are no such rows."""

    offered: Rows | None
    near: Rows | None
    distinct: Rows | None = None  # the offered ones, if some are there twice


class Ghosts:
    """Where a method takes a plane, that has the near box of the store or of its `slicing`, and the rank's home."""

    def __init__(self, communicator: Communicator, subject: Subject, pages: Array) -> None:
        """Collective. `pages` are from `merged_pages`, and may have some rows of the rank's own."""
        self._communicator, self.reference = communicator, weakref.ref(self)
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
        self._memories: dict[Device, tuple[Allocation, Allocation]] = {}
        self._posts: dict[Device, _Post] = {}
        self._places: Recent[Hashable, _Places] = Recent(_KEPT_BLOCKS)
        self._layers: tuple[Numbers | None, list[tuple[Index, Index]]] | None = None
        self._fetched: tuple[int, int, Slicing | None] | None = None  # a store, its version and a view, on all ranks
        self._evicted: Array | None = None  # the near ghosts, while no plane has them
        self._uploaded: Device | None = None
        self._arrival: tuple[Route, Device, Array, Rows | None, Plane | None] | None = None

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
        self._near_spans, self._far_spans = list[slice](), list[tuple[slice, Index]]()  # the latter with their places
        for own, span in self._wanted.parted():
            cut = span.stop - int(np.count_nonzero(is_near[own]))
            self._near_spans += [slice(cut, span.stop)] * (cut < span.stop)
            if cut > span.start:
                self._far_spans.append((slice(span.start, cut), as_index(far_places[own][: cut - span.start], limit)))

    @property
    def nbytes(self) -> int:
        distinct, layers = self._layers or (None, [])
        held = [self._far, self._table, self._evicted, self._offered_rows, self._near_rows, distinct]
        held += [rows for own in self._places.values() for rows in own]
        held += [places for _, places in (*self._far_spans, *layers)]
        posts = len(self._posts) * self._length * self._row.itemsize * self._is_few
        return sum(getattr(own, "nbytes", 0) for own in held) + posts

    def handles(self, device: Device) -> tuple[Any, Any]:
        """Those of `ghosts.pointers`, where there is a table."""
        if device not in self._memories:
            assert self._table is not None
            far = device.borrow(self._far) or device.allocate(self._far.nbytes)
            self._memories[device] = far, on_device(device, self._table)
        far, table = self._memories[device]
        return far.handle, table.handle

    def _rows(self, plane: Plane, slicing: Slicing | None, rows: Numbers, spans: Sequence[slice]) -> Rows | None:
        if not spans or self.near is None:
            return None
        return Rows(plane, slicing or self._view, self.near, lists.indices_of(rows.expanded(), self._shape), spans)

    def _places_in(self, plane: Plane | None, slicing: Slicing | None) -> _Places:
        if plane is None:
            return _Places(None, None)
        if (found := self._places.get(key := (plane.box, plane.device, slicing))) is None:
            offered = self._rows(plane, slicing, self._offered_rows, self._offered.spans)
            near = self._rows(plane, slicing, self._near_rows, self._near_spans)
            found = self._places.add(key, _Places(offered, near))
        if self._layers and (rows := self._layers[0]) and found.distinct is None:
            distinct = self._rows(plane, slicing, rows, [slice(0, rows.size)])
            found = self._places.add(key, found._replace(distinct=distinct))
        return found

    def _post(self, device: Device) -> _Post:
        """Many bytes lie in the communicator's memory, so their trip ends before the next begins."""
        if (post := self._posts.get(device)) is None:
            size = self._length * self._row.itemsize
            memory = np.zeros(size, np.uint8) if self._is_few else self._communicator.staging(device, size)[:size]
            sides = self._offered, self._wanted
            post = self._posts[device] = _Post(self._communicator, sides, memory.view(self._row))
        return post

    def fetch(self, device: Device, store: Store, plane: Plane | None, slicing: Slicing | None) -> bool:
        """For loads. Collective, unless they are up to date. If it returns true, then `receive` must follow."""
        is_repeated = self._fetched == (contents := (store.number, store.version, slicing))
        if (postponed := self._communicator.postponed) and (self._arrival is not None or not is_repeated):
            postponed.finish_before(self, is_written=True)
        if is_repeated:
            if (last := store.ghosts.get(self.reference)) is not plane:
                self.evict(store, last)
                if (near := self._places_in(plane, slicing).near) and plane is not None and self._evicted is not None:
                    near.put(plane, self._evicted)
                self._evicted = None
                store.lodge(self.reference, plane)
            if self._uploaded is not device:
                self._upload(device)
            return False
        self._fetched, self._evicted, post = contents, None, self._post(device)
        offered, near, _ = self._places_in(plane, slicing)
        if offered is not None and plane is not None:
            offered.take(plane, post.offered)
        self._arrival = post.start(is_back=False), device, post.wanted, near, plane
        store.lodge(self.reference, plane)
        if not self._is_few:
            self.receive()
        return self._is_few

    def receive(self) -> None:
        assert self._arrival is not None
        (route, *placing), self._arrival = self._arrival, None
        route.wait()
        self._place(*placing)  # type: ignore[arg-type]

    def evict(self, store: Store, plane: Plane | None) -> None:
        """Saves the near ghosts from a plane that has them, since no rank can fetch them again by itself."""
        if self._fetched is None or self._fetched[:2] != (store.number, store.version) or plane is None:
            return
        if near := self._places_in(plane, self._fetched[2]).near:
            self._evicted = np.empty(self._wanted.length, self._row)
            near.take(plane, self._evicted)

    def _place(self, device: Device, wanted: Array, near: Rows | None, plane: Plane | None) -> None:
        """Puts the ghosts where a kernel looks for them."""
        if near is not None and plane is not None:
            near.put(plane, wanted)
        for span, places in self._far_spans:
            self._far[places] = wanted[span]
        self._upload(device)

    def _upload(self, device: Device) -> None:
        if (region := self._region(device)) is not None:
            device.upload(region, self._far)
            COUNTERS.bytes_to_device += self._far.nbytes
        self._uploaded = device

    def _region(self, device: Device) -> Any:
        """The device's copy of the far ghosts, if it has one."""
        if self._table is None or (memory := self._memories[device][0]).owner is self._far:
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
        (offered, near, _), post = self._places_in(plane, slicing), self._post(device)
        store.lodge(self.reference, None)
        if fetches:
            if offered is not None and plane is not None:
                offered.take(plane, post.offered)
            post.start(is_back=False).wait()
            sent = post.offered.copy()
        if self._wanted.count:
            reset(post.wanted)
            self._place(device, post.wanted, near, plane)
        return sent

    def send_back(
        self, device: Device, plane: Plane | None, slicing: Slicing | None, merge: Merge, sent: Array | None
    ) -> None:
        """Collective. Merges what a kernel has left in the ghosts into their homes."""
        if self._layers is None:
            self._layers = _layers(self._offered_rows.expanded(), self._offered, prod(self._shape))
        (offered, near, distinct), post = self._places_in(plane, slicing), self._post(device)
        if (region := self._region(device)) is not None:
            device.download(region, self._far)
            COUNTERS.bytes_from_device += self._far.nbytes
        for span, places in self._far_spans:
            post.wanted[span] = self._far[places]
        if near is not None and plane is not None:
            near.take(plane, post.wanted)
        post.start(is_back=True).wait()
        if (homes := distinct or offered) is not None and plane is not None:
            homes.take(plane, rows := np.zeros(self._offered.length, self._row))
            for own, targets in self._layers[1]:
                merge(changed := rows[targets], post.offered[own], None if sent is None else sent[own])
                rows[targets] = changed
            homes.put(plane, rows)


def _layers(rows: Array, side: _Side, limit: int) -> tuple[Numbers | None, list[tuple[Index, Index]]]:
    """The distinct rows, unless all are, and pieces of the vector that have none twice, with their places in those."""
    distinct, places = np.unique(rows, return_inverse=True) if len(side.spans) > 1 else (rows, rows)
    if distinct.size == rows.size:
        return None, [(slice(None), slice(None))]
    return Numbers(distinct, limit), [(span, as_index(places[own], limit)) for own, span in side.parted()]
