"""Unroll-and-jam: several points in one thread, statement by statement, so their loads are shared and overlap.

A work-item that is not active still computes, since expressions are total. It touches no memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from krn.backends.cfamily.lowering.accumulators import merged, started, totals_of
from krn.backends.cfamily.lowering.addresses import Addresses, buffer_accesses, cost, is_fixed
from krn.backends.cfamily.lowering.early_loads import loads_first
from krn.backends.cfamily.lowering.masks import Masks
from krn.backends.cfamily.lowering.vectors import Access, Vectors
from krn.compiler import build, ir
from krn.compiler.traverse import (
    MemoryAccess,
    accesses_in,
    assigned_in,
    blocks_of,
    clone,
    exits_of,
    map_expressions,
    place_expressions,
    rewrite_expressions,
    subexpressions,
    substitute,
    variables_in,
    walk,
)

_COSTLY = frozenset({"min", "max", "div", "mod", "select"})
_CHEAP_BRANCH = 24  # one that costs no more is run by all, under a mask


@dataclass(frozen=True)
class Item:
    values: Mapping[ir.Var, ir.Expr]  # for the body's outer variables
    active: ir.Expr = ir.TRUE


@dataclass
class _Run:
    """The statements of one block, while their accesses can still be joined."""

    shared: dict[Hashable, ir.Var]  # the values and loads that are at hand
    statements: list[ir.Statement | Access] = field(default_factory=list)
    loads: dict[ir.Var, Access] = field(default_factory=dict)
    lines: defaultdict[Hashable, list[Access]] = field(default_factory=lambda: defaultdict(list))
    stores: list[Access] = field(default_factory=list)  # held back
    writes: int = 0  # how often memory has changed


class Jam:
    """With `some_active`, the code runs only where at least one of the items is."""

    def __init__(
        self,
        items: Sequence[Item],
        aliased: bool,
        some_active: bool = False,
        multiples: Mapping[ir.Var, int] | None = None,
        outer: Collection[ir.Var] = (),
    ) -> None:
        self.items, self.aliased = items, aliased
        self.active = [item.active for item in items]
        self.masks = Masks(self.active, some_active)
        self.vectors = Vectors(multiples or {}, outer, self.masks.any_of)
        self.addresses = Addresses()
        self.same: dict[ir.Var, ir.Expr] = {}  # what stands for a variable that was not needed
        self.own: set[ir.Var] = set()  # variables that do not matter while their item is not active
        self.load_count = 0
        self.max_branch = _CHEAP_BRANCH
        self.names_values = False  # that it stores, so that they lie side by side and under no mask

    def copies(self, block: ir.Block) -> list[ir.Block]:
        return [clone(block, item.values) for item in self.items]

    def run(self, block: ir.Block) -> ir.Block:
        return self.merged(self.copies(block))

    def merged(self, copies: Sequence[ir.Block], masks: Sequence[ir.Expr] | None = None) -> ir.Block:
        """Each item's copy of a block, as one. Later blocks may use its variables."""
        run = _Run({})
        self._block(run, copies, masks or self.active)
        self._flush(run)
        loads = {access: block for line in run.lines.values() for access, block in self.vectors.loads(line).items()}
        blocks = (loads.get(each, ()) if isinstance(each, Access) else (each,) for each in run.statements)
        return tuple(statement for block in blocks for statement in block)

    def _resolved(self, expr: ir.Expr) -> ir.Expr:
        return substitute(expr, self.same)

    def _block(self, run: _Run, copies: Sequence[ir.Block], masks: Sequence[ir.Expr]) -> None:
        for originals in zip(*copies, strict=True):
            statements: list[Any] = [map_expressions(statement, self._resolved) for statement in originals]
            first = statements[0]
            if isinstance(first, ir.Line):
                run.statements.append(first)
            elif isinstance(first, ir.Store) and first.place.memory.space != ir.Space.PRIVATE:
                self._stores(run, statements, masks)
            elif isinstance(first, ir.If) and _is_cheap(first, self.max_branch):
                self._branches(run, statements, masks)
            elif isinstance(first, ir.For) and self._in_step(statements, masks):
                self._loop(run, statements, masks)
            else:
                for statement, mask in zip(statements, masks, strict=True):
                    self._statement(run, statement, mask)

    def _statement(self, run: _Run, statement: ir.Statement, mask: ir.Expr) -> None:
        match statement:
            case ir.Let():
                self._let(run, statement)
            case ir.Assign(var, value):
                unmasked = var in self.own and mask in self.active
                run.statements.append(statement if unmasked else ir.Assign(var, build.select(mask, value, var)))
            case ir.Load() if statement.place.memory.space != ir.Space.PRIVATE:
                self._load(run, statement, mask)
            case ir.Allocate():
                run.statements.append(statement)
            case ir.Load() | ir.Store() | ir.Atomic() | ir.Reduce():
                self._before(run, (statement,))
                place = replace(statement.place, when=build.op("and", mask, statement.place.when))
                run.statements.append(replace(statement, place=place))
            case _:
                block = rewrite_expressions((statement,), self._resolved)
                self._before(run, block)
                for access in buffer_accesses(block):
                    terms = self.addresses.of(access.place).column.terms
                    self.vectors.scattered += any(var in terms for var in self.vectors.multiples)
                run.statements.append(ir.If(mask, block))

    def _let(self, run: _Run, let: ir.Let) -> ir.Var:
        if is_fixed(let.var, let.value) and (known := run.shared.setdefault(let.value, let.var)) is not let.var:
            self.same[let.var] = known
            return known
        self.own.add(let.var)
        self.addresses.learn(let)
        run.statements.append(let)
        return let.var

    def _frozen(self, run: _Run, name: str, expr: ir.Expr) -> ir.Expr:
        return expr if is_fixed(expr) else self._let(run, ir.Let(ir.Var(name, expr.type), expr))

    def _out_of_mask(self, run: _Run, index: ir.Expr) -> ir.Expr:
        """A compiler would repeat a costly index under each load's mask."""
        is_costly = any(isinstance(node, ir.Op) and node.name in _COSTLY for node in subexpressions(index))
        return self._let(run, ir.Let(ir.Var("index", index.type), index)) if is_costly and is_fixed(index) else index

    def _may_change(self, memory: ir.Memory) -> bool:
        return memory.writable or (self.aliased and memory.space == ir.Space.BUFFER)

    def _before(self, run: _Run, block: ir.Block) -> None:
        """Keeps the block's accesses in order with those that are held back or moved up."""
        memories = (access.place.memory for access in accesses_in(block))
        if any(memory.space != ir.Space.PRIVATE and self._may_change(memory) for memory in memories):
            self._flush(run)
            run.writes += 1

    def _load(self, run: _Run, load: ir.Load, mask: ir.Expr) -> None:
        place, address = load.place, self.addresses.of(load.place)
        if self._may_change(place.memory):
            self._flush(run)
        state = run.writes if self._may_change(place.memory) else None
        key = (place.memory, place.path, place.when, state)
        if not is_fixed(*place_expressions(place)):
            key = (place.memory, place.path, load.var, state)
        # A load that is moved up needs its masks there.
        elif mask not in self.active:
            key = (place.memory, place.path, build.op("and", mask, place.when), state)
        if (known := run.shared.setdefault((key, address), load.var)) is not load.var:
            self.same[load.var] = known
            run.loads[known].masks[mask] = None
            return
        self.load_count += 1
        place = replace(place, indices=tuple(self._out_of_mask(run, index) for index in place.indices))
        access = run.loads[load.var] = Access(place, address, load.var, {mask: None})
        run.lines[key, address.line].append(access)
        run.statements.append(access)

    def _stores(self, run: _Run, stores: Sequence[ir.Store], masks: Sequence[ir.Expr]) -> None:
        """They are held back, since the next may go between them."""
        address = self.addresses.of(stores[0].place)
        if run.stores:
            held = run.stores[0]
            is_neighbour = held.place.memory is stores[0].place.memory and held.address.line == address.line
            if not is_neighbour or any(each.address == address for each in run.stores):
                self._flush(run)
        for store, mask in zip(stores, masks, strict=True):
            value = store.value
            # A last rounding stays with the store, which can do two at once.
            if value.type.is_half and isinstance(value, ir.Op) and value.name == "cast":
                (value,) = value.args
            is_named = self.names_values and isinstance(value, ir.Op)
            value = self._let(run, ir.Let(ir.Var("value", value.type), value)) if is_named else value
            value = build.cast(self._frozen(run, "value", value), store.value.type)
            run.stores.append(Access(store.place, self.addresses.of(store.place), value, {mask: None}))
        if not is_fixed(*(expr for store in stores for expr in place_expressions(store.place))):
            self._flush(run)

    def _flush(self, run: _Run) -> None:
        lines: defaultdict[Hashable, list[Access]] = defaultdict(list)
        for store in run.stores:
            lines[store.address.line, store.place.path, store.place.when].append(store)
        for line in lines.values():
            # Work-items that store to one element do so under masks that exclude one another.
            distinct = len({store.offset for store in line}) == len(line)
            for group in [line] if distinct else [[store] for store in line]:
                run.statements += self.vectors.stores(group)
        run.writes += bool(run.stores)
        run.stores = []

    def _branches(self, run: _Run, branches: Sequence[ir.If], masks: Sequence[ir.Expr]) -> None:
        holds: list[ir.Expr]
        holds = [self._let(run, ir.Let(ir.Var("holds", each.condition.type), each.condition)) for each in branches]
        for side, conditions in enumerate(([*holds], [*map(build.negate, holds)])):
            inner = [build.op("and", mask, condition) for mask, condition in zip(masks, conditions, strict=True)]
            self._block(run, [blocks_of(each)[side] for each in branches], inner)

    def _in_step(self, loops: Sequence[ir.For], masks: Sequence[ir.Expr]) -> bool:
        same_range = len({(loop.begin, loop.end) for loop in loops}) == 1
        # An item that is not active may have any bounds.
        is_safe = self.masks.any_of(masks) == ir.TRUE or not variables_in(loops[0].begin, loops[0].end) & self.own
        return same_range and is_safe and not exits_of(loops[0].body)

    def _loop(self, run: _Run, loops: Sequence[ir.For], masks: Sequence[ir.Expr]) -> None:
        first = loops[0]
        self._before(run, first.body)
        self.same |= {loop.var: first.var for loop in loops[1:]}
        run.statements.append(replace(first, body=self.merged([loop.body for loop in loops], masks)))


def jammed(kernel: ir.Kernel, body: ir.Block, jam: Jam) -> ir.Block:
    """Each item accumulates on its own, since their statements interleave."""
    totals = totals_of(kernel)
    if assigned_in(body).isdisjoint(totals):
        return loads_first(jam.run(body), kernel.aliased)
    own = [[replace(total) for total in totals] for _ in jam.items]
    pairs = zip(jam.items, own, strict=True)
    copies = [clone(body, {**item.values, **dict(zip(totals, its, strict=True))}) for item, its in pairs]
    before = (statement for its in own for statement in started(kernel, its))
    together = loads_first(jam.merged(copies), kernel.aliased)
    return (*before, *together, *(statement for its in own for statement in merged(kernel, its)))


def _is_cheap(branch: ir.If, max_cost: int) -> bool:
    plain = ir.Let | ir.Assign | ir.Line | ir.If | MemoryAccess
    is_plain = all(isinstance(each, plain) and not getattr(each, "rare", False) for each in walk((branch,)))
    return is_plain and cost((branch,)) <= max_cost
