"""What merging and inlining work on: the code of one or more launches over one domain."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.linear import Linear, linear
from krn.compiler.program import host
from krn.compiler.program.fusion.binding import Bounds, Names, buffers_in
from krn.compiler.traverse import accesses_in, transform, variables_in, walk

Form: TypeAlias = Linear[ir.Expr]
BORDERED = "bordered.index"  # the name of each variable that holds one; no user's name can equal it


@dataclass(frozen=True, eq=False)
class Origin:
    """A launch as it was written."""

    launch: host.Launch
    writes: frozenset[str]

    @property
    def line(self) -> int:
        return self.launch.span.line


@dataclass(frozen=True, eq=False)
class Part:
    """Its indices are plain sums wherever they can be; see `sharing`."""

    names: Names
    origins: tuple[Origin, ...]  # whose work it does; the first is its own
    axes: tuple[ir.Var, ...]
    domain: tuple[Bounds, ...]
    body: ir.Block
    obstacle: str = ""  # why it stays as it is, to follow "it"
    is_changed: bool = False

    def with_body(self, body: ir.Block, *origins: Origin) -> Part:
        return replace(self, origins=tuple(dict.fromkeys((*self.origins, *origins))), body=body, is_changed=True)

    @property
    def line(self) -> int:
        return self.origins[0].line

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(self.names.views[own].buffer for own in buffers_in(self.body, ir.Load, ir.Reduce))

    @cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(self.names.views[own].buffer for own in buffers_in(self.body, ir.Store, ir.Reduce))

    @cached_property
    def arrays(self) -> frozenset[str]:
        """The buffers with axes that it loads or stores."""
        memories = buffers_in(self.body, ir.Load, ir.Store)
        return frozenset(self.names.views[own].buffer for own in memories if own.extents)

    def accesses(self, buffer: str) -> Iterator[ir.Load | ir.Store | ir.Atomic | ir.Reduce]:
        views = self.names.views
        return (
            own for own in accesses_in(self.body) if (view := views.get(own.place.memory)) and view.buffer == buffer
        )

    def axis_of(self, index: ir.Expr) -> tuple[int, Form] | None:
        """For an index that is an axis plus what is fixed for the launch: the axis's number, and that offset."""
        form = linear(index)
        for number, axis in enumerate(self.axes):
            if form.coefficient(axis) == 1 and variables_in(*form.without(axis).terms) <= self.names.values.keys():
                return number, form.without(axis)
        return None

    @cached_property
    def _mapped(self) -> dict[ir.Expr, tuple[ir.Expr, Form]]:
        """The indices that a border has mapped: what each is in the interior, and the length of its axis."""
        found: dict[ir.Expr, tuple[ir.Expr, Form]] = {}
        for own in (own for own in walk(self.body) if isinstance(own, ir.Let) and not own.var.mutable):
            match own.value:
                case ir.Op("min", (ir.Op("max", (index, build.ZERO)), last)) if own.var.name == BORDERED:
                    found[own.var] = _inner(index, found), linear(last) + 1
                case ir.Op("select", (ir.Op("inside", (index, extent)), *_)) if own.var.name == BORDERED:
                    found[own.var] = _inner(index, found), linear(extent)
        return found

    def in_interior(self, index: ir.Expr) -> ir.Expr:
        return _inner(index, self._mapped)

    def stays_within(self, index: ir.Expr, begin: Form, end: Form) -> bool:
        """Whether the domain plainly keeps an index there."""
        low, high = linear(index), linear(index) + 1
        if found := self.axis_of(index):
            low, high = (linear(bound) + found[1] for bound in self.domain[found[0]])
        elif index in self._mapped:
            low, high = Linear({}), self._mapped[index][1]
        return all(not gap.terms and gap.constant >= 0 for gap in (low - begin, end - high))

    def is_inside(self, place: ir.Place, axis: int) -> bool:
        return self.stays_within(place.indices[axis], Linear({}), linear(place.memory.extents[axis]))

    def has_own_elements(self, places: Sequence[ir.Place]) -> bool:
        """Whether no two work-items meet at these places: each axis is one index of them all, with one offset."""
        columns = zip(*(own.indices for own in places), strict=True)
        common = (self.axis_of(column[0]) for column in columns if len(set(map(linear, column))) == 1)
        return len({own[0] for own in common if own}) == len(self.axes)


def _inner(index: ir.Expr, mapped: Mapping[ir.Expr, tuple[ir.Expr, Form]]) -> ir.Expr:
    return transform(index, lambda own: mapped[own][0] if own in mapped else own)


Item: TypeAlias = Part | host.Fill


def reads_of(item: Item) -> frozenset[str]:
    return item.reads if isinstance(item, Part) else frozenset()


def writes_of(item: Item) -> frozenset[str]:
    return item.writes if isinstance(item, Part) else frozenset((item.buffer,))


def overwrites(item: Item, buffer: str) -> bool:
    """Whether it stores all of a buffer, and loads none of it."""
    if not isinstance(item, Part) or buffer in item.reads or buffer not in item.writes:
        return isinstance(item, host.Fill) and item.buffer == buffer
    for place in (own.place for own in item.body if isinstance(own, ir.Store)):
        view = item.names.views.get(place.memory)
        is_whole = view and view.buffer == buffer and not (view.subscripts or place.path) and place.when == ir.TRUE
        box = tuple((build.ZERO, own) for own in place.memory.extents)
        if is_whole and (place.indices, box) == (item.axes, item.domain):
            return True
    return False


def conflicts(first: Item, second: Item) -> frozenset[str]:
    """The buffers that fix their order."""
    return writes_of(first) & (reads_of(second) | writes_of(second)) | reads_of(first) & writes_of(second)


def without_borders(names: Names, memory: ir.Memory) -> ir.Memory:
    return names.memory(replace(names.views[memory], borders=()))
