"""The tiles of a product: as large as keep the device busy, with the shape of its sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

from krn.backends.cfamily.entry import WARP
from krn.backends.cfamily.grid import Machine
from krn.backends.cfamily.lowering.addresses import cost
from krn.backends.cfamily.lowering.matrices.operands import FRAGMENT
from krn.backends.cfamily.policy import matrices
from krn.backends.cfamily.policy.facts import power_above, power_below, terms_of
from krn.compiler import ir
from krn.compiler.nest.effects import find_loop, loops_in
from krn.compiler.nest.extents import Extents
from krn.compiler.nest.faults import deferred
from krn.compiler.nest.layout import bind
from krn.compiler.nest.model import Axis, Refused, Stage, Staging
from krn.compiler.nest.operands import Product, stage_operands
from krn.compiler.nest.scheduler import Scheduler
from krn.compiler.nest.sides import Sides
from krn.compiler.nest.tensorizing import tensorize
from krn.compiler.traverse import expressions_of, perfect_nest, subexpressions, walk
from krn.dsl.layout import size_of

_MAX_ITEMS = 64  # a thread's accumulators
_FETCHED_BYTES = 64  # by a thread for one batch
_MAX_DEPTH = 64
_THIN = 16  # a tile with no more rows or columns waits for memory, and fetches twice as much at a time
_LATENCY = 2000  # cycles for a batch's operands to arrive
_LANES, _REGISTERS = 100, 1 << 16  # of a multiprocessor; the first is its most updates in a cycle
_TYPICAL_SHARE = 0.75  # of a length that is rounded up to a power of two
_MAX_COST = 6000  # of a batch's updates
_MIN_WORK = 1 << 17  # less ends before staging has paid
_MIN_MATRIX_SIDE = 8  # with fewer rows, columns or steps, the matrix units would mostly multiply padding


@dataclass(frozen=True)
class Room:
    """What a product may take of its phase."""

    points: int  # of a tile
    taken_bytes: int  # of local memory, by temporaries
    products: int  # that share the rest


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int
    rows_of_thread: int
    columns_of_thread: int

    @property
    def threads(self) -> int:
        return self.rows // self.rows_of_thread * (self.columns // self.columns_of_thread)

    @property
    def items(self) -> int:
        return self.rows_of_thread * self.columns_of_thread

    def transposed(self) -> Shape:
        return Shape(self.columns, self.rows, self.columns_of_thread, self.rows_of_thread)


# With the share of a device's peak that each reaches.
_SHAPES = {
    Shape(128, 128, 8, 8): 1.0, Shape(128, 64, 8, 8): 0.95, Shape(64, 64, 8, 4): 0.8, Shape(128, 32, 8, 4): 0.75,
    Shape(256, 16, 8, 4): 0.7, Shape(64, 64, 4, 4): 0.6, Shape(64, 32, 4, 4): 0.55, Shape(128, 8, 4, 2): 0.4,
    Shape(32, 32, 4, 2): 0.35, Shape(128, 4, 2, 2): 0.25, Shape(64, 8, 2, 2): 0.25, Shape(16, 16, 2, 1): 0.18,
    Shape(32, 8, 2, 1): 0.15, Shape(128, 2, 1, 2): 0.15,
}  # fmt: skip


def _others(stage: Stage, sides: Sides) -> tuple[Axis, ...]:
    return tuple(axis for axis in stage.axes if axis not in (*sides.rows, *sides.columns))


def has_short_operands(stage: Stage) -> bool:
    """Whether its loops load only halves and bytes."""
    loads = [each for loop in loops_in(stage.body) for each in walk(loop.body) if isinstance(each, ir.Load)]
    return bool(loads) and all(load.var.type.is_half or load.var.type.bits == 8 for load in loads)


def _multiplies(product: Product) -> bool:
    nodes = (node for each in product.update for expr in expressions_of(each) for node in subexpressions(expr))
    return any(isinstance(node, ir.Op) and node.name in ("fma", "mul") for node in nodes)


def lacks_tiles(scheduler: Scheduler, stage: Stage, sides: Sides, machine: Machine) -> bool:
    """Whether the largest tiles would leave much of the device idle, through a long sum."""
    extents, loop = scheduler.extents, find_loop(stage.body, sides.loop)[1]
    if not loop.fold or not loop.fold.order.runs or terms_of(extents, stage, loop) <= loop.fold.order.runs[0]:
        return False
    rows, columns = extents.points(sides.rows), extents.points(sides.columns)
    tiles = extents.points(_others(stage, sides)) * -(-rows // 128) * -(-columns // 128)
    return tiles < machine.processors * (1 if min(rows, columns) >= 64 else 8)


@dataclass(frozen=True)
class _Model:
    """How long a product takes with each shape of tile."""

    product: Product
    rows: float
    columns: float
    batches: float
    steps: int
    machine: Machine

    @cached_property
    def update_cost(self) -> int:
        return cost(self.product.update)

    def depth(self, shape: Shape) -> int:
        sides = self.product.rows, self.product.columns
        row_bytes, column_bytes = (sum(size_of(var.type) for var in side.values) for side in sides)
        step_bytes = shape.rows * row_bytes + shape.columns * column_bytes
        is_thin = min(shape.rows, shape.columns) <= _THIN
        limits = (
            _FETCHED_BYTES * (2 if is_thin or row_bytes + column_bytes >= 16 else 1) * shape.threads // step_bytes,
            self.machine.local_bytes * 3 // 8 // step_bytes,
            _MAX_COST // (shape.items * self.update_cost),
            self.steps // 4,
            _MAX_DEPTH,
        )
        return power_below(max(min(limits), 4))

    def cycles(self, shape: Shape, speed: float) -> float:
        """For one step of all tiles."""
        tiles = self.batches * ceil(self.rows / shape.rows) * ceil(self.columns / shape.columns)
        each = max(1, tiles / self.machine.processors + 0.5)  # on the busiest multiprocessor
        resident = max(1, min(_REGISTERS // (shape.threads * (shape.items + 56)), 16))
        # A multiprocessor needs about 256 threads.
        arithmetic = max(each, 256 / shape.threads) * shape.rows * shape.columns / (_LANES * speed)
        return max(arithmetic, max(1, each / resident) * _LATENCY / self.depth(shape))

    def best(self, max_points: int) -> Shape:
        widths = [max(4, size_of(var.type)) for var in self.product.accumulators]
        max_items = max(2, min(_MAX_ITEMS * max(widths) // sum(widths), _MAX_COST // (4 * self.update_cost)))
        shapes = _SHAPES | {own.transposed(): speed * 0.99 for own, speed in _SHAPES.items() if own.rows != own.columns}
        fitting = (own for own in shapes if own.items <= max_items and own.rows * own.columns <= max_points)
        return min(fitting, key=lambda own: self.cycles(own, shapes[own]))


def _likely_points(extents: Extents, axes: tuple[Axis, ...]) -> float:
    """With several axes, the rounding of their lengths adds up."""
    return extents.points(axes) * _TYPICAL_SHARE ** sum(axis.fixed_length is None for axis in axes[1:])


def _cut(extents: Extents, axes: Sequence[Axis], count: int) -> dict[Axis, int]:
    """Shares a power of two out, from the last axis."""
    sizes = {}
    for axis in reversed(axes):
        length, before = axis.fixed_length, extents.points(tuple(axes[: axes.index(axis)]))
        # A filter's 3 is better left whole to separate tiles than rounded up.
        limit = length & -length if length and before >= count else power_above(extents.of(axis))
        sizes[axis] = count if axis is axes[0] else min(count, limit, WARP)
        count //= sizes[axis]
    return sizes


def _in_registers(scheduler: Scheduler, name: str, sides: Sides, model: _Model, max_points: int) -> Shape:
    shape = model.best(max_points)
    scheduler.apply(stage_operands, name, *sides.names, model.depth(shape))
    return shape


def _on_matrix_units(scheduler: Scheduler, name: str, sides: Sides, model: _Model, room: Room) -> Shape:
    """Raises `Refused`."""
    machine, factors = model.machine, matrices.factors_for(model.product, model.machine)
    assert machine.matrices
    sizes = model.rows, model.columns, model.batches, model.steps
    own = matrices.Model(model.product, factors, *sizes, machine.matrices, machine.processors)
    tile = own.best(room.points, (machine.matrices.local_bytes - room.taken_bytes) // room.products)
    scheduler.apply(stage_operands, name, *sides.names, own.depth)
    scheduler.apply(tensorize, name, "matrix", tile.buffers)
    # Of a warp's threads, 8 stand along the rows and 4 along the columns.
    in_groups = tile.suits_warpgroups(machine.matrices, model.product, factors)
    rows, columns = (FRAGMENT, tile.columns) if in_groups else tile.of_warp
    return Shape(tile.rows, tile.columns, rows // 8, columns // 4)


def lay_out_product(scheduler: Scheduler, name: str, sides: Sides, machine: Machine, room: Room) -> dict[Axis, int]:
    """Stages its operands, binds its threads, and gives the sizes of its tile. Raises `Refused`."""
    extents, stage = scheduler.extents, deferred(scheduler.nest).stage(name)
    loops = perfect_nest(find_loop(stage.body, sides.loop)[1])
    has_blocks = loops[0].fold and loops[0].fold.order.block  # which are slow in any other way
    if extents.points(stage.axes) * extents.work(stage) < _MIN_WORK and not has_blocks:
        raise Refused("")
    model = _Model(
        product=Product(scheduler.nest.kernel, stage, Staging(*sides.names, 1)),
        rows=_likely_points(extents, sides.rows),
        columns=_likely_points(extents, sides.columns),
        batches=_likely_points(extents, _others(stage, sides)),
        steps=prod(extents.trips(stage, loop) for loop in loops),
        machine=machine,
    )
    try:
        if min(model.rows, model.columns, model.steps) < _MIN_MATRIX_SIDE and not has_blocks:
            raise Refused("")
        shape = _on_matrix_units(scheduler, name, sides, model, room)
    except Refused as refusal:
        if has_blocks:
            raise
        if str(refusal) and (machine.matrices or has_short_operands(stage)) and _multiplies(model.product):
            scheduler.note(f"the product over {sides.loop} uses no matrix units: {refusal}")
        shape = _in_registers(scheduler, name, sides, model, room.points)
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
