"""Carries out the sends and receives of some plans. All for one peer is packed into as few messages as fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from krn.backends.device import Device
from krn.compiler.boxes import extents, slabs, volume
from krn.compiler.signature import Box
from krn.dsl.layout import round_up
from krn.runtime.arrays.host import Array, view_of
from krn.runtime.memory import plane as planes
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.moves import Moves, sources
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.route import STAMP_BYTES, Route

_ALIGNMENT = 16


class _Parcel(NamedTuple):
    store: int
    plane: int
    box: Box
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return volume(self.box) * self.dtype.itemsize


class _Copy(NamedTuple):
    """Between a block and the staging memory."""

    store: int
    block: int
    plane: int
    box: Box
    staged: Any  # an array, or a memoryview where there is a `span`
    span: slice | None  # of the plane's bytes, where both sides are contiguous host memory
    view: tuple[Any, ...] | None  # else the index into the plane's array, if it is on the host


class _Side(NamedTuple):
    messages: list[tuple[int, Array]]  # with their peers
    copies: list[_Copy]
    counted: int  # bytes of elements


class _Round(NamedTuple):
    sent: _Side
    received: _Side
    route: Route


def _copy(stores: Sequence[Store], store: int, block: int, plane: int, box: Box, staged: Array) -> _Copy:
    held = stores[store].chunks[block][plane]
    if held.array is None:
        return _Copy(store, block, plane, box, staged, None, None)
    if (region := held.region(box)).strides or not staged.flags.c_contiguous:
        return _Copy(store, block, plane, box, staged, None, held.index(box))
    span = slice(region.offset, region.offset + staged.nbytes)
    return _Copy(store, block, plane, box, staged.reshape(-1).view(np.uint8).data, span, None)


def _messages(stores: Sequence[Store], plans: Sequence[Moves], sending: bool) -> dict[int, list[list[_Parcel]]]:
    """For each peer. Both ends cut them alike, and far below the 2^31 bytes that MPI can count."""
    messages: dict[int, list[list[_Parcel]]] = {}
    filled: dict[int, int] = {}
    for number, (store, moves) in enumerate(zip(stores, plans, strict=True)):
        for peer, box in moves.sends if sending else moves.receives:
            for plane, dtype in enumerate(store.plane_dtypes):
                for slab in slabs(box, planes.SLAB_BYTES // dtype.itemsize):
                    parcel = _Parcel(number, plane, slab, dtype)
                    if peer not in messages or filled[peer] + parcel.size > planes.SLAB_BYTES:
                        messages.setdefault(peer, []).append([])
                        filled[peer] = 0
                    messages[peer][-1].append(parcel)
                    filled[peer] += parcel.size
    return messages


def _by_round(messages: dict[int, list[list[_Parcel]]]) -> Iterator[dict[int, list[_Parcel]]]:
    for parcels in zip_longest(*messages.values()):
        yield {peer: own for peer, own in zip(messages, parcels, strict=True) if own}


def _staged_size(messages: dict[int, list[_Parcel]]) -> int:
    sizes = (round_up(parcel.size, _ALIGNMENT) for parcels in messages.values() for parcel in parcels)
    return sum(sizes) + STAMP_BYTES * len(messages)


class Exchange:
    """Made once for some plans, and then good for any stores that have the plans' placements.

    Each round has at most one message for each peer, so the staging memory stays small however much moves.
    """

    def __init__(
        self, communicator: Communicator, device: Device, stores: Sequence[Store], plans: Sequence[Moves]
    ) -> None:
        outgoing, incoming = (_by_round(_messages(stores, plans, sending)) for sending in (True, False))
        rounds = [(sent or {}, received or {}) for sent, received in zip_longest(outgoing, incoming)]
        staging = communicator.staging(
            device, max(_staged_size(sent) + _staged_size(received) for sent, received in rounds)
        )
        sides = (
            (
                self._lay_out(stores, plans, sent, staging, sending=True),
                self._lay_out(stores, plans, received, staging[_staged_size(sent) :], sending=False),
            )
            for sent, received in rounds
        )
        *self._earlier, self._last = [
            _Round(out, in_, Route(communicator, out.messages, in_.messages, (out.counted, in_.counted)))
            for out, in_ in sides
        ]

    def _lay_out(
        self,
        stores: Sequence[Store],
        plans: Sequence[Moves],
        messages: dict[int, list[_Parcel]],
        staging: Array,
        sending: bool,
    ) -> _Side:
        side = _Side([], [], sum(parcel.size for own in messages.values() for parcel in own if parcel.plane == DATA))
        end = 0
        for peer, parcels in messages.items():
            begin, end = end, end + STAMP_BYTES
            for store, plane, box, dtype in parcels:
                staged = np.ndarray(extents(box), dtype, staging, end)
                end += round_up(staged.nbytes, _ALIGNMENT)
                moves = plans[store]
                held = sources(moves.during.blocks, box, "cpu") if sending else moves.destinations(box)
                for block, piece in held:
                    side.copies.append(_copy(stores, store, block, plane, piece, view_of(staged, piece, box)))
            side.messages.append((peer, staging[begin:end]))
        return side

    def start(self, stores: Sequence[Store], round_: _Round | None = None) -> None:
        """Everything to be sent has been read when this returns. The last round is left under way."""
        if round_ is None:
            for earlier in self._earlier:
                self.start(stores, earlier)
                self.finish(stores, earlier)
        (_, copies, _), _, route = round_ or self._last
        for store, block, plane, box, staged, span, view in copies:
            held: Any = stores[store].chunks[block][plane]
            if span:
                staged[:] = held.bytes[span]
            elif view:
                staged[...] = held.array[view]
            else:
                held.read(box, staged)
        route.start()

    def finish(self, stores: Sequence[Store], round_: _Round | None = None) -> None:
        _, (_, copies, _), route = round_ or self._last
        route.wait()
        for store, block, plane, box, staged, span, view in copies:
            held: Any = stores[store].chunks[block][plane]
            if span:
                held.bytes[span] = staged
            elif view:
                held.array[view] = staged
            else:
                held.write(box, staged)


def carry_out(store: Store, moves: Moves, device: Device) -> None:
    """All of a plan but its `finish`, so that the caller can write to the target block first."""
    store.begin(moves, store.allocate_for(moves, device))
    if moves.sends or moves.receives:
        exchange = Exchange(store.communicator, device, [store], [moves])
        exchange.start([store])
        exchange.finish([store])
