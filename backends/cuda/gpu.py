"""One CUDA device, through pycuda."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as bindings
from numpy.typing import NDArray
from pycuda import driver

from krn.backends.cfamily.device import DriverDevice, Lease, Limits
from krn.backends.cfamily.executable import GridExecutable, check_limits
from krn.backends.cfamily.grid import cuda_machine
from krn.backends.cuda import nvrtc
from krn.backends.cuda.captures import Capture, Captures, is_capturing
from krn.backends.cuda.context import Context
from krn.backends.cuda.function import CudaFunction
from krn.backends.cuda.graphs import Graph
from krn.backends.cuda.keeper import Keeper
from krn.backends.cuda.streams import DEFAULT, Streams
from krn.backends.device import Allocation, Artifact, Executable, MemoryKind, Region, Stream
from krn.backends.errors import BackendError

if TYPE_CHECKING:
    from krn.compiler import ir
    from krn.compiler.signature import Schedule

_PARAMETER_BYTES, _OLD_PARAMETER_BYTES = 32764, 4096  # the first since CUDA 12.1
_HELD_SHARE = 32  # of the device's memory, for other libraries' arrays that krn keeps alive
_LARGEST_SIZE = 1 << 62  # pycuda cannot even pass a size near 2^64 to the driver


@dataclass(frozen=True)
class _Block:
    resource: Any  # pycuda's
    address: int  # on the device
    host_address: int = 0
    managed_bytes: int = 0


class CudaDevice(DriverDevice):
    granule = 512
    is_gpu = True

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = driver.Device(ordinal)
        major, minor = self._device.compute_capability()
        super().__init__(cuda_machine(major, minor))
        self._architecture = f"sm_{major}{minor}" + "a" * ((major, minor) == (9, 0))  # which has the warpgroups
        self.obstacle = nvrtc.obstacle(10 * major + minor, driver.get_driver_version())
        self._has_large_parameters = driver.get_driver_version() >= 12010
        self._managed_bytes = 0
        self._unfreed: list[_Block] = []
        self._captures: Captures | None = None
        self._capture: Capture | None = None  # that takes the launch at hand
        self.name = f"cuda:{ordinal}"
        self.description = self._device.name()
        self.compiler = f"cuda {self._architecture} nvrtc {nvrtc.version()}"

    def attribute(self, name: str) -> int:
        return int(self._device.get_attribute(getattr(driver.device_attribute, name)))

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            threads=self.attribute("MAX_THREADS_PER_BLOCK"),
            local_bytes=self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            parameter_bytes=_PARAMETER_BYTES if self._has_large_parameters else _OLD_PARAMETER_BYTES,
            memory_bytes=self._device.total_memory(),
            allocation_bytes=self._device.total_memory(),
            processors=self.attribute("MULTIPROCESSOR_COUNT"),
        )

    @cached_property
    def streams(self) -> Streams:
        with self.lock:  # of two threads that get here, both must end up with one context
            made: Streams = vars(self).get("streams") or Streams(Context(self._device, self, self.ordinal == 0))
            vars(self)["streams"] = made
        return made

    @cached_property
    def context(self) -> Context:
        return self.streams.context

    def compile(self, kernel: ir.Kernel, schedule: Schedule) -> Artifact:
        from krn.backends.cfamily.compiling import source_of
        from krn.backends.cuda.emit import CUDA

        source = source_of(kernel, self.machine, CUDA, schedule)
        check_limits(self, source.info)
        return Artifact(nvrtc.compile_cuda(source.text, self._architecture, kernel.fast_math), source.info)

    def load(self, artifact: Artifact) -> Executable:
        with self.context:
            module = self.context.keep(driver.module_from_buffer(artifact.code))
        return GridExecutable(self, artifact.info, partial(CudaFunction, self, module, artifact.info))

    def wait(self) -> None:
        if self.is_capturing:
            raise BackendError(f"{self.name}: the host cannot wait for the device while a CUDA graph is captured")
        with self.context:
            driver.Context.synchronize()
            self._keeper.note_idle()
        self.free([])

    def graph(self, run: Callable[[], object]) -> Callable[[], None]:
        """Plays what `run` gives to the device: fills, and launches whose executable `is_replayable`."""

        def captured() -> object:
            run()
            return self._scratch

        return Graph(self.streams, captured).play

    # Arrays of other libraries

    def holds(self, address: int) -> bool:
        attribute = bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = bindings.cuPointerGetAttribute(attribute, address)
        return not status and int(ordinal) == self.ordinal

    @cached_property
    def _keeper(self) -> Keeper:
        return Keeper(self.streams, self.limits.memory_bytes // _HELD_SHARE)

    def keep_alive(self, memory: object, size: int, stream: Stream) -> None:
        """Until the work that krn has given to the stream has ended."""
        if not self.is_inherited:
            with self.context:
                self._keeper.hold(memory, size, stream)

    # Streams of other libraries

    def order(self, first: int, then: int) -> None:
        with self.context:
            self.streams.order(first, then)

    def hand_over(self, stream: int = DEFAULT) -> None:
        """Later work on the stream comes after all of krn's."""
        if self.is_captured(stream):
            return
        with self.context:
            self.streams.join()
            if stream and self.streams.is_default_usable():
                self.streams.order(DEFAULT, stream)

    @contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        """Inside the block, fills, copies and launches that name no stream go to this one."""
        before, self.streams.current = self.streams.current, stream
        try:
            yield
        finally:
            self.streams.current = before

    # Graphs of other libraries

    def is_captured(self, stream: int) -> bool:
        if not stream:
            return False
        with self.context:
            return is_capturing(stream)

    def _open_captures(self) -> list[Capture]:
        if not self._captures or self.is_inherited:
            return []
        with self.context:
            return self._captures.open()

    @property
    def is_capturing(self) -> bool:
        return bool(self._open_captures())

    @property
    def has_graphs(self) -> bool:
        return self._captures is not None and self._captures.has_graphs()

    def captured_stream(self) -> Stream:
        """The one on which this thread's launches have begun to go into a graph."""
        return next((own.stream for own in self._open_captures() if own.thread == threading.get_ident()), None)

    @contextmanager
    def capturing(self, stream: int) -> Iterator[list[object]]:
        """For work on a stream that is being captured. Gives a list whose items live as long as the graph.

        All that is allocated inside the block goes on that list. Work on the default stream runs at once, and has ended
        after the block.
        """
        with self.context, self.context.beside_captures():
            if self._captures is None:
                self._captures = Captures(self.context)
            self._capture = capture = self._captures.of(stream)
            self.streams.captured = capture.twin
            try:
                with self.streams.turn(stream, ()):  # makes the twin part of the capture
                    pass
                yield capture.kept
                self.streams.finish()
            finally:
                self._capture = self.streams.captured = None

    # Memory

    def free_bytes(self) -> int:
        with self.context, self.context.beside_captures():
            return int(driver.mem_get_info()[0]) + self._pool.held_bytes()[1]

    def reserve(self, size: int, kind: MemoryKind) -> _Block | None:
        with self.context, self.context.beside_captures():
            try:
                block = self._new_block(size, kind) if size < _LARGEST_SIZE else None
            except driver.MemoryError:
                return None
        if block:
            self.context.keep(block)
            self._managed_bytes += block.managed_bytes
        return block

    def _new_block(self, size: int, kind: MemoryKind) -> _Block | None:
        if kind == "device":
            memory = driver.mem_alloc(size)
            return _Block(memory, int(memory))
        if kind == "host":
            flags = driver.host_alloc_flags.PORTABLE | driver.host_alloc_flags.DEVICEMAP
            array = driver.pagelocked_empty(size, np.uint8, mem_flags=flags)
            return _Block(array.base, array.base.get_device_pointer(), array.ctypes.data)
        # The driver would grant more than there is, and pages that nothing has touched yet still count as free.
        if self._managed_bytes + size > driver.mem_get_info()[0]:
            return None
        array = driver.managed_empty(size, np.uint8, mem_flags=driver.mem_attach_flags.GLOBAL)
        return _Block(array.base, array.ctypes.data, array.ctypes.data, size)

    def free(self, blocks: list[_Block]) -> None:
        self._unfreed.extend(blocks)
        if not self._unfreed or self.is_inherited or self.is_capturing:
            return
        blocks, self._unfreed = self._unfreed, []
        with self.context:
            driver.Context.synchronize()
            for block in blocks:
                block.resource.free()
                self._managed_bytes -= block.managed_bytes
                del self.context.kept[id(block)]

    def allocation(self, block: _Block, size: int, kind: MemoryKind, lease: Lease) -> Allocation:
        if self._capture is not None:
            self._capture.kept.append(lease)
        if kind == "device":
            return Allocation(block.address, size, lease)
        memory: Any = (ctypes.c_uint8 * max(size, 1)).from_address(block.host_address)
        memory.lease = lease
        return Allocation(block.address, size, lease, np.frombuffer(memory, np.uint8, size))

    def scratch(self, size: int) -> Allocation:
        """A replay may run beside other launches, so it has its own."""
        return super().scratch(size) if self._capture is None else self.allocate(size)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        host = self.allocate(size, "host").host
        assert host is not None
        return host

    def misalignment(self, allocation: Allocation) -> int:
        return int(allocation.handle)

    def _wait_for_replays(self) -> None:
        """Nothing tells which stream they are on."""
        if self._capture is None and self.has_graphs:
            self.wait()

    def write(self, target: Allocation, offset: int, data: NDArray[np.uint8]) -> None:
        if target.host is not None:
            self.wait()
            target.host[offset : offset + data.size] = data
            return
        self._wait_for_replays()
        with self.context:
            self.streams.join()
            driver.memcpy_htod(target.handle + offset, data)

    def read(self, source: Allocation, offset: int, data: NDArray[np.uint8]) -> None:
        if source.host is not None:
            self.wait()
            data[:] = source.host[offset : offset + data.size]
            return
        self._wait_for_replays()
        with self.context:
            self.streams.join()
            driver.memcpy_dtoh(data, source.handle + offset)

    def copied_directly(self, source: Region, target: Region, size: int) -> bool:
        if source.allocation.host is not None or target.allocation.host is not None:
            return False
        to, origin = target.allocation.handle, source.allocation.handle
        with self.context, self.streams.turn(self.streams.current, (to, origin)) as stream:
            driver.memcpy_dtod_async(to + target.offset, origin + source.offset, size, stream)
        return True

    def filled_directly(self, target: Region, size: int, pattern: bytes) -> bool:
        address, width = target.allocation.handle + target.offset, len(pattern)
        # pycuda counts in 32 bits.
        if width not in (1, 2, 4) or address % width or size >> 32 or target.allocation.host is not None:
            return False
        with self.context, self.streams.turn(self.streams.current, (target.allocation.handle,)) as stream:
            memset = getattr(driver, f"memset_d{8 * width}_async")
            memset(address, int.from_bytes(pattern, "little"), size // width, stream)
        return True
