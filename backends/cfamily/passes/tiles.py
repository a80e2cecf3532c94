"""Which tile a block works on, and where in it each thread stands. This is the kernel's side of `grid`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod

from krn.backends.cfamily.entry import BLOCK, BLOCKS, THREAD, Entry, grid_fields
from krn.backends.cfamily.grid import Grid
from krn.compiler import build, ir
from krn.compiler.intervals import launch_limits, whole, within
from krn.compiler.traverse import clone
from krn.dsl.types import I32, I64, U32

_MOST_TILES = (1 << 31) - 1


def in_part(axis: ir.Axis, coordinate: ir.Expr, count: int = 1) -> ir.Expr:
    """Whether `count` coordinates from this one on all lie in the part. It holds even where a sum wraps."""
    extent = build.sub(axis.part_end, axis.part_begin)
    room = extent if count == 1 else build.op("max", build.sub(extent, count - 1), 0)
    return build.op("inside", build.sub(coordinate, axis.part_begin), room)


class Tiling:
    """Collects the statements that run once for each tile."""

    def __init__(self, kernel: ir.Kernel, grid: Grid) -> None:
        self.kernel, self.grid = kernel, grid
        self.fields = grid_fields(len(kernel.axes))
        self.tile = ir.Var("tile", U32)
        self.statements: list[ir.Statement] = []
        self.limits = launch_limits(kernel) | {
            THREAD: (0, grid.threads - 1),
            BLOCK: (0, (grid.most_blocks or _MOST_TILES) - 1),
            BLOCKS: (1, grid.most_blocks or _MOST_TILES),
            self.tile: (0, _MOST_TILES - 1),
        }
        self.bits: list[ir.Expr] = []
        for number, bits in enumerate(grid.bits):
            self.limits[self.fields[f"bits{number}"]] = (0, sum(grid.bits))
            self.limits[self.fields[f"shift{number}"]] = (0, 31)
            self.bits.append(build.const(bits, U32) if grid.fixed else self.fields[f"bits{number}"])
        self.numbers = self._numbers()

    def let(self, name: str, value: ir.Expr) -> ir.Var:
        var = ir.Var(name, value.type)
        self.statements.append(ir.Let(var, value))
        return var

    def _numbers(self) -> list[ir.Expr]:
        """The tile's number along each axis."""
        numbers: list[ir.Expr] = []
        rest: ir.Expr = self.tile
        for axis in range(len(self.kernel.axes) - 1, 0, -1):
            tiles, magic, shift = (self.fields[f"{name}{axis}"] for name in ("tiles", "magic", "shift"))
            quotient = self.let("tile", build.op("shr", build.add(build.op("mulhi", rest, magic), rest), shift))
            numbers.insert(0, build.sub(rest, build.mul(quotient, tiles)))
            rest = quotient
        return [build.cast(number, I64) for number in (rest, *numbers)]

    def position(self, axis: int, thread: ir.Expr = THREAD) -> ir.Expr:
        """A thread's place along an axis of the tile."""
        for bits in self.bits[axis + 1 :]:
            thread = build.op("shr", thread, bits)
        if axis:
            thread = build.op("and", thread, build.sub(build.op("shl", 1, self.bits[axis]), 1))
        return build.cast(thread, I64)

    def coordinate(self, axis: int, offset: ir.Expr) -> ir.Var:
        """The coordinate at an offset from the tile's start. It may lie outside the part."""
        var, items = self.kernel.axes[axis].var, self.grid.items[axis]
        start = build.mul(build.op("shl", self.numbers[axis], self.bits[axis]), items)
        value = build.total([self.fields[f"first{axis}"], start, offset])
        low, high = self.limits[var]
        bounds = (low - items, high + (items << sum(self.grid.bits)))
        if within(bounds, whole(I32)):
            short = self.let(var.name, build.cast(value, I32))
            self.limits[short], value = bounds, build.cast(short, I64)
        return self.let(var.name, value)

    def corner(self) -> dict[ir.Var, ir.Expr]:
        """The tile's first work-item."""
        return self.at([self.coordinate(axis, build.ZERO) for axis in range(len(self.kernel.axes))])

    def moved(self, corner: Mapping[ir.Var, ir.Expr], offsets: Mapping[ir.Axis, ir.Expr]) -> dict[ir.Var, ir.Expr]:
        return {axis.var: build.add(corner[axis.var], offsets.get(axis, 0)) for axis in self.kernel.axes}

    def nearest(self, corner: Mapping[ir.Var, ir.Expr], offsets: Mapping[ir.Axis, ir.Expr]) -> dict[ir.Var, ir.Expr]:
        """As `moved`, but never past the part. What that work-item loads can be loaded without a test."""
        room = {axis: build.sub(build.sub(axis.part_end, 1), corner[axis.var]) for axis in offsets}
        return self.moved(corner, {axis: build.op("min", offset, room[axis]) for axis, offset in offsets.items()})

    def group_id(self, number: int) -> ir.Var:
        """Where a tile is a group."""
        axis = self.kernel.axes[number]
        earlier = build.op("div", build.sub(axis.part_begin, axis.begin), self.grid.items[number])
        group_id = self.let(axis.group_id.name, build.add(earlier, self.numbers[number]))
        self.limits[group_id] = self.limits[axis.group_id]
        return group_id

    def at(self, coordinates: Sequence[ir.Expr]) -> dict[ir.Var, ir.Expr]:
        return {axis.var: value for axis, value in zip(self.kernel.axes, coordinates, strict=True)}

    def in_part(self, values: Mapping[ir.Var, ir.Expr]) -> ir.Expr:
        return build.all_of(in_part(axis, values[axis.var]) for axis in self.kernel.axes)

    def entry(self, suffix: str = "kernel", least_blocks: int = 1) -> Entry:
        body: ir.Block = (ir.Let(self.tile, BLOCK), *self.statements)
        if self.grid.most_blocks:
            turn = ir.Var("turn", U32)
            turns = build.add(build.op("div", build.sub(build.sub(self.fields["tiles"], 1), BLOCK), BLOCKS), 1)
            first = ir.Let(self.tile, build.add(BLOCK, build.mul(turn, BLOCKS)))
            body = (ir.For(turn, build.const(0, U32), turns, (first, *self.statements)),)
        return Entry(suffix, self.grid, body, self.limits, least_blocks)


