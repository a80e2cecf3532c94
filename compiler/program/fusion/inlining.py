"""Inlining: a consumer computes a producer's value wherever it would load it.

    over (i in 0..N) { t[i] = a[i] * a[i]; }     over (i in 0..N) { b[i] = t[i - 1] + t[i]; }     t has border clamp
    over (i in 0..N) { let k = clamp(i - 1, 0, N - 1);  b[i] = a[k] * a[k] + a[i] * a[i]; }

The consumer's border applies to the producer's position, and the producer's own borders to its loads from there.
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.borders import bordered_expression
from krn.compiler.linear import Linear, expression, linear
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program.fusion.binding import Bounds, buffers_in
from krn.compiler.program.fusion.parts import BORDERED, Form, Part, without_borders
from krn.compiler.program.fusion.sharing import shared
from krn.compiler.reductions.sites import with_loops
from krn.compiler.traverse import accesses_in, clone, expressions_of, rewrite, size, variables_in, walk
from krn.compiler.writer import Writer
from krn.dsl.types import Border

MAX_STATEMENTS = 700
_MAX_COPIED = 4000  # statements, before any are shared
_MAX_MARGIN = 64


class Producer:
    """The values that a launch stores in one buffer, as functions of the position."""

    def __init__(self, part: Part, buffer: str, outside: ir.Const | None, is_filled: bool) -> None:
        """Raises `Refused`. If it `is_filled`, the elements that the launch leaves alone hold `outside`, or zeros."""
        self.part, self.buffer, self._outside, self._is_filled = part, buffer, outside, is_filled
        accesses = list(part.accesses(buffer))
        stores = [own for own in part.body if isinstance(own, ir.Store) and any(own is each for each in accesses)]
        if len(stores) < len(accesses) or any(own.place.when != ir.TRUE or own.place.memory.borders for own in stores):
            raise Refused(f"{buffer} is updated, or stored under a condition")
        self.memory = stores[0].place.memory
        self._pattern = [part.axis_of(index) for index in stores[0].place.indices]  # None for a constant
        if [own[0] for own in self._pattern if own] != list(range(len(part.axes))):
            raise Refused(f"{buffer} is not stored point by point")
        self._values: dict[object, tuple[ir.Block, ir.Var]] = {}
        for store in stores:
            if store.place.memory is not self.memory or list(map(part.axis_of, store.place.indices)) != self._pattern:
                raise Refused(f"{buffer} is not stored point by point")
            value = ir.Var(buffer, store.value.type)
            before = part.body[: next(at for at, own in enumerate(part.body) if own is store)]
            code = simplify_block((*rewrite(before, _without_effects), ir.Let(value, store.value)), [value])
            self._values[self._component(store.place)] = code, value
        loaded = (memory for code, _ in self._values.values() for memory in buffers_in(code, ir.Load))
        self._origins = [own for own in part.origins if buffer in own.writes or own.writes.isdisjoint(part.writes)]
        self.reads = frozenset(part.names.views[memory].buffer for memory in loaded)

    def _component(self, place: ir.Place) -> tuple[object, ...]:
        """Which of a point's values it is."""
        steps = *(index for index, axis in zip(place.indices, self._pattern, strict=True) if not axis), *place.path
        if not all(isinstance(step, str | ir.Const) for step in steps):
            raise Refused(f"{self.buffer} is not indexed point by point")
        return steps

    def rest(self) -> Part:
        def kept(own: ir.Statement) -> ir.Block:
            return () if isinstance(own, ir.Store) and own.place.memory is self.memory else (own,)

        return self.part.with_body(simplify_block(rewrite(self.part.body, kept)))

    def inlined_in(self, consumer: Part, on_ranks: bool) -> Part:
        """Raises `Refused`."""
        loads, names = list(consumer.accesses(self.buffer)), consumer.names
        if any(
            not isinstance(own, ir.Load) or without_borders(names, own.place.memory) != self.memory for own in loads
        ):
            raise Refused(f"{self.buffer} is updated, or read as a slice")
        if not _are_alike(self.part, consumer):
            raise Refused("their domains differ")
        if len(loads) * max(size(code) for code, _ in self._values.values()) > _MAX_COPIED:
            raise Refused("the kernel would be too long")
        memories = {own.place.memory for own in loads}

        def computed(own: ir.Statement) -> ir.Block:
            is_load = isinstance(own, ir.Load) and own.place.memory in memories
            return self._at(consumer, own, on_ranks) if isinstance(own, ir.Load) and is_load else (own,)

        body = shared(rewrite(consumer.body, computed), names)
        if size(body) > MAX_STATEMENTS:
            raise Refused("the kernel would be too long")
        return consumer.with_body(body, *self._origins)

    def inlined_in_loop(self, consumer: Part) -> Part:
        """For a fold along rows that loads each element once. Raises `Refused`.

        The loop then walks through the producer's inputs as it did through its output, and so keeps its schedule.
        """
        part, loads = self.part, list(consumer.accesses(self.buffer))
        place = loads[0].place
        sites = [site for site in with_loops(consumer.body) if any(site.statement is own for own in loads)]
        loops = [loop for loop in sites[0].loops if isinstance(loop, ir.For)]
        ranges: dict[ir.Expr, Bounds] = dict(zip(consumer.axes, consumer.domain, strict=True))
        ranges |= {loop.var: (loop.begin, loop.end) for loop in loops}
        is_once = (
            len(loops) == len(sites[0].loops) > 0
            and all(loop.fold and loop.fold.kind == "row" for loop in loops[-1:])
            and all(own in loops[-1].body and isinstance(own, ir.Load) for own in loads)
            and all(own.place == place for own in loads)
            and len(place.indices) == len(ranges) == len({*place.indices})
            and tuple(map(ranges.get, place.indices)) == part.domain
        )
        is_plain = self._pattern == [(axis, Linear({})) for axis in range(len(part.axes))] and place.when == ir.TRUE
        if not is_once or not is_plain or without_borders(part.names, place.memory) is not self.memory:
            raise Refused(f"the loop is no fold along rows that loads each element of {self.buffer} once")
        if (component := self._component(place)) not in self._values:
            raise Refused(f"only some of {self.buffer} is stored")
        code, value = self._values[component]
        indices = (index for own in accesses_in(code) for index in own.place.indices)
        if not all(index in part.axes or isinstance(index, ir.Const) for index in indices):
            raise Refused("a stencil would change the loop's schedule")
        code = clone(
            (*code, ir.Let(ir.Var(value.name, value.type), value)), dict(zip(part.axes, place.indices, strict=True))
        )
        result = code[-1]
        assert isinstance(result, ir.Let)

        def computed(own: ir.Statement) -> ir.Block:
            if not isinstance(own, ir.Load) or own not in loads:
                return (own,)
            return (*code * (own == loads[0]), ir.Let(own.var, result.var))

        return consumer.with_body(simplify_block(rewrite(consumer.body, computed)), *self._origins)

    def _at(self, consumer: Part, load: ir.Load, on_ranks: bool) -> ir.Block:
        place, out = load.place, Writer()
        if (component := self._component(place)) not in self._values:
            raise Refused(f"only some of {self.buffer} is stored")
        code, value = self._values[component]
        is_stored: ir.Expr = ir.TRUE
        exists, positions = place.when, dict[ir.Var, ir.Expr]()
        for number, (index, found) in enumerate(zip(place.indices, self._pattern, strict=True)):
            if not found:
                continue
            (axis, offset), extent, var = found, place.memory.extents[number], self.part.axes[found[0]]
            if not (own := consumer.axis_of(consumer.in_interior(index))) or own[0] != axis or (own[1] - offset).terms:
                raise Refused(f"{self.buffer} is not read at fixed offsets")
            begin, end = (linear(bound) + offset for bound in self.part.domain[axis])
            is_whole = (begin, end) == (Linear({}), linear(extent))
            if not consumer.stays_within(index, begin, end):
                rule = place.memory.borders[number] if place.memory.borders else None
                if rule == "zero":
                    exists = build.op("and", exists, build.op("inside", index, extent))
                elif rule == "wrap" and is_whole and (periodic := self._periodic(code, var, extent)) is not None:
                    code = periodic
                elif rule in ("wrap", "mirror") and on_ranks:
                    raise Refused(f"a rank might need all of what {self.buffer} is computed from")
                elif rule:
                    index = out.let(BORDERED, bordered_expression(rule, index, extent))
                if not is_whole:
                    is_stored = build.op("and", is_stored, _between(index, begin, end))
            positions[var] = build.sub(index, expression(offset))
        if is_stored != ir.TRUE and not self._is_filled:
            raise Refused(f"{self.buffer} may hold older values")
        when = out.named("exists", build.op("and", exists, is_stored))
        out.emit(ir.Let(result := ir.Var(value.name, value.type, mutable=True), build.const(0, value.type)))
        out.emit(*clone(rewrite((*code, ir.Assign(result, value)), lambda own: _only_when(own, when)), positions))
        outside = build.select(exists, self._outside, 0) if self._outside else build.const(0, value.type)
        return (*out.draft.block, ir.Let(load.var, build.select(when, result, outside)))

    def _periodic(self, code: ir.Block, var: ir.Var, period: ir.Expr) -> ir.Block | None:
        """Code that gives the same for positions a period apart, if the position only indexes axes that can wrap."""
        names = self.part.names

        def wrapped(own: ir.Statement) -> ir.Block:
            if not isinstance(own, ir.Load) or own.place.memory not in names.views:
                return (own,)
            memory = own.place.memory
            borders: list[Border | None] = list(memory.borders or (None,) * len(memory.extents))
            for axis, index in enumerate(own.place.indices):
                if _is_shifted(index, var) and memory.extents[axis] == period and self.part.is_inside(own.place, axis):
                    borders[axis] = "wrap"
            # A border is on all axes, or on none.
            view = replace(names.views[memory], borders=tuple(rule or "wrap" for rule in borders) * any(borders))
            return (replace(own, place=replace(own.place, memory=names.memory(view))),)

        code = rewrite(code, wrapped)
        for own in walk(code):
            exprs = list(expressions_of(own))
            if isinstance(own, ir.Load) and (memory := own.place.memory).borders:
                for axis, index in enumerate(own.place.indices):
                    if (memory.borders[axis], memory.extents[axis]) == ("wrap", period) and _is_shifted(index, var):
                        exprs[axis] = build.ZERO
            if var in variables_in(*exprs):
                return None
        return code


