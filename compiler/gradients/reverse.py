"""Reverse mode for blocks: a forward sweep that saves old values, and a reverse sweep of the launches' adjoints.

A branch that has a loop or a temporary is replayed: the forward sweep saves only what it starts from, and the reverse
sweep runs both of its sweeps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from krn.compiler.formula import names_in
from krn.compiler.gradients.activity import Active
from krn.compiler.gradients.cotangents import Cotangents
from krn.compiler.gradients.draft import Draft, variables_set
from krn.compiler.gradients.moves import whole
from krn.compiler.gradients.pruning import Live, Pruner
from krn.compiler.gradients.routines import inlined
from krn.compiler.gradients.rows import Row
from krn.compiler.gradients.stages import derivative_of
from krn.compiler.gradients.tape import Frame, Pair, Tape
from krn.compiler.program import host


class Sweeps(ABC):
    def __init__(self, draft: Draft, cotangents: Cotangents) -> None:
        self.draft, self.cotangents = draft, cotangents
        # Inside a loop that writes one row of them in a turn. Neither kind is ever stale.
        self.frozen = frozenset[str]()  # all that is read of them has its last value
        self.logged: dict[str, Row] = {}  # each statement's store is undone

    @abstractmethod
    def loop(self, loop: host.For | host.Loop, varied: Active, frame: Frame) -> Pair: ...

    def writes(self, block: host.Block) -> set[str]:
        """What it makes stale."""
        return self.draft.writes(block) - self.frozen - self.logged.keys()

    def pruned(self, block: host.Block, live: Live = frozenset(), later: host.Block = ()) -> tuple[host.Block, Live]:
        """Of a reverse sweep or a replay. Also gives what it needs."""
        live = live.union(self.cotangents.names.values())
        return Pruner(self.draft, frozen=self.frozen).block(block, live, later=later)

    def block(
        self, block: host.Block, varied: Active, frame: Frame, originals: Mapping[str, str] | None = None
    ) -> Pair:
        """`originals` has, for some buffers, another that keeps their first contents."""
        cotangents, along = self.cotangents, self.cotangents.varied_along(block, varied)
        untouched, firsts = dict(originals or {}), []
        for node in block:
            firsts.append({whole(name): whole(original) for name, original in untouched.items()})
            untouched = {name: own for name, own in untouched.items() if name not in self.draft.writes((node,))}
        forward, backward = list[host.Block](), list[host.Statement]()
        for at, node in reversed(list(enumerate(block))):
            cotangents.keep_only(along[at + 1])
            forth, back = self._logging(node, along[at], frame, firsts[at])
            forward.append((*frame.allocations(), *forth))
            backward += back
        cotangents.keep_only(varied)
        allocations = [own for own in block if isinstance(own, host.Allocate)]
        again = allocations if frame.tape.turn is not None else []  # for what is restored
        start = (*again, *(new for own in allocations for new in cotangents.allocation(own)))
        return tuple(node for part in reversed(forward) for node in part), (*start, *backward)

    def _logging(
        self, node: host.Statement, varied: Active, frame: Frame, firsts: dict[host.Operand, host.Operand]
    ) -> Pair:
        if isinstance(node, host.If) and _is_flat(node) and not self.cotangents.passes_through(node):
            return self._branch(node, varied, frame)
        return self.undoing((node,), self._statement(node, varied, frame, firsts), frame)

    def undoing(self, block: host.Block, sweeps: Pair, frame: Frame) -> Pair:
        """The block's sweeps, which also put back the logged rows that it stores to."""
        forth, back = sweeps
        for name in sorted(self.logged.keys() & self.draft.writes(block)):
            save, restore = frame.tape.kept(name, self.logged[name])
            forth, back = (*save, *forth), (*restore, *back, *restore * (name in self.draft.writes(back)))
        return forth, back

    def _statement(
        self, node: host.Statement, varied: Active, frame: Frame, firsts: dict[host.Operand, host.Operand]
    ) -> Pair:
        is_active = not self.cotangents.passes_through(node)
        if is_active and isinstance(node, host.For | host.Loop):
            return self.loop(node, varied, frame)
        frame.overwritten(self.writes((node,)))
        frame.copies |= firsts
        match node:
            case host.Swap() if is_active:
                return (node,), self.cotangents.swap(node)
            case host.Launch() if is_active:
                return self._launch(node, varied, frame)
            case host.If() if is_active:
                entry, branches, states = dict(self.cotangents.state), [], []
                for block in host.blocks_of(node):
                    self.cotangents.state = dict(entry)
                    branches.append(self.replayed(block, varied))
                    states.append(self.cotangents.state)
                return self.from_old_values((node,), (self._joined(node, branches, states),), frame)
        return (node,), ()

    def replayed(self, block: host.Block, varied: Active) -> host.Block:
        """Both of its sweeps."""
        forth, back = self.block(block, varied, Frame(Tape(self.draft)))
        return *forth, *back

    def from_old_values(self, forth: host.Block, back: host.Block, frame: Frame, given: Live = frozenset()) -> Pair:
        """The reverse sweep first restores what it needs to how it was before `forth`, but for what is `given`."""
        back, needed = self.pruned(back)
        saves, restores = frame.restored(needed - given)
        frame.stale |= self.writes(back) & self.writes(forth)
        return (*saves, *forth), (*restores, *back)

    def _joined(self, node: host.If, branches: list[host.Block], states: list[dict[str, str]]) -> host.If:
        cotangents, target = self.cotangents, self.cotangents.met(*states)
        for at, cotangents.state in enumerate(states):
            branches[at] += cotangents.brought_to(target)
        return host.If(node.condition, *branches)

    def _branch(self, node: host.If, varied: Active, frame: Frame) -> Pair:
        changed = set(variables_set((node,)))
        frame.overwritten(changed)
        saves, restores = frame.restored(names_in(node.condition))
        frame.overwritten(changed)
        entry, pairs, states, frames = dict(self.cotangents.state), [], [], [frame.branch(), frame.branch()]
        for block, inner in zip(host.blocks_of(node), frames, strict=True):
            self.cotangents.state = dict(entry)
            pairs.append(self.block(block, varied, inner))
            states.append(self.cotangents.state)
        frame.overwritten(self.writes((node,)))
        frame.stale = frames[0].stale | frames[1].stale | changed
        back = self._joined(node, [own for _, own in pairs], states)
        return (*saves, host.If(node.condition, *(own for own, _ in pairs))), (*restores, back)

    def _launch(self, launch: host.Launch, varied: Active, frame: Frame) -> Pair:
        if (plan := self.cotangents.launch(launch, varied)) is None:
            return (launch,), ()
        draft, stage = self.draft, self.draft.stages[launch.kernel]
        needs = stage.derivatives.adjoint(plan.inputs, plan.outputs, plan.fresh).needs
        saves, operands = list[host.Statement](), {derivative_of(name): own for name, own in plan.operands.items()}
        loads = list[host.Statement]()
        for operand in (own for own in launch.operands if own.accessor in needs):
            save, load, operands[operand.accessor] = self._old(operand, frame)
            saves += save
            loads += load
        routine = stage.adjoint(plan.inputs, plan.outputs, plan.fresh)
        back = *plan.before, *inlined(draft, routine, dict(launch.scalars), operands), *plan.after
        back, needed = self.pruned(back)
        more, restores = frame.restored(needed - draft.dims.keys())
        return (*saves, *more, launch), (*loads, *restores, *back)

    def _old(self, operand: host.Operand, frame: Frame) -> tuple[host.Block, host.Block, host.Operand]:
        """A slot's shape must hold for all turns, and where the launch is skipped. Else all of the buffer is saved."""
        dims = self.draft.dims[operand.buffer]
        axes = zip(operand.subscripts, dims, strict=False)
        is_row = all(own.end is None or (own.begin, own.end) == (0, dim) for own, dim in axes)
        if is_row and not operand.is_reshaped:
            save, copy = frame.old(operand)
            return save, (), copy
        if operand.is_reshaped and frame.tape.turn is not None:  # a row of a history cannot be reshaped
            save, restore = frame.restored([operand.buffer])
            return save, restore, operand
        save, copy = frame.old(whole(operand.buffer))
        subscripts = (*copy.subscripts[: len(copy.subscripts) - len(dims)], *operand.subscripts)
        return save, (), replace(operand, buffer=copy.buffer, subscripts=subscripts)


def _is_flat(node: host.If) -> bool:
    return not any(isinstance(own, host.Allocate | host.For | host.Loop) for own in host.walk((node,)))
