"""Stable sort on several ranks. Each ends with the same range of places that it began with.

A rank sorts its own keys, cuts them at the splitters, sends off the pieces that belong to others, and merges the runs
that arrive with the one that stays. Values wait meanwhile: keys carry ids, by which the values are gathered at the end.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from krn.compiler.boxes import Shape, whole
from krn.runtime.arrays.host import raw_dtype
from krn.runtime.containers.buffer import Buffer
from krn.runtime.devices import host
from krn.runtime.memory import access, parts, sliced
from krn.runtime.planning.grids import default_layout
from krn.runtime.planning.placement import Layout
from krn.runtime.planning.splits import is_even
from krn.runtime.process import LOCK
from krn.runtime.ranks.all_to_all import all_to_all
from krn.stdlib.call import Array, Call
from krn.stdlib.radix_sort import masks_of, radix_sort
from krn.stdlib.splitters import find_cuts

_MERGE_ON_CPU, _MERGE_ON_GPU = {"RUN": 8192, "GROUP": 1}, {"RUN": 7, "GROUP": 128}


class _Run(NamedTuple):
    """Some sorted keys, and their ids at the same places."""

    keys: Buffer
    ids: Buffer
    begin: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.begin


def layout_for(call: Call) -> Layout:
    """The ranks' ranges: those of the keys, so that only what changes rank moves, unless they are lopsided."""
    shape, keys = call.shape("keys"), call.given("keys")
    if isinstance(keys, Buffer) and keys.communicator is call.communicator and keys.size:
        home = tuple(own[0] if own else None for own in sliced.homes_in(keys.store, keys.elements))
        if is_even(home, shape):
            return home
    return default_layout(shape, call.communicator.size)


def spread(call: Call, layout: Layout, shape: Shape, dtype: np.dtype[Any]) -> Buffer:
    """A temporary whose rows lie in the ranks' ranges once a launch has written it."""
    made = call.temporary(shape, dtype)
    home = tuple(part and (*part, *whole(shape[1:])) for part in layout)
    made.store.placement = made.store.placement.but(home=home, settled=True)
    return made


def sample_sort(call: Call, keys: Buffer, values: Buffer | None = None) -> None:
    """In place, on buffers from `spread` that are not empty."""
    with LOCK:
        call.communicator.note(f"{call.name}(...)")
        for own in (keys, values) if values is not None else (keys,):
            parts.isolate(own.store, call.device)
        _Rank(call, keys, values).sort()


