"""The CPU as a device. Its launches have ended when they return."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from krn.backends.cpu.cores import usable_cores
from krn.backends.cpu.memory import free_bytes, resident_bytes
from krn.backends.cpu.openmp import runtime_of
from krn.backends.cpu.spares import MIN_BYTES, Spares
from krn.backends.cpu.target import CACHE_LINE, Target, host_target
from krn.backends.device import Allocation, Artifact, Device, Executable, Launcher, MemoryKind, Region
from krn.backends.errors import BackendError, LaunchError

if TYPE_CHECKING:
    from krn.backends.cpu.pool import Pool
    from krn.compiler import ir
    from krn.compiler.nest.scheduler import Scheduler
    from krn.compiler.outline import Outline, Tiling
    from krn.compiler.signature import Schedule, Sizes

MAX_GROUP_SIZE = 4096
MAX_LOCAL_BYTES = 16 << 20
MAX_THREADS = 1024
_PAGE = 4096
_STAGGERED_FROM = 1 << 16
_starts = count(0, 25 * CACHE_LINE)  # about the golden section of a page, which keeps any few in a row apart


class CpuExecutable(Executable):
    def __init__(self, name: str, code: bytes, info: dict[str, Any], pool: Pool) -> None:
        from krn.backends.cpu.native import Library

        self._name = name
        self._info = info
        self._pool = pool
        self._library = Library(code)
        self.entry = self._library.address("krn_plan"), self._library.address("krn_work")

    def launcher(self, dynamic_local_bytes: int) -> Launcher:
        self._require(self._info["group_size"], MAX_GROUP_SIZE, "work-items in a group")
        self._require(self._info["local_bytes"] + dynamic_local_bytes, MAX_LOCAL_BYTES, "bytes of local memory")
        no_room = f"cpu: out of memory for the local and private arrays of kernel {self._name}"
        return self._pool.launcher(self.entry, no_room, self._library)

    def _require(self, amount: int, limit: int, what: str) -> None:
        if amount > limit:
            raise LaunchError(f"kernel {self._name} needs {amount} {what}, but the limit on cpu is {limit}")


class CpuDevice(Device):
    """With a `target`, code is made for that processor, whose features the host must have."""

    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self._chosen_target = target

    @property
    def target(self) -> Target:
        return self._chosen_target or host_target()

    @cached_property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.target.cpu}, {8 * self.target.vector_bytes}-bit vectors"

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        from krn.backends.cpu.native import VERSION

        return f"LLVM {VERSION} {self.target.triple} {self.target.cpu} {self.target.features}"

    @property
    def threads(self) -> int:  # type: ignore[override]
        return _threads.count

    def set_threads(self, count: int) -> None:
        """How many threads a launch may use, its caller's included."""
        _threads.resize(max(1, min(count, MAX_THREADS)))

    def fold_order(self, fold: ir.Fold) -> ir.Order:
        from krn.backends.cpu.policy import fold_order

        return fold_order(fold)

    def tiling(self, outline: Outline) -> Tiling:
        from krn.backends.cpu.policy.pipelines import tiling

        return tiling(outline, self.target, self.threads)

    def schedule(self, kernel: ir.Kernel, sizes: Sizes) -> Scheduler:
        from krn.backends.cpu.policy import choose

        return choose(kernel, sizes, self.target, self.threads)

    def compile(self, kernel: ir.Kernel, schedule: Schedule) -> Artifact:
        from krn.backends.cpu.emit import emit, static_local_bytes
        from krn.backends.cpu.native import compile_object
        from krn.backends.cpu.pool import pool_object

        code = compile_object(emit(kernel, self.target, schedule), self.target)
        info = {
            "name": kernel.name,
            "group_size": prod(kernel.group or ()),
            "local_bytes": static_local_bytes(kernel),
            "kernel_bytes": len(code),
        }
        # The pool's code comes along, so that a process with a warm cache compiles nothing.
        return Artifact(code + pool_object(host_target()), info)

    def load(self, artifact: Artifact) -> Executable:
        split = artifact.info["kernel_bytes"]
        pool = _threads.pool(artifact.code[split:])
        return CpuExecutable(artifact.info["name"], artifact.code[:split], artifact.info, pool)

    def compile_host_code(self, text: str) -> Artifact:
        """See `host_code`."""
        from krn.backends.cpu.native import compile_object
        from krn.backends.cpu.pool import pool_object

        code = compile_object(text, self.target, optimise=False)
        return Artifact(code + pool_object(host_target()), {"kernel_bytes": len(code)})

    def load_host_code(self, code: bytes, info: dict[str, Any]) -> Callable[[int], int]:
        """The function takes the address of its state. It raises what a signal's handler raised."""
        from krn.backends.cpu.host_code import FUNCTION
        from krn.backends.cpu.native import Library

        library, run = Library(code[: info["kernel_bytes"]]), _threads.pool(code[info["kernel_bytes"] :]).run_program
        address = library.address(FUNCTION)
        return lambda state, _=library: run(address, state)  # type: ignore[misc]

    def allocate(self, size: int, kind: MemoryKind = "device") -> Allocation:
        # Large blocks start at different places in a page. Else a load from one waits for a store to the next.
        period = _PAGE if size >= _STAGGERED_FROM else CACHE_LINE
        try:
            block = _block(size + period)
        except (MemoryError, ValueError, OverflowError):
            raise BackendError(f"cpu: out of memory: could not allocate {size} bytes") from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))  # several times as fast as `block.ctypes`
        skip = (next(_starts) - address) % period
        return Allocation(address + skip, size, block, block[skip : skip + size])

    def free_bytes(self) -> int:
        return free_bytes()

    def resident_bytes(self, spans: Sequence[tuple[Any, int]]) -> int:
        return resident_bytes(spans)

    def recycle(self, allocation: Allocation) -> None:
        if isinstance(block := allocation.owner, np.ndarray) and block.size >= MIN_BYTES:
            _spares.give(block)

    def borrow(self, array: NDArray[Any]) -> Allocation | None:
        """`host` and `size` cover the bytes from the first element on: all of them if no stride is negative."""
        if array.flags.c_contiguous:
            return Allocation(_address(array), array.nbytes, array, array.reshape(-1).view(np.uint8))
        reach = sum((extent - 1) * max(stride, 0) for extent, stride in zip(array.shape, array.strides, strict=True))
        first = array[(slice(1),) * array.ndim].reshape(1).view(np.uint8)
        host = np.lib.stride_tricks.as_strided(first, (reach + array.itemsize,), (1,))
        return Allocation(_address(array), host.size, array, host)

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        _view(target)[...] = _bytes_of(data, target)

    def download(self, source: Region, data: NDArray[Any]) -> None:
        _bytes_of(data, source)[...] = _view(source)

    def copy(self, source: Region, target: Region) -> None:
        _view(target)[...] = _view(source)

    def fill(self, target: Region, pattern: bytes) -> None:
        element = np.dtype(f"u{len(pattern)}" if len(pattern) in (1, 2, 4, 8) else f"V{len(pattern)}")
        _view(target).reshape(-1).view(element)[...] = np.frombuffer(pattern, element)[0]

    def wait(self) -> None:
        pass


