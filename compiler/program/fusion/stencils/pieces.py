"""Cuts a launch into pieces, in each of which a work-item stores at one position of the pipeline's grid.

    over (j in 0..W) { u[0, j] = u[1, j]; u[H - 1, j] = u[H - 2, j]; }

has two: the rows 0 and H - 1. Work-items that do not race may as well all load before any stores, so every piece reads
the fields as they were before the launch, but for what it has stored itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, groupby
from typing import TypeAlias

from krn.compiler import build, ir
from krn.compiler.formula import Formula
from krn.compiler.linear import Definitions, Linear, expression
from krn.compiler.nest.model import Refused
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.program import host
from krn.compiler.program.facts import joined
from krn.compiler.program.fusion.binding import Bounds
from krn.compiler.program.fusion.stencils.region import Region, Sweep, blaming
from krn.compiler.traverse import MemoryAccess, accesses_in, clone, rewrite, variables_in, walk

Form: TypeAlias = Linear[ir.Expr]
# For each axis of the grid: one of the launch's variables plus a constant, or what the launch's scalars decide.
Placing: TypeAlias = tuple[Form, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """Its body has the position in the place of the launch's variables."""

    launch: host.Launch
    box: tuple[Bounds, ...]
    is_thin: tuple[bool, ...]  # for each axis: whether it has one position only
    body: ir.Block
    is_sink: bool  # it stores to no field, and else only to fields
    scalars: tuple[ir.Var, ...]
    items: tuple[ir.Var, ...] | None = None  # a sparse launch's axes, if each work-item stays at one position

    @cached_property
    def definitions(self) -> Definitions:
        return Definitions(self.body, self.scalars)


def pieces_of(region: Region, sweep: Sweep, position: Sequence[ir.Var]) -> list[Piece]:
    """The sinks come first."""
    with blaming(sweep.launch):
        return _Cutter(region, sweep, position).pieces()


class _Cutter:
    def __init__(self, region: Region, sweep: Sweep, position: Sequence[ir.Var]) -> None:
        self.region, self.sweep, self.position = region, sweep, position
        self.definitions = Definitions(sweep.body, region.scalars)
        self.accesses = [access for access in accesses_in(sweep.body) if region.buffer_of(access.place)]

    def pieces(self) -> list[Piece]:
        stores = [access for access in self.accesses if isinstance(access, ir.Store)]
        stores.sort(key=lambda store: self.region.slot_of(store.place) is not None)
        groups = groupby(stores, lambda store: (self.region.slot_of(store.place) is None, self._placing(store)))
        return [self._piece(list(group), placing, is_sink) for (is_sink, placing), group in groups]

    def _only(self, stores: Sequence[ir.Store]) -> ir.Block:
        """The body without the other stores to buffers."""
        others = {id(own) for own in self.accesses if isinstance(own, ir.Store)} - set(map(id, stores))
        return simplify_block(rewrite(self.sweep.body, lambda statement: (statement,) * (id(statement) not in others)))

    def _grid_forms(self, place: ir.Place) -> Placing:
        layout = self.region.layouts[self.region.buffer_of(place) or ""]
        return tuple(self.definitions.form(place.indices[axis]) for axis in layout.grid)

    def _is_placing(self, forms: Placing) -> bool:
        moving = [form.terms for form in forms if not self.definitions.is_fixed(*form.terms)]
        wanted = [{axis: 1} for axis in self.sweep.axes]
        return len(forms) == self.region.axes and len(moving) == len(wanted) and all(own in moving for own in wanted)

    def _placing(self, store: ir.Store) -> Placing:
        region, axes = self.region, self.sweep.axes
        if region.slot_of(store.place):
            if not self._is_placing(forms := self._grid_forms(store.place)):
                raise Refused(f"stores to {region.buffer_of(store.place)} elsewhere than at its own position")
            return forms
        own = map(self.definitions.form, store.place.indices)
        candidates = [tuple(form for form in own if not variables_in(*form.terms).isdisjoint(axes))]
        candidates.append(tuple(map(self.definitions.form, axes)))
        if len(axes) < region.axes:
            loads = (load.place for load in accesses_in(self._only([store])) if region.slot_of(load.place))
            candidates += [*map(self._grid_forms, loads), (Form({}),) * (region.axes - len(axes)) + candidates[1]]
        return next(filter(self._is_placing, candidates))

    def _piece(self, stores: list[ir.Store], placing: Placing, is_sink: bool) -> Piece:
        body, sweep = self._only(stores), self.sweep
        self._keep_apart(stores, body, is_sink)
        domains = dict(zip(sweep.axes, sweep.domain, strict=True))
        values, box, is_thin = {}, [], []
        for var, form in zip(self.position, placing, strict=True):
            axis = next((axis for axis in sweep.axes if axis in form.terms), None)
            if axis is None:
                box.append((expression(form), expression(form + 1)))
            else:
                values[axis] = expression(Form({var: 1}, -form.constant))
                begin, end = (expression(self.definitions.form(end) + form.constant) for end in domains[axis])
                box.append((begin, end))
            is_thin.append(axis is None)
        return Piece(sweep.launch, tuple(box), tuple(is_thin), clone(body, values), is_sink, tuple(self.region.scalars))

    def _keep_apart(self, stores: list[ir.Store], body: ir.Block, is_sink: bool) -> None:
        """A work-item must not load in one piece what it stores in another."""
        region, kept = self.region, {load.var for load in accesses_in(body) if isinstance(load, ir.Load)}
        is_straight = not any(isinstance(statement, ir.For) for statement in walk(self.sweep.body))
        for at, load in enumerate(self.accesses):
            if not isinstance(load, ir.Load) or load.var not in kept or not (slot := region.slot_of(load.place)):
                continue
            for store in self.accesses[:at] if is_sink and is_straight else self.accesses:
                if isinstance(store, ir.Store) and region.slot_of(store.place) == slot:
                    is_own = any(store is own for own in stores)
                    self._require_other_element(load.place, store.place, is_own)

    def _require_other_element(self, load: ir.Place, store: ir.Place, may_be_own: bool) -> None:
        gaps = [a - b for a, b in zip(self._grid_forms(load), self._grid_forms(store), strict=True)]
        if may_be_own and not any(gap.terms or gap.constant for gap in gaps):
            return
        fixed = [expression(gap) for gap in gaps if self.definitions.is_fixed(*gap.terms)]
        ways: list[Formula] = [self.region.names.formula(build.op("ne", gap, 0)) for gap in fixed]
        if (differs := joined("or", ways)) == 0 or any(load.memory.borders):
            raise Refused(f"may load an element of {self.region.buffer_of(load)} that it has stored")
        self.region.require(differs)


