"""Where the reverse sweep has each buffer's cotangent.

A cotangent that is known to be zero has no contents, and one that equals a caller's seed is read from there. Either
is written out only when a launch must change it in place, or where paths meet that disagree.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

from krn.compiler.gradients.activity import Active, Activity
from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.jumps import as_counted, may_jump
from krn.compiler.gradients.moves import moved, whole
from krn.compiler.gradients.rows import launches_on, rows_in
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.regions import are_disjoint

State = dict[str, str]  # for each buffer whose cotangent may not be zero: the buffer that holds that


@dataclass(frozen=True)
class Transposed:
    """How to call a launch's adjoint; see `kernels.Derivatives`."""

    inputs: frozenset[str]
    outputs: frozenset[str]
    fresh: frozenset[str]
    operands: dict[str, host.Operand]  # of the cotangents, by the kernel's parameters
    before: host.Block
    after: host.Block


def is_counted(loop: host.For | host.Loop) -> bool:
    return isinstance(loop, host.For) and not may_jump(loop.body, "break")


class Cotangents:
    def __init__(self, draft: Draft, results: Mapping[str, str]) -> None:
        """`results` has the buffers for some cotangents."""
        self._draft, self.activity = draft, Activity(draft)
        self.names, self.state = dict(results), State()
        self._written_once = frozenset[str]()

    def of(self, buffer: str) -> str:
        return self._draft.derivative_of(buffer, self.names)

    def allocation(self, node: host.Allocate) -> host.Block:
        return (replace(node, buffer=self.names[node.buffer]),) if node.buffer in self.names else ()

    def owned(self, buffer: str) -> host.Block:
        """Puts it in its own buffer."""
        holder, self.state[buffer] = self.state.get(buffer), self.of(buffer)
        if holder is None:
            return (host.Fill(self.of(buffer)),)
        own = self.of(buffer)
        return () if holder == own else (moved(self._draft, "copy", whole(holder), whole(own), self._draft.dims[own]),)

    def met(self, first: State, second: State) -> State:
        """The state that both can be brought to."""
        names = sorted({*first, *second})
        return {name: first[name] if first.get(name) == second.get(name) else self.of(name) for name in names}

    def brought_to(self, target: State) -> host.Block:
        out = [node for name, holder in target.items() if self.state.get(name) != holder for node in self.owned(name)]
        assert self.state == target
        return tuple(out)

    def keep_only(self, varied: Active) -> None:
        self.state = {name: holder for name, holder in self.state.items() if name in varied}

    def passes_through(self, node: host.Statement) -> bool:
        """Whether its adjoint does nothing."""
        return self._draft.writes((node,)).isdisjoint(self.state)

    def varied_along(self, block: host.Block, varied: Active) -> list[Active]:
        """Before each statement, and after the last."""
        return list(accumulate(block, lambda own, node: self.activity.varied((node,), own), initial=varied))

    def swap(self, node: host.Swap) -> host.Block:
        pairs = (node.first, node.second), (node.second, node.first)
        holders = {name: self.state.pop(name) for name, _ in pairs if name in self.state}
        owned = [name for name, holder in holders.items() if holder == self.names.get(name)]
        self.state |= {new: self.of(new) if old in owned else holders[old] for old, new in pairs if old in holders}
        return (replace(node, first=self.of(node.first), second=self.of(node.second)),) if owned else ()

    def launch(self, launch: host.Launch, varied: Active) -> Transposed | None:
        """None if no cotangent flows back."""
        draft, activity, stage = self._draft, self.activity, self._draft.stages[launch.kernel]
        changed = draft.changed(launch)
        outputs = [own for own in changed if own.buffer in self.state]
        replaced = [own for own in outputs if activity.replaces(launch, own)]
        wanted = {own.accessor for own in outputs if own not in replaced}
        wanted = wanted.union(*(activity.sources(launch, own) for own in outputs))
        inputs = [own for own in draft.arguments(launch) if own.buffer in varied and own.accessor in wanted]
        apart = [own for at, own in enumerate(inputs) if self._may_overlap(own, inputs[:at], changed)]
        sharing = [own.buffer for own in dict.fromkeys((*inputs, *outputs)) if own not in apart]
        unset = [own for own in inputs if own.buffer not in self.state and own not in apart]
        alone = [own for own in unset if not own.subscripts and sharing.count(own.buffer) == 1]
        fresh = _names([*apart, *alone, *(own for own in unset if own in changed)])
        if once := [own for own in inputs if own.buffer in self._written_once and own in outputs]:
            rest = [own for own in inputs if own not in once]
            if not rest or stage.derivatives.adjoint(_names(rest), _names(outputs), fresh).changes.isdisjoint(
                _names(once)
            ):
                inputs = rest
        if not inputs:
            self.keep_only(frozenset(self.state) - {own.buffer for own in replaced})
            return None
        changes = stage.derivatives.adjoint(_names(inputs), _names(outputs), fresh).changes
        self.state |= {own.buffer: self.of(own.buffer) for own in alone}
        stored = (own for own in (*inputs, *outputs) if own not in outputs or own.accessor in changes)
        before, after = [node for own in stored for node in self.owned(own.buffer)], list[host.Statement]()
        operands = {own.accessor: replace(own, buffer=self.state[own.buffer]) for own in (*inputs, *outputs)}
        for own in apart:
            target = operands[own.accessor]
            dims = draft.shape_of(launch, own) if own in launch.operands else draft.dims[target.buffer]
            term = draft.buffer(f"d_{own.accessor}", draft.elements[target.buffer], dims)
            operands[own.accessor] = whole(term)
            before += draft.allocation(term)
            after.append(moved(draft, "add", whole(term), target))
        self.keep_only(frozenset(self.state) - {own.buffer for own in replaced if own not in inputs})
        return Transposed(_names(inputs), _names(outputs), fresh, operands, tuple(before), tuple(after))

    def _may_overlap(self, operand: host.Operand, others: list[host.Operand], changed: list[host.Operand]) -> bool:
        """What a launch changes overlaps nothing."""
        alike = [
            own for own in others if own.buffer == operand.buffer and own not in changed and operand not in changed
        ]
        if not operand.subscripts:
            return bool(alike)
        return any(Facts({}).simplified(are_disjoint(*map(self._draft.region, (own, operand)))) != 1 for own in alike)

    @contextmanager
    def in_loop(self, loop: host.For, varied: Active) -> Iterator[tuple[Active, State]]:
        """Gives what is varied at the start of any turn, and the state that each reversed turn starts and ends in.

        Where each turn stores to a new row of an array that is not varied, no cotangent flows into the old contents. So
        the seed need not be cleared, or copied.
        """
        outer, draft, once = self._written_once, self._draft, set()
        repeated = tuple(own for own in host.walk(loop.body) if isinstance(own, host.For | host.Loop))
        for buffer, row in rows_in(draft, loop).items():
            launches = launches_on(loop.body, buffer)
            modes = [
                draft.stages[it.kernel].modes[own.accessor]
                for it in launches
                for own in it.operands
                if own.buffer == buffer
            ]
            is_stored_once = [own for own in modes if own != "read"] == ["write"] and buffer not in draft.writes(
                repeated
            )
            once |= {buffer} if row.direction and is_stored_once and buffer not in varied else set()
        self._written_once = outer | once
        inside, entry = self.activity.varied_in(loop, varied), dict(self.state)
        steady = entry
        while True:
            self.state = dict(steady)
            self._flow(loop.body, inside)
            if steady == (steady := self.met(steady, self.state)):
                break
        self.state = entry
        yield inside, steady
        self.state, self._written_once = dict(steady), outer

    def _flow(self, block: host.Block, varied: Active) -> None:
        """Changes the state as the block's reverse does."""
        along = self.varied_along(block, varied)
        for node, before, after in reversed(list(zip(block, along, along[1:], strict=False))):
            self.keep_only(after)
            match node:
                case _ if self.passes_through(node):
                    pass
                case host.Swap():
                    self.swap(node)
                case host.Launch():
                    self.launch(node, before)
                case host.If():
                    entry = dict(self.state)
                    self._flow(node.then, before)
                    first, self.state = self.state, entry
                    self._flow(node.otherwise, before)
                    self.state = self.met(first, self.state)
                case host.For() if is_counted(node):
                    with self.in_loop(node, before):
                        pass
                case host.For() | host.Loop():
                    self._flow(as_counted(self._draft, node, "turns.counted"), before)
        self.keep_only(varied)


def _names(operands: list[host.Operand]) -> frozenset[str]:
    return frozenset(own.accessor for own in operands)
