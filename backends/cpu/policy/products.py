"""Which products are packed, and the sizes of their tiles."""

from __future__ import annotations

from krn.backends.cpu.lowering.dots import Dots
from krn.backends.cpu.lowering.packing import MAX_SHORT_RANGE
from krn.backends.cpu.lowering.widths import block_shape
from krn.backends.cpu.policy.choices import MIN_THREADED_WORK, Choices
from krn.backends.cpu.policy.traffic import LANES, Traffic
from krn.compiler import ir
from krn.compiler.nest.faults import deferred
from krn.compiler.nest.layout import bind, limit
from krn.compiler.nest.model import Axis, Refused, Stage, Staging
from krn.compiler.nest.operands import Product, stage_operands
from krn.compiler.nest.sides import Sides, products_in
from krn.compiler.nest.tensorizing import is_sum_of_products, tensorize
from krn.dsl.layout import size_of

# An operand is packed again for each tile of the other side, so tiles are large. The panels stay in the second cache.
TILE_ROWS, TILE_ROW_BYTES, _PANELS_BYTES = 480, 2048, 256 << 10
_MIN_SIDE = 4  # points of a product that repay packing the other side
_FEW_BLOCKS = 4


def product_of(choices: Choices, stage: Stage) -> Sides | None:
    """One that repays packing, with its columns on the side that fills vectors."""
    if not choices.is_large(stage) or not (products := products_in(choices.scheduler, stage)):
        return None
    sides, points = products[0], choices.extents.points
    if points(sides.columns) < min(2 * LANES, points(sides.rows) // 4):
        sides = Sides(sides.loop, sides.columns, sides.rows)
    if points(sides.rows) < _MIN_SIDE and Traffic(choices.extents, stage).is_contiguous(sides.columns[-1]):
        return None
    return sides


def _dots_for(choices: Choices, sides: Sides, product: Product) -> Dots | None:
    if not (product.accumulators[0].type.is_integer and is_sum_of_products(product)):
        return None
    try:
        return Dots.of(product, choices.target)
    except Refused as refusal:
        if any(each.var.type.bits < 32 for each in product.rows.body if isinstance(each, ir.Load)):
            choices.scheduler.note(f"the product over {sides.loop} uses no dot-product instructions: {refusal}")
        return None


def block(choices: Choices, name: str, sides: Sides, tiles: dict[Axis, int]) -> bool:
    """Axes that are in `tiles` already keep their sizes."""
    scheduler, extents = choices.scheduler, choices.extents
    with scheduler.together():
        scheduler.apply(deferred)
        stage = scheduler.nest.stage(name)
        product = Product(scheduler.nest.kernel, stage, Staging(*sides.names, 0))
        dots = _dots_for(choices, sides, product)
        height, width = block_shape(product, choices.target, bool(dots))
        all_rows, all_columns = extents.points(sides.rows), extents.points(sides.columns)
        columns = TILE_ROW_BYTES // max(4, *(size_of(own.type) for own in product.accumulators))
        if all_rows <= _FEW_BLOCKS * height:  # then the columns' operands stream from memory, best in long runs
            height, columns = -(-all_rows // -(-all_rows // height)), 2 * columns
        rows = -(-min(all_rows, TILE_ROWS) // height) * height
        rows, columns = _for_threads(choices, stage, sides, (rows, columns), (height, width))
        line = max(4 * width, min(columns, all_columns)) * sum(size_of(own.type) for own in product.columns.values)
        depth = min(256, max(16, _PANELS_BYTES // line))
        scheduler.apply(stage_operands, name, *sides.names, depth * dots.steps if dots else depth)
        if dots:
            scheduler.apply(tensorize, name, "dot-product")
        scheduler.apply(bind, name, sides.rows[-1].name, "unroll", height)
        scheduler.apply(bind, name, sides.columns[-1].name, "vector", width)
        if product.ranges[1:]:  # a filter's short row is not worth lanes
            scheduler.attempt(limit, name, product.ranges[-1].var.name, MAX_SHORT_RANGE)
        for axes, points in ((sides.rows, rows), (sides.columns, columns)):
            for axis in reversed(axes):
                length = extents.of(axis)
                tiles.setdefault(axis, points if axis is axes[0] else min(points, length))
                points = max(1, points // min(points, length))
        return True
    scheduler.note(f"the product over {sides.loop} is not tiled: {scheduler.refusal}")
    return False


def _for_threads(
    choices: Choices, stage: Stage, sides: Sides, tile: tuple[int, int], block: tuple[int, int]
) -> tuple[int, int]:
    """Halves a tile's rows or columns until there are enough tiles."""
    (rows, columns), (height, width), points = tile, block, choices.extents.points
    others = points(tuple(axis for axis in stage.axes if axis not in (*sides.rows, *sides.columns)))
    is_threaded = choices.work(stage) >= 8 * MIN_THREADED_WORK
    while (
        is_threaded and others * -(-points(sides.rows) // rows) * -(-points(sides.columns) // columns) < choices.tasks
    ):
        if columns > max(4 * width, rows):
            columns //= 2
        elif rows > _FEW_BLOCKS * height:
            rows = -(-rows // 2 // height) * height
        else:
            break
    return rows, columns