class _Threads:
    """The process's one pool, loaded with the first executable."""

    def __init__(self) -> None:
        self.count = usable_cores()
        self._pool: Pool | None = None
        self._lock = threading.Lock()
        self._lender: str | None = None

    def borrow_from(self, library: str) -> None:
        """From now on, phases run on the OpenMP threads of this loaded library, if it has such."""
        if self._lender is None:
            with self._lock:
                self._lender = library
                self._borrow()

    def _borrow(self) -> None:
        if self._pool and self._lender and (runtime := runtime_of(self._lender)):
            self._pool.borrow_threads(*runtime)

    def resize(self, count: int) -> None:
        with self._lock:
            self.count = count
            if self._pool:
                self._pool.set_threads(count)

    def pool(self, code: bytes) -> Pool:
        from krn.backends.cpu.pool import Pool

        with self._lock:
            if self._pool is None:
                self._pool = Pool(code)
                self._pool.set_threads(self.count)
                self._borrow()
            return self._pool


_threads, _spares = _Threads(), Spares()
borrow_threads = _threads.borrow_from


def _block(size: int) -> NDArray[np.uint8]:
    if size >= MIN_BYTES and (spare := _spares.take(size)) is not None:
        return spare
    try:
        return np.empty(size, np.uint8)  # NumPy asks the system for huge pages for a large block.
    except MemoryError:
        _spares.shrink(0)
        return np.empty(size, np.uint8)


def _address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def _view(region: Region) -> NDArray[np.uint8]:
    if 0 in region.shape:
        return np.empty(region.shape, np.uint8)
    return np.ndarray(region.shape, np.uint8, region.allocation.host, region.offset, (*region.strides, 1))


def _bytes_of(data: NDArray[Any], region: Region) -> NDArray[np.uint8]:
    return data.reshape(-1).view(np.uint8).reshape(region.shape)


@cache
def devices() -> list[Device]:
    return [CpuDevice()]
