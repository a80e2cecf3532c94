"""The fault records and print logs of one team's launches on this rank. They are read only where the host waits."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np

from krn.backends.device import Allocation, Device, Stream
from krn.compiler import records
from krn.compiler.printing import format_line
from krn.runtime.faults.fault import KernelFault
from krn.runtime.faults.reports import report
from krn.runtime.memory.plane import whole_region

if TYPE_CHECKING:
    from krn.runtime.kernels.geometry import Geometry

# A ticket is the number of the team's call, above the number of the launch's geometry.
GEOMETRY_BITS = 24
SEALED = 1 << 63  # set in a record's ticket once its launch is over, where a replay will use that ticket again
_MOST_PENDING = 256
_WORD = 8


def _zeroed(device: Device, words: int) -> Allocation:
    allocation = device.allocate(words * _WORD)
    _clear(device, allocation, words)
    return allocation


def _clear(device: Device, allocation: Allocation, words: int) -> None:
    device.fill(whole_region(allocation, words * _WORD), bytes(_WORD))
    device.wait()  # the next launch may be on another stream


def _read(device: Device, allocation: Allocation, words: int) -> list[int]:
    data = np.empty(words, np.uint64)
    device.download(whole_region(allocation, data.nbytes), data)
    found: list[int] = data.tolist()
    return found


class Watch:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # A record keeps the first launch to fault in time. One for each stream makes that the earliest in the program.
        self._records: dict[tuple[Device, Stream], Allocation] = {}
        self._logs: dict[Device, Allocation] = {}
        self._unused: dict[Device, Allocation] = {}
        self.pending: dict[int, Geometry] = {}  # of the launches that may have faulted since the records were read
        self.found: tuple[int, KernelFault] | None = None  # the earliest, with the number of its call

    def record(self, device: Device, stream: Stream) -> Allocation:
        if (device, stream) not in self._records:
            self._records[device, stream] = _zeroed(device, records.FAULT_WORDS)
        return self._records[device, stream]

    def log(self, device: Device) -> Allocation:
        if device not in self._logs:
            self._logs[device] = _zeroed(device, records.PRINT_WORDS)
        return self._logs[device]

    def nowhere(self, device: Device) -> Allocation:
        """For a pointer that the kernel will not follow."""
        if device not in self._unused:
            self._unused[device] = _zeroed(device, 1)
        return self._unused[device]

    def expect(self, *geometries: Geometry) -> None:
        """Call this before launches that may fault."""
        if len(self.pending) >= _MOST_PENDING:
            self.collect()
        self.pending.update((geometry.number, geometry) for geometry in geometries)

    def wait(self) -> None:
        for device in {device for device, _ in self._records}:
            device.wait()

    def collect(self) -> None:
        """Move any fault from the devices into `found`."""
        if not self.pending:
            return
        self.wait()
        for (device, _), allocation in self._records.items():
            if (record := records.read_fault(_read(device, allocation, records.FAULT_WORDS))) is None:
                continue
            _clear(device, allocation, records.FAULT_WORDS)
            call, number = divmod(record.ticket % SEALED, 1 << GEOMETRY_BITS)
            if self.found is None or call < self.found[0]:
                self.found = call, report(self.pending[number], record, self._rank, device.name)
        self.pending.clear()

    def show_prints(self, device: Device, geometry: Geometry) -> None:
        """Call this after each launch that prints, so that each has all of the log."""
        device.wait()
        log = self.log(device)
        header = _read(device, log, records.PRINT_LINES)
        if not any(header):
            return
        used = min(records.PRINT_LINES + header[records.PRINT_USED], records.PRINT_WORDS)
        lines = sorted(records.read_prints(_read(device, log, used)), key=lambda line: line.item)
        _clear(device, log, used)
        signature = geometry.signature
        text = "".join(f"{format_line(signature.prints[line.number], line.bits)}\n" for line in lines)
        print(text, end="", flush=True)
        if lost := header[records.PRINT_LOST]:
            print(f"krn: kernel {signature.name} printed {lost} more lines than its log holds", file=sys.stderr)
