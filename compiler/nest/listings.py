"""Which work-items of a sparse launch stand at which positions of a pipeline, as sources and receivers do.

A listing is one zeroed array of i32s, which a launch fills before the pipeline's. It has four parts:

| Part | Has |
|---|---|
| A count | Of the cells that have entries |
| Cells | For each cube of 32 positions a side: whether any entry lies in it |
| Heads | For each bin, which is a short stretch of a row: the key of its first entry, or 0 |
| Records | For each key from 1: the next key in its bin, its place along the row, and what else its visit needs |

Keys fall along a bin's list, so entries are visited in one order, however they were inserted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from krn.compiler import build, ir
from krn.compiler.writer import Writer
from krn.dsl.types import I32, I64

CELL_BITS = 5
_NEXT, _COLUMN, FIRST_WORD = range(3)


@dataclass(frozen=True)
class Listing:
    name: str  # of its buffer in the kernel
    lengths: tuple[ir.Expr, ...]  # of the pipeline's domain, which begins at 0
    bin_bits: int
    words: int  # in a record

    @property
    def cells(self) -> list[ir.Expr]:
        """How many there are along each axis."""
        return [build.parts(length, 1 << CELL_BITS) for length in self.lengths]

    @property
    def _bins(self) -> list[ir.Expr]:
        """Those of adjacent rows are adjacent, since tiles move down the rows."""
        return [build.parts(self.lengths[-1], 1 << self.bin_bits), *self.lengths[:-1]]

    def cell(self, numbers: Sequence[ir.Expr]) -> ir.Expr:
        return build.add(build.row_major(numbers, self.cells), 1)

    def head(self, row: Sequence[ir.Expr], bin_: ir.Expr) -> ir.Expr:
        return build.add(build.add(build.product(self.cells), 1), build.row_major([bin_, *row], self._bins))

    def word(self, key: ir.Expr, number: int) -> ir.Expr:
        records = build.add(build.product(self.cells), build.product(self._bins))
        return build.add(records, build.add(build.mul(key, self.words), 1 + number - self.words))

    def size(self, entries: ir.Expr) -> ir.Expr:
        return self.word(build.add(entries, 1), 0)


class Table:
    """Writes code for a listing that lies in this memory."""

    def __init__(self, listing: Listing, memory: ir.Memory) -> None:
        self.listing, self._memory = listing, memory

    @staticmethod
    def of(kernel: ir.Kernel, listing: Listing) -> Table:
        return Table(listing, next(memory for memory in kernel.buffers if memory.name == listing.name))

    def _place(self, index: ir.Expr) -> ir.Place:
        return ir.Place(self._memory, (index,))

    def load(self, out: Writer, index: ir.Expr) -> ir.Expr:
        return build.cast(out.load("listed", I32, self._place(index)), I64)

    def occupy(self, out: Writer, position: Sequence[ir.Expr]) -> ir.Expr:
        """Marks its cell. The first to do so gets how many were marked before, and any other 0."""
        cell, one = self.listing.cell([build.op("shr", at, CELL_BITS) for at in position]), build.const(1, I32)
        is_first = build.op("eq", out.atomic("max", I32, self._place(cell), one), 0)
        return build.cast(out.atomic("add", I32, replace(self._place(build.ZERO), when=is_first), one), I64)

    def insert(self, out: Writer, key: ir.Expr, position: Sequence[ir.Expr], words: Sequence[ir.Expr]) -> ir.Var:
        """Work-items may do so at once. Gives how many entries it has passed; none, if keys come in rising order.

        Each link keeps the greater of two keys, and the lesser goes on to that one's link.
        """
        listing, (*row, column) = self.listing, position
        for number, value in enumerate((column, *words), _COLUMN):
            out.emit(ir.Store(self._place(listing.word(key, number)), build.cast(value, I32)))
        link = out.let("link", listing.head(row, build.op("shr", column, listing.bin_bits)), mutable=True)
        held, passed = out.let("held", build.cast(key, I32), mutable=True), out.let("passed", build.ZERO, mutable=True)
        with out.repeating(always_ends=True) as done:
            old = out.atomic("max", I32, self._place(link), held)
            out.emit(
                ir.If(build.op("eq", old, 0), (done,)),
                ir.Assign(passed, build.add(passed, build.cast(build.op("gt", old, held), I64))),
                ir.Assign(link, listing.word(build.cast(build.op("max", old, held), I64), _NEXT)),
                ir.Assign(held, build.op("min", old, held)),
            )
        return passed

    def for_each(self, row: Sequence[ir.Expr], bin_: ir.Expr, key: ir.Var, column: ir.Var, body: ir.Block) -> ir.Block:
        """Runs the body for the entries of a bin, with the two variables defined."""
        out = Writer()
        following = out.let("following", self.load(out, self.listing.head(row, bin_)), mutable=True)
        with out.repeating(always_ends=True) as done:
            out.emit(ir.If(build.op("eq", following, 0), (done,)), ir.Let(key, following))
            out.emit(ir.Assign(following, self.load(out, self.listing.word(key, _NEXT))))
            out.emit(ir.Let(column, self.load(out, self.listing.word(key, _COLUMN))), *body)
        return out.draft.block
