"""Keeps the old values that the reverse sweep needs. The forward sweep saves one only if it is overwritten later."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from krn.compiler.formula import Formula, bounds, names_in
from krn.compiler.gradients.draft import Dims, Draft, names_read
from krn.compiler.gradients.moves import moved, stored, whole
from krn.compiler.gradients.rows import Row
from krn.compiler.program import host
from krn.dsl.layout import size_of
from krn.dsl.types import I64, U64, ElementType, Scalar

Pair = tuple[host.Block, host.Block]  # for the forward sweep, and for the reverse sweep


class Tape:
    """Has a slot for each value, or in a loop an array with a slot for each `turn`."""

    def __init__(self, draft: Draft, label: str = "old", turn: Formula | None = None) -> None:
        self.draft, self._label, self.turn = draft, label, turn
        self.slots: dict[str, Dims] = {}  # those that are not yet allocated, with the shape of one
        self.margins: dict[str, int] = {}  # how many more than the turns some arrays have

    def slot(self, name: str, element: ElementType, dims: Dims) -> host.Operand:
        leading: Dims = () if self.turn is None else (0,)  # its length is known later
        slot = self.draft.buffer(f"{self.draft.label(name)}_{self._label}", element, (*leading, *dims))
        self.slots[slot] = dims
        if self.turn is None:
            return whole(slot)
        return host.Operand("", slot, (host.Subscript(self.turn), *(host.Subscript(0, dim) for dim in dims)))

    def allocations(self, turns: Formula | None = None) -> host.Block:
        slots, self.slots = self.slots, {}
        if turns is not None:
            for name, dims in slots.items():
                self.draft.dims[name] = ("add", turns, self.margins[name]) if name in self.margins else turns, *dims
        return tuple(host.Allocate(name, self.draft.dims[name]) for name in slots)

    def kept(self, name: str, row: Row | None = None) -> Pair:
        """Saves and restores a variable, a buffer, or a turn's rows of one."""
        draft = self.draft
        if name not in draft.dims:
            return self._variable(name)
        if row is None:
            return self._region(whole(name))
        saves, restores = list[host.Statement](), list[host.Statement]()
        for index in row.indices:
            save, restore = self._region(rows_of(draft, name, row.axis, host.Subscript(index)))
            exists = ("and", ("ge", index, 0), ("lt", index, draft.dims[name][row.axis]))
            saves.append(host.If(exists, save))
            restores.append(host.If(exists, restore))
        return tuple(saves), tuple(restores)

    def _region(self, source: host.Operand) -> Pair:
        draft = self.draft
        slot = self.slot(source.buffer, draft.elements[source.buffer], dims := draft.region(source).dims)
        return (moved(draft, "copy", source, slot, dims),), (moved(draft, "copy", slot, source, dims),)

    def _variable(self, name: str) -> Pair:
        draft = self.draft
        if self.turn is None:
            copy = draft.fresh(f"{name}_{self._label}")
            return (host.Set(copy, name),), (host.Set(name, copy),)
        type_ = U64 if name in _unsigned(draft) else I64
        slot, cell = self.slot(name, type_, ()), draft.buffer(name, type_, (), is_cell=True)
        return (stored(draft, name, type_, slot),), (
            moved(draft, "copy", slot, whole(cell), ()),
            host.Fetch(name, cell),
        )


def rows_of(draft: Draft, buffer: str, axis: int, subscript: host.Subscript) -> host.Operand:
    dims = enumerate(draft.dims[buffer])
    return host.Operand("", buffer, tuple(subscript if at == axis else host.Subscript(0, dim) for at, dim in dims))


def _unsigned(draft: Draft) -> set[str]:
    """The variables that may pass the end of an i64."""
    statements, size = list(host.walk(draft.body)), -1
    found = {own.name for own in statements if isinstance(own, host.Fetch) and draft.elements[own.cell] == U64}
    found |= {name for name, type_ in draft.values.items() if type_ == U64}
    while size < (size := len(found)):
        for own in (own for own in statements if isinstance(own, host.Set)):
            types: dict[str, Scalar] = {name: U64 if name in found else I64 for name in names_in(own.value)}
            ranges = {name: (type_.lowest, type_.highest) for name, type_ in types.items()}
            found |= {own.name} if bounds(own.value, ranges)[1] == U64.highest or _is_large(own.value) else set()
    return found


def _is_large(value: Formula) -> bool:
    return isinstance(value, int) and value > I64.highest


def weight(draft: Draft, buffers: Mapping[str, Dims]) -> dict[int, int]:
    """Their bytes at a position, by the number of long axes."""
    found: dict[int, int] = {}
    for name, dims in buffers.items():
        size, axes = size_of(draft.elements[name]), 0
        for dim in dims:
            size, axes = (size * dim, axes) if isinstance(dim, int) and 0 < dim <= 32 else (size, axes + 1)
        found[axes] = found.get(axes, 0) + size
    return found


@dataclass
class Frame:
    """What the reverse sweep knows of the old values, at the place in a block that it has come back to."""

    tape: Tape
    stale: set[str] = field(default_factory=set)  # the buffers and variables that no longer hold them
    copies: dict[host.Operand, host.Operand] = field(default_factory=dict)  # where some of those are
    is_branch: bool = False

    def branch(self) -> Frame:
        return Frame(self.tape, set(self.stale), dict(self.copies), is_branch=True)

    def allocations(self) -> host.Block:
        """Of the slots that are new, unless they must outlast this block."""
        return () if self.is_branch or self.tape.turn is not None else self.tape.allocations()

    def overwritten(self, names: set[str]) -> None:
        self.stale |= names
        self.copies = {old: copy for old, copy in self.copies.items() if names.isdisjoint(names_read(old))}

    def restored(self, names: Iterable[str]) -> Pair:
        """Puts old values back in their place. Whatever comes earlier and needs older ones has saved those."""
        draft, saves, restores = self.tape.draft, list[host.Statement](), list[host.Statement]()
        for name in sorted(self.stale.intersection(names)):
            if name in draft.dims:
                save, copy = self.old(whole(name))
                restore: host.Block = (moved(draft, "copy", copy, whole(name), draft.dims[name]),)
            else:
                save, restore = self.tape.kept(name)
            saves += save
            restores += restore
            self.stale.remove(name)
        return tuple(saves), tuple(restores)

    def old(self, operand: host.Operand) -> tuple[host.Block, host.Operand]:
        """What saves an operand, and where the reverse sweep then finds it."""
        draft, operand = self.tape.draft, replace(operand, accessor="")
        if operand.buffer not in self.stale or operand in self.copies:
            return (), self.copies[operand] if operand.buffer in self.stale else operand
        self.copies[operand] = self.tape.slot(
            operand.buffer, draft.elements[operand.buffer], draft.region(operand).dims
        )
        return (moved(draft, "copy", operand, self.copies[operand]),), self.copies[operand]
