"""Messages that go between the same ranks and memory time after time, as MPI's persistent requests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from krn.runtime.process import COUNTERS
from krn.runtime.ranks.all_to_all import MESSAGE_BYTES
from krn.runtime.ranks.communicator import DATA_TAGS, SPINS, Bytes, Communicator

STAMP_BYTES = 16  # at the start of each message
_retired: list[Any] = []  # the garbage collector may run on a thread that must not call MPI


def _tag(data: Bytes) -> int:
    """It cannot hold the communicator's hash, which changes. It keeps sizes apart; the hash goes in the stamp."""
    return data.size // STAMP_BYTES % DATA_TAGS


def _stamp(data: Bytes) -> Any:
    return data[:STAMP_BYTES].data.cast("q")


def send_once(
    communicator: Communicator, sends: Sequence[tuple[int, Bytes]], receives: Sequence[tuple[int, Bytes]]
) -> None:
    """As a route that is used once, but for messages of any size. There is at least one."""
    comm, requests, peers = communicator.comm, [], []
    for _, data in sends:
        _stamp(data)[0] = communicator.digest
    for start, messages in ((comm.Irecv, receives), (comm.Isend, sends)):
        for peer, data in messages:
            for begin in range(0, data.size, MESSAGE_BYTES):
                requests.append(start(data[begin : begin + MESSAGE_BYTES], peer, _tag(data)))
                peers.append(peer)
    communicator.wait(requests, peers)
    for peer, data in receives:
        if _stamp(data)[0] != communicator.digest:
            communicator.wait_in_vain(peer)


class Route:
    def __init__(
        self,
        communicator: Communicator,
        sends: Sequence[tuple[int, Bytes]],
        receives: Sequence[tuple[int, Bytes]],
        counted: tuple[int, int],
    ) -> None:
        """There is at least one message. `counted` has the bytes of elements that go and come, for `krn.stats`."""
        self._communicator, self._requests, (self._sent, self._received) = communicator, list[Any](), counted
        communicator.routes.add(self)
        while _retired:
            _retired.pop().Free()
        self._requests += [communicator.comm.Recv_init(data, peer, _tag(data)) for peer, data in receives]
        self._requests += [communicator.comm.Send_init(data, peer, _tag(data)) for peer, data in sends]
        self._peers = [peer for peer, _ in (*receives, *sends)]
        self._outgoing = [_stamp(data) for _, data in sends]
        self._incoming = [(peer, _stamp(data)) for peer, data in receives]
        self._start, self._is_done = self._requests[0].Startall, self._requests[0].Testall

    def close(self) -> None:
        """MPI keeps a freed communicator for as long as it has requests."""
        while self._requests:
            self._requests.pop().Free()

    def __del__(self, retire: Any = _retired.extend) -> None:
        retire(self._requests)

    def start(self) -> None:
        self._digest = digest = self._communicator.digest
        for stamp in self._outgoing:
            stamp[0] = digest
        self._start(self._requests)
        COUNTERS.bytes_sent += self._sent
        COUNTERS.bytes_received += self._received

    def wait(self) -> None:
        is_done, requests = self._is_done, self._requests
        for _ in SPINS:
            if is_done(requests):
                break
        else:
            self._communicator.wait(requests, self._peers)
        for peer, stamp in self._incoming:
            if stamp[0] != self._digest:
                self._communicator.wait_in_vain(peer)