class _Rank:
    """One rank's work. Its own buffers are read past `Buffer`, which could raise a fault on this rank alone."""

    def __init__(self, call: Call, keys: Buffer, values: Buffer | None) -> None:
        self._communicator, self._call, self._device = call.communicator, call.on_this_rank(), call.device
        ranges = sorted((part[0], rank) for rank, part in enumerate(access.home_of(keys.store)) if part is not None)
        self._lengths = {rank: end - begin for (begin, end), rank in ranges}
        self._length = self._lengths.get(self._communicator.rank, 0)
        self._keys, self._values, self._masks = keys, values, masks_of(keys.dtype)
        self._carried = int(values is not None)
        self._id = np.dtype(np.int32 if 2 * max(self._lengths.values()) < 1 << 31 else np.int64)

    def sort(self) -> None:
        rank, lengths = self._communicator.rank, self._lengths
        own, extremes = self._sorted_here()
        cuts = find_cuts(self._communicator, lengths, extremes, lambda probes: self._count(own.keys, probes))
        pieces = dict(zip(lengths, pairwise(cuts), strict=True))
        begin, end = pieces.pop(rank, (0, 0))
        kept, leaving = (
            own._replace(begin=begin, end=end),
            {peer: cut for peer, cut in pieces.items() if cut[0] < cut[1]},
        )
        outgoing = {peer: access.read_local(own.keys.store, (cut,)) for peer, cut in leaving.items()}
        keys, places = self._trade(outgoing, (), self._keys.dtype)
        ids = self._ids(keys.size, first=self._length)
        runs = {peer: _Run(keys, ids, *place) for peer, place in places.items()} | {rank: kept}
        if self._values is not None:
            rows = self._rows_of(self._values)
            arrived, _ = self._trade(self._packed(rows, kept, leaving), rows.shape[1:], rows.dtype)
        if not self._length:
            return
        merged = self._merged([runs[peer] for peer in lengths if peer in runs and runs[peer].length])
        parts.put_back(self._keys.store, merged.keys.store, self._device)
        if self._values is not None:
            gathered = self._call.temporary(rows.shape, rows.dtype)
            self._call.kernels("merge").gather(rows, arrived, merged.ids, gathered, W=rows.shape[1])
            parts.put_back(self._values.store, gathered.store, self._device)

    def _sorted_here(self) -> tuple[_Run, tuple[int, int]]:
        """With the ordinals of the least and greatest key."""
        call, length, dtype = self._call, self._length, self._keys.dtype
        made = call.zeros((length,), dtype), call.zeros((length * self._carried,), self._id)
        if not length:
            return _Run(*made, 0, 0), (0, 0)
        keys = Buffer(parts.take_out(self._keys.store, (length,), dtype, self._device))
        least, greatest = (int(_on_host(own)) for own in call.kernels("keys").extremes(keys, **self._masks))
        radix_sort(call, keys, self._ids(length) if self._carried else None, made, (least ^ greatest).bit_length())
        return _Run(*made, 0, length), (least, greatest)

    def _ids(self, count: int, first: int = 0) -> Buffer:
        ids = self._call.temporary((count * self._carried,), self._id)
        if ids.size:
            self._call.kernels("arrays").count_up(ids, first)
        return ids

    def _count(self, keys: Buffer, probes: NDArray[np.uint64]) -> NDArray[np.int64]:
        if not self._length:
            return np.zeros(len(probes), np.int64)
        return _on_host(self._call.kernels("keys").count_up_to(keys, self._call.table(probes), **self._masks))

    def _rows_of(self, values: Buffer) -> Buffer:
        """As rows of the widest words that fit, so that one kernel moves any type."""
        size = prod(values.shape[1:]) * values.dtype.itemsize
        word = np.dtype(f"u{gcd(size, 8)}")
        shape = self._length, size // word.itemsize
        if not self._length:
            return self._call.temporary(shape, word)
        return Buffer(parts.take_out(values.store, shape, word, self._device))

    def _packed(self, rows: Buffer, kept: _Run, leaving: dict[int, tuple[int, int]]) -> dict[int, Array]:
        """The values for each peer."""
        if not leaving:
            return {}
        packed = self._call.temporary((self._length - kept.length, rows.shape[1]), rows.dtype)
        self._call.kernels("merge").leaving(rows, kept.ids, kept.begin, packed, W=rows.shape[1])
        spans = pairwise(accumulate((end - begin for begin, end in leaving.values()), initial=0))
        columns = whole(rows.shape[1:])
        return {
            peer: access.read_local(packed.store, (own, *columns)) for peer, own in zip(leaving, spans, strict=True)
        }

    def _trade(
        self, outgoing: dict[int, Array], row: Shape, dtype: np.dtype[Any]
    ) -> tuple[Buffer, dict[int, tuple[int, int]]]:
        """The rows that arrive, on the device, and each sender's range of them. It empties `outgoing`, for room."""
        incoming = all_to_all(self._communicator, outgoing, raw_dtype(dtype.itemsize))
        outgoing.clear()
        ends = list(accumulate((data.size // prod(row) for data in incoming.values()), initial=0))
        places, arrived = (
            dict(zip(incoming, pairwise(ends), strict=True)),
            self._call.temporary((ends[-1], *row), dtype),
        )
        if places:
            plane = access.resident(arrived.store, self._device, written=True)
            for peer, place in places.items():
                plane.write((place, *whole(row)), incoming.pop(peer).reshape(-1, *row))
        return arrived, places

    def _merged(self, runs: list[_Run]) -> _Run:
        """The shortest neighbours go first, so a long run is copied at most twice."""
        call = self._call
        launch = _MERGE_ON_CPU if self._device is host() else _MERGE_ON_GPU
        while len(runs) > 1:
            at = min(range(len(runs) - 1), key=lambda at: runs[at].length + runs[at + 1].length)
            left, right = runs[at : at + 2]
            length = left.length + right.length
            made = call.zeros((length,), left.keys.dtype), call.zeros((length * self._carried,), self._id)
            call.kernels("merge").merge(*left, *right[:-1], *made, carried=self._carried, **launch)
            runs[at : at + 2] = [_Run(*made, 0, length)]
        return runs[0]


def _on_host(own: Buffer) -> NDArray[Any]:
    return access.read_local(own.store, whole(own.shape)).view(own.dtype)
