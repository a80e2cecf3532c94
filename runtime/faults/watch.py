"""The fault records and print logs of one communicator's launches on this rank, read only where the host waits."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from krn.backends.device import Allocation, Device, Stream, whole_region
from krn.compiler import records
from krn.compiler.printing import format_line
from krn.compiler.signature import Signature
from krn.runtime.faults.fault import KernelFault
from krn.runtime.faults.reports import Where, placed, report
from krn.runtime.recent import Recent

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

# A launch's id is the number of the communicator's call.
SEALED = 1 << 63  # set in a record's launch id once its launch is over, where a replay will use that launch id again
_MAX_PENDING = 4096  # launches; twice as many where they come one at a time
_MAX_UNREAD = 256  # records
_KEPT_STREAMS = 64
_WORD = 8

Found: TypeAlias = tuple[int, KernelFault]  # with the number of its call
Pending: TypeAlias = tuple[Callable[[Any], "LaunchShape"], Any, Where]  # how to get a launch's shape, and from what
Suspect: TypeAlias = tuple["Record", int]  # the record and the call of a launch that wrote a buffer, and may fault


def _zeroed(device: Device, words: int) -> Allocation:
    allocation = device.allocate(words * _WORD)
    device.fill(whole_region(allocation, words * _WORD), bytes(_WORD))
    return allocation


def _clear(device: Device, allocation: Allocation, words: int) -> None:
    device.fill(whole_region(allocation, words * _WORD), bytes(_WORD))
    device.wait()  # the next launch may be on another stream


def _read(device: Device, allocation: Allocation, words: int) -> list[int]:
    data = np.empty(words, np.uint64)
    device.download(whole_region(allocation, data.nbytes), data)
    found: list[int] = data.tolist()
    return found


@dataclass(eq=False)
class Record:
    """Keeps the first launch to fault in time. One for each stream makes that the earliest in the program."""

    device: Device
    allocation: Allocation
    owner: threading.Thread | None  # whose launches these are; None if any thread may raise their fault
    is_in_graphs: bool = False  # then its launches may run again at any time
    pending: dict[int, Pending] = field(default_factory=dict)  # the launches since it was last read, by id
    found: Found | None = None


class ThreadRecord(threading.local):
    """`own` is made for each thread that asks."""

    def __init__(self, device: Device) -> None:
        self.own = Record(device, _zeroed(device, records.FAULT_WORDS), threading.current_thread())


def _is_heeded(owner: threading.Thread | None) -> bool:
    """Whether the thread may still ask for its faults. PyTorch runs gradients on threads that Python did not start."""
    return owner is not None and not isinstance(owner, threading._DummyThread) and owner.is_alive()


class Watch:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._by_thread: Recent[tuple[Device, Stream, bool], ThreadRecord] = Recent(_KEPT_STREAMS)
        self._common: dict[tuple[Device, bool], Record] = {}
        self._logs: dict[Device, Allocation] = {}
        self._unused: dict[Device, Allocation] = {}
        self._devices: set[Device] = set()  # that have had a launch
        self._unread: list[Record] = []  # those with pending launches
        self._faulted: list[Record] = []

    def by_thread(self, device: Device, stream: Stream, is_postponed: bool = False) -> ThreadRecord:
        """Postponed launches run after later ones, so they have a record of their own."""
        if (found := self._by_thread.get(key := (device, stream, is_postponed))) is None:
            self._devices.add(device)
            found = self._by_thread.add(key, ThreadRecord(device))
        return found

    def for_all(self, device: Device) -> Record:
        """For launches that raise their fault before they return."""
        return self._common_record(device, is_in_graphs=False)

    def for_graphs(self, device: Device) -> Record:
        return self._common_record(device, is_in_graphs=True)

    def _common_record(self, device: Device, is_in_graphs: bool) -> Record:
        if (device, is_in_graphs) not in self._common:
            self._devices.add(device)
            self._common[device, is_in_graphs] = Record(
                device, _zeroed(device, records.FAULT_WORDS), None, is_in_graphs
            )
        return self._common[device, is_in_graphs]

    def log(self, device: Device) -> Allocation:
        if device not in self._logs:
            self._logs[device] = _zeroed(device, records.PRINT_WORDS)
        return self._logs[device]

    def nowhere(self, device: Device) -> Allocation:
        """For a pointer that the kernel will not follow."""
        if device not in self._unused:
            self._devices.add(device)
            self._unused[device] = device.allocate(_WORD)
        return self._unused[device]

    def expect(self, record: Record, launch_id: int, launch: Pending) -> None:
        """Call this before a launch that may fault."""
        if not 0 < len(record.pending) < 2 * _MAX_PENDING:
            self.make_room(record)
        record.pending[launch_id] = launch

    def make_room(self, record: Record, count: int = 1) -> None:
        """For so many more in its `pending`."""
        if len(record.pending) + count > _MAX_PENDING or len(self._unread) >= _MAX_UNREAD:
            self._collect()
        if record not in self._unread:
            self._unread.append(record)

    def wait(self) -> None:
        for device in self._devices:
            if not device.is_inherited:
                device.wait()

    def take(self, suspect: Suspect | None = None) -> Found | None:
        """The earliest fault of this thread's launches, or else one that has spoilt the buffer that it reads."""
        if self._unread:
            self._collect()
        if not self._faulted:
            return None
        mine = [record for record in self._faulted if record.owner in (None, threading.current_thread())]
        if not mine and suspect is not None and (found := suspect[0].found) and found[0] <= suspect[1]:
            mine = [suspect[0]]
        found = min((record.found for record in mine if record.found), key=lambda found: found[0], default=None)
        for record in mine:
            record.found = None
            self._faulted.remove(record)
        return found

    def adopt(self, everyone: bool = False) -> None:
        """Let the next `take` have the faults of threads that will not ask for them, or of all."""
        self._collect()
        for record in list(self._faulted):
            if record.owner is not None and (everyone or not _is_heeded(record.owner)):
                self._faulted.remove(record)
                self._faulted.append(Record(record.device, record.allocation, None, found=record.found))
                record.found = None

    def _collect(self) -> None:
        """Move faults from the devices into their records. Those from before a fork are the parent's."""
        self._unread = [record for record in self._unread if not record.device.is_inherited]
        unread = [record for record in self._unread if not record.device.is_capturing]
        replayed = [record for record in unread if record.is_in_graphs and record.device.has_graphs]
        for device in {record.device for record in unread}:
            device.wait()
        for record in unread:
            self._read(record)
            if record not in replayed:
                record.pending.clear()
                self._unread.remove(record)

    def _read(self, record: Record) -> None:
        device = record.device
        if (words := records.read_fault(_read(device, record.allocation, records.FAULT_WORDS))) is None:
            return
        _clear(device, record.allocation, records.FAULT_WORDS)
        if record.found is None:
            call = words.launch_id % SEALED
            launch_shape_of, integers, where = record.pending[call]
            record.found = call, placed(report(launch_shape_of(integers), words, self._rank, device.name), where)
            self._faulted.append(record)

    def show_prints(self, device: Device, signature: Signature) -> None:
        """Call this after each launch that prints, so that each has all of the log."""
        device.wait()
        log = self.log(device)
        header = _read(device, log, records.PRINT_LINES)
        if not any(header):
            return
        used = min(records.PRINT_LINES + header[records.PRINT_USED], records.PRINT_WORDS)
        lines = sorted(records.read_prints(_read(device, log, used)), key=lambda line: line.item)
        _clear(device, log, used)
        text = "".join(f"{format_line(signature.prints[line.number], line.bits)}\n" for line in lines)
        print(text, end="", flush=True)
        if lost := header[records.PRINT_LOST]:
            print(f"krn: kernel {signature.name} printed {lost} more lines than its log holds", file=sys.stderr)
