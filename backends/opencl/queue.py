"""One OpenCL device, with its context and an in-order queue."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from krn.backends.cfamily.device import DriverDevice, Lease, Limits
from krn.backends.cfamily.executable import GridExecutable, check_limits
from krn.backends.cfamily.grid import ANY_GPU, NVIDIA_OPENCL, PROCESSOR
from krn.backends.device import Allocation, Artifact, Executable, MemoryKind, Region
from krn.backends.errors import BackendError
from krn.backends.forks import inherited
from krn.backends.opencl.function import OpenCLFunction
from krn.backends.opencl.pocl import has_lost_its_threads, thread_stack_bytes

if TYPE_CHECKING:
    from krn.compiler import ir
    from krn.compiler.signature import Schedule

_EXTENSIONS = {"f64": ("cl_khr_fp64", "f64"), "atomics64": ("cl_khr_int64_base_atomics", "64-bit atomics")}
_F32_FLAGS = {
    "denormals": (cl.device_fp_config.DENORM, "denormals"),
    "division": (cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT, "correctly rounded division and roots"),
}
_NO_ROOM = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
_NVIDIA_REGISTERS, _NVIDIA_THREAD_REGISTERS = 1 << 16, 255  # of a multiprocessor, and the most for a thread
_SVM_ALIGNMENT = 128
_FILL_WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class _Errors:
    """Inside `with`, the driver's errors become ours."""

    device: OpenCLDevice

    def __enter__(self) -> None:
        if self.device.is_inherited:
            raise inherited(self.device.name)

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, cl.Error):
            raise BackendError(f"{self.device.name}: {error}") from error


def _is_svm(allocation: Allocation) -> bool:
    """A pyopencl that was built for OpenCL 1.2 has none of the names of shared virtual memory."""
    return not isinstance(allocation.handle, cl.MemoryObjectHolder)


