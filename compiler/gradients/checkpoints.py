"""Loops in reverse, with two-level checkpointing.

    for each segment { save the state; its turns }

    for each segment, backward {
        restore the state
        for each turn { the turn, saving what its adjoints read to a history }
        for each turn, backward { the adjoints }
    }

A segment is as long as makes the checkpoints and the history alike in size, so memory grows as the square root of the
turns. A turn with a loop of its own, or with shapes that change, has only its start in the history, and is replayed.
A loop that breaks first runs once to be counted.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

from krn.compiler.formula import Formula, names_in, substituted
from krn.compiler.gradients.activity import Active
from krn.compiler.gradients.cotangents import State, is_counted
from krn.compiler.gradients.histories import shared
from krn.compiler.gradients.jumps import as_counted
from krn.compiler.gradients.moves import moved, whole
from krn.compiler.gradients.placing import placed
from krn.compiler.gradients.pruning import Live
from krn.compiler.gradients.reverse import Sweeps
from krn.compiler.gradients.rows import Row, early_readers, launches_on, rows_in
from krn.compiler.gradients.slicing import without_stores
from krn.compiler.gradients.tape import Frame, Pair, Tape, rows_of, weight
from krn.compiler.gradients.turns import backward, turn_of, turns_of, value_at
from krn.compiler.program import host
from krn.dsl.errors import CompileError


class Checkpointing(Sweeps):
    def loop(self, loop: host.For | host.Loop, varied: Active, frame: Frame) -> Pair:
        if not isinstance(loop, host.For) or not is_counted(loop):
            return self._breaking(loop, varied, frame)
        cotangents = self.cotangents
        with cotangents.in_loop(loop, varied) as (inside, steady), self._with_rows(loop, inside) as rows:
            start = cotangents.brought_to(steady)
            forth, back = self._counted(loop, inside, steady, rows)
        back, needed = self.pruned(back)
        # The reverse sweep starts from what the loop has left in an array that it fills row by row.
        filled = needed & {name for name, row in rows.items() if row.direction}
        saves, restores = frame.restored(filled)
        frame.overwritten(self.writes((loop,)))
        forth, back = self.from_old_values(forth, back, frame, filled)
        return (*forth, *saves), (*start, *restores, *back)

    def _breaking(self, loop: host.For | host.Loop, varied: Active, frame: Frame) -> Pair:
        draft, turns = self.draft, self.draft.fresh("turns")
        counting = host.Set(turns, 0), replace(loop, body=(*loop.body, host.Set(turns, ("add", turns, 1))))
        counted = as_counted(draft, loop, turns)
        forth, back = self.block(counted, varied, frame)
        frame.overwritten(self.writes((loop,)))
        start = _first_loop(counted)
        if forth == counted and self.pruned(back)[1].isdisjoint(draft.writes(counted[start:])):  # it needs no old value
            return (*counted[:start], *counting), back
        forth, needed = self.pruned(forth, frozenset(draft.writes(forth)), later=forth + back)
        tape, outer = Tape(draft, "first"), draft.writes((loop,)) - self.frozen
        pairs = [tape.kept(name, self.logged.get(name)) for name in sorted(outer & needed - _local(loop))]
        saves, restores = ([node for pair in pairs for node in pair[side]] for side in (0, 1))
        return (*tape.allocations(), *saves, *counting, *restores, *forth), back

    @contextmanager
    def _with_rows(self, loop: host.For, varied: Active) -> Iterator[dict[str, Row]]:
        outer = self.frozen, self.logged
        rows = {name: row for name, row in rows_in(self.draft, loop).items() if name in self.writes((loop,))}
        self.frozen |= {
            name for name, row in rows.items() if row.direction and self._is_settled(loop, name, row, varied)
        }
        self.logged = self.logged | {name: row for name, row in rows.items() if name not in self.frozen}
        yield rows
        self.frozen, self.logged = outer

    def _is_settled(self, loop: host.For, buffer: str, row: Row, varied: Active) -> bool:
        """Whether the reverse sweep can take the array as the loop has left it, and need not store to it again."""
        draft = self.draft
        for launch in launches_on(loop.body, buffer):
            own = frozenset(operand.accessor for operand in draft.changed(launch) if operand.buffer == buffer)
            if own and len(own) < len(draft.changed(launch)):
                sliced = without_stores(draft, launch, own) if draft.stages[launch.kernel].is_primal else launch
                if any(operand.buffer == buffer for operand in draft.changed(sliced)):
                    return False
        for launch in early_readers(draft, loop, buffer, row):
            changed = draft.changed(launch)
            if any(operand.buffer != buffer for operand in changed):
                return False
            inputs = frozenset(own.accessor for own in draft.arguments(launch) if own.buffer in varied)
            outputs = frozenset(own.accessor for own in changed)
            try:
                steps = (
                    draft.stages[launch.kernel].derivatives.adjoint(inputs, outputs, frozenset())
                    if inputs and outputs
                    else None
                )
            except CompileError:  # which is raised later, if a derivative does flow there
                return False
            if steps and any(own.buffer == buffer and own.accessor in steps.needs for own in launch.operands):
                return False
        return True

    def _counted(self, loop: host.For, varied: Active, steady: State, rows: dict[str, Row]) -> Pair:
        draft, changing = self.draft, self.writes(loop.body)
        segment, first, count = (draft.fresh(f"{loop.name}_{name}") for name in ("segment", "first", "turns"))
        part = replace(loop, begin=first, end=value_at(replace(loop, begin=first), count))
        for is_flat in (True, False) if self._is_flat(loop) else (False,):
            self.cotangents.state = dict(steady)
            frame = Frame(history := Tape(draft, "history", turn_of(part)), set(changing))
            forth, back = self.block(loop.body, varied, frame) if is_flat else self._whole_turn(loop, varied, frame)
            back += self.cotangents.brought_to(steady)
            reverse, needed = self.pruned((backward(part, count, back),))
            history.slots = {name: dims for name, dims in history.slots.items() if name in needed}
            if not history.slots and needed.isdisjoint(rows.keys() - self.frozen):
                return (loop,), (backward(loop, turns_of(loop), back),)
            firsts, forth, reverse = shared(history, forth, reverse)
            record, needed = self.pruned((*firsts, replace(part, body=forth)), needed)
            if state := sorted(needed & (changing | draft.writes(loop.body) & self.logged.keys())):
                break

        if record and isinstance(turns_again := record[-1], host.For):
            record, reverse = placed(history, record[:-1], turns_again, reverse)
        checkpoints, copies = Tape(draft, "checkpoints", segment), Tape(draft, "first")
        saves, restores = list[host.Statement](), list[host.Statement]()
        before: host.Block = ()
        for name in state:
            if name in rows and rows[name].direction:
                copy = copies.slot(name, draft.elements[name], draft.dims[name])
                before += (moved(draft, "copy", whole(name), copy),)
                restores.append(self._band(part, count, name, rows[name], copy.buffer))
            else:
                save, restore = checkpoints.kept(name, None if name in rows else self.logged.get(name))
                saves += save
                restores += restore
        turns = turns_of(loop)
        length = _segment_length(turns, weight(draft, checkpoints.slots), weight(draft, history.slots))
        segments = ("div", ("add", turns, length, -1), length)
        size, number = draft.fresh(f"{loop.name}_length"), draft.fresh(f"{loop.name}_segments")
        sizes = host.Set(size, length), host.Set(number, ("div", ("add", turns, size, -1), size))
        done = ("mul", segment, size)
        bounds = host.Set(first, value_at(loop, done)), host.Set(count, ("min", size, ("sub", turns, done)))
        sweep = host.For(segment, 0, number, 1, (*bounds, *saves, part)) if saves else loop
        replay = host.For(segment, ("sub", number, 1), -1, -1, (*bounds, *restores, *record, *reverse))
        allocations = *copies.allocations(), *checkpoints.allocations(segments)
        return (*sizes, *allocations, *before, sweep), (*history.allocations(length), replay)

    def _is_flat(self, loop: host.For) -> bool:
        changing, statements = {loop.name, *self.draft.writes(loop.body)}, list(host.walk(loop.body))
        dims = (dim for own in statements if isinstance(own, host.Allocate) for dim in own.dims)
        return changing.isdisjoint(names_in(*dims)) and not any(
            isinstance(own, host.For | host.Loop) for own in statements
        )

    def _whole_turn(self, loop: host.For, varied: Active, frame: Frame) -> Pair:
        forth, back = self.from_old_values(loop.body, self.replayed(loop.body, varied), frame)
        return self.undoing(loop.body, (forth, back), frame)

    def _band(self, part: host.For, count: str, buffer: str, row: Row, source: str) -> host.Launch:
        """Restores the rows of a segment, and those of the next, which the reverse sweep has stored to since."""
        draft, length = self.draft, self.draft.dims[buffer][row.axis]
        turns: tuple[Formula, ...] = 0, ("sub", ("mul", 2, count), 1)
        ends = zip((row.index, row.indices[-1]), turns[:: row.direction], strict=True)
        low, high = (substituted(index, {part.name: value_at(part, turn)}) for index, turn in ends)
        begin = ("min", ("max", low, 0), length)
        band = host.Subscript(begin, ("min", ("max", ("add", high, 1), begin), length))
        return moved(draft, "copy", rows_of(draft, source, row.axis, band), rows_of(draft, buffer, row.axis, band))


def _first_loop(block: host.Block) -> int:
    return next(at for at, node in enumerate(block) if isinstance(node, host.For))


def _local(loop: host.For | host.Loop) -> Live:
    return frozenset(own.buffer for own in host.walk(loop.body) if isinstance(own, host.Allocate))


def _segment_length(turns: Formula, checkpoint: dict[int, int], turn: dict[int, int]) -> Formula:
    """About sqrt(turns * checkpoint / turn), by one step of Newton's method from a power of two."""
    axes = max((*checkpoint, *turn), default=0)
    sizes = [own.get(axes) for own in (checkpoint, turn)]
    above, below = (own or max(1, (sizes[0] or sizes[1] or 1) // 4) for own in sizes)
    above, below = Fraction(above, below).as_integer_ratio()
    square = turns if above == 1 else ("mul", above, turns)
    square = square if below == 1 else ("div", square, below)
    guess = ("typed", "shl", "i64", 1, ("div", ("bit_length", square), 2))
    return ("max", ("min", ("div", ("add", guess, ("div", square, guess)), 2), turns), 1)
