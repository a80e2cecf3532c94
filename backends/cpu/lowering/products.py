"""Register blocking of a staged product, after Goto and van de Geijn.

For a batch of steps, the columns' operands are packed into panels that stay in the second cache, and a few rows' into
the first. Those rows times one panel are a block of accumulators in registers. Between batches those rest in a tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import gcd

from krn.backends.cpu.lowering.cost import block_cost, own_cost
from krn.backends.cpu.lowering.dots import Dots, WordPacker
from krn.backends.cpu.lowering.functions import expand_functions
from krn.backends.cpu.lowering.packing import Packer, at_point, at_step, number_of, step_bounds, tile_length
from krn.backends.cpu.lowering.plan import Lanes, index, let, load, thread_array
from krn.backends.cpu.lowering.stages import Stages
from krn.backends.cpu.lowering.transposes import transposed
from krn.backends.cpu.lowering.widths import block_shape
from krn.compiler import build, ir
from krn.compiler.nest.model import Binding, Bounds, Refused, Stage
from krn.compiler.nest.operands import Product, Side
from krn.compiler.nest.order import Cascade, fresh, is_exact, run_numbers, run_of, starts
from krn.compiler.traverse import clone, substitute

_PIECE = 16  # steps
_PADDING = 16  # elements, so that rows whose length is a power of two do not evict one another


class Blocking:
    def __init__(self, stages: Stages, stage: Stage, placed: Callable[[ir.Block], ir.Block]) -> None:
        """`placed` gives temporaries their rooms."""
        assert stage.staging
        self.stages, self.stage, self.placed = stages, stage, placed
        kernel, target = stages.kernel, stages.target
        self.product = product = Product(kernel, stage, stage.staging)
        self.dots = None
        with suppress(Refused):
            self.dots = Dots.of(product, target) if stage.staging.units == "dot-product" else None
        self.packed_steps = self.dots.steps if self.dots else 1  # that one packed value holds
        self.depth = -(-stage.staging.depth // self.packed_steps)  # in packed values
        self.bits = max(own.type.bits for own in product.accumulators)
        self.height, self.width = block_shape(product, target, bool(self.dots))
        self.height = next((own.count for own in stage.bound("unroll") if own.count), self.height)
        self.register = self.width // 2
        self.batch = index("first"), index("last")
        self.row_packer, self.column_packer = self.packers()
        self.mask, self.update = product.mask, expand_functions(product.update, kernel, target)
        if self.dots:
            (total,), (row,), (column,) = (
                product.accumulators,
                self.row_packer.side.values,
                self.column_packer.side.values,
            )
            self.mask, self.update = ir.TRUE, (ir.Assign(total, self.dots.added(total, row, column)),)
        self.other_axes = [axis for axis in stage.axes if axis not in (*product.rows.axes, *product.columns.axes)]
        self.rows, self.columns, self.blocks, self.panels = map(index, ("rows", "columns", "blocks", "panels"))
        self.max_rows = build.mul(build.pieces(self.capacity(product.rows), self.height), self.height)
        self.max_panels = build.pieces(self.capacity(product.columns), self.width)
        self.tiles = self.new_tiles(product.accumulators)
        self.packed = {  # a spare step keeps the panels from evicting one another while they are filled
            value: thread_array("panels", value.type, self.max_panels, self.depth + 1, self.width)
            for value in self.column_packer.side.values
        }
        self.corrections = thread_array("corrections", product.accumulators[0].type, self.max_panels, self.width)
        by_rows, by_steps = (self.height, self.depth + _PADDING), (self.depth, build.add(self.max_rows, _PADDING))
        for value in self.row_packer.side.values:
            self.packed[value] = thread_array(
                "rows", value.type, *(by_rows if self.row_packer.is_along_steps else by_steps)
            )

    def packers(self) -> tuple[Packer, Packer]:
        kernel, dots, product = self.stages.kernel, self.dots, self.product
        sides = (dots.rows.side, dots.columns.side) if dots else (product.rows, product.columns)
        rows, columns = (replace(side, body=self.lowered(side.body)) for side in sides)
        common = product.ranges, self.batch, self.register, dict(self.stage.lengths)
        if not dots:
            return Packer(kernel, rows, *common), Packer(kernel, columns, *common)
        return (
            WordPacker(
                kernel, replace(dots.rows, side=rows), *common, depth=self.depth, flipped_bits=dots.flipped_bits
            ),
            WordPacker(kernel, replace(dots.columns, side=columns), *common, depth=self.depth, flipped_bits=0),
        )

    def packed_at(self, step: ir.Expr) -> ir.Expr:
        """How many packed values the batch has before a step."""
        count = build.sub(step, self.batch[0])
        return build.parts(count, self.packed_steps) if self.dots else count

    @property
    def cost(self) -> ir.Expr:
        """For each point."""
        body = block_cost(self.stages.kernel, self.stage.body)
        return build.mul(body, 0.25 * max(1, own_cost(self.update) / 4) / self.register / self.packed_steps)

    def lowered(self, block: ir.Block) -> ir.Block:
        return self.stages.lowered(Stage("", (), self.placed(block))).body

    def capacity(self, side: Side) -> ir.Expr:
        return build.product(self.stages.lengths[axis] for axis in side.axes)

    def new_tiles(self, variables: Sequence[ir.Var]) -> dict[ir.Var, ir.Memory]:
        length = build.mul(build.add(self.max_panels, 1), self.width)
        return {var: thread_array(var.name, var.type, self.max_rows, length) for var in variables}

    def lanes(self, var: ir.Var, count: ir.Expr, body: ir.Block, width: int) -> Lanes:
        return Lanes(
            var, build.ZERO, count, body, lane=index("lane"), width=width, whole=True, mask_bits=max(32, self.bits)
        )

    def tile(self) -> ir.Block:
        product, block = self.product, list[ir.Statement]()
        block.append(ir.Let(self.rows, build.product(map(tile_length, product.rows.axes))))
        block.append(ir.Let(self.columns, build.product(map(tile_length, product.columns.axes))))
        block.append(ir.Let(self.blocks, build.pieces(self.rows, self.height)))
        block.append(ir.Let(self.panels, build.pieces(self.columns, self.width)))
        block.append(ir.If(product.may_run, self.all_steps()))
        return (*block, *self.finish())

    def all_steps(self) -> ir.Block:
        """Leaves the results in `tiles`."""
        product, fold = self.product, self.product.fold
        loop = ir.For(index("step"), *step_bounds(product.ranges), (), fold)
        first = starts(fold) if fold else [build.const(0, own.type) for own in product.accumulators]
        reset = tuple(map(ir.Assign, product.accumulators, first))
        if fold is None or is_exact(fold) or not fold.order.runs:
            start = self.for_each_result(self.tiles, reset, fresh_start=True)
            return (start, *(() if fold else self.initial_values()), self.batches(loop))
        cascade, number, body = Cascade.of(fold), index("run"), list[ir.Statement]()
        tiles = self.tiles | self.new_tiles(cascade.variables)
        resets = tuple(map(ir.Assign, tiles, first * (1 + len(cascade.levels))))
        body.append(self.batches(run_of(loop, number, body)))
        body.append(self.for_each_result(tiles, cascade.add(product.accumulators, number) + reset))
        runs = ir.For(number, *run_numbers(loop), tuple(body))
        return (
            self.for_each_result(tiles, resets, fresh_start=True),
            runs,
            self.for_each_result(tiles, cascade.finish()),
        )

    def for_each_result(self, tiles: dict[ir.Var, ir.Memory], body: ir.Block, fresh_start: bool = False) -> ir.For:
        """Runs statements on variables that rest in tiles, past the edges too: old bytes could be slow denormals."""
        row, column = index("row"), index("column")
        places = {var: ir.Place(tile, (row, column)) for var, tile in tiles.items()}
        opening = (
            ir.Let(var, build.const(0, var.type)) if fresh_start else ir.Load(var, at) for var, at in places.items()
        )
        body = expand_functions(body, self.stages.kernel, self.stages.target)
        body = (*opening, *body, *map(ir.Store, places.values(), places))
        columns = self.lanes(column, build.mul(self.panels, self.width), body, self.width)
        return ir.For(row, build.ZERO, build.mul(self.blocks, self.height), (columns,))

    def own_places(self) -> list[ir.Place]:
        at = number_of(self.product.rows.axes), number_of(self.product.columns.axes)
        return [ir.Place(tile, at) for tile in self.tiles.values()]

    def for_each_point(self, body: ir.Block) -> ir.Block:
        axes = (*self.product.rows.axes, *self.product.columns.axes)
        stage = Stage(self.stage.name, axes, self.placed(body), bindings=(Binding(axes[-1].name, "vector", 0),))
        return self.stages.in_tile(self.stages.lowered(stage), is_alone=False, may_stream=False)

    def initial_values(self) -> ir.Block:
        return self.for_each_point(
            self.product.initially(lambda values: tuple(map(ir.Store, self.own_places(), values)))
        )

    def finish(self) -> ir.Block:
        results = fresh(self.product.accumulators, mutable=False)
        return self.for_each_point(self.product.finished(tuple(map(ir.Load, results, self.own_places())), results))

    def batches(self, loop: ir.For) -> ir.For:
        """Of equal lengths."""
        (first, last), number, length = self.batch, index("batch"), build.length(loop)
        multiple = gcd(self.depth, self.register) * self.packed_steps if self.dots else 1  # that fills whole vectors
        count = build.pieces(length, self.depth * self.packed_steps)
        size = build.pieces(length, build.op("max", count, 1))
        if multiple > 1:
            size = build.mul(build.pieces(size, multiple), multiple)
            count = build.pieces(length, build.op("max", size, 1))
        block, panel = index("block"), index("panel")
        rows, all_rows = self.pack_rows(block)
        products = ir.For(panel, build.ZERO, self.panels, self.block_of_results(block, panel))
        counts = self.product.may_count(self.batch) if len(self.product.ranges) == 1 else ir.TRUE
        one_block = ir.If(self.narrowed(build.op("and", self.product.may_run, counts), block), (*rows, products))
        body: ir.Block = (
            *self.pack_columns(),
            *self.find_corrections(),
            *all_rows,
            ir.For(block, build.ZERO, self.blocks, (one_block,)),
        )
        if len(self.product.ranges) == 1:
            body = (ir.If(self.product.may_count(self.batch), body),)
        bounds = (
            ir.Let(first, build.add(loop.begin, build.mul(number, size))),
            ir.Let(last, build.add(first, build.op("min", build.sub(loop.end, first), size))),
        )
        return ir.For(number, build.ZERO, count, bounds + body)

    def pack_rows(self, block: ir.Var) -> tuple[ir.Block, ir.Block]:
        """What to do for each block, and what once. Past the tile's edge, a block repeats the last row."""
        packer, row = self.row_packer, index("row")
        if packer.is_along_steps:
            point = build.op("min", build.add(build.mul(block, self.height), row), build.sub(self.rows, 1))
            body = packer.along_steps(point, row, lambda value, at, step: ir.Place(self.packed[value], (at, step)))
            return (ir.For(row, build.ZERO, build.const(self.height), body),), ()

        def place(value: ir.Var, at: ir.Expr, step: ir.Expr) -> ir.Place:
            return ir.Place(self.packed[value], (step, at))

        def one_step(step: ir.Expr) -> ir.Block:
            zeros = tuple(
                ir.Store(place(v, build.add(self.rows, row), step), build.const(0, v.type)) for v in packer.side.values
            )
            return (self.lanes(row, build.const(_PADDING), zeros, _PADDING), *packer.along_points(step, place))

        return (), (packer.for_each_step(one_step),)

    def pack_columns(self) -> ir.Block:
        packer, panel, column = self.column_packer, index("panel"), index("column")
        values, width = packer.side.values, build.const(self.width)
        point = build.add(build.mul(panel, self.width), column)
        if packer.is_along_steps:
            arrays = {value: thread_array("columns", value.type, self.width, self.depth + _PADDING) for value in values}
            point = build.op("min", point, build.sub(self.columns, 1))
            one = packer.along_steps(point, column, lambda value, at, step: ir.Place(arrays[value], (at, step)))
            body, step = [ir.For(column, build.ZERO, width, one)], index("step")
            ranges = (column, build.ZERO, width), (step, build.ZERO, self.packed_at(self.batch[1]))
            turned = (
                transposed(
                    ir.Load(replace(value), ir.Place(array, (column, step))),
                    ir.Place(self.packed[value], (panel, step, column)),
                    *ranges,
                    self.stages.target,
                )
                for value, array in arrays.items()
            )
            return (ir.For(panel, build.ZERO, self.panels, (*body, *(each for block in turned for each in block))),)
        if len(packer.side.axes) == 1:
            return self.pack_panels()
        lines = {
            value: thread_array("line", value.type, build.mul(build.add(self.max_panels, 1), width)) for value in values
        }

        def one_step(step: ir.Expr) -> ir.Block:
            line = packer.along_points(step, lambda value, at, _: ir.Place(lines[value], (at,)))
            copies: list[ir.Statement] = []
            for value, array in lines.items():
                copies.append(ir.Load(copy := replace(value), ir.Place(array, (point,))))
                copies.append(ir.Store(ir.Place(self.packed[value], (panel, step, column)), copy))
            return (
                *line,
                ir.For(panel, build.ZERO, self.panels, (self.lanes(column, width, tuple(copies), self.width),)),
            )

        zeros = tuple(
            ir.Store(ir.Place(array, (build.add(self.columns, column),)), build.const(0, value.type))
            for value, array in lines.items()
        )
        return self.lanes(column, width, zeros, self.width), packer.for_each_step(one_step)

    def pack_panels(self) -> ir.Block:
        """Straight from memory, where the columns are one axis. The last panel is first filled with zeros."""
        packer, panel, column = self.column_packer, index("panel"), index("column")
        (axis,), left = packer.side.axes, build.sub(self.columns, build.mul(panel, self.width))

        def stores(number: ir.Expr, step: ir.Expr, zeros: bool) -> ir.Block:
            places = ((value, ir.Place(self.packed[value], (number, step, column))) for value in packer.side.values)
            return tuple(ir.Store(place, build.const(0, value.type) if zeros else value) for value, place in places)

        def one_step(step: ir.Expr) -> ir.Block:
            at = ir.Let(axis.var, build.add(build.add(axis.tile[0], build.mul(panel, self.width)), column))
            body = (at, *packer.fetching_body, *stores(panel, step, zeros=False))
            zeros = self.lanes(
                column, build.const(self.width), stores(build.sub(self.panels, 1), step, True), self.width
            )
            some = replace(
                self.lanes(column, build.op("min", left, self.width), body, self.width), whole=False, peels=True
            )
            return zeros, ir.For(panel, build.ZERO, self.panels, (some,))

        return (packer.for_each_step(one_step),)

    def find_corrections(self) -> ir.Block:
        """What the rows' flipped bits add to each column's sums in this batch."""
        if not (self.dots and self.dots.flipped_bits):
            return ()
        panel, step, column = map(index, ("panel", "step", "column"))
        (total,), (value,) = fresh(self.product.accumulators), self.column_packer.side.values
        added = self.dots.added(total, build.const(self.dots.flipped_bits, value.type), word := replace(value))
        each = ir.Load(word, ir.Place(self.packed[value], (panel, step, column))), ir.Assign(total, added)
        body = (
            ir.Let(total, build.const(0, total.type)),
            ir.For(step, build.ZERO, self.packed_at(self.batch[1]), each),
            ir.Store(ir.Place(self.corrections, (panel, column)), total),
        )
        return (
            ir.For(panel, build.ZERO, self.panels, (self.lanes(column, build.const(self.width), body, self.width),)),
        )

    def block_of_results(self, block: ir.Var, panel: ir.Var) -> ir.Block:
        product = self.product
        if self.mask == ir.TRUE or len(product.ranges) > 1:
            usual: ir.Block = (self.multiply(block, panel, self.mask, self.batch),)
        else:
            usual = self.along_an_edge(block, panel)
        return (ir.If(self.narrowed(product.may_run, block, panel), usual),)

    def along_an_edge(self, block: ir.Var, panel: ir.Var) -> ir.Block:
        """A batch that the mask cuts through goes in short pieces, of which few need the mask."""
        product, (first, last), number = self.product, self.batch, index("piece")
        opening: list[ir.Statement] = []
        is_full = self.narrowed(product.all_count(self.batch), block, panel)
        size = let(opening, "size", build.select(is_full, build.const(self.depth), build.const(_PIECE)))
        body: list[ir.Statement] = []
        begin = let(body, "begin", build.add(first, build.mul(number, size)))
        steps = begin, let(body, "end", build.add(begin, build.op("min", build.sub(last, begin), size)))
        masked = ir.If(
            self.narrowed(product.may_count(steps), block, panel), (self.multiply(block, panel, product.mask, steps),)
        )
        plain = self.multiply(block, panel, ir.TRUE, steps)
        body.append(ir.If(self.narrowed(product.all_count(steps), block, panel), (plain,), (masked,)))
        pieces = ir.For(number, build.ZERO, build.pieces(build.sub(last, first), size), tuple(body))
        return (ir.If(self.narrowed(product.may_count(self.batch), block, panel), (*opening, pieces)),)

    def narrowed(self, test: ir.Expr, block: ir.Var, panel: ir.Var | None = None) -> ir.Expr:
        """A test of the tile, as one of a block of rows, in one panel or all."""
        values: dict[ir.Var, ir.Expr] = {}
        for side, number, size in ((self.product.rows, block, self.height), (self.product.columns, panel, self.width)):
            if number and len(side.axes) == 1:
                begin, end = side.axes[0].tile
                values[begin] = build.add(begin, build.mul(number, size))
                values[end] = build.op("min", build.add(values[begin], size), end)
        return substitute(test, values)

    def multiply(self, block: ir.Var, panel: ir.Var, mask: ir.Expr, steps: Bounds) -> ir.Statement:
        product, step, column = self.product, index("step"), index("column")
        places: dict[ir.Var, ir.Place] = {}
        point, opening = build.add(build.mul(panel, self.width), column), list[ir.Statement]()
        body: list[ir.Statement] = [
            ir.Load(var, ir.Place(self.packed[var], (panel, step, column))) for var in self.column_packer.side.values
        ]
        if mask != ir.TRUE:
            opening += at_point(product.columns.axes, point)
            body += at_step(product.ranges, build.add(self.batch[0], step))
        for offset in map(build.const, range(self.height)):
            own, row = fresh(product.accumulators), build.add(build.mul(block, self.height), offset)
            places |= {var: ir.Place(tile, (row, point)) for var, tile in zip(own, self.tiles.values(), strict=True)}
            at = (offset, step) if self.row_packer.is_along_steps else (step, row)
            loads = tuple(ir.Load(var, ir.Place(self.packed[var], at)) for var in self.row_packer.side.values)
            update = self.update if mask == ir.TRUE else (*at_point(product.rows.axes, row), ir.If(mask, self.update))
            body += clone(loads + update, dict(zip(product.accumulators, own, strict=True)))
        opening += map(ir.Load, places, places.values())
        if self.dots and self.dots.flipped_bits:
            excess = load(opening, self.corrections, panel, column)
            opening += (ir.Assign(total, build.sub(total, excess)) for total in places)
        loop = ir.For(step, self.packed_at(steps[0]), self.packed_at(steps[1]), tuple(body))
        whole = (*opening, loop, *map(ir.Store, places.values(), places))
        return self.lanes(column, build.const(self.width), whole, self.width)
