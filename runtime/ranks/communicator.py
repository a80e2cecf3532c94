"""The ranks of one communicator, and all the messages between them.

Each collective call goes into a running hash. The hash opens every message and every collective, so
the data of calls that differ is never used. Ranks that have waited for seconds compare their calls.
"""

from __future__ import annotations

import json
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias
from weakref import WeakSet, WeakValueDictionary
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from krn.backends.device import Device
from krn.runtime.arrays.host import host_empty
from krn.runtime.callers import user_line
from krn.runtime.errors import DivergenceError
from krn.runtime.faults.fault import KernelFault
from krn.runtime.faults.watch import Suspect, Watch
from krn.runtime.ranks import stalls
from krn.runtime.ranks.history import REMEMBERED_CALLS, Call, Status, first_difference, positions
from krn.runtime.ranks.postponed import Postponed
from krn.runtime.recent import Recent
from krn.runtime.tracing import span

if TYPE_CHECKING:
    from krn.runtime.ranks.route import Route

Bytes: TypeAlias = NDArray[np.uint8]

THE_END = "the end of the program"  # the last call of each communicator
PATIENCE = 2.0  # seconds of waiting before ranks compare their calls
_STATUS_TAG = 32767  # the largest that every MPI allows
ALL_TO_ALL_TAG = _STATUS_TAG - 1
BACKGROUND_TAG = ALL_TO_ALL_TAG - 1  # between the threads that write files
DATA_TAGS = _UNUSED_TAG = BACKGROUND_TAG - 1  # routes take those below
_KEPT_INSPECTIONS = 256
_KEPT_STEPS = 1024
SPINS = range(100)  # looks at a request before anything slower
_BUSY_SECONDS = 0.05  # then a waiting rank sleeps between looks
_GRACE_SECONDS = 5.0  # for a program that catches a DivergenceError
ENVELOPE_PAYLOAD = 112  # bytes that `share` passes in one collective
_ENVELOPE = struct.Struct(f"qq{ENVELOPE_PAYLOAD}s")  # the hash, and the size and the start of a payload


