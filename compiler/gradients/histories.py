"""Saves a field once where two turns need it: what one turn ends with is what the next one starts from.

for each turn k {                          a[0] = u
    a[k] = u;  step(u);  b[k] = u          for each turn k { step(u);  a[k + 1] = u }
}
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.tape import Tape
from krn.compiler.program import host


def shared(history: Tape, turn: host.Block, reverse: host.Block) -> tuple[host.Block, host.Block, host.Block]:
    """Gives what must be saved before the first turn, and the new turn and reverse sweep."""
    draft, starts, ends = history.draft, dict[str, host.Launch](), dict[str, str]()
    for at, node in enumerate(turn):
        if isinstance(node, host.Launch) and len(node.operands) == 2 and node.operands[1].buffer in history.slots:
            source, slot = node.operands
            if not source.subscripts and (name := _unchanged(draft, source.buffer, reversed(turn[:at]))):
                starts.setdefault(name, replace(node, operands=(replace(source, buffer=name), slot)))
            if not source.subscripts and (name := _unchanged(draft, source.buffer, turn[at + 1 :])):
                ends.setdefault(name, slot.buffer)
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
    return tuple(firsts), _moved(tuple(kept), places), _moved(reverse, places)


def _unchanged(draft: Draft, buffer: str, statements: Iterable[host.Statement]) -> str | None:
    """The name of its contents on the other side of them, if they stay."""
    for node in statements:
        if isinstance(node, host.Swap) and not node.is_reshaped:
            buffer = {node.first: node.second, node.second: node.first}.get(buffer, buffer)
        elif buffer in draft.writes((node,)):
            return None
    return buffer


def _moved(block: host.Block, places: dict[str, tuple[str, int]]) -> host.Block:
    def operand(own: host.Operand) -> host.Operand:
        if own.buffer not in places:
            return own
        (slot, offset), (row, *rest) = places[own.buffer], own.subscripts
        row = host.Subscript(("typed", "add", "i64", row.begin, offset)) if offset else row
        return replace(own, buffer=slot, subscripts=(row, *rest))

    nodes = (host.map_blocks(own, lambda inner: _moved(inner, places)) for own in block)
    return tuple(
        replace(own, operands=tuple(map(operand, own.operands))) if isinstance(own, host.Launch) else own
        for own in nodes
    )
