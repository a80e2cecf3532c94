"""The sparse all-to-all with varying sizes: each rank sends an array to any others, which need not expect it.

The ranks first trade sizes, in the collective that also compares their calls. Then only the pairs that have something
for each other send a message.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from krn.runtime.arrays.host import Array
from krn.runtime.process import COUNTERS
from krn.runtime.ranks.communicator import ALL_TO_ALL_TAG, ENVELOPE_PAYLOAD, Bytes, Communicator

MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits
_NOTICE = struct.Struct("=iq")  # a receiver, and the bytes for it
_TOO_MANY = b"*"  # in place of more notices than an envelope holds


def all_to_all(
    communicator: Communicator, outgoing: Mapping[int, Array], dtype: np.dtype[Any], *, counted: bool = True
) -> dict[int, Array]:
    """Send each rank its array of `dtype`, and return the vectors that came, by rising rank, without the empty ones.

    Like `Communicator.share`, it is a step of a collective call that the caller has noted. What a rank has for itself
    comes back uncopied. `counted` says whether these are buffers' elements, which `krn.stats` counts.
    """
    assert all(data.dtype == dtype for data in outgoing.values())
    vectors = {peer: np.ascontiguousarray(data).reshape(-1) for peer, data in outgoing.items() if data.size}
    kept = vectors.pop(communicator.rank, None)
    sizes = _incoming_sizes(communicator, {peer: data.nbytes for peer, data in vectors.items()})
    incoming: dict[int, Array] = {peer: np.empty(size // dtype.itemsize, dtype) for peer, size in sizes.items()}
    comm = communicator.comm
    messages = [(peer, comm.Irecv(piece, peer, ALL_TO_ALL_TAG)) for peer, piece in _pieces(incoming)]
    messages += [(peer, comm.Isend(piece, peer, ALL_TO_ALL_TAG)) for peer, piece in _pieces(vectors)]
    if messages:
        communicator.wait([request for _, request in messages], [peer for peer, _ in messages])
    if counted:
        COUNTERS.bytes_sent += sum(data.nbytes for data in vectors.values())
        COUNTERS.bytes_received += sum(sizes.values())
    if kept is not None:
        incoming[communicator.rank] = kept
    return dict(sorted(incoming.items()))


def _pieces(vectors: Mapping[int, Array]) -> Iterator[tuple[int, Bytes]]:
    for peer, data in vectors.items():
        for begin in range(0, data.nbytes, MESSAGE_BYTES):
            yield peer, data.view(np.uint8)[begin : begin + MESSAGE_BYTES]


def _incoming_sizes(communicator: Communicator, sizes: Mapping[int, int]) -> dict[int, int]:
    """One collective while each rank has few peers. Else a second, so that no rank holds a table of all pairs."""
    notices = b"".join(_NOTICE.pack(*notice) for notice in sizes.items())
    shared = communicator.share(notices if len(notices) <= ENVELOPE_PAYLOAD else _TOO_MANY)
    if _TOO_MANY not in shared:
        pairs = ((sender, *notice) for sender, own in enumerate(shared) for notice in _NOTICE.iter_unpack(own))
        return {sender: size for sender, receiver, size in pairs if receiver == communicator.rank}
    sent, received = np.zeros((2, communicator.size), np.int64)
    sent[list(sizes)] = list(sizes.values())
    communicator.wait([communicator.comm.Ialltoall(sent, received)], None)
    return {sender: size for sender, size in enumerate(received.tolist()) if size}
