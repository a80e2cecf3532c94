"""The interface that every back end gives the runtime: an allocator, a compiler and executables.

Work on one stream takes effect in the order it was given. Failures are `BackendError`s.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from numpy.typing import NDArray

from krn.compiler.outline import Outline, Tiling

if TYPE_CHECKING:
    from krn.compiler import ir
    from krn.compiler.nest.scheduler import Scheduler
    from krn.compiler.signature import Schedule, Sizes

MemoryKind: TypeAlias = Literal["device", "host", "shared"]
Stream: TypeAlias = int | None  # a CUDA stream's handle; None is the device's own order

# Runs an executable, given the argument block, each pointer's `Allocation.handle`, and a stream. It may return early.
Launcher: TypeAlias = Callable[[bytes, list[Any], Stream], None]


@dataclass(eq=False)
class Allocation:
    """Memory that kernels can reach. It is released with the last reference, once the work given so far has ended."""

    handle: Any  # what a launcher takes: an address on the CPU and on CUDA
    size: int  # in bytes
    owner: object  # keeps the memory alive
    host: NDArray[Any] | None = None  # its bytes, where the host can touch them directly after `Device.wait`


@dataclass(frozen=True)
class Region:
    """A box of bytes in an allocation. Its last axis is contiguous and counts bytes."""

    allocation: Allocation
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()  # in bytes, for each axis but the last; they may be negative, or 0 in a source


def whole_region(allocation: Allocation, size: int) -> Region:
    return Region(allocation, 0, (size,))


@dataclass(frozen=True)
class Artifact:
    """Compiled code, as the disk cache keeps it."""

    code: bytes
    info: dict[str, Any]  # plain JSON: all else that loading and launching need


class Executable(ABC):
    is_replayable = True  # a launch copies nothing from the host, so a device can record it

    @abstractmethod
    def launcher(self, dynamic_local_bytes: int) -> Launcher:
        """Prepare launches of any parts that are not empty. A device's limit that is passed is a `LaunchError`."""


class Device(ABC):
    name: str  # `cpu`, `cuda:0`, `opencl:1`
    description: str  # the product's name
    fingerprint: str  # all about the device and its compiler that affects an artifact
    threads = 0  # of the host, that a launch may use; they bear on a schedule, but on no result
    driver: object = None  # tells a back end's drivers apart
    obstacle: str | None = None  # why it cannot run kernels, and what would help
    is_inherited = False  # from before a fork, so that any use of it is an error

    def __repr__(self) -> str:
        return f"<krn device {self.name}: {self.description}>"

    @property
    def is_capturing(self) -> bool:
        """Whether launches are going into another library's graph, so that the host cannot wait."""
        return False

    @property
    def has_graphs(self) -> bool:
        """Whether another library may run captured launches again."""
        return False

    @abstractmethod
    def fold_order(self, fold: ir.Fold) -> ir.Order:
        """That fixes a fold's bits. A back end's devices differ only in how their matrix units add halves."""

    def tiling(self, outline: Outline) -> Tiling:
        """Whether `schedule` and `compile` take a kernel with such a pipeline, and for which launches that pays."""
        return Tiling(0, refusal="this device runs no pipelines")

    @abstractmethod
    def schedule(self, kernel: ir.Kernel, sizes: Sizes) -> Scheduler:
        """Runs the device's policy. The result has the steps, the nest that they give, and notes for `krn explain`."""

    @abstractmethod
    def compile(self, kernel: ir.Kernel, schedule: Schedule) -> Artifact: ...

    @abstractmethod
    def load(self, artifact: Artifact) -> Executable: ...

    @abstractmethod
    def allocate(self, size: int, kind: MemoryKind = "device") -> Allocation:
        """Undefined contents, aligned for any access. The size may be 0."""

    @abstractmethod
    def free_bytes(self) -> int:
        """How much more it can surely hold."""

    def resident_bytes(self, spans: Sequence[tuple[Any, int]]) -> int:
        """How much of some arrays on it, each a handle and a size, `free_bytes` has already taken off."""
        return sum(size for _, size in spans)

    def recycle(self, allocation: Allocation) -> None:  # noqa: B027
        """Nothing will use this one of its own again, so it may serve a later `allocate`."""

    def borrow(self, array: NDArray[Any]) -> Allocation | None:
        """A host array as an allocation that starts at its first element, if kernels can use it in place."""
        return None

    @abstractmethod
    def upload(self, target: Region, data: NDArray[Any]) -> None:
        """Fill a region from a contiguous array of as many bytes, which is free again on return."""

    @abstractmethod
    def download(self, source: Region, data: NDArray[Any]) -> None:
        """Pack a region into a contiguous array of as many bytes, and wait for it."""

    @abstractmethod
    def copy(self, source: Region, target: Region) -> None:
        """Between regions of one shape on this device that do not overlap."""

    @abstractmethod
    def fill(self, target: Region, pattern: bytes) -> None:
        """Repeat one element's bytes over a contiguous region."""

    @abstractmethod
    def wait(self) -> None:
        """Until the work on every stream has ended."""