def require_one_owner(region: Region, sinks: Sequence[Piece], position: Sequence[ir.Var], turn: ir.Var) -> None:
    """Tiles run in any order, so all stores to one element must come from one position, or from one launch's turn."""
    stores: dict[str, list[tuple[Piece, MemoryAccess]]] = {}
    for piece in sinks:
        for store in accesses_in(piece.body):
            if isinstance(store, ir.Store) and (buffer := region.buffer_of(store.place)):
                stores.setdefault(buffer, []).append((piece, store))
    for buffer, own in stores.items():
        for (first, one), (second, other) in combinations_with_replacement(own, 2):
            pairs = zip(one.place.indices, other.place.indices, strict=True)
            forms = [(first.definitions.form(a), second.definitions.form(b)) for a, b in pairs]
            is_own = one is other and first.items is not None and all(_names(forms, var) for var in first.items)
            if not (
                is_own or _share_position(first, second, forms, position) or _never_meet(first, second, forms, turn)
            ):
                with blaming(second.launch):
                    raise Refused(f"may store to one element of {buffer} from several positions")


def _names(forms: list[tuple[Form, Form]], var: ir.Var) -> bool:
    return any(a == b and a.terms == {var: 1} for a, b in forms)


def _share_position(first: Piece, second: Piece, forms: list[tuple[Form, Form]], position: Sequence[ir.Var]) -> bool:
    return all(
        _names(forms, var) or (first.is_thin[axis] and first.box[axis] == second.box[axis])
        for axis, var in enumerate(position)
    )


def _never_meet(first: Piece, second: Piece, forms: list[tuple[Form, Form]], turn: ir.Var) -> bool:
    for a, b in forms:
        if a.terms == b.terms and first.definitions.is_fixed(*a.without(turn).terms):
            gap, step = a.constant - b.constant, a.coefficient(turn)
            if (gap % step if step else gap) or (step and not gap and first is second):
                return True
    return False
