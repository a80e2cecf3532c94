"""Loads a dataset into a store. Each rank reads its home, in tiles that cut none of the file's chunks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod

from krn.compiler.boxes import Shape, extents
from krn.compiler.signature import Box
from krn.runtime.arrays.host import as_raw, converted
from krn.runtime.formats.datasets import Dataset
from krn.runtime.memory import access, sliced
from krn.runtime.memory import plane as planes
from krn.runtime.memory.lattice import Lattice
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.slicing import Slicing


def load(store: Store, dataset: Dataset) -> None:
    """The store is new. Collective, but without messages, so that a rank may fail alone."""

    def put(part: Box, places: list[Lattice]) -> None:
        most = planes.SLAB_BYTES // dataset.dtype.itemsize
        for tile in _tiles(part, dataset.chunks or (1,) * len(part), most):
            within = tuple((begin - first, end - first) for (begin, end), (first, _) in zip(tile, part, strict=True))
            places[DATA].part(within).write(as_raw(converted(dataset.read(tile), dataset.dtype)))

    if not dataset.shape:
        access.write(store, (), dataset.read(()))
    elif dataset.nbytes:
        store.untrack()
        sliced.prepare_write(store, everything := Slicing.whole(store.shape))
        sliced.update(store, everything, sliced.homes_in(store, everything), store.device, put)


def _tiles(box: Box, chunks: Shape, most: int) -> Iterator[Box]:
    """In row-major order. Each has about `most` elements, or one chunk, and grows along the last axes first."""
    lengths = list(map(min, chunks, extents(box)))
    cuts: list[list[tuple[int, int]]] = []
    for axis in reversed(range(len(box))):
        (begin, end), step = box[axis], chunks[axis] * max(1, most // prod(lengths))
        lengths[axis] = min(step, end - begin)
        starts = range(begin - begin % chunks[axis], end, step)
        cuts.insert(0, [(max(start, begin), min(start + step, end)) for start in starts])
    return product(*cuts)
