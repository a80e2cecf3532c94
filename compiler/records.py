"""The words that kernels leave for the host: a fault, printed lines, and a stack's counters. All words are 64 bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from krn.dsl.arithmetic import wrap
from krn.dsl.types import Scalar

# The fault record is all zeros until a launch faults. The first to do so puts its launch id in OWNER, and others keep
# out. Its work-items add themselves to COUNT and offer their site and evidence in pieces. Each word has the
# complement of the work-item's row-major number above its piece, so an atomic max keeps the lowest work-item's in all.
# The top bit puts a race before the reads of unwritten elements that it causes.
# SUSPECT passes between the phases of one launch, and means nothing to the host; see `nest.faults`.
FAULT_OWNER, FAULT_COUNT, FAULT_SUSPECT, FAULT_PIECES = 0, 1, 2, 3
PIECE_BITS = 16
PIECES_PER_VALUE = 64 // PIECE_BITS
MAX_EVIDENCE = 24
MAX_WORK_ITEMS = (1 << 63 - PIECE_BITS) - 1
OUTRANKS = 1 << 63
FAULT_WORDS = FAULT_PIECES + (1 + MAX_EVIDENCE) * PIECES_PER_VALUE

# The print log starts with the number of words asked for, which may pass its size, and the number of lines lost.
# A line is its length in words, the launch id, the work-item's number, the print's number and each scalar's bits.
# The host zeroes the log after reading it.
PRINT_USED, PRINT_LOST, PRINT_LINES = 0, 1, 2
PRINT_LINE_HEADER = 4
PRINT_WORDS = 1 << 20

# A stack's i64 counters. Requests advance CURSOR, and one that does not fit lowers REFUSED_AT to where it began and
# adds to DROPPED. Before the next launch, CURSOR must become min(CURSOR, REFUSED_AT), and REFUSED_AT be NONE_REFUSED.
STACK_CURSOR, STACK_REFUSED_AT, STACK_DROPPED = 0, 1, 2
STACK_WORDS = 3
NONE_REFUSED = (1 << 63) - 1


@dataclass(frozen=True)
class FaultRecord:
    launch_id: int
    count: int
    item: int  # row-major in the whole domain
    site: int
    bits: tuple[int, ...]

    def evidence(self, types: Sequence[Scalar]) -> tuple[int, ...]:
        return tuple(wrap(bits, type_) for bits, type_ in zip(self.bits, types, strict=False))


def read_fault(words: Sequence[int]) -> FaultRecord | None:
    if not words[FAULT_OWNER]:
        return None
    pieces = [word % (1 << PIECE_BITS) for word in words[FAULT_PIECES:]]
    site, *bits = (
        sum(piece << PIECE_BITS * k for k, piece in enumerate(pieces[start : start + PIECES_PER_VALUE]))
        for start in range(0, len(pieces), PIECES_PER_VALUE)
    )
    item = MAX_WORK_ITEMS - (words[FAULT_PIECES] % OUTRANKS >> PIECE_BITS)
    return FaultRecord(words[FAULT_OWNER], words[FAULT_COUNT], item, site, tuple(bits))


@dataclass(frozen=True)
class PrintedLine:
    launch_id: int
    item: int
    number: int  # in `Signature.prints`
    # For each scalar, in layout order: an integer extended to 64 bits, or a float's bits as an f64.
    bits: tuple[int, ...]


def read_prints(words: Sequence[int]) -> Iterator[PrintedLine]:
    """The lines in a log, each work-item's in its own order."""
    at = PRINT_LINES
    while at < len(words) and words[at]:
        length, launch_id, item, number = words[at : at + PRINT_LINE_HEADER]
        yield PrintedLine(launch_id, item, number, tuple(words[at + PRINT_LINE_HEADER : at + length]))
        at += length
