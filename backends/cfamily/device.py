"""All of a device that does not depend on its driver: pooled memory, and transfers of strided regions."""

from __future__ import annotations

import struct
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.pool import Pool
from krn.backends.device import Allocation, Device, Executable, MemoryKind, Region
from krn.backends.errors import BackendError
from krn.backends.forks import inherited
from krn.compiler.signature import Sizes
from krn.dsl.layout import round_up

if TYPE_CHECKING:
    from krn.compiler import ir
    from krn.compiler.nest.scheduler import Scheduler
    from krn.compiler.outline import Outline, Tiling

_POOLED_SHARE = 8  # at most an eighth of the device's memory lies idle
_STAGING_BYTES = 8 << 20


@dataclass(frozen=True)
class Limits:
    threads: int  # in a group
    local_bytes: int
    parameter_bytes: int
    memory_bytes: int
    allocation_bytes: int  # that the driver promises for one block; some give more
    processors: int
    private_bytes: int | None = None  # of a block, where the driver does not check that itself


class Lease:
    """Whatever refers to this keeps a block of memory."""

    __slots__ = ("_block", "_release", "_room")

    def __init__(self, release: Callable[[int, Any], None], room: int, block: Any) -> None:
        self._release, self._room, self._block = release, room, block

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A third of the time of `weakref.finalize`. At exit the driver frees everything."""
        if not is_finalizing():
            self._release(self._room, self._block)


def _merged(*regions: Region) -> tuple[list[int], list[list[int]]]:
    """The shape, and each region's strides, with as few axes as they allow. The last axis counts bytes."""
    shape, all_strides = [regions[0].shape[-1]], [[1] for _ in regions]
    for axis in reversed(range(len(regions[0].shape) - 1)):
        extent, pairs = regions[0].shape[axis], list(zip(regions, all_strides, strict=True))
        if extent == 1 or all(region.strides[axis] == shape[0] * strides[0] for region, strides in pairs):
            shape[0] *= extent
            continue
        shape.insert(0, extent)
        for region, strides in pairs:
            strides.insert(0, region.strides[axis])
    return shape, all_strides


def _slabs(region: Region) -> Iterator[Region]:
    """The region in order, in pieces that fit the staging memory or are contiguous."""
    if prod(region.shape) <= _STAGING_BYTES or len(region.shape) == 1:
        yield region
        return
    (rows, *inner), stride = region.shape, region.strides[0]
    step = _STAGING_BYTES // prod(inner)
    for row in range(0, rows, step or 1):
        offset = region.offset + row * stride
        if step:
            yield replace(region, offset=offset, shape=(min(step, rows - row), *inner))
        else:
            yield from _slabs(Region(region.allocation, offset, tuple(inner), region.strides[1:]))


