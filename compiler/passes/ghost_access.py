"""The executor of the inspector-executor method: an access outside a rank's near box goes to its ghosts.

    v = x[j];        v = near(j) ? x[j] : 0;  if !near(j) { v = x.ghosts[place_of(j)]; }

The inspector has listed each row that is looked up. Any other row still gives a place among the ghosts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from krn.compiler import build, ghosts, ir
from krn.compiler.borders import bordered_index
from krn.compiler.signature import Ghosted, Variant
from krn.compiler.traverse import MemoryAccess, defined_by, expressions_of, map_blocks, map_bodies, variables_in
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, U64


def is_near(indices: Sequence[ir.Expr], box: Sequence[ir.Expr]) -> ir.Expr:
    """`box` has a begin and an extent for each axis."""
    axes = zip(indices, box[::2], box[1::2], strict=True)
    return build.all_of(build.op("inside", build.sub(index, begin), extent) for index, begin, extent in axes)


def page_and_bit(row: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """As u32s."""
    position = build.op("and", build.cast(row, U32), ghosts.PAGE_ROWS - 1)
    return build.cast(build.op("shr", row, ghosts.PAGE_SHIFT), U32), build.op("shl", build.const(1, U32), position)


def hashed(product: ir.Expr, count: ir.Expr) -> ir.Expr:
    return build.cast(build.op("mulhi", product, build.cast(count, U32)), I64)


def with_ghosts(kernel: ir.Kernel, variant: Variant) -> ir.Kernel:
    """The new pointers come before the last, which is the fault record."""
    for own in variant.ghosted:
        memory = next(memory for memory in kernel.buffers if memory.name == own.accessor)
        rewriter = _Rewriter(memory, own, {part.name for part in variant.parts if part.accessor == own.accessor})
        kernel = replace(
            map_bodies(kernel, rewriter.block),
            scalars=(*kernel.scalars, *rewriter.fields),
            sizes=(*kernel.sizes, *rewriter.fields),
            buffers=(*kernel.buffers[:-1], rewriter.ghosts, rewriter.table, kernel.buffers[-1]),
        )
    return kernel


class _Rewriter:
    def __init__(self, memory: ir.Memory, ghosted: Ghosted, parts: set[str]) -> None:
        self._names, self._axes, self._sites = {memory.name, *parts}, ghosted.axes, frozenset(ghosted.sites)
        self.fields = [ir.Var(name, I64) for name in ghosts.fields(memory.name, self._axes)]
        *self._near, self._rows, self._buckets = self.fields
        names, extents = ghosts.pointers(memory.name), (self._rows, *memory.extents[self._axes :])
        self.ghosts = replace(memory, name=names[0], extents=extents, strides=build.dense_strides(extents), borders=())
        length = build.mul(self._buckets, 1 + ghosts.ENTRIES_PER_BUCKET)
        self.table = ir.Memory(names[1], ir.Space.BUFFER, U64, (length,), (build.ONE,), writable=False)

    def _is_listed(self, access: MemoryAccess) -> bool:
        memory = access.place.memory
        is_own = memory.space == ir.Space.BUFFER and memory.name in self._names
        return is_own and access.place.site in self._sites

    def block(self, block: ir.Block) -> ir.Block:
        out, run = Writer(), list[MemoryAccess]()
        for statement in block:
            if isinstance(statement, MemoryAccess) and self._is_listed(statement):
                if run and not self._continues(run, statement):
                    self._emit(out, run)
                run.append(statement)
            else:
                self._emit(out, run)
                out.emit(map_blocks(statement, self.block))
        self._emit(out, run)
        return out.draft.block

    def _continues(self, run: Sequence[MemoryAccess], access: MemoryAccess) -> bool:
        """Whether it is to the same row, so that one look-up serves all."""
        first, place = run[0].place, access.place
        return (place.memory, place.indices[: self._axes], place.when) == (
            first.memory,
            first.indices[: self._axes],
            first.when,
        ) and variables_in(*expressions_of(access)).isdisjoint(map(defined_by, run))

    def _emit(self, out: Writer, run: list[MemoryAccess]) -> None:
        """Empties the run."""
        if not run:
            return
        first = run[0].place
        indices, exists = _after_borders(out, first, range(self._axes))
        near, results = out.let("near", is_near(indices, self._near)), {}
        for access in run:
            direct = replace(access, place=replace(access.place, when=build.op("and", first.when, near)))
            if isinstance(direct, ir.Load | ir.Atomic):
                out.emit(replace(direct, var=(value := replace(direct.var))))
                results[direct.var] = out.let(value.name, value, mutable=True)
            else:
                out.emit(direct)
        with out.when(build.all_of([first.when, exists, build.negate(near)])):
            row = self._look_up(out, build.row_major(indices, first.memory.extents[: self._axes]))
            for access in run:
                within, exists = _after_borders(out, access.place, range(self._axes, len(first.indices)))
                ghost = replace(access, place=ir.Place(self.ghosts, (row, *within), access.place.path, exists))
                if isinstance(ghost, ir.Load | ir.Atomic):
                    out.emit(replace(ghost, var=(value := replace(ghost.var))), ir.Assign(results[ghost.var], value))
                else:
                    out.emit(ghost)
        out.emit(*map(ir.Let, results, results.values()))
        run.clear()

    def _look_up(self, out: Writer, row: ir.Expr) -> ir.Expr:
        page, bit = page_and_bit(out.named("row", row))
        bucket = hashed(build.mul(page := out.named("page", page), ghosts.MULTIPLIER), self._buckets)
        seed = out.let("seed", build.cast(out.load("seed", U64, ir.Place(self.table, (bucket,))), U32))
        slot = hashed(build.mul(build.add(page, seed), seed), build.mul(self._buckets, ghosts.ENTRIES_PER_BUCKET))
        entry = out.load("entry", U64, ir.Place(self.table, (build.add(self._buckets, slot),)))
        before = build.op("popcount", build.op("and", build.cast(entry, U32), build.sub(bit, 1)))
        place = build.add(build.cast(build.op("shr", entry, 32), U32), before)
        return out.let("ghost", build.cast(build.op("min", place, build.cast(build.sub(self._rows, 1), U32)), I64))


def _after_borders(out: Writer, place: ir.Place, axes: range) -> tuple[list[ir.Expr], ir.Expr]:
    """The indices on some axes, and whether they lead to an element."""
    memory, indices, conditions = place.memory, [], []
    for axis in axes:
        index = out.shared(place.indices[axis])
        if memory.borders and memory.borders[axis]:
            index, exists = bordered_index(out, memory.borders[axis], index, memory.extents[axis])
            conditions.append(exists)
        indices.append(index)
    return indices, build.all_of(conditions)
