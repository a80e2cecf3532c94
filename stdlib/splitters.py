"""Exact splitters: where each rank must cut its sorted keys, so that every rank ends with as many as it has now.

A boundary lies between two ranks that follow each other. Only keys between the least on its right and the greatest on
its left can cross it. Rounds of probes narrow that range down to one key, each round with one sum over the ranks
(histogram sort). That key's ties are then cut in the order of the ranks, which keeps the sort stable and balanced.
Keys are given as ordinals, which are unsigned integers.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from krn.runtime.ranks.communicator import Communicator

Counter: TypeAlias = Callable[[NDArray[np.uint64]], NDArray[np.int64]]  # how many of a rank's keys are at most each

_PROBES_PER_ROUND, _MIN_PROBES, _MAX_PROBES = 2048, 4, 256  # the last two for each boundary
_EXTREMES = struct.Struct("QQ")
_TIES = struct.Struct("qq")  # a boundary, and how many of a rank's keys equal its splitter


@dataclass
class _Search:
    """For a splitter: at least `wanted` keys are no greater than it, and at most that many are less."""

    wanted: int
    low: int
    high: int
    excess: int = 0  # of the keys up to `high`, over those wanted

    def probes(self, limit: int) -> NDArray[np.uint64]:
        """Rising to `high`."""
        step = (self.high - self.low) // limit + 1
        below = np.arange((self.high - self.low) // step, -1, -1).astype(np.uint64) * np.uint64(step)
        return np.uint64(self.high) - below

    def narrow(self, probes: NDArray[np.uint64], totals: NDArray[np.int64]) -> None:
        first = int(np.searchsorted(totals, self.wanted))
        self.high, self.excess = int(probes[first]), int(totals[first]) - self.wanted
        if not self.excess:
            self.low = self.high
        elif first:
            self.low = int(probes[first - 1]) + 1


def find_cuts(
    communicator: Communicator, lengths: Mapping[int, int], extremes: tuple[int, int], count: Counter
) -> list[int]:
    """This rank's keys from `cuts[k]` to `cuts[k + 1]` go to the `k`th rank of `lengths`. Collective.

    `lengths` has the ranks with keys, in the order of their parts. `extremes` are this rank's least and greatest key.
    """
    ranks, mine = list(lengths), lengths.get(communicator.rank, 0)
    shared = list(map(_EXTREMES.unpack, communicator.share(_EXTREMES.pack(*extremes))))
    highs = list(accumulate((shared[rank][1] for rank in ranks), max))[:-1]
    lows = list(accumulate((shared[rank][0] for rank in reversed(ranks)), min))[-2::-1]
    bounds = zip(accumulate(lengths.values()), lows, highs, strict=False)
    searches = {boundary: _Search(*own) for boundary, own in enumerate(bounds, 1) if own[1] < own[2]}
    place = ranks.index(communicator.rank) if mine else 0
    cuts = [0 if boundary <= place else mine for boundary in range(len(ranks) + 1)]
    if not searches:
        return cuts

    pending = list(searches.values())
    while pending:
        limit = min(max(_PROBES_PER_ROUND // len(pending), _MIN_PROBES), _MAX_PROBES)
        probes = [search.probes(limit) for search in pending]
        totals = communicator.total(count(np.concatenate(probes)))
        for search, own, end in zip(pending, probes, accumulate(map(len, probes)), strict=True):
            search.narrow(own, totals[end - len(own) : end])
        pending = [search for search in pending if search.low < search.high]

    splitters = np.array([search.high for search in searches.values()], np.uint64)
    up_to, below = count(np.concatenate([splitters, np.maximum(splitters, 1) - 1])).reshape(2, -1)
    ties = dict(zip(searches, (up_to - below * (splitters > 0)).tolist(), strict=True))
    notes = communicator.share(b"".join(_TIES.pack(*own) for own in ties.items() if own[1]))
    for later in ranks[place + 1 :]:  # their ties are the first to go right
        for boundary, number in _TIES.iter_unpack(notes[later]):
            searches[boundary].excess -= number
    for (boundary, search), end in zip(searches.items(), up_to.tolist(), strict=True):
        cuts[boundary] = end - min(max(search.excess, 0), ties[boundary])
    return cuts