def _is_shifted(index: ir.Expr, var: ir.Var) -> bool:
    return linear(index).terms == {var: 1}


def _without_effects(own: ir.Statement) -> ir.Block:
    return () if isinstance(own, ir.Store | ir.Reduce) and own.place.memory.space == ir.Space.BUFFER else (own,)


def _only_when(own: ir.Statement, when: ir.Expr) -> ir.Block:
    """No proof covers a position outside the producer's domain, so it touches no memory. All else is total."""
    if when == ir.TRUE or not isinstance(own, ir.Load | ir.Store):
        return (own,)
    return (replace(own, place=replace(own.place, when=build.op("and", own.place.when, when))),)


def _between(index: ir.Expr, begin: Form, end: Form) -> ir.Expr:
    return build.op("inside", build.sub(index, expression(begin)), expression(end - begin))


def _are_alike(producer: Part, consumer: Part) -> bool:
    """Whether they have about as many points, so that their costs for one point can be compared."""
    if len(producer.axes) != len(consumer.axes):
        return False
    for bounds in zip(producer.domain, consumer.domain, strict=True):
        first, second = (linear(end) - linear(begin) for begin, end in bounds)
        limit = _MAX_MARGIN if first.terms else first.constant // 4
        if (first - second).terms or abs(first.constant - second.constant) > limit:
            return False
    return True