class Communicator:
    """`comm` is for krn alone; `user_comm` is what it is a duplicate of. A communicator of one needs neither."""

    def __init__(self, comm: Any = None, user_comm: Any = None, serial: int = 0) -> None:
        self.comm, self.user_comm = comm, user_comm
        self.serial = serial  # tells its statuses from those of a closed communicator, whose context MPI has used again
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self.watch = Watch(self.rank)
        self.calls = 0
        self.settled_at = 0  # the number of the last call that looked for faults
        self.divergence: DivergenceError | None = None
        self.deadline: tuple[float, Callable[[], object]] | None = None  # what to do if a wait lasts until then
        self.inspections: Recent[object, Any] = Recent(_KEPT_INSPECTIONS)  # all ranks keep those of the same launches
        self.steps: Recent[object, Any] = Recent(_KEPT_STEPS)  # how kernels' integers have changed, likewise
        self.epoch = 0  # counts the changes of those two, so that an answer from them can be kept
        self.ghosts: WeakValueDictionary[bytes, Any] = WeakValueDictionary()  # that loads share, by their lists' hash
        self.postponed = Postponed()
        self.routes: WeakSet[Route] = WeakSet()
        self.users: WeakSet[object] = WeakSet()  # the stores, stacks and writes that need `comm`
        self.digest = 0
        self._history: deque[Call] = deque(maxlen=REMEMBERED_CALLS)
        self._store_numbers = count()
        self._staging: dict[Device, Bytes] = {}
        self._statuses: list[Any] = []  # requests that are still being sent

    def close(self) -> None:
        """Give the duplicate back to MPI, which has only some thousands."""
        self.received_statuses()
        for route in self.routes:
            route.close()
        self._staging.clear()
        self.comm.Free()

    def next_store_number(self) -> int:
        return next(self._store_numbers)

    def note(self, label: str | Callable[[Any], str], key: object = 0, detail: object = None) -> int:
        """Enter a collective call, and return its number. A text label is hashed; `key` is integers that must agree."""
        self.calls += 1
        if self.size > 1:
            if self.divergence is not None:
                raise self.divergence
            text = crc32(label.encode(errors="replace")) if isinstance(label, str) else 0
            self.digest = digest = hash((self.digest, text, key))
            self._history.append((digest, label, detail))
        return self.calls

    def settle(self, together: bool = True, suspect: Suspect | None = None) -> None:
        """Raise a pending fault, on every rank: that of the earliest launch, and there of the lowest work-item."""
        found = self.watch.take(suspect)
        self.settled_at = self.calls
        if self.size > 1 and together:
            reports = self.share(b"" if found is None else json.dumps([found[0], found[1].to_dict()]).encode())
            faults = [(call, KernelFault.from_dict(fields)) for call, fields in map(json.loads, filter(None, reports))]
            found = min(faults, key=lambda fault: (fault[0], fault[1].item), default=None)
            if found is not None:
                found[1].count = sum(fault.count for call, fault in faults if call == found[0])
        if found is not None:
            raise found[1]

    def staging(self, device: Device, size: int) -> Bytes:
        """Pinned memory for messages. One exchange ends before the next begins, so all share it."""
        if device not in self._staging or self._staging[device].size < size:
            pinned = getattr(device, "pinned", None)
            room = 1 << size.bit_length()
            self._staging[device] = pinned(room) if pinned else host_empty((room,), np.dtype(np.uint8))
        return self._staging[device]

    def wait_in_vain(self, peer: int) -> None:
        """For a message that never comes, so that the ranks compare their calls and say where they differ."""
        self.wait([self.comm.Irecv(np.empty(0, np.uint8), peer, _UNUSED_TAG)], [peer])

    def share(self, payload: bytes) -> list[bytes]:
        """Every rank's payload. This is also where ranks learn that their calls differ."""
        if self.size == 1:
            return [payload]
        digests, payloads = self._share(payload)
        if len(set(digests)) > 1:
            statuses = list(map(Status.decode, self._share(self._status().encode())[1]))
            other = statuses[next(rank for rank, digest in enumerate(digests) if digest != digests[0])]
            text = first_difference(statuses[0], other)
            self._diverge(text or "\n".join(["ranks made different collective calls:", *positions(statuses[0], other)]))
        return payloads

    def _share(self, payload: bytes) -> tuple[Sequence[int], list[bytes]]:
        envelopes = bytearray(_ENVELOPE.size * self.size)
        self.wait([self.comm.Iallgather(_ENVELOPE.pack(self.digest, len(payload), payload), envelopes)], None)
        digests, sizes, starts = zip(*_ENVELOPE.iter_unpack(envelopes), strict=True)
        if max(sizes) <= len(starts[0]):
            return digests, [start[:size] for start, size in zip(starts, sizes, strict=True)]
        joined = self.gather(np.frombuffer(payload, np.uint8), sizes, None)
        return digests, [joined[end - size : end].tobytes() for end, size in zip(accumulate(sizes), sizes, strict=True)]

    def gather(self, mine: Bytes, sizes: Sequence[int], root: int | None) -> Bytes:
        """All ranks' bytes in order, on `root` or on all. The ranks must have agreed on this call by a `share`."""
        joined = np.empty(sum(sizes) if root in (None, self.rank) else 0, np.uint8)
        if root is None:
            request = self.comm.Iallgatherv(mine, [joined, list(sizes)])
        else:
            request = self.comm.Igatherv(mine, [joined, list(sizes)] if root == self.rank else None, root)
        self.wait([request], None)
        return joined

    def total(self, mine: NDArray[np.int64]) -> NDArray[np.int64]:
        """The sum of all ranks' arrays, on each. The ranks must have agreed on this call by a `share`."""
        summed = np.empty_like(mine)
        self.wait([self.comm.Iallreduce(mine, summed)], None)
        return summed

    def wait(self, requests: list[Any], peers: Sequence[int] | None) -> None:
        """`peers` has one for each request; a collective has None."""
        done = requests[0].Testall
        for _ in SPINS:
            if done(requests):
                return
        start = time.monotonic()
        ahead: dict[int, tuple[float, Status]] | None = None
        is_quiet = True
        with span("message", "wait"):
            while not done(requests):
                now = time.monotonic()
                if now - start < _BUSY_SECONDS:
                    os.sched_yield()  # the rank that this one waits for may need its core
                    continue
                time.sleep(min((now - start) / 500, 0.002))
                if self.deadline is not None and now > self.deadline[0]:
                    self.deadline[1]()
                if now - start > PATIENCE:
                    late = {peer for peer, own in zip(peers or (), requests, strict=False) if not own.Test()}
                    if ahead is None:
                        ahead = {}
                        self._send_status(late)
                    self._read_statuses(late, ahead)
                if is_quiet and now - start > stalls.STALL_SECONDS:
                    is_quiet = False
                    if (label := self._status().call(self.calls)[1]) != THE_END:
                        stalls.report_stall(label)

    def _status(self) -> Status:
        file, line = user_line()
        return Status.of(
            self.rank, self.calls, self._history, "" if file == __file__ else f"{file}:{line}", self.serial
        )

    def _send_status(self, late: set[int]) -> None:
        """If all ranks are stuck and their calls differ, then those of two neighbours in a ring do."""
        data = self._status().encode()
        self._statuses = [request for request in self._statuses if not request.Test()]
        for peer in late | {(self.rank + 1) % self.size, (self.rank - 1) % self.size}:
            self._statuses.append(self.comm.Isend(data, peer, _STATUS_TAG))

    def _read_statuses(self, late: set[int], ahead: dict[int, tuple[float, Status]]) -> None:
        for status in self.received_statuses():
            if (text := first_difference(self._status(), status)) is not None:
                self._diverge(text)
            if status.count > self.calls:
                ahead[status.rank] = time.monotonic(), status
            elif status.count < self.calls and status.rank not in ahead:
                self._statuses.append(self.comm.Isend(self._status().encode(), status.rank, _STATUS_TAG))
        for peer, (since, status) in ahead.items():
            if peer in late and time.monotonic() - since > PATIENCE:
                text = f"rank {peer} left a collective call unfinished, perhaps after an error that was caught:"
                self._diverge("\n".join([text, *positions(self._status(), status)]))

    def received_statuses(self) -> list[Status]:
        statuses = []
        probed = self._new_probe()
        while self.comm.Iprobe(tag=_STATUS_TAG, status=probed):
            data = bytearray(probed.Get_count())
            self.comm.Recv(data, probed.Get_source(), _STATUS_TAG)
            statuses.append(Status.decode(bytes(data)))
        return [status for status in statuses if status.communicator == self.serial]

    @staticmethod
    def _new_probe() -> Any:
        from mpi4py import MPI

        return MPI.Status()

    def _diverge(self, text: str) -> NoReturn:
        self.divergence = DivergenceError(text)
        self._end_soon()
        raise self.divergence

    def _end_soon(self) -> None:
        """The other ranks may be stuck for good, so the job ends even if the program catches the error."""
        from krn.runtime.ranks.ending import abort

        timer = threading.Timer(_GRACE_SECONDS, abort, [f"DivergenceError: {self.divergence}"])
        timer.daemon = True
        timer.start()
