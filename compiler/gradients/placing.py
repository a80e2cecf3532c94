"""Lets a replay compute a saved field straight in its history, so that nothing is copied.

    for each turn k {                          h[0] = old;  h[1] = u
        h[k] = u                               for each turn k {
        old = step(u, old)                         h[k + 2] = step(h[k + 1], h[k])
        swap(u, old)                           }
    }

A value lives in its row from the launch that stores all of it until the next such launch, also across swaps and turns.
Such a loop cannot be time-tiled, which hides the copy too. So it serves only the grids that are too small for tiles,
and not ranks, which tile those too, for the messages that this saves.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from krn.compiler.formula import Formula
from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.histories import saves_in, shifted, with_rows
from krn.compiler.gradients.slicing import OLD, out_of_place
from krn.compiler.gradients.tape import Tape
from krn.compiler.program import host
from krn.compiler.program.lifetimes import buffers_of
from krn.dsl.types import BOOL

_MAX_ELEMENTS = 1 << 20
_ON_ONE_RANK = host.Constant(host.ON_ONE_RANK, BOOL, True)
_MAX_TURNS = 3  # that a value is followed for, either way


@dataclass(frozen=True)
class _Place:
    """A statement that a value meets."""

    turn: int  # from that of its save
    at: int
    buffer: str  # its name before the statement


@dataclass(frozen=True)
class _Life:
    save: host.Launch
    birth: _Place
    places: tuple[_Place, ...]  # from there to its last use


def placed(history: Tape, firsts: host.Block, loop: host.For, reverse: host.Block) -> tuple[host.Block, host.Block]:
    """The replay, which starts with the `firsts`, and the reverse sweep. Both may have other rows of the history."""
    draft, body = history.draft, loop.body
    found = (life for at, _ in saves_in(history, body) if (life := _life(draft, body, at)))
    lives = list({(life.birth.at, life.birth.buffer): life for life in found}.values())
    if not lives:
        return (*firsts, loop), reverse
    rows, starts, direct = dict[str, tuple[str, int]](), list[host.Statement](), [[own] for own in body]
    for life in lives:
        slot, margin = life.save.operands[1].buffer, history.margins.get(life.save.operands[1].buffer, 0)
        rows[slot] = slot, max(0, life.places[-1].turn - margin)
        history.margins[slot] = margin + rows[slot][1] - life.birth.turn
        for place in (life.birth, *life.places):
            row = shifted(life.save.operands[1], -place.turn)
            if place.at == 0 and place is not life.birth:
                first = replace(row, subscripts=(host.Subscript(margin - place.turn), *row.subscripts[1:]))
                starts.append(replace(life.save, operands=(host.Operand("source", place.buffer), first)))
            nodes = direct[place.at] if body[place.at] is not life.save else []
            is_update = _kind(draft, body[place.at], place.buffer) == "updates"
            side = ("new" if place is life.birth else "old") * is_update
            direct[place.at] = [_in_row(draft, own, place.buffer, row, side) for own in nodes]
    draft.constants += [_ON_ONE_RANK] * (_ON_ONE_RANK not in draft.constants)
    size: Formula = ("mul", 1, *draft.dims[lives[0].save.operands[0].buffer])
    straight = (
        *(own for own in firsts if own not in starts),
        *starts,
        replace(loop, body=tuple(chain.from_iterable(direct))),
    )
    replay = host.If(("and", host.ON_ONE_RANK, ("le", size, _MAX_ELEMENTS)), straight, (*firsts, loop))
    return with_rows((replay,), rows), with_rows(reverse, rows)


def _life(draft: Draft, body: host.Block, at: int) -> _Life | None:
    save, places = body[at], list[_Place]()
    assert isinstance(save, host.Launch)
    if not draft.dims[buffer := save.operands[0].buffer] or buffer in draft.cells:
        return None
    for birth in _followed(body, at, buffer, -1):
        if _kind(draft, body[birth.at], birth.buffer) in ("replaces", "updates"):
            break
        if _kind(draft, body[birth.at], birth.buffer) in ("resets", "moves"):
            return None
        places.insert(0, birth)
    else:
        return None
    places.append(_Place(0, at, buffer))
    for place in _followed(body, at, buffer, 1):
        if (kind := _kind(draft, body[place.at], place.buffer)) in ("changes", "moves"):
            return None
        places += [place] * (kind not in ("replaces", "resets"))
        if kind in ("replaces", "resets", "updates"):
            while _kind(draft, body[places[-1].at], places[-1].buffer) == "passes":
                places.pop()
            return _Life(save, birth, tuple(places))
    return None


def _followed(body: host.Block, start: int, buffer: str, direction: int) -> Iterator[_Place]:
    for count in range(1, _MAX_TURNS * len(body)):
        turn, at = divmod(start + count * direction, len(body))
        node = body[at]
        other = (
            {node.first: node.second, node.second: node.first}.get(buffer, buffer)
            if isinstance(node, host.Swap)
            else buffer
        )
        yield _Place(turn, at, buffer if direction > 0 else other)
        buffer = other


def _kind(draft: Draft, node: host.Statement, buffer: str) -> str:
    """What a statement does to a buffer. One that `updates` it could store all of it to another instead."""
    inside = [own for own in host.walk((node,)) if buffer in buffers_of(own)]
    operands = [
        own for launch in inside if isinstance(launch, host.Launch) for own in launch.operands if own.buffer == buffer
    ]
    if not inside or (isinstance(node, host.Swap) and not node.is_reshaped):
        return "passes"
    if isinstance(node, host.Allocate | host.Fill):
        return "resets"
    if any(not isinstance(own, host.Launch) for own in inside) or any(own.is_reshaped for own in operands):
        return "moves"
    if buffer not in draft.writes((node,)):
        return "reads"
    if not isinstance(node, host.Launch) or len(operands) > 1 or operands[0].subscripts:
        return "changes"
    stage, name = draft.stages[node.kernel], operands[0].accessor
    return "replaces" if name in stage.overwritten else "updates" if out_of_place(draft, node, name) else "changes"


def _in_row(draft: Draft, node: host.Statement, buffer: str, row: host.Operand, side: str) -> host.Statement:
    """With the row in the place of the buffer. A launch that updates it takes the row for its "old" or "new" side."""
    if not isinstance(node, host.Launch):
        return host.map_blocks(node, lambda block: tuple(_in_row(draft, own, buffer, row, side) for own in block))
    names = [own.accessor for own in node.operands if own.buffer == buffer]
    if side and f"{names[0].removesuffix(OLD)}{OLD}" not in draft.stages[node.kernel].modes:
        split = out_of_place(draft, node, names[0])
        assert split is not None
        node = split

    def operand(own: host.Operand) -> host.Operand:
        if own.buffer != buffer or (side and own.accessor.endswith(OLD) != (side == "old")):
            return own
        return replace(own, buffer=row.buffer, subscripts=(row.subscripts[0], *(own.subscripts or row.subscripts[1:])))

    return replace(node, operands=tuple(map(operand, node.operands)))
