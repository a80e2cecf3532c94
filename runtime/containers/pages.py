"""Lets ranks write their pieces of one file so that no page has two writers.

An NFS client widens a write to whole pages, and so would undo what another has written beside it (see `noalignwrite`
in nfs(5)). Locks would prevent that, but many clusters mount without them. So a rank writes the pages that lie inside
its pieces, and hands the ends of the pieces to the first rank.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from krn.runtime.memory import plane as planes
from krn.runtime.ranks.communicator import Bytes, Communicator
from krn.runtime.ranks.steps import together

Piece: TypeAlias = tuple[int, bytes]  # with its offset in the file
_PLACE = struct.Struct("qq")  # before each end in a message: its offset and size


def write_pieces(communicator: Communicator, subject: str, path: Path, pieces: Iterator[Piece]) -> None:
    """Collective. The file exists and has its size."""
    page = max(map(int, communicator.share(b"%d" % mmap.PAGESIZE)))
    ends, files = bytearray(), list[BinaryIO]()

    def write_own(received: Bytes) -> str:
        """Goes on until it has a message's worth of ends. Returns their size."""
        ends.clear()
        if not files:
            files.append(closing.enter_context(path.open("r+b", buffering=0)))
        for piece in _unpacked(received):
            _write(files[0], *piece)
        for offset, data in pieces:
            begin = 0 if communicator.rank == 0 else min(-offset % page, len(data))
            end = len(data) if communicator.rank == 0 else begin + (len(data) - begin) // page * page
            _write(files[0], offset + begin, memoryview(data)[begin:end])
            for first, last in ((0, begin), (end, len(data))):
                if first < last:
                    ends.extend(_PLACE.pack(offset + first, last - first) + data[first:last])
            if len(ends) * communicator.size >= 4 * planes.SLAB_BYTES:
                break
        return str(len(ends))

    with ExitStack() as closing:
        received = np.empty(0, np.uint8)
        while any(sizes := list(map(int, together(communicator, subject, partial(write_own, received))))):
            received = communicator.gather(np.frombuffer(bytes(ends), np.uint8), sizes, root=0)
        together(communicator, subject, lambda: os.fsync(files[0]))


def _unpacked(message: Bytes) -> Iterator[tuple[int, memoryview]]:
    rest = message.data
    while rest:
        offset, size = _PLACE.unpack_from(rest)
        yield offset, rest[_PLACE.size : _PLACE.size + size]
        rest = rest[_PLACE.size + size :]


def _write(file: BinaryIO, offset: int, data: memoryview) -> None:
    while data:
        written = os.pwrite(file.fileno(), data, offset)
        offset, data = offset + written, data[written:]