def register_limit(entries: Sequence[dict[str, Any]]) -> int | None:
    """Stands for CUDA's `__launch_bounds__`, without which NVIDIA's assembler saves registers by putting off loads.

    It holds for a whole program, so each phase must have such an aim.
    """
    phases = [entry for entry in entries if not entry["merges"] and not entry["replays"]]
    if any(entry["min_blocks"] <= 1 or entry["grid"]["threads"] > NVIDIA_OPENCL.max_threads for entry in phases):
        return None
    fewest_threads = min((entry["min_blocks"] * entry["grid"]["threads"] for entry in phases), default=1)
    return min(_NVIDIA_REGISTERS // fewest_threads, _NVIDIA_THREAD_REGISTERS)


class OpenCLDevice(DriverDevice):
    granule = 4  # atomics on short types touch their whole word

    def __init__(self, name: str, device: Any, queue: Any = None) -> None:
        """With a `queue`, all work goes to it, in its context."""
        self.device, self.name, self._given_queue = device, name, queue
        self.description, self.driver = device.name.strip(), device.platform
        self.errors = _Errors(self)
        # Oclgrind claims every type, and is no reason for `auto` to leave the CPU back end.
        self.is_gpu = bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU
        is_nvidia = "cl_nv_device_attribute_query" in device.extensions
        self._has_ptx = is_nvidia and device.compute_capability_major_nv >= 7
        machine = PROCESSOR if not self.is_gpu else NVIDIA_OPENCL if self._has_ptx else ANY_GPU
        super().__init__(replace(machine, has_f64="cl_khr_fp64" in device.extensions.split()))
        self.compiler = f"opencl {self.description} {device.driver_version}"

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            threads=min(self.device.max_work_group_size, self.device.max_work_item_sizes[0]),
            local_bytes=self.device.local_mem_size,
            parameter_bytes=self.device.max_parameter_size,
            memory_bytes=self.device.global_mem_size,
            allocation_bytes=self.device.max_mem_alloc_size,
            processors=self.device.max_compute_units,
            private_bytes=None if self.is_gpu else thread_stack_bytes() * 3 // 4,
        )

    @cached_property
    def queue(self) -> Any:
        with self.errors, self.lock:  # of two threads that get here, both must end up with one context
            if "queue" not in vars(self):
                if not self.is_gpu and has_lost_its_threads(self.device):
                    self.is_inherited = True
                    raise inherited(self.name)
                vars(self)["queue"] = self._given_queue or cl.CommandQueue(cl.Context([self.device]))
                atexit.register(self._finish_at_exit)
        return vars(self)["queue"]

    def _finish_at_exit(self) -> None:
        """PoCL crashes if the process ends while it is still compiling or running a kernel."""
        if not self.is_inherited:
            with suppress(cl.Error):
                self.queue.finish()

    def compile(self, kernel: ir.Kernel, schedule: Schedule) -> Artifact:
        """The artifact is source text: drivers keep their own caches of what they build."""
        from krn.backends.cfamily.compiling import source_of
        from krn.backends.opencl.emit import OPENCL

        source = source_of(kernel, self.machine, OPENCL, schedule)
        return Artifact(source.text.encode(), source.info)

    def _require(self, feature: str, kernel: str) -> None:
        who = f"{self.name} ({self.description})"
        if feature in _EXTENSIONS:
            extension, what = _EXTENSIONS[feature]
            if extension not in self.device.extensions.split():
                raise BackendError(f"kernel {kernel} needs {what}, but {who} lacks {extension}. Choose another device.")
        # Oclgrind claims less than the processor that it runs on gives.
        elif self.is_gpu and not self.device.single_fp_config & _F32_FLAGS[feature][0]:
            what = _F32_FLAGS[feature][1]
            raise BackendError(f"kernel {kernel} needs {what} in f32, which {who} lacks. Allow that with fast_math.")

    def load(self, artifact: Artifact) -> Executable:
        info = artifact.info
        check_limits(self, info)
        for feature in info["features"]:
            self._require(feature, info["name"])
        options = ["-w"]
        if info["fast_math"]:
            options.append("-cl-denorms-are-zero")
        elif self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        if self._has_ptx and (registers := register_limit(info["entries"])):
            options += [f"-cl-nv-maxrregcount={registers}", "-DKRN_LIMITS_REGISTERS"]
        # `cl.Program` would go through a cache of pickles, and warn of whatever the compiler says.
        with self.errors:
            built = cl._cl._Program(self.queue.context, artifact.code.decode())
            try:
                built._build(options=" ".join(options).encode(), devices=[self.device])
            except cl.Error as error:
                log = built.get_build_info(self.device, cl.program_build_info.LOG)
                raise BackendError(f"{self.name} could not build kernel {info['name']}: {error}\n{log}") from error
        return GridExecutable(self, info, partial(OpenCLFunction, self, built, info))

    def wait(self) -> None:
        if "queue" in vars(self):
            with self.errors:
                self.queue.finish()

    # Memory

    def free_bytes(self) -> int:
        """OpenCL does not say what others hold, so half is left to them. Of the host's memory it knows even less."""
        return max(0, self.limits.memory_bytes // 2 - self._pool.held_bytes()[0]) if self.is_gpu else 0

    def reserve(self, size: int, kind: MemoryKind) -> Any | None:
        if size > self.device.global_mem_size:
            return None
        with self.errors:
            try:
                return self._shared_block(size) if kind == "shared" else self._buffer(size, kind)
            except cl.Error as error:
                if error.code in (getattr(cl.status_code, name) for name in _NO_ROOM):
                    return None
                raise

    def _buffer(self, size: int, kind: MemoryKind) -> Any:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if kind == "host" else 0)
        buffer = cl.Buffer(self.queue.context, flags, size)
        # Drivers put off allocating until the first use, and so would fail in the middle of other work.
        cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, 4)
        return buffer

    def _shared_block(self, size: int) -> Any:
        is_old = self.device.platform._get_cl_version() < (2, 0)
        if is_old or not hasattr(cl, "SVMAllocation") or not self.device.svm_capabilities:
            raise BackendError(f'{self.name} ({self.description}) has no shared virtual memory: use memory="host"')
        return cl.SVMAllocation(self.queue.context, size, _SVM_ALIGNMENT, cl.svm_mem_flags.READ_WRITE)

    def free(self, blocks: list[Any]) -> None:
        if blocks and not self.is_inherited:
            with self.errors:
                self.queue.finish()
                for block in blocks:
                    block.release()

    def allocation(self, block: Any, size: int, kind: MemoryKind, lease: Lease) -> Allocation:
        """The host may touch OpenCL's memory only while kernels may not, so none of it has a `host` view."""
        return Allocation(block, size, lease)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        with self.errors:
            mapped: NDArray[np.uint8]
            mapped, _ = cl.enqueue_map_buffer(self.queue, self._buffer(size, "host"), flags, 0, (size,), np.uint8)
        return mapped

    def misalignment(self, allocation: Allocation) -> int:
        return 0

    def write(self, target: Allocation, offset: int, data: NDArray[np.uint8]) -> None:
        with self.errors:
            if _is_svm(target):
                source = np.require(data, requirements="W")  # pyopencl asks for that even of a source
                cl.enqueue_copy(self.queue, cl.SVM(target.handle.buf[offset : offset + data.size]), source)
            else:
                cl.enqueue_copy(self.queue, target.handle, data, dst_offset=offset)

    def read(self, source: Allocation, offset: int, data: NDArray[np.uint8]) -> None:
        with self.errors:
            if _is_svm(source):
                cl.enqueue_copy(self.queue, data, cl.SVM(source.handle.buf[offset : offset + data.size]))
            else:
                cl.enqueue_copy(self.queue, data, source.handle, src_offset=offset)

    def copied_directly(self, source: Region, target: Region, size: int) -> bool:
        if _is_svm(source.allocation) or _is_svm(target.allocation):
            return False
        with self.errors:
            buffers = (target.allocation.handle, source.allocation.handle)
            cl.enqueue_copy(self.queue, *buffers, byte_count=size, src_offset=source.offset, dst_offset=target.offset)
        return True

    def filled_directly(self, target: Region, size: int, pattern: bytes) -> bool:
        # NVIDIA's driver has filled wrongly from 2 GiB on.
        too_far = (target.offset + size) >> 31
        if _is_svm(target.allocation) or len(pattern) not in _FILL_WIDTHS or target.offset % len(pattern) or too_far:
            return False
        with self.errors:
            cl.enqueue_fill_buffer(self.queue, target.allocation.handle, pattern, target.offset, size)
        return True
