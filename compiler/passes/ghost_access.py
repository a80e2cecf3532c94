"""The executor of the inspector-executor method: an access outside a rank's near box goes to its ghosts.

    v = x[j];        v = near(j) ? x[j] : x.ghosts[place_of(j)];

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
    for own in variant.ghosted:
        memory = next(memory for memory in kernel.buffers if memory.name == own.accessor)
        rewriter = _Rewriter(memory, own, {part.name for part in variant.parts if part.accessor == own.accessor})
        kernel = replace(
            map_bodies(kernel, rewriter.block),
            scalars=(*kernel.scalars, *rewriter.fields),
            sizes=(*kernel.sizes, *rewriter.fields),
            buffers=(*kernel.buffers, rewriter.ghosts, rewriter.table),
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
        self.table = ir.GhostTable(names[1], ir.Space.BUFFER, U64, (length,), (build.ONE,), writable=False)

    def _is_listed(self, access: MemoryAccess) -> bool:
        memory = access.place.memory
        is_own = memory.space == ir.Space.BUFFER and memory.name in self._names
        return is_own and access.place.site in self._sites

    def block(self, block: ir.Block) -> ir.Block:
        out, at = Writer(), 0
        while at < len(block):
            check, run = block[at], self._run(block[at + 1 :]) if isinstance(block[at], ir.Require) else []
            if isinstance(check, ir.Require) and run and self._is_implied(check, run[0].place):
                self._emit(out, run, check)
                at += 1 + len(run)
            elif run := self._run(block[at:]):
                self._emit(out, run)
                at += len(run)
            else:
                out.emit(map_blocks(block[at], self.block))
                at += 1
        return out.draft.block

    def _run(self, block: ir.Block) -> list[MemoryAccess]:
        run: list[MemoryAccess] = []
        for access in block:
            if (
                not isinstance(access, MemoryAccess)
                or not self._is_listed(access)
                or (run and not self._continues(run, access))
            ):
                break
            run.append(access)
        return run

    def _is_implied(self, check: ir.Require, place: ir.Place) -> bool:
        """Whether it guards the place, and holds for all near rows. Those then pay for one test, as on one rank."""
        tests = {
            build.op("inside", *pair) for pair in zip(place.indices[: self._axes], place.memory.extents, strict=False)
        }
        return place.when is check.var and not place.memory.borders and tests >= {*build.conjuncts(check.condition)}

    def _continues(self, run: Sequence[MemoryAccess], access: MemoryAccess) -> bool:
        """Whether it is to the same row, so that one look-up serves all."""
        first, place = run[0].place, access.place
        return (place.memory, place.indices[: self._axes], place.when) == (
            first.memory,
            first.indices[: self._axes],
            first.when,
        ) and variables_in(*expressions_of(access)).isdisjoint(map(defined_by, run))

    def _emit(self, out: Writer, run: Sequence[MemoryAccess], check: ir.Require | None = None) -> None:
        first = run[0].place
        when = first.when if check is None else ir.TRUE
        out.emit(*([] if check is None else [ir.Let(check.var, check.condition)]))
        indices, exists = _after_borders(out, first, range(self._axes))
        near = out.let("near", is_near(indices, self._near))
        results = [own.var for own in run if isinstance(own, ir.Load | ir.Atomic)]
        far = {var: out.let(var.name, build.const(0, var.type), mutable=True) for var in results}
        # This branch comes first, so that a compiler which joins it with the direct access knows that it is seldom.
        with out.when(build.all_of([when, exists, build.negate(near)])):
            is_valid: ir.Expr = ir.TRUE
            if check is not None:
                out.emit(replace(check, var=(is_valid := replace(check.var))))
            row = self._look_up(out, build.row_major(indices, first.memory.extents[: self._axes]))
            for access in run:
                within, exists = _after_borders(out, access.place, range(self._axes, len(first.indices)))
                place = ir.Place(self.ghosts, (row, *within), access.place.path, build.op("and", is_valid, exists))
                if (value := _moved(out, access, place)) is not None:
                    out.emit(ir.Assign(far[defined_by(access) or value], value))
        values = [_moved(out, access, replace(access.place, when=build.op("and", when, near))) for access in run]
        pairs = zip(results, filter(None, values), strict=True)
        out.emit(*(ir.Let(var, build.select(near, value, far[var])) for var, value in pairs))

    def _look_up(self, out: Writer, row: ir.Expr) -> ir.Expr:
        page, bit = page_and_bit(out.named("row", row))
        bucket = hashed(build.mul(page := out.named("page", page), ghosts.MULTIPLIER), self._buckets)
        seed = out.let("seed", build.cast(out.load("seed", U64, ir.Place(self.table, (bucket,))), U32))
        slot = hashed(build.mul(build.add(page, seed), seed), build.mul(self._buckets, ghosts.ENTRIES_PER_BUCKET))
        entry = out.load("entry", U64, ir.Place(self.table, (build.add(self._buckets, slot),)))
        before = build.op("popcount", build.op("and", build.cast(entry, U32), build.sub(bit, 1)))
        place = build.add(build.cast(build.op("shr", entry, 32), U32), before)
        return out.let("ghost", build.cast(build.op("min", place, build.cast(build.sub(self._rows, 1), U32)), I64))


def _moved(out: Writer, access: MemoryAccess, place: ir.Place) -> ir.Var | None:
    """Emits the access at another place, and gives its result."""
    if isinstance(access, ir.Load | ir.Atomic):
        access = replace(access, var=replace(access.var))
    out.emit(replace(access, place=place))
    return defined_by(access)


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
