"""Writes datasets into one file from all ranks, at once or in the background.

A format only lays the file out: it gives its metadata as bytes, and says where each dataset's elements lie, in
row-major order. So no rank but the first needs the format's library, and that needs no MPI.
"""

from __future__ import annotations

import heapq
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from krn.runtime.errors import UsageError
from krn.runtime.formats.datasets import Dataset
from krn.runtime.formats.outputs import Output
from krn.runtime.formats.pages import Piece, pieces_of
from krn.runtime.ranks import background
from krn.runtime.ranks.communicator import Communicator
from krn.runtime.ranks.steps import together
from krn.runtime.tracing import span


@dataclass(frozen=True)
class Layout:
    size: int
    offsets: list[int]  # of the datasets
    metadata: list[Piece]  # all that lies between them, in order


def write(
    communicator: Communicator, path: Path, datasets: Sequence[Dataset], lay_out: Callable[[], Layout], wait: bool
) -> Future[None] | None:
    """Collective, after `background.wait_for_turn`. Without `wait`, the file system's errors are the future's."""
    output, metadata = Output(communicator, path), list[Piece]()

    def describe() -> str:
        if communicator.rank != 0:
            return ""
        layout = lay_out()
        metadata.extend(layout.metadata)
        return json.dumps([layout.size, layout.offsets])

    def pieces() -> Iterator[Piece]:
        for offset, dataset in sorted(zip(offsets, datasets, strict=True), key=lambda pair: pair[0]):
            yield from pieces_of(communicator, dataset, offset, has_one_writer=output.is_stream)

    size, offsets = json.loads(together(communicator, output.subject, describe)[0])
    own = heapq.merge(metadata, pieces(), key=lambda piece: piece[0])
    with ExitStack() as closing, span("file", str(path), bytes=size):
        closing.callback(output.close)
        try:
            output.open(size)
            if not wait and _can_overlap(output, size):
                snapshot = deque(own)
                communicator.share(b"")  # no rank's thread may wait for a rank that has failed here
                closing.pop_all()
                return _submit(output, path, snapshot)
            background.wait_for(path)
            together(communicator, output.subject, partial(_write_in_step, output, own))
            together(communicator, output.subject, output.publish)
        except UsageError as error:
            if wait:
                raise
            return background.ended(str(error))
    return None if wait else background.ended(None)


def _can_overlap(output: Output, size: int) -> bool:
    """All of a stream would wait in the first rank's memory."""
    if output.is_stream and output.communicator.size > 1 and size > background.QUEUED_BYTES:
        return False
    return background.is_possible(output.communicator)


def _write_in_step(output: Output, pieces: Iterator[Piece]) -> None:
    """A rank that has failed, or has nothing to write, still sends the others what they need."""
    try:
        output.write(pieces)
    except OSError:
        deque(pieces, maxlen=0)
        raise
    deque(pieces, maxlen=0)


def _submit(output: Output, path: Path, snapshot: deque[Piece]) -> Future[None]:
    size = sum(len(data) for _, data in snapshot)

    def run() -> None:
        try:
            with span("file", f"{path}, in the background", bytes=size):
                freed_as_written = (snapshot.popleft() for _ in range(len(snapshot)))
                steps = partial(output.write, freed_as_written), output.publish
                background.commit(output.communicator, output.subject, *steps)
        finally:
            snapshot.clear()
            output.close()

    return background.submit(output.communicator, path, size, run)