def square_grid(
    kernel: ir.Kernel, axes: Collection[ir.Axis], side: int, threads: int, most_blocks: int, least_tiles: int
) -> Grid:
    items = [side if axis in axes else 1 for axis in kernel.axes]
    return Grid(threads, items, [0] * len(items), fixed=True, most_blocks=most_blocks, least_tiles=least_tiles)


def single(kernel: ir.Kernel) -> Entry:
    """A kernel without a domain."""
    return Entry("kernel", Grid(1, (), (), fixed=True), kernel.body, launch_limits(kernel))


def item_for_each_thread(kernel: ir.Kernel, grid: Grid) -> Entry:
    tiling = Tiling(kernel, grid)
    values = tiling.at([tiling.coordinate(axis, tiling.position(axis)) for axis in range(len(kernel.axes))])
    tiling.statements.append(ir.If(tiling.in_part(values), clone(kernel.body, values)))
    return tiling.entry()


def loops_in_one_thread(kernel: ir.Kernel, grid: Grid) -> Entry:
    """For a processor, whose compiler does best with plain loops."""
    tiling = Tiling(kernel, grid)
    counters = [ir.Var(axis.var.name, I64) for axis in kernel.axes]
    body = clone(kernel.body, tiling.at(counters))
    for number, axis in reversed(list(enumerate(kernel.axes))):
        start = tiling.coordinate(number, build.ZERO)
        count = build.op("min", build.sub(axis.part_end, start), build.op("shl", build.ONE, tiling.bits[number]))
        low, high = tiling.limits[axis.var]
        end = tiling.let(f"{axis.var.name}_end", build.add(start, count))
        tiling.limits[end] = (low + 1, high + 1)
        body = (ir.For(counters[number], start, end, body),)
    tiling.statements += body
    return tiling.entry()


def block_for_each_group(kernel: ir.Kernel, group: tuple[int, ...], most_blocks: int) -> Entry:
    tiling = Tiling(kernel, Grid(prod(group), group, [0] * len(group), fixed=True, most_blocks=most_blocks))
    values: dict[ir.Var, ir.Expr] = {}
    for number, axis in enumerate(kernel.axes):
        place = build.op("div", THREAD, prod(group[number + 1 :]))
        place = build.op("mod", place, group[number]) if number else place
        local_id = values[axis.local_id] = tiling.let(axis.local_id.name, build.cast(place, I64))
        values[axis.var] = tiling.coordinate(number, local_id)
        values[axis.group_id] = tiling.group_id(number)
    tiling.statements += clone(kernel.body, values)
    if most_blocks and kernel.locals:
        tiling.statements.append(ir.Barrier())  # the block's next group uses the same local arrays
    return tiling.entry()
