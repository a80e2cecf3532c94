"""One entry of a built OpenCL program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pyopencl as cl

from krn.backends.cfamily.executable import Function
from krn.backends.cfamily.grid import THREADS_FOR_EACH_UNIT
from krn.backends.device import Stream
from krn.backends.errors import LaunchError

if TYPE_CHECKING:
    from krn.backends.opencl.queue import OpenCLDevice


class OpenCLFunction(Function):
    def __init__(self, device: OpenCLDevice, built: Any, program: dict[str, Any], info: dict[str, Any]) -> None:
        super().__init__(info)
        self.device, self.program = device, program
        self.local_bytes = info["local_bytes"]
        with device.errors:
            self.kernel = cl.Kernel(built, info["name"])

    def resident_blocks(self, dynamic_bytes: int) -> int:
        return self.device.limits.processors * max(1, THREADS_FOR_EACH_UNIT // self.grid.threads)

    def runner(self, dynamic_bytes: int) -> Callable[[int, bytes, Any, Sequence[Any], Stream], None]:
        device, kernel, threads = self.device, self.kernel, self.grid.threads
        queue, set_argument = device.queue, kernel.set_arg
        local = [cl.LocalMemory(max(dynamic_bytes, 16))] * self.info["dynamic"]

        def run(blocks: int, grid: bytes, block: Any, pointers: Sequence[Any], stream: Stream) -> None:
            with device.errors, device.lock:
                for number, argument in enumerate((block, *pointers, grid, *local)):
                    set_argument(number, argument)
                try:
                    cl.enqueue_nd_range_kernel(queue, kernel, (blocks * threads,), (threads,))
                except cl.Error as error:
                    if error.code == cl.status_code.INVALID_WORK_GROUP_SIZE:
                        raise self._too_many_threads() from error
                    raise
                queue.flush()

        return run

    def _too_many_threads(self) -> LaunchError:
        limit = self.kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device.device)
        return LaunchError(
            f"kernel {self.program['name']} has {self.grid.threads} work-items in a group, "
            f"but the limit for this kernel on {self.device.name} is {limit}"
        )
