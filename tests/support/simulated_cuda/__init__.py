"""A CUDA device with matrix units, simulated on the host. It runs krn's own CUDA C, without the PTX."""

import ctypes
import re
import struct
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from krn.backends.cfamily.compiling import source_of
from krn.backends.cfamily.device import DriverDevice, Limits
from krn.backends.cfamily.executable import Function, GridExecutable, check_limits
from krn.backends.cfamily.unit import Unit
from krn.backends.cuda.emit import CUDA
from krn.backends.device import Allocation, Artifact
from support.machine import require_program

_BODIES = {
    "everywhere": "return sim::everywhere(holds);",
    "anew": "return number;",
    "copy": "sim::copy(to, from, {size}, exists * {size});",
    "commit_copies": "++sim::self().copy_groups;",
    "await_copies": "sim::await_copies({pending}, {fenced:d});",
    "load_fragment": "sim::load_fragment(words, row, {transposed:d});",
    "multiply": "sim::multiply<sim::{rows}, sim::{columns}>(sums, a, b);",
    "open_group": "",
    "multiply_group": "sim::multiply_group<sim::{rows}, sim::{columns}>"
    "(sums, a, b, {width}, {turned_rows:d}, {turned_columns:d});",
    "commit_group": "++sim::self().groups;",
    "await_group": "sim::await_group({pending});",
    "settle": "",
}
_LINES = {
    r"asm\(\"cvt.f32.f16.*": "result = as<_Float16>(a);",
    r"asm\(\"cvt.rn.f16.f32.*": "result = as<f16>((_Float16)a);",
    r"extern __shared__.*": "",
}
_LAUNCH = """
extern "C" const char* launch_{0}(int blocks, int threads, const char* given, const u64* buffers) {{
    return sim::launch([](const char* from) {{ sim::call({0}, from); }}, blocks, threads, given, buffers);
}}
"""


def _instruction(unit, macro, options, real=Unit.instruction):
    name = real(unit, macro, options)
    if macro in _BODIES:
        unit.helpers[name] = f"{unit.helpers[name].partition('{')[0]}{{ {_BODIES[macro].format(**options)} }}"
    return name


class _Function(Function):
    local_bytes = 0

    def __init__(self, device, library, info):
        super().__init__(info)
        self.device, self.launch = device, library[f"launch_{info['name']}"]
        self.launch.restype = ctypes.c_char_p

    def resident_blocks(self, dynamic_bytes):
        return 2

    def runner(self, dynamic_bytes):
        def run(blocks, grid, block, pointers, stream):
            ends = [end for pointer in pointers for end in (pointer, pointer + self.device.sizes.get(pointer, 0))]
            given = block + struct.pack(f"<{len(pointers)}Q", *pointers) + grid
            failure = self.launch(blocks, self.grid.threads, given, struct.pack(f"<{len(ends) + 2}Q", *ends, 0, 0))
            assert not failure, failure

        return run


class SimulatedDevice(DriverDevice):
    name, description, compiler, granule = "simulated:0", "a simulated GPU", "g++", 16
    limits = Limits(1024, 227 << 10, 4096, 1 << 32, 1 << 32, 1)

    def __init__(self, machine):
        super().__init__(machine)
        self.sizes = {}

    def compile(self, kernel, schedule):
        with patch.object(Unit, "instruction", _instruction):
            source = source_of(kernel, self.machine, CUDA, schedule)
        check_limits(self, source.info)
        text, units = source.text, self.machine.matrices
        for pattern, line in _LINES.items():
            text = re.sub(pattern, line, text)
        text += "".join(_LAUNCH.format(entry["name"]) for entry in source.info["entries"])
        with TemporaryDirectory() as folder:
            command = [require_program("g++"), "-xc++", "-", "-shared", "-fPIC", "-w", "-o", f"{folder}/kernel.so"]
            command += [f"-DTERMS={units.terms}", f"-DFRACTION_BITS={units.fraction_bits}", "-fno-gnu-unique"]
            subprocess.run(
                [*command, "-include", Path(__file__).with_name("simulator.h")], input=text.encode(), check=True
            )
            return Artifact(Path(folder, "kernel.so").read_bytes(), source.info)

    def load(self, artifact):
        with TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.so")).write_bytes(artifact.code)
            return GridExecutable(self, artifact.info, partial(_Function, self, ctypes.CDLL(path)))

    def reserve(self, size, kind):
        return np.full(size, 0xFF, np.uint8)

    def allocation(self, block, size, kind, lease):
        self.sizes[block.ctypes.data] = size
        return Allocation(block.ctypes.data, size, (lease, block), None if kind == "device" else block[:size])

    def write(self, target, offset, data):
        target.owner[1][offset : offset + data.size] = data

    def read(self, source, offset, data):
        data[:] = source.owner[1][offset : offset + data.size]

    def filled_directly(self, target, size, pattern):
        self.write(target.allocation, target.offset, np.frombuffer(pattern * (size // len(pattern)), np.uint8))
        return True

    def copied_directly(self, source, target, size):
        return False

    def pinned(self, size):
        return np.empty(size, np.uint8)

    def misalignment(self, allocation):
        return allocation.handle

    def free_bytes(self):
        return self.limits.memory_bytes

    def free(self, blocks):
        pass

    def wait(self):
        pass


@contextmanager
def simulated(machine):
    """Kernels that are first launched inside take such a device."""
    device = SimulatedDevice(machine)
    with patch("krn.runtime.kernels.kernel.choose", lambda _: device):
        yield device
