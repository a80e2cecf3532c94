"""One turn of a loop, or a chain, as launches on whole buffers without swaps between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product
from math import prod
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.formula import Formula, names_in
from krn.compiler.lowering.values import Path, scalar_at, scalar_paths
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.facts import Facts, joined, negated
from krn.compiler.program.fusion.binding import Bounds, View, buffers_in
from krn.compiler.program.fusion.context import Context
from krn.compiler.program.fusion.stencils.cells import Cells
from krn.compiler.program.fusion.stencils.indices import is_sparse, proved_by_range, with_choices_outside
from krn.compiler.program.fusion.stencils.turns import Counter
from krn.compiler.signature import SMALL, Site
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    rewrite,
    rewrite_expressions,
    size,
    substitute,
    variables_in,
    walk,
)
from krn.compiler.writer import Writer
from krn.dsl.layout import size_of
from krn.dsl.types import BOOL, I64, ElementType, Scalar

FAILS = ir.Var("fails", BOOL, mutable=True)  # see `Sweep.checks`
MAX_AXES = 3
MAX_COMPONENTS = 32
_MAX_STATEMENTS = 1200  # in a turn; a pipeline has each twice, and more would take too long to compile


class RefusedAt(Refused):
    """Because of one statement."""

    def __init__(self, statement: host.Statement, text: str) -> None:
        super().__init__(text)
        self.statement = statement


@contextmanager
def blaming(launch: host.Launch) -> Iterator[None]:
    """For refusals whose reasons follow "it"."""
    try:
        yield
    except Refused as refusal:
        refusal.__traceback__ = None  # as in `Scheduler.together`
        raise RefusedAt(launch, f"the launch at line {launch.span.line} {refusal}") from None


@dataclass(frozen=True)
class Slot:
    """The scalars of a buffer that one field stands for."""

    buffer: str
    component: tuple[int, ...]
    path: Path


@dataclass(frozen=True)
class Layout:
    """Of a buffer that holds fields. Its axes are the pipeline's, and short constant ones as in `f32[H, W, 3]`."""

    element: ElementType
    extents: tuple[ir.Expr, ...]
    grid: tuple[int, ...]  # its axis for each of the pipeline's

    @property
    def shape(self) -> tuple[ir.Expr, ...]:
        return tuple(self.extents[axis] for axis in self.grid)

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.extents)) if axis not in self.grid]

    @property
    def bytes(self) -> int:
        """For one position."""
        return size_of(self.element) * prod(self._lengths)

    @property
    def _lengths(self) -> list[int]:
        return [build.integer_value(self.extents[axis]) or 0 for axis in self.others]

    def slots(self, buffer: str) -> list[Slot]:
        components = product(*map(range, self._lengths))
        return [Slot(buffer, component, path) for component in components for path in scalar_paths(self.element)]

    def type_of(self, slot: Slot) -> Scalar:
        return scalar_at(self.element, slot.path)

    def indices(self, slot: Slot, position: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        found = dict(zip((*self.grid, *self.others), (*position, *map(build.const, slot.component)), strict=True))
        return tuple(found[axis] for axis in range(len(found)))


@dataclass(frozen=True, eq=False)
class Sweep:
    """A launch. Its views are of whole buffers, under the names that their memory had as the turn began."""

    launch: host.Launch
    axes: tuple[ir.Var, ...]
    domain: tuple[Bounds, ...]
    plain: ir.Block
    condition: ir.Expr  # whether the turn makes it
    checks: ir.Block  # sets `FAILS` where the work-item would fault

    @cached_property
    def body(self) -> ir.Block:
        return self.plain if self.condition == ir.TRUE else simplify_block((ir.If(self.condition, self.plain),))


Event: TypeAlias = Sweep | host.Allocate | host.Fill


class Region:
    def __init__(
        self,
        context: Context,
        block: host.Block,
        counter: Counter | None = None,
        values: Callable[[ir.Var], Sequence[ir.Expr]] = lambda _: (build.ZERO,),
        inspects_more: bool = False,
    ) -> None:
        """Raises `Refused`. In a turn of the pipeline, the block runs once for each of the loop variable's `values`.

        With `inspects_more`, checks on data are made even if some sizes would prove them.
        """
        self.context, self.names, self._counter, self.turn = context, context.names, counter, ir.Var("turn", I64)
        self._may_survey = counter is not None and context.target.ranks == 1
        self._inspects_more = inspects_more
        self._all: list[Sweep] = []
        self.events: list[Event] = []
        self.holds: list[Formula] = []
        self.holders: dict[str, str] = {}  # for each name that is swapped: whose memory it has by now
        self._swaps = [{own.first, own.second} for own in block if isinstance(own, host.Swap)]
        self.cells = Cells(context, is_loop=counter is not None)
        for value in values(self.turn):
            for statement in block:
                self._follow(statement, value)
        self.sweeps = [event for event in self.events if isinstance(event, Sweep)]
        self._uses = self._uses_of_buffers()
        self._fields = self._buffers_of_fields()
        self.sparse = list(filter(self._is_sparse, self.sweeps))
        self.dense = [sweep for sweep in self.sweeps if sweep not in self.sparse]
        self.surveyed = [sweep for sweep in self._all if sweep.checks or sweep in self.sparse]
        for sweep in self.sweeps:
            with blaming(sweep.launch):
                self._require_simple(sweep)
        self.axes = max((len(sweep.axes) for sweep in self.dense), default=0)
        if sum(size(sweep.body) for sweep in self.sweeps) > _MAX_STATEMENTS:
            raise Refused("the kernels are too long")
        self.allocated = {event.buffer for event in self.events if isinstance(event, host.Allocate)}
        self.cells.verify([sweep.body for sweep in self.sweeps], self._changed)
        self.layouts = self._layouts()
        for event in self.events:
            if isinstance(event, host.Fill) and event.buffer not in self.layouts:
                raise RefusedAt(event, f"{event.buffer} is filled, and no launch uses it")

    @property
    def _changed(self) -> set[str]:
        stored = (memory for sweep in self.sweeps for memory in buffers_in(sweep.body, ir.Store, ir.Reduce))
        reset = (event.buffer for event in self.events if not isinstance(event, Sweep))
        return {*(self.names.views[memory].buffer for memory in stored), *reset, *self.holders}

    @property
    def changing(self) -> set[str]:
        """The buffers and cells that may differ from turn to turn."""
        return self._changed | set(self.cells.names)

    def buffer_of(self, place: ir.Place) -> str | None:
        return self.names.views[place.memory].buffer if place.memory.space == ir.Space.BUFFER else None

    def slot_of(self, place: ir.Place) -> Slot | None:
        if (buffer := self.buffer_of(place)) is None or buffer not in self.layouts:
            return None
        component = (build.integer_value(place.indices[axis]) or 0 for axis in self.layouts[buffer].others)
        return Slot(buffer, tuple(component), place.path)

    def require(self, condition: Formula, branches: Sequence[Formula] = ()) -> None:
        """In every turn that takes the branches."""
        counter = self._counter and reduce(Counter.where, branches, self._counter)
        if (condition := counter.always(condition) if counter else condition) == 0:
            raise Refused("may fault in some turn")
        idle = [negated(own) for own in branches if not self._varies(own)]
        idle += [("gt", counter.low, counter.high)] if counter and counter != self._counter else []
        self.holds.append(joined("or", [*idle, condition]))

    def _follow(self, statement: host.Statement, value: ir.Expr, branches: tuple[Formula, ...] = ()) -> None:
        holders = self.holders
        match statement:
            case host.Launch():
                with blaming(statement):
                    sweep = self._sweep(statement, value, branches)
                self._all.append(sweep)
                self.events += [sweep] * bool(sweep.body)
            case host.If(condition, then, otherwise):
                for block, holds in ((then, condition), (otherwise, negated(condition))):
                    for inner in block:
                        self._follow(inner, value, (*branches, holds))
            case host.Fill() if self.cells.fill(statement, branches):
                pass
            case host.Swap() | host.Allocate() | host.Fill() if branches:
                raise RefusedAt(statement, "only some turns swap or fill a buffer")
            case host.Swap(is_reshaped=True):
                raise RefusedAt(statement, "a buffer is reshaped")
            case host.Swap(first, second):
                holders[first], holders[second] = holders.get(second, second), holders.get(first, first)
            case host.Allocate(_, dims) if self._varies(*dims):
                raise RefusedAt(statement, f"the shape of {statement.buffer} changes from turn to turn")
            case host.Allocate() | host.Fill():
                self.events.append(replace(statement, buffer=holders.get(statement.buffer, statement.buffer)))
            case host.Guard(condition):
                try:
                    self.require(condition, branches)
                except Refused:
                    raise RefusedAt(statement, f"line {statement.span.line} needs a check in each turn") from None
            case host.Fetch():
                raise RefusedAt(statement, "the host waits for a value in each turn")
            case host.Set():
                raise RefusedAt(statement, f"{statement.name} changes from turn to turn")
            case host.For() | host.Loop():
                raise RefusedAt(statement, "it has a loop inside")
            case host.Jump():
                raise RefusedAt(statement, f"a turn may end with a `{statement.kind}`")

    def _varies(self, *formulas: Formula) -> bool:
        return self._counter is not None and self._counter.name in names_in(*formulas)

    def _sweep(self, launch: host.Launch, value: ir.Expr, branches: tuple[Formula, ...]) -> Sweep:
        kept = proved_by_range(self.context.kernels[launch.kernel]) if self._inspects_more else frozenset[int]()
        bound, names = self.context.bind(launch, kept if self._may_survey else None), self.names
        if len(bound.axes) > MAX_AXES and not self._may_survey:
            raise Refused(f"has more than {MAX_AXES} axes")
        for statement in walk(bound.body):
            if isinstance(statement, ir.Reduce) and not self._may_survey:
                raise Refused("has a reduction")
            if isinstance(statement, ir.Loop) or (isinstance(statement, ir.For) and statement.fold):
                raise Refused("has a long fold or a `while`")
        shapes = (extent for memory in (*bound.reads, *bound.writes) for extent in memory.extents)
        if self._varies(*map(names.formula, (*shapes, *(end for bounds in bound.domain for end in bounds)))):
            raise Refused("has a domain or a shape that changes from turn to turn")
        self.require(bound.holds, branches)
        body = rewrite(with_choices_outside(bound.body), self._on_whole_buffers)
        # A launch's shapes are known to fit only where it runs, and the pipeline takes them in any case.
        for memory in buffers_in(body, ir.Load, ir.Store, ir.Reduce) if branches else ():
            for extent, dim in zip(memory.extents, dims_of(self.context, names.views[memory].buffer), strict=True):
                self.require(Facts({}).simplified(("eq", names.formula(extent), dim)))
        if not (counter := self._counter):
            return Sweep(launch, bound.axes, bound.domain, simplify_block(body), ir.TRUE, ())
        body, checks = rewrite_expressions(body, self._in_turn(counter, value)), ir.Block()
        if any(isinstance(statement, ir.Require) for statement in walk(body)):
            checks = simplify_block(rewrite(self.cells.inlined(body, branches, is_scalar=False), _as_check))
            body = rewrite(body, partial(_as_guard, self.context.kernels[launch.kernel].signature.sites))
        body = simplify_block(self.cells.inlined(body, branches, is_scalar=not bound.axes))
        condition = build.all_of(counter.expression(own, BOOL, value, names) for own in branches)
        return Sweep(launch, bound.axes, bound.domain, body, condition, checks)

    def _is_sparse(self, sweep: Sweep) -> bool:
        fields = {own.place.memory for own in accesses_in(sweep.body) if self.buffer_of(own.place) in self._fields}
        return self._may_survey and is_sparse(sweep.plain, sweep.axes, fields, self.scalars, self.turn)

    def _require_simple(self, sweep: Sweep) -> None:
        """Only a sparse launch may reduce: into a field, and where no fold or binned sum fixes the order."""
        instance = self.context.kernels[sweep.launch.kernel]
        reduced = {self.buffer_of(own.place) for own in accesses_in(sweep.body) if isinstance(own, ir.Reduce)}
        is_ordered = instance.methods.binned or instance.methods.ordered
        if reduced and (sweep in self.dense or is_ordered or not reduced <= set(self._fields)):
            raise Refused("has a reduction")
        if len(sweep.axes) > MAX_AXES and sweep in self.dense:
            raise Refused(f"has more than {MAX_AXES} axes")

    @property
    def scalars(self) -> list[ir.Var]:
        return [var for var in self.names.values if isinstance(var, ir.Var)]

    def _in_turn(self, counter: Counter, value: ir.Expr) -> Callable[[ir.Expr], ir.Expr]:
        def rewritten(expr: ir.Expr) -> ir.Expr:
            given = {var: self.names.values[var][0] for var in variables_in(expr) if var in self.names.values}
            varying = {var: formula for var, formula in given.items() if self._varies(formula)}
            return substitute(
                expr, {var: counter.expression(own, var.type, value, self.names) for var, own in varying.items()}
            )

        return rewritten

    def _on_whole_buffers(self, statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, MemoryAccess) or statement.place.memory.space != ir.Space.BUFFER:
            return (statement,)
        out, place = Writer(), statement.place
        view = self.names.views[place.memory]
        if view.subscripts:
            view, place = self._unsliced(out, view, place)
        memory = self.names.memory(replace(view, buffer=self.holders.get(view.buffer, view.buffer), reduction=None))
        return *out.draft.block, replace(statement, place=replace(place, memory=memory))

    def _unsliced(self, out: Writer, view: View, place: ir.Place) -> tuple[View, ir.Place]:
        own = iter(zip(place.indices, view.extents, view.borders or (None,) * len(view.extents), strict=True))
        indices, extents, borders, when = [], [], [], place.when
        for subscript, dim in zip(view.subscripts, dims_of(self.context, view.buffer), strict=True):
            index, extent, rule = (build.ZERO, None, None) if subscript.end is None else next(own)
            is_whole = extent is not None and subscript.begin == 0 and subscript.end == dim
            if rule and extent is not None and not is_whole:
                index, exists = bordered_index(out, rule, index, extent)
                when = build.op("and", when, exists)
            indices.append(build.add(index, self.names.index(subscript.begin)))
            extents.append(self.names.index(dim))
            borders.append(rule if is_whole else None)
            self.require(("le", dim, SMALL))
        whole = View(view.buffer, (), view.element, tuple(extents), tuple(borders) if any(borders) else ())  # type: ignore[arg-type]
        return whole, replace(place, indices=tuple(indices), when=when)

    def _uses_of_buffers(self) -> dict[str, list[tuple[Sweep, MemoryAccess]]]:
        uses: dict[str, list[tuple[Sweep, MemoryAccess]]] = {}
        for sweep in self.sweeps:
            for access in accesses_in(sweep.body):
                if buffer := self.buffer_of(access.place):
                    uses.setdefault(buffer, []).append((sweep, access))
        return uses

    def _buffers_of_fields(self) -> list[str]:
        """Those that are changed and also read, or that are swapped."""
        uses, reset = self._uses, {event.buffer for event in self.events if not isinstance(event, Sweep)}
        kinds = {buffer: {isinstance(access, ir.Load) for _, access in own} for buffer, own in uses.items()}
        buffers = [name for name in uses if len(kinds[name]) == 2 or name in reset or name in self.holders]
        return [*buffers, *(name for name in self.holders if name not in uses)]

    def _layouts(self) -> dict[str, Layout]:
        layouts = {}
        for buffer in self._fields:
            alike = [use for name in self.swapped_with(buffer) for use in self._uses.get(name, ())]
            if not alike:
                raise Refused(f"{buffer} is swapped, and no launch uses it")
            with blaming(alike[0][0].launch):
                layouts[buffer] = self._layout(buffer, [access.place for _, access in alike])
        return layouts

    def swapped_with(self, buffer: str) -> list[str]:
        found, count = {buffer}, 0
        while len(found) > count:
            count = len(found)
            found = found.union(*(pair for pair in self._swaps if not found.isdisjoint(pair)))
        return sorted(found)

    def _layout(self, buffer: str, places: list[ir.Place]) -> Layout:
        memory = places[0].memory

        def is_short(axis: int) -> bool:
            values = (memory.extents[axis], *(place.indices[axis] for place in places))
            return all(isinstance(value, ir.Const) for value in values)

        grid = tuple(
            axis for axis in range(len(memory.extents)) if len(memory.extents) == self.axes or not is_short(axis)
        )
        if len(grid) != self.axes or not grid:
            raise Refused(f"passes {buffer} on, whose axes are not those of the grid")
        if not all(isinstance(step, str | ir.Const) for place in places for step in place.path):
            raise Refused(f"picks a part of an element of {buffer} by an index that is not a constant")
        layout = Layout(memory.element, memory.extents, grid)
        if layout.bytes > 8 * MAX_COMPONENTS or len(layout.slots(buffer)) > MAX_COMPONENTS:
            raise Refused(f"passes {buffer} on, which has more than {MAX_COMPONENTS} numbers at a position")
        return layout


def _as_check(own: ir.Statement) -> ir.Block:
    if isinstance(own, ir.Require):
        return ir.Let(own.var, own.condition), ir.Assign(FAILS, build.op("or", FAILS, build.negate(own.var)))
    return () if isinstance(own, ir.Store | ir.Reduce) and own.place.memory.space == ir.Space.BUFFER else (own,)


def _as_guard(sites: Sequence[Site], own: ir.Statement) -> ir.Block:
    """No check fails. But a GPU also computes points that no tile needs, and those may have any index."""
    if not isinstance(own, ir.Require):
        return (own,)
    return (ir.Let(own.var, own.condition if sites[own.site].kind == "out-of-bounds" else ir.TRUE),)


def dims_of(context: Context, buffer: str) -> tuple[Formula, ...]:
    """Raises `Refused` unless the program's arguments decide them."""
    program = context.program
    shapes = {own.dims for own in program.signature.accessors if own.name == buffer}
    shapes |= {own.dims for own in host.walk(program.body) if isinstance(own, host.Allocate) and own.buffer == buffer}
    if len(shapes) != 1 or not context.is_fixed(*(dims := shapes.pop())):
        raise Refused(f"uses {buffer}, whose shape is not known when the program is called")
    return dims
