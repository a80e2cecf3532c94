"""Finds the loads, or the stores, of a block that touch adjacent scalars and may happen at one time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeGuard

from krn.backends.cpu.llvm.storage import terms_of
from krn.compiler import build, ir
from krn.compiler.linear import linear
from krn.compiler.traverse import MemoryAccess, place_expressions, variables_in, walk

Run = tuple[int, ...]  # positions in the block, by rising address
_MOST_GROUPS = 16  # that are open at once, so that the search takes linear time


@dataclass
class _Group:
    """Accesses of one kind whose addresses differ by constants."""

    first: ir.Load | ir.Store
    positions: dict[int, int] = field(default_factory=dict)  # by offset, in scalars

    def runs(self) -> Iterator[Run]:
        for _, adjacent in groupby(enumerate(sorted(self.positions)), lambda pair: pair[1] - pair[0]):
            if len(run := tuple(self.positions[offset] for _, offset in adjacent)) > 1:
                yield run


def _located(access: ir.Load | ir.Store) -> tuple[Hashable, int]:
    """What the accesses of a group share, and this one's offset among them."""
    type_, terms = terms_of(access.place)
    shared: list[object] = []
    offset = 0
    for index, factor in terms:
        form, step = linear(index), build.integer_value(factor)
        offset += form.constant * (step or 0)
        if step is None or form.terms:
            shared.append((index if step is None else frozenset(form.terms.items()), factor))
    return (type(access), access.place.memory, access.place.when, type_.bits, *shared), offset


def _may_join(statement: ir.Statement) -> TypeGuard[ir.Load | ir.Store]:
    if not isinstance(statement, ir.Load | ir.Store) or type(statement) not in (ir.Load, ir.Store):
        return False
    type_ = statement.var.type if isinstance(statement, ir.Load) else statement.value.type
    is_byte = isinstance(statement, ir.Load) and type_.bits == 8 and type_.is_integer
    return statement.place.memory.space == ir.Space.BUFFER and (type_.bits >= 32 or is_byte)


def _separates(statement: ir.Statement, access: ir.Load | ir.Store, aliased: bool) -> bool:
    """Whether such an access must stay on its side of the statement, blocks apart."""
    if isinstance(statement, MemoryAccess):
        memory = statement.place.memory
        may_meet = memory is access.place.memory or (aliased and memory.space == ir.Space.BUFFER)
        return may_meet and not (isinstance(statement, ir.Load) and isinstance(access, ir.Load))
    if isinstance(statement, ir.Assign):
        return statement.var in variables_in(*place_expressions(access.place))
    return isinstance(statement, ir.Exit | ir.For | ir.Loop)


def find_runs(block: Sequence[ir.Statement], aliased: bool) -> Iterator[Run]:
    """A run's loads may all happen at the first of them, and its stores at the last."""
    groups: dict[Hashable, _Group] = {}
    for position, statement in enumerate(block):
        key, offset = _located(statement) if _may_join(statement) else (None, 0)
        for inner in walk((statement,)) if groups else ():
            for own, group in list(groups.items()):
                if offset in group.positions if own == key else _separates(inner, group.first, aliased):
                    yield from groups.pop(own).runs()
        if _may_join(statement):
            groups.setdefault(key, _Group(statement)).positions[offset] = position
            if len(groups) > _MOST_GROUPS:
                yield from groups.pop(next(iter(groups))).runs()
    for group in groups.values():
        yield from group.runs()