class DriverDevice(Device):
    granule: int  # sizes are rounded up to this
    compiler: str  # its name and version, and the processor that it compiles for

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.lock = threading.RLock()  # for what takes several driver calls
        self._movers: dict[tuple[Callable[[int, int], ir.Kernel], int, int], Executable] = {}
        self._scratch: Allocation | None = None

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return f"{self.compiler} {self.machine}"

    def fold_order(self, fold: ir.Fold) -> ir.Order:
        from krn.backends.cfamily import policy

        return policy.fold_order(self.machine, fold)

    def tiling(self, outline: Outline) -> Tiling:
        from krn.backends.cfamily.policy import pipelines

        return pipelines.tiling(outline, self.machine)

    def schedule(self, kernel: ir.Kernel, sizes: Sizes) -> Scheduler:
        from krn.backends.cfamily import policy

        return policy.schedule(kernel, sizes, self.machine)

    # What a driver provides

    @property
    @abstractmethod
    def limits(self) -> Limits: ...

    @abstractmethod
    def reserve(self, size: int, kind: MemoryKind) -> Any | None:
        """A new block, or None if there is no room."""

    @abstractmethod
    def free(self, blocks: list[Any]) -> None:
        """Once the work given so far has ended. The garbage collector calls this, from any thread."""

    @abstractmethod
    def allocation(self, block: Any, size: int, kind: MemoryKind, lease: Lease) -> Allocation: ...

    @abstractmethod
    def write(self, target: Allocation, offset: int, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def read(self, source: Allocation, offset: int, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that transfers are fastest with, for good."""

    @abstractmethod
    def copied_directly(self, source: Region, target: Region, size: int) -> bool:
        """Copy contiguous bytes, if the driver has a call for it."""

    @abstractmethod
    def filled_directly(self, target: Region, size: int, pattern: bytes) -> bool: ...

    @abstractmethod
    def misalignment(self, allocation: Allocation) -> int:
        """Congruent to its address, modulo 8."""

    # Memory

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self.limits.memory_bytes // _POOLED_SHARE, self.free)

    def allocate(self, size: int, kind: MemoryKind = "device") -> Allocation:
        if self.is_inherited:
            raise inherited(self.name)
        least = round_up(size or 1, self.granule)
        if kind == "device":
            lease = Lease(self._pool.give, *(found := self._pool.take(least) or self._reserved(size, least, kind)))
        else:  # the host may touch it at once, so it cannot be handed out again while a launch still uses it
            lease = Lease(lambda _, block: self.free([block]), *(found := self._reserved(size, least, kind)))
        return self.allocation(found[1], size, kind, lease)

    def _reserved(self, size: int, least: int, kind: MemoryKind) -> tuple[int, Any]:
        room = self._pool.room_for(least) if kind == "device" else least
        if (block := self.reserve(room, kind)) is None:
            self._pool.empty()
            room, block = least, self.reserve(least, kind)
        if block is None:
            raise self._no_room(size, kind)
        if kind == "device":
            self._pool.note_new(room)
        return room, block

    def _no_room(self, size: int, kind: MemoryKind) -> BackendError:
        who, limits = f"{self.name} ({self.description})", self.limits
        if limits.allocation_bytes < size <= limits.memory_bytes:
            return BackendError(
                f"{size:,} bytes are too many for one buffer: {who} has {limits.memory_bytes:,}, but its driver gives "
                f"at most {limits.allocation_bytes:,} in one allocation (max_mem_alloc_size). "
                "Use several smaller buffers, or split the work over more ranks."
            )
        return BackendError(
            f"out of memory: {who} has no room for {size:,} bytes of {kind} memory. "
            "Free buffers that are no longer needed, or split the work over more ranks."
        )

    def scratch(self, size: int) -> Allocation:
        """For launches that follow one another while `lock` is held."""
        if self._scratch is None or self._scratch.size < size:
            self._scratch = self.allocate(size)
        return self._scratch

    # Transfers

    @cached_property
    def _staging(self) -> NDArray[np.uint8]:
        return self.pinned(_STAGING_BYTES)

    def _pieces(self, region: Region, data: NDArray[Any]) -> Iterator[tuple[Region, Region | None, NDArray[np.uint8]]]:
        """Each slab, with its bytes of `data`. One that is strided comes with a dense twin on the device."""
        rest = data.reshape(-1).view(np.uint8)
        if not rest.size:
            return
        shape, (strides,) = _merged(region)
        for slab in _slabs(Region(region.allocation, region.offset, tuple(shape), tuple(strides[:-1]))):
            size, twin = prod(slab.shape), None
            if len(slab.shape) > 1:
                dense = tuple(prod(slab.shape[axis:]) for axis in range(1, len(slab.shape)))
                twin = Region(self.allocate(size), 0, slab.shape, dense)
            yield slab, twin, rest[:size]
            rest = rest[size:]

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        for slab, twin, piece in self._pieces(target, data):
            if twin is None:
                self.write(slab.allocation, slab.offset, piece)
                continue
            with self.lock:
                self._staging[: piece.size] = piece
                self.write(twin.allocation, 0, self._staging[: piece.size])
            self.copy(twin, slab)

    def download(self, source: Region, data: NDArray[Any]) -> None:
        for slab, twin, piece in self._pieces(source, data):
            if twin is None:
                self.read(slab.allocation, slab.offset, piece)
                continue
            self.copy(slab, twin)
            with self.lock:
                self.read(twin.allocation, 0, self._staging[: piece.size])
                piece[:] = self._staging[: piece.size]

    def _mover(self, make: Callable[[int, int], ir.Kernel], count: int, word: int) -> Executable:
        key = (make, count, word)
        if key not in self._movers:
            kernel = make(count, word)
            # On a GPU, a thread for each word suits a box of any shape.
            schedule = self.schedule(kernel, Sizes()).steps if self.machine.serial else ()
            self._movers[key] = self.load(self.compile(kernel, schedule))
        return self._movers[key]

    def copy(self, source: Region, target: Region) -> None:
        shape, all_strides = _merged(source, target)
        if not prod(shape) or (len(shape) == 1 and self.copied_directly(source, target, shape[0])):
            return
        from krn.backends.cfamily.movers import copy_kernel

        steps = [
            n for side, strides in zip((source, target), all_strides, strict=True) for n in (side.offset, *strides[:-1])
        ]
        word = gcd(8, shape[-1], *steps, self.misalignment(source.allocation), self.misalignment(target.allocation))
        shape[-1] //= word
        values = [*(bound for extent in shape for bound in (0, extent)), *(step // word for step in steps)]
        launch = self._mover(copy_kernel, len(shape), word).launcher(0)
        launch(struct.pack(f"<{len(values)}q", *values), [source.allocation.handle, target.allocation.handle], None)

    def gather(self, source: Allocation, rows: Allocation, data: NDArray[Any]) -> None:
        """Into a vector, some items of its size, whose i64 numbers are in `rows`. Waits for them."""
        packed = self.allocate(data.nbytes)
        self._move_rows(source, packed, rows, data, is_gather=True)
        self.read(packed, 0, data.view(np.uint8))

    def scatter(self, target: Allocation, rows: Allocation, data: NDArray[Any]) -> None:
        """The reverse of `gather`. The vector is free again on return."""
        packed = self.allocate(data.nbytes)
        self.write(packed, 0, data.view(np.uint8))
        self._move_rows(packed, target, rows, data, is_gather=False)

    def _move_rows(
        self, source: Allocation, target: Allocation, rows: Allocation, data: NDArray[Any], *, is_gather: bool
    ) -> None:
        from krn.backends.cfamily.movers import rows_kernel

        word = gcd(8, data.itemsize, self.misalignment(source), self.misalignment(target))
        launch = self._mover(rows_kernel, is_gather, word).launcher(0)
        launch(
            struct.pack("<4q", 0, len(data), 0, data.itemsize // word),
            [source.handle, target.handle, rows.handle],
            None,
        )

    def fill(self, target: Region, pattern: bytes) -> None:
        size = prod(target.shape)
        if not size:
            return
        pattern = pattern[: (pattern * 2).index(pattern, 1)]  # its shortest period
        if self.filled_directly(target, size, pattern):
            return
        from krn.backends.cfamily.movers import fill_kernel

        word = gcd(8, len(pattern), target.offset, self.misalignment(target.allocation))
        block = struct.pack("<3q", 0, size // word, target.offset // word) + pattern + bytes(-len(pattern) % 8)
        launch = self._mover(fill_kernel, len(pattern) // word, word).launcher(0)
        launch(block, [target.allocation.handle], None)
