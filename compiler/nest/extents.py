"""How long a nest's axes and loops are, for launches of some `Sizes`."""

from __future__ import annotations

from math import prod

from krn.compiler import arguments, build, ir
from krn.compiler.interval_arithmetic import Interval
from krn.compiler.intervals import interval, launch_limits
from krn.compiler.linear import Definitions, Linear, expanded, expression
from krn.compiler.nest.model import Axis, Stage
from krn.compiler.signature import Sizes, size_range
from krn.compiler.traverse import blocks_of, expressions_of, is_seldom, subexpressions, substitute, variables_in, walk

TYPICAL = 1 << 12  # stands for a size that is not known
_RAGGED = 32  # for a loop whose bounds come from data, or a `while`
_WEIGHTS = dict.fromkeys(ir.APPROXIMATE, 20) | dict.fromkeys(("div", "mod", "sqrt"), 5)


class Extents:
    """Estimates are at most twice too high, where the sizes are known at all."""

    def __init__(self, kernel: ir.Kernel, sizes: Sizes) -> None:
        self._kernel, self._sizes = kernel, sizes
        self._definitions: dict[int, tuple[ir.Block, Definitions]] = {}
        given = dict(sizes.scalars)
        self._known = launch_limits(kernel)
        self._known |= {var: size_range(given[var.name]) for var in kernel.scalars if var.name in given}
        self._known |= {var: (0, given[var.name]) for var in kernel.scalars if var.name in sizes.capped}
        given |= {name: given[name] // 2 for name in sizes.capped}
        for axis in kernel.axes:
            begin, end = interval(axis.begin, self._known)[0], interval(axis.end, self._known)[1]
            self._known[axis.var] = (begin, max(begin, end - 1))
        likely = dict(sizes.guesses) | given
        self._typical: dict[ir.Var, ir.Expr] = {
            var: build.const(likely.get(var.name, TYPICAL), var.type) for var in kernel.scalars if var.type.bits == 64
        }
        for number, axis in enumerate(kernel.axes):
            length = sizes.part[number] if sizes.part else self.estimate(build.sub(axis.end, axis.begin))
            self._typical |= {axis.part_begin: build.ZERO, axis.part_end: build.const(length)}

    def range_of(self, expr: ir.Expr) -> Interval:
        """Certain bounds."""
        return interval(expr, self._known)

    def estimate(self, expr: ir.Expr) -> int:
        """Of a count that follows from the kernel's scalars."""
        value = build.integer_value(substitute(expr, self._typical))
        if value is not None and value > 0:
            return value
        # Sizes that round to one value may still differ.
        return max(1, min(self.range_of(expr)[1], TYPICAL))

    def of(self, axis: Axis) -> int:
        return self.estimate(axis.length)

    def points(self, axes: tuple[Axis, ...]) -> int:
        return prod(map(self.of, axes))

    def _length(self, context: ir.Block, loop: ir.For) -> Linear[ir.Expr]:
        if id(context) not in self._definitions:  # which keeps the block, so that no other gets its id
            self._definitions[id(context)] = context, Definitions(context, self._kernel.scalars)
        definitions = self._definitions[id(context)][1]
        return definitions.form(loop.end) - definitions.form(loop.begin)

    def max_trips(self, context: ir.Block, loop: ir.For) -> int:
        """A certain bound. `context` is a block that holds the loop."""
        length = self._length(context, loop)
        for axis, extent in zip(self._kernel.axes, self._sizes.part, strict=False):
            if length == Linear[ir.Expr]({axis.part_end: 1, axis.part_begin: -1}):
                return extent
        return max(0, self.range_of(expression(length))[1])

    def trips(self, stage: Stage, loop: ir.For) -> int:
        """An estimate of the mean."""
        length = expression(expanded(self._length(stage.body, loop)))
        if isinstance(length, ir.Op) and length.name == "min" and (run := build.integer_value(length.args[1])):
            return run
        middles = {axis.var: build.op("div", build.add(axis.begin, axis.end), 2) for axis in stage.axes}
        tiles = {var: build.const(0 if at == 0 else _RAGGED) for a in stage.axes for at, var in enumerate(a.tile)}
        length = substitute(length, middles | tiles)
        if variables_in(length) <= set(self._kernel.scalars):
            return self.estimate(length)
        return self._ragged_trips(stage, loop)

    def _ragged_trips(self, stage: Stage, loop: ir.For) -> int:
        """Rows whose bounds come from data mostly share out an array that their counter indexes."""
        for load in walk(loop.body):
            if isinstance(load, ir.Load) and self._sizes.part and len(indices := load.place.indices) == 1:
                origins = {var: build.ZERO for var in variables_in(*indices) if arguments.bounds_a_block(var.name)}
                if substitute(indices[0], origins) is loop.var:
                    return max(1, self.estimate(load.place.memory.extents[0]) // self._sizes.part[0])
        return _RAGGED

    @staticmethod
    def operations(statement: ir.Statement) -> int:
        nodes = (node for expr in expressions_of(statement) for node in subexpressions(expr))
        return sum(Extents.weight(node) for node in nodes if isinstance(node, ir.Op))

    @staticmethod
    def weight(operation: ir.Op) -> int:
        """Finding an index in a rank's block is free, so that a kernel gets the schedule that it has on one rank."""
        if any(isinstance(own, ir.Var) and arguments.bounds_a_block(own.name) for own in operation.args):
            return 0
        return _WEIGHTS.get(operation.name, 1)

    def work(self, stage: Stage, block: ir.Block | None = None) -> int:
        """About how many operations one point of a stage takes, or one run of a block in it."""
        total = 0
        for statement in stage.body if block is None else block:
            total += self.operations(statement)
            total += isinstance(statement, ir.Load | ir.Store | ir.Reduce | ir.Atomic)
            if not is_seldom(statement):
                inner = sum(self.work(stage, inner) for inner in blocks_of(statement))
                is_while = isinstance(statement, ir.Loop)
                total += inner * (self.trips(stage, statement) if isinstance(statement, ir.For) else _RAGGED**is_while)
        return total
