"""The tiles of a product: as large as keep the device busy, with the shape of its sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.policy.facts import power_above, power_below, terms_of
from krn.compiler.nest.effects import find_loop
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.faults import deferred
from krn.compiler.nest.layout import bind
from krn.compiler.nest.model import Axis, Refused, Stage, Staging
from krn.compiler.nest.operands import Product, stage_operands
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.strategies import Sides
from krn.dsl.layout import size_of

_MAX_ITEMS = 64  # a thread's accumulators
_FETCHED_BYTES = 64  # by a thread for one batch
_MAX_DEPTH = 32
_MAX_COST = 6000  # of a batch's updates
_MIN_WORK = 1 << 17  # less ends before staging has paid


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    rows_of_thread: int
    columns_of_thread: int

    @property
    def threads(self) -> int:
        return self.rows // self.rows_of_thread * (self.columns // self.columns_of_thread)

    def transposed(self) -> Shape:
        return Shape(self.columns, self.rows, self.columns_of_thread, self.rows_of_thread)


# With the share of a device's peak that each reaches.
_SHAPES = {
    Shape(128, 128, 8, 8): 1.0, Shape(128, 64, 8, 8): 0.95, Shape(128, 32, 8, 4): 0.75, Shape(64, 64, 8, 4): 0.8,
    Shape(256, 16, 8, 4): 0.7, Shape(64, 64, 4, 4): 0.6, Shape(128, 8, 4, 2): 0.4, Shape(32, 32, 4, 2): 0.35,
    Shape(128, 4, 2, 2): 0.25, Shape(32, 8, 2, 1): 0.15, Shape(16, 16, 2, 1): 0.18, Shape(128, 2, 1, 2): 0.15,
}  # fmt: skip


def _others(stage: Stage, sides: Sides) -> tuple[Axis, ...]:
    return tuple(axis for axis in stage.axes if axis not in (*sides.rows, *sides.columns))


def lacks_tiles(scheduler: Scheduler, stage: Stage, sides: Sides, machine: Machine) -> bool:
    """Whether the largest tiles would leave much of the device idle, through a long sum."""
    extents, loop = scheduler.extents, find_loop(stage.body, sides.loop)[1]
    if not loop.fold or not loop.fold.order.runs or terms_of(extents, stage, loop) <= loop.fold.order.runs[0]:
        return False
    rows, columns = extents.points(sides.rows), extents.points(sides.columns)
    tiles = extents.points(_others(stage, sides)) * -(-rows // 128) * -(-columns // 128)
    return tiles < machine.processors * (1 if min(rows, columns) >= 64 else 8)


def _shape(extents: Extents, stage: Stage, sides: Sides, machine: Machine, max_items: int, max_points: int) -> Shape:
    rows, columns = extents.points(sides.rows), extents.points(sides.columns)
    batches = extents.points(_others(stage, sides))
    shapes = _SHAPES | {
        shape.transposed(): speed * 0.99 for shape, speed in _SHAPES.items() if shape.rows != shape.columns
    }

    def time(shape: Shape) -> float:
        tiles = batches * -(-rows // shape.rows) * -(-columns // shape.columns)
        # A multiprocessor needs about 256 threads.
        return max(tiles, machine.processors * 256 / shape.threads) * shape.rows * shape.columns / shapes[shape]

    fitting = (own for own in shapes if own.rows_of_thread * own.columns_of_thread <= max_items)
    return min((own for own in fitting if own.rows * own.columns <= max_points), key=time)


def _cut(extents: Extents, axes: Sequence[Axis], count: int) -> dict[Axis, int]:
    """Shares a power of two out, from the last axis."""
    sizes = {}
    for axis in reversed(axes):
        sizes[axis] = count if axis is axes[0] else min(count, power_above(extents.of(axis)), 32)
        count //= sizes[axis]
    return sizes


def lay_out_product(
    scheduler: Scheduler, name: str, sides: Sides, machine: Machine, max_points: int
) -> dict[Axis, int]:
    """Stages its operands, binds its threads, and gives the sizes of its tile. Raises `Refused`."""
    extents, stage = scheduler.extents, deferred(scheduler.nest).stage(name)
    if extents.points(stage.axes) * extents.work(stage) < _MIN_WORK:
        raise Refused("")
    product = Product(scheduler.nest.kernel, stage, Staging(*sides.names, 1))
    widths = [max(4, size_of(var.type)) for var in product.accumulators]
    max_items = min(_MAX_ITEMS * max(widths) // sum(widths), _MAX_COST // (4 * cost(product.update)))
    shape = _shape(extents, stage, sides, machine, max(max_items, 2), max_points)
    pairs = ((product.rows, shape.rows), (product.columns, shape.columns))
    step_bytes = sum(length * size_of(var.type) for side, length in pairs for var in side.values)
    items = shape.rows_of_thread * shape.columns_of_thread
    depth = min(
        _FETCHED_BYTES * shape.threads // step_bytes,
        _MAX_COST // (items * cost(product.update)),
        _MAX_DEPTH,
    )
    scheduler.apply(stage_operands, name, *sides.names, power_below(max(depth, 4)))
    sizes = {}
    for axes, length, own in (
        (sides.rows, shape.rows, shape.rows_of_thread),
        (sides.columns, shape.columns, shape.columns_of_thread),
    ):
        for axis, size in _cut(extents, axes, length).items():
            copies = min(own, size)
            own, sizes[axis] = own // copies, size
            for role, count in (("thread", size // copies), ("unroll", copies)):
                if count > 1:
                    scheduler.apply(bind, name, axis.name, role, count)
    return sizes
