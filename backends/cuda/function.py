"""One entry of a loaded cubin."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cuda.bindings.driver import cuCtxGetCurrent as current_context
from pycuda import driver

from krn.backends.cfamily.executable import Function
from krn.backends.device import Stream
from krn.dsl.layout import round_up

if TYPE_CHECKING:
    from krn.backends.cuda.gpu import CudaDevice

_WARP = 32
_REGISTER_GRANULE = 8
_RESERVED_LOCAL_BYTES = 1024  # the driver's, for each block
_MOST_RESIDENT_BLOCKS = 32


class CudaFunction(Function):
    def __init__(self, device: CudaDevice, module: Any, program: dict[str, Any], info: dict[str, Any]) -> None:
        super().__init__(info)
        self.device, self.program = device, program
        attributes = driver.function_attribute
        with device.context:
            self.function = module.get_function(info["name"])
            self.registers = self.function.get_attribute(attributes.NUM_REGS)
            self.local_bytes = self.function.get_attribute(attributes.SHARED_SIZE_BYTES)
            if info["dynamic"]:
                most = device.limits.local_bytes - self.local_bytes
                self.function.set_attribute(attributes.MAX_DYNAMIC_SHARED_SIZE_BYTES, most)

    def resident_blocks(self, dynamic_bytes: int) -> int:
        attribute, threads = self.device.attribute, round_up(self.grid.threads, _WARP)
        local_bytes = self.local_bytes + dynamic_bytes + _RESERVED_LOCAL_BYTES
        blocks = min(
            _MOST_RESIDENT_BLOCKS,
            attribute("MAX_THREADS_PER_MULTIPROCESSOR") // threads,
            attribute("MAX_REGISTERS_PER_MULTIPROCESSOR") // (round_up(self.registers, _REGISTER_GRANULE) * threads),
            attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR") // local_bytes,
        )
        return max(blocks, 1) * self.device.limits.processors

    def runner(self, dynamic_bytes: int) -> Callable[[int, bytes, Any, Sequence[Any], Stream], None]:
        names, indirect = self.program["pointers"], self.program["indirect"]
        pack = struct.Struct(f"<{len(names) + bool(self.program['scratch_bytes'])}Q").pack
        context, streams = self.device.context, self.device.streams
        launch, threads = self.function._launch_kernel, (self.grid.threads,)
        # All launches have the records of faults and prints, and only touch them atomically.
        records = [number for number, name in enumerate(names) if name.startswith("launch.")]

        def run(blocks: int, grid: bytes, block: Any, pointers: Sequence[Any], stream: Stream) -> None:
            parameters = (block.to_bytes(8, "little") if indirect else block) + pack(*pointers) + grid
            if stream or streams.current:
                addresses = {pointer for number, pointer in enumerate(pointers) if number not in records}
                with context, streams.turn(stream or streams.current, addresses) as twin:
                    launch((blocks,), threads, parameters, dynamic_bytes, twin)
            elif int(current_context()[1] or 0) == context.handle or context.stays_current():
                try:
                    if streams.twins:
                        streams.join()
                    launch((blocks,), threads, parameters, dynamic_bytes, streams.own)
                except driver.Error as error:
                    raise context.failure(error) from error
            else:
                with context:
                    streams.join()
                    launch((blocks,), threads, parameters, dynamic_bytes, streams.own)

        return run
