"""Two-phase collective writing: ranks trade elements until each has a range of whole pages of the file.

A rank's range is as long as its part, and lies where that begins. So where parts are whole rows only their ends move,
and any other split still gives large writes.

No page has two writers. An NFS client widens a write to whole pages, and so would undo what another has written beside
it (see `noalignwrite` in nfs(5)). Locks would prevent that, but many clusters mount without them. The pages at a
dataset's ends, which it shares with metadata and other datasets, are the first rank's.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from krn.compiler.boxes import Boxes, clip, extents, flat_range, runs, total_volume, volume
from krn.compiler.signature import Box
from krn.runtime.arrays.host import Array, as_raw, converted, dense_strides, host_empty, raw_dtype, view_of
from krn.runtime.formats.datasets import Dataset
from krn.runtime.memory import plane as planes
from krn.runtime.ranks.all_to_all import all_to_all
from krn.runtime.ranks.communicator import Communicator

Piece: TypeAlias = tuple[int, memoryview]  # with its offset in the file
Span: TypeAlias = tuple[int, int]
PAGE_BYTES = 1 << 16  # a multiple of every node's


def pieces_of(communicator: Communicator, dataset: Dataset, offset: int, has_one_writer: bool) -> Iterator[Piece]:
    """What this rank writes of a dataset at `offset`, as copies, in rising order. All ranks must exhaust it."""
    rank, itemsize = communicator.rank, dataset.dtype.itemsize
    reaches = [_reach(dataset, boxes) for boxes in dataset.holdings or ()]
    shares = [[(0, dataset.nbytes)]] if has_one_writer else _shares(dataset, offset, reaches, communicator.size)
    for turn in zip_longest(*map(_windows, shares)):
        # An element that lies across the edge of a window goes to the writers on both sides.
        wanted = {writer: (own[0] // itemsize, -(-own[1] // itemsize)) for writer, own in enumerate(turn) if own}
        received = _exchange(communicator, dataset, reaches, wanted) if len(reaches) > 1 else {}
        if rank in wanted:
            (begin, end), position = turn[rank], wanted[rank][0] * itemsize
            for box in flat_range(dataset.shape, *wanted[rank]):
                data = _assembled(dataset, box, rank, received).reshape(-1).view(np.uint8)
                yield offset + max(begin, position), data[max(begin - position, 0) : end - position].data
                position += data.size


def _reach(dataset: Dataset, boxes: Boxes) -> Span:
    """From the first of their elements to the last, in row-major order."""
    strides = dense_strides(dataset.shape)
    firsts = (sum(begin * stride for (begin, _), stride in zip(box, strides, strict=True)) for box in boxes)
    lasts = (sum((end - 1) * stride for (_, end), stride in zip(box, strides, strict=True)) for box in boxes)
    return min(firsts, default=0), max(lasts, default=-1) + 1


def _shares(dataset: Dataset, offset: int, reaches: list[Span], ranks: int) -> list[list[Span]]:
    """The bytes of the dataset that each rank writes."""
    size = dataset.nbytes
    first = min(-offset % PAGE_BYTES, size)
    last = first + (size - first) // PAGE_BYTES * PAGE_BYTES
    weights = [1] * ranks if dataset.holdings is None else list(map(total_volume, dataset.holdings))
    shares: list[list[Span]] = [[(0, first), (last, size)], *([] for _ in range(1, ranks))]
    begin, done, total = first, 0, sum(weights)
    for rank in sorted(range(ranks), key=reaches.__getitem__ if reaches else None):
        done += weights[rank]
        end = first + max(size * done // total - first, 0) // PAGE_BYTES * PAGE_BYTES
        shares[rank].append((begin, end))
        begin = end
    return shares


def _windows(share: list[Span]) -> Iterator[Span]:
    for begin, end in runs(span for span in share if span[0] < span[1]):
        yield from ((start, min(start + planes.SLAB_BYTES, end)) for start in range(begin, end, planes.SLAB_BYTES))


def _raw(dataset: Dataset, box: Box) -> Array:
    data = as_raw(converted(dataset.read(box), dataset.dtype))
    return np.array(data, order="C", copy=True if dataset.holdings is None else None)


def _exchange(
    communicator: Communicator, dataset: Dataset, reaches: list[Span], wanted: dict[int, Span]
) -> dict[int, Array]:
    """What other ranks have of the range that this one wants, in the order in which `_assembled` takes it."""
    assert dataset.holdings is not None
    (first, last), mine = reaches[communicator.rank], dataset.holdings[communicator.rank]
    outgoing = {}
    for writer, (begin, end) in wanted.items():
        if writer != communicator.rank and begin < last and first < end:
            boxes = (piece for box in flat_range(dataset.shape, begin, end) for piece in clip(mine, box))
            if parts := [_raw(dataset, box).reshape(-1) for box in boxes]:
                outgoing[writer] = np.concatenate(parts)
    return all_to_all(communicator, outgoing, raw_dtype(dataset.dtype.itemsize), counted=False)


def _assembled(dataset: Dataset, box: Box, rank: int, received: dict[int, Array]) -> Array:
    """Uses up the start of each vector that was received."""
    if dataset.holdings is None or (mine := clip(dataset.holdings[rank], box)) == (box,):
        return _raw(dataset, box)
    data = host_empty(extents(box), raw_dtype(dataset.dtype.itemsize))
    for piece in mine:
        view_of(data, piece, box)[...] = _raw(dataset, piece)
    for sender in received:
        for piece in clip(dataset.holdings[sender], box):
            head, received[sender] = np.split(received[sender], [volume(piece)])
            view_of(data, piece, box)[...] = head.reshape(extents(piece))
    return data
