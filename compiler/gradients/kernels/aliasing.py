"""Which of a work-item's accesses to a buffer may follow which, and scalar replacement where that is plain.

A kernel has no races, so without a barrier a load sees only its own work-item's stores, or else the old contents.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from krn.compiler import build, ir
from krn.compiler.linear import Definitions, Linear, expression
from krn.compiler.lowering.values import scalar_at
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    blocks_of,
    defined_by,
    defined_in,
    has_barrier,
    map_blocks,
    variables_in,
    walk,
)
from krn.dsl.types import BOOL

_Form = Linear[ir.Expr] | None  # None where a border or a variable may change the index


@dataclass(frozen=True, eq=False)
class Site:
    access: MemoryAccess
    number: int  # in the order of the text
    around: tuple[tuple[ir.Statement, int], ...]  # each statement with the number of its block, from the outermost
    barriers: int  # before it in the text
    forms: tuple[_Form, ...]  # of its indices, and then of those in its path

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(step for step in self.access.place.path if isinstance(step, str))

    @property
    def loops(self) -> list[ir.For]:
        return [own for own, _ in self.around if isinstance(own, ir.For)]

    @property
    def writes(self) -> bool:
        return not isinstance(self.access, ir.Load)


def _are_apart(a: _Form, b: _Form) -> bool:
    return a is not None and b is not None and a.terms == b.terms and a.constant != b.constant


def _common(first: Site, second: Site) -> int:
    """How many blocks are around both."""
    pairs = enumerate(zip(first.around, second.around, strict=False))
    differing = (depth for depth, (a, b) in pairs if a[0] is not b[0] or a[1] != b[1])
    return next(differing, min(len(first.around), len(second.around)))


class Aliasing:
    def __init__(self, body: ir.Block, scalars: Iterable[ir.Var]) -> None:
        self._definitions, self._assigned = Definitions(body, scalars), assigned_in(body)
        self._defined: dict[ir.Var, set[ir.Var]] = {}  # in each loop
        self._barriers, self._sites = 0, dict[int, Site]()
        self.sites: dict[str, list[Site]] = {}  # of each buffer
        self._visit(body, ())
        self.written = [name for name, sites in self.sites.items() if any(own.writes for own in sites)]

    def _visit(self, block: ir.Block, around: tuple[tuple[ir.Statement, int], ...]) -> None:
        for statement in block:
            self._barriers += isinstance(statement, ir.Barrier | ir.Collective)
            if isinstance(statement, MemoryAccess) and statement.place.memory.space == ir.Space.BUFFER:
                site = Site(statement, len(self._sites), around, self._barriers, tuple(self._forms(statement.place)))
                self.sites.setdefault(statement.place.memory.name, []).append(site)
                self._sites[id(statement)] = site
            for number, inner in enumerate(blocks_of(statement)):
                self._visit(inner, (*around, (statement, number)))

    def _forms(self, place: ir.Place) -> Iterator[_Form]:
        for axis, index in enumerate((*place.indices, *(step for step in place.path if not isinstance(step, str)))):
            form, rules = self._definitions.form(index), place.memory.borders[axis : axis + 1]
            is_known = rules in ((), ("zero",)) and self._assigned.isdisjoint(variables_in(*form.terms))
            yield form if is_known else None

    def site(self, access: MemoryAccess) -> Site:
        return self._sites[id(access)]

    def follows_a_write(self, access: MemoryAccess) -> bool:
        """Whether its element may have been changed by then."""
        if access.place.memory.space != ir.Space.BUFFER or access.place.memory.name not in self.written:
            return False
        site = self.site(access)
        return any(own.writes and self.may_precede(own, site) for own in self.sites[access.place.memory.name])

    def may_precede(self, first: Site, second: Site) -> bool:
        if first.fields != second.fields:
            return False
        depth = _common(first, second)
        loops = [own for own, _ in first.around[:depth] if isinstance(own, ir.For)]
        if first.barriers < second.barriers or (self._barriers and any(has_barrier(own.body) for own in loops)):
            return True
        arms = [own.around[depth][0] for own in (first, second) if depth < len(own.around)]
        is_earlier = first.number < second.number and not (len(arms) == 2 and arms[0] is arms[1])
        pairs = list(zip(first.forms, second.forms, strict=True))
        if is_earlier and not any(_are_apart(*pair) for pair in pairs):
            return True
        return not all(any(self._turns_differ(loop, *pair) for pair in pairs) for loop in loops)

    def _turns_differ(self, loop: ir.For, earlier: _Form, later: _Form) -> bool:
        """Whether an index differs from another in any later turn of a loop."""
        if earlier is None or later is None or earlier.terms != later.terms:
            return False
        if loop.var not in self._defined:
            self._defined[loop.var] = defined_in((loop,))
        if not self._defined[loop.var].isdisjoint(variables_in(*earlier.without(loop.var).terms)):
            return False
        step, gap = earlier.coefficient(loop.var), earlier.constant - later.constant
        return bool(gap % step or gap // step <= 0) if step else gap != 0

    def is_beside_a_store(self, load: ir.Load) -> bool:
        """Whether some store has its indices."""
        site, sites = self.site(load), self.sites[load.place.memory.name]
        return None not in site.forms and any(own.writes and own.forms == site.forms for own in sites)

    def crosses_a_barrier(self, name: str) -> bool:
        """Whether work-items of a group may take turns at an element."""
        sites = self.sites[name]
        if not self._barriers or all(isinstance(own.access, ir.Reduce) for own in sites):
            return False
        loops = (loop for own in sites for loop in own.loops)
        return len({own.barriers for own in sites}) > 1 or any(has_barrier(loop.body) for loop in loops)


def in_registers(body: ir.Block, scalars: Sequence[ir.Var]) -> ir.Block:
    """Elements that a block keeps coming back to become variables, and are stored at its end."""
    if has_barrier(body):
        return body
    aliasing = Aliasing(body, scalars)
    for name in [
        own for own in aliasing.written if any(aliasing.follows_a_write(s.access) for s in aliasing.sites[own])
    ]:
        body = _Registers(Aliasing(body, scalars), name).applied(body)
    return body


class _Registers:
    def __init__(self, aliasing: Aliasing, name: str) -> None:
        self.aliasing, self.sites = aliasing, aliasing.sites[name]
        self.cells: dict[object, tuple[ir.Var, ir.Var, ir.Place]] = {}  # the value, whether it was stored, and where
        self.name = name

    def applied(self, body: ir.Block) -> ir.Block:
        first = self.sites[0]
        around = first.around[: min(_common(first, own) for own in self.sites)]
        home = blocks_of(around[-1][0])[around[-1][1]] if around else body
        nested = {defined_by(each) for statement in home for inner in blocks_of(statement) for each in walk(inner)}
        nested |= {each.var for each in home if isinstance(each, ir.For)}
        if not all(self.is_plain(own, nested) for own in self.sites):
            return body
        for site in self.sites:
            type_ = scalar_at(site.access.place.memory.element, site.access.place.path)
            variables = ir.Var(self.name, type_, mutable=True), ir.Var("stored", BOOL, mutable=True)
            self.cells.setdefault((site.fields, site.forms), (*variables, _spelled_out(site)))

        def within(block: ir.Block) -> ir.Block:
            return self.at_home(block) if block is home else tuple(map_blocks(own, within) for own in block)

        return within(body)

    def is_plain(self, site: Site, nested: set[ir.Var | None]) -> bool:
        if type(site.access) not in (ir.Load, ir.Store) or site.access.place.when != ir.TRUE:
            return False
        if site.access.place.memory.borders or not all(
            form is not None and nested.isdisjoint(variables_in(*form.terms)) for form in site.forms
        ):
            return False
        others = (own for own in self.sites if own.fields == site.fields and own.forms != site.forms)
        return all(any(map(_are_apart, own.forms, site.forms)) for own in others)

    def at_home(self, block: ir.Block) -> ir.Block:
        stored = set[ir.Var]()
        result = [ir.Let(var, build.const(0, var.type)) for cell in self.cells.values() for var in cell[:2]]
        block = self.replaced(block, stored)
        stores = (
            ir.If(ir.TRUE if var in stored else flag, (ir.Store(place, var),))
            for var, flag, place in self.cells.values()
        )
        return (*result, *block, *stores)

    def replaced(self, block: ir.Block, stored: set[ir.Var]) -> ir.Block:
        """`stored` has those that surely hold their element."""
        result = list[ir.Statement]()
        for statement in block:
            if isinstance(statement, ir.If):
                sets = set(stored), set(stored)
                then, otherwise = map(self.replaced, blocks_of(statement), sets)
                result.append(ir.If(statement.condition, then, otherwise))
                stored |= sets[0] & sets[1]
            elif not any(own.place.memory.name == self.name for own in accesses_in((statement,))):
                result.append(statement)
            elif isinstance(statement, ir.Load | ir.Store) and statement.place.memory.space == ir.Space.BUFFER:
                result += self.access(statement, stored)
            else:
                result.append(map_blocks(statement, partial(self.replaced, stored=set(stored))))
        return tuple(result)

    def access(self, access: ir.Load | ir.Store, stored: set[ir.Var]) -> ir.Block:
        site = self.aliasing.site(access)
        var, flag, _ = self.cells[site.fields, site.forms]
        if isinstance(access, ir.Store):
            marks = () if var in stored else (ir.Assign(flag, ir.TRUE),)
            stored.add(var)
            return ir.Assign(var, access.value), *marks
        if var in stored:
            return (ir.Let(access.var, var),)
        old, now = replace(access.var), replace(access.var, mutable=True)
        fetch = ir.If(build.negate(flag), (replace(access, var=old), ir.Assign(now, old)))
        return ir.Let(now, var), fetch, ir.Let(access.var, now)


def _spelled_out(site: Site) -> ir.Place:
    """Without the `let`s that its indices go through."""
    place, indices = site.access.place, (expression(form) for form in site.forms if form is not None)
    own = tuple(next(indices) for _ in place.indices)
    return replace(place, indices=own, path=tuple(s if isinstance(s, str) else next(indices) for s in place.path))
