"""Saves a field once where two turns need it: what one turn ends with is what the next one starts from.

for each turn k {                          a[0] = u
    a[k] = u;  step(u);  b[k] = u          for each turn k { step(u);  a[k + 1] = u }
}
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.tape import Tape
from krn.compiler.program import host


def saves_in(history: Tape, turn: host.Block) -> Iterator[tuple[int, host.Launch]]:
    """Those of whole buffers that each turn makes, with their places."""
    for at, node in enumerate(turn):
        if isinstance(node, host.Launch) and len(node.operands) == 2:
            source, target = node.operands
            yield from [(at, node)] * (target.buffer in history.slots and not source.subscripts)


def shared(history: Tape, turn: host.Block, reverse: host.Block) -> tuple[host.Block, host.Block, host.Block]:
    """Gives what must be saved before the first turn, and the new turn and reverse sweep."""
    draft, starts, ends = history.draft, dict[str, host.Launch](), dict[str, str]()
    for at, node in saves_in(history, turn):
        source, target = node.operands
        if name := _unchanged(draft, source.buffer, reversed(turn[:at])):
            starts.setdefault(name, replace(node, operands=(replace(source, buffer=name), target)))
        if name := _unchanged(draft, source.buffer, turn[at + 1 :]):
            ends.setdefault(name, target.buffer)
    # For a slot: the save of the same values a turn later.
    later = {ends[name]: save for name, save in starts.items() if name in ends}
    places, firsts = dict[str, tuple[str, int]](), list[host.Statement]()
    for slot in [own for own in later if all(save.operands[1].buffer != own for save in later.values())]:
        saves: list[host.Launch] = []
        while (last := saves[-1].operands[1].buffer if saves else slot) in later:
            saves.append(later[last])
        history.margins[slot], places[slot] = len(saves), (slot, len(saves))
        for offset, save in enumerate(reversed(saves)):
            source, target = save.operands
            places[target.buffer] = slot, offset
            del history.slots[target.buffer]
            row = host.Subscript(offset), *target.subscripts[1:]
            firsts.append(replace(save, operands=(source, replace(target, buffer=slot, subscripts=row))))
    gone = places.keys() - history.slots.keys()
    kept = (
        own for own in turn if not (isinstance(own, host.Launch) and own.operands and own.operands[-1].buffer in gone)
    )
    return tuple(firsts), with_rows(tuple(kept), places), with_rows(reverse, places)


def _unchanged(draft: Draft, buffer: str, statements: Iterable[host.Statement]) -> str | None:
    """The name of its contents on the other side of them, if they stay."""
    for node in statements:
        if isinstance(node, host.Swap) and not node.is_reshaped:
            buffer = {node.first: node.second, node.second: node.first}.get(buffer, buffer)
        elif buffer in draft.writes((node,)):
            return None
    return buffer


def shifted(operand: host.Operand, offset: int) -> host.Operand:
    """A row of a history, so many further on."""
    first, *rest = operand.subscripts
    begin = first.begin + offset if isinstance(first.begin, int) else ("typed", "add", "i64", first.begin, offset)
    return replace(operand, subscripts=(host.Subscript(begin), *rest)) if offset else operand


def with_rows(block: host.Block, places: dict[str, tuple[str, int]]) -> host.Block:
    """`places` has for some histories another, and an offset in that."""

    def operand(own: host.Operand) -> host.Operand:
        slot, offset = places.get(own.buffer, ("", 0))
        return shifted(replace(own, buffer=slot), offset) if slot else own

    def statement(node: host.Statement) -> host.Statement:
        if isinstance(node, host.Launch):
            return replace(node, operands=tuple(map(operand, node.operands)))
        return host.map_blocks(node, lambda inner: with_rows(inner, places))

    return tuple(map(statement, block))
