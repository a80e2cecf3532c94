"""A rank's part of a shared store as a store of its own, for algorithms in which each rank works apart."""

from __future__ import annotations

from typing import Any

import numpy as np

from krn.backends.device import Device
from krn.compiler.boxes import Shape, whole
from krn.runtime.memory import access
from krn.runtime.memory.exchange import carry_out
from krn.runtime.memory.plane import Plane
from krn.runtime.memory.store import DATA, Store
from krn.runtime.planning.moves import Demand, claimed, plan, sources
from krn.runtime.planning.placement import Block
from krn.runtime.ranks.world import SOLO


def isolate(store: Store, device: Device) -> None:
    """Before each rank rewrites its home, all of which counts as written then. Collective."""
    store.untrack()
    homes = tuple(() if part is None else (part,) for part in access.home_of(store))
    room = next(iter(homes[store.communicator.rank]), None)
    moves = plan(store.placement, Demand(homes, homes, device.name, room))
    carry_out(store, moves, device)
    store.finish(moves)
    access.note_change(store)


def take_out(store: Store, shape: Shape, dtype: np.dtype[Any], device: Device) -> Store:
    """This rank's home of an isolated store, seen as another shape and type. `put_back` must follow."""
    home = access.home_of(store)[store.communicator.rank]
    assert home is not None
    data = next((chunk[DATA] for chunk in store.chunks if chunk[DATA].box == home), None)
    if data is None or len(store.chunks) > 1:  # launches have given it room for more
        data = Plane.allocate(device, store.shape, home, store.dtype.itemsize, store.kind)
        for index, piece in sources(store.placement.blocks, home, device.name):
            data.copy_from(store.chunks[index][DATA], piece)
    store.keep_only([])
    store.placement = store.placement.but(blocks=())
    part = Store(shape, dtype, SOLO, store.kind)
    part.chunks = [[Plane(device, data.allocation, shape, whole(shape), dtype.itemsize)]]
    part.placement = claimed(part.placement, device.name)
    part.set_holes(())
    return part


def put_back(store: Store, part: Store, device: Device) -> None:
    """The memory of a one-rank store of as many bytes becomes this rank's home."""
    home = access.home_of(store)[store.communicator.rank]
    assert home is not None
    allocation = access.resident(part, device, written=False).allocation
    store.chunks = [[Plane(device, allocation, store.shape, home, store.dtype.itemsize)]]
    store.placement = store.placement.but(blocks=(Block(device.name, home, (home,)),))
    part.release()
