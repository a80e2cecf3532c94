"""Dead code elimination, by the liveness of buffers and variables. A kernel also loses its stores to dead buffers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from krn.compiler.formula import Formula, names_in
from krn.compiler.gradients.activity import swapped
from krn.compiler.gradients.draft import Draft, formulas_of
from krn.compiler.gradients.faults import Faults
from krn.compiler.gradients.slicing import without_stores
from krn.compiler.program import host
from krn.compiler.program.lifetimes import buffers_of

Live = frozenset[str]


@dataclass(frozen=True)
class Pruner:
    draft: Draft
    faults: Faults | None = None  # if the code runs for the first time, so that its faults and prints count
    frozen: Live = frozenset()  # buffers that already hold all that it would store to them

    def block(
        self, block: host.Block, live: Live, at_break: Live = frozenset(), later: host.Block = ()
    ) -> tuple[host.Block, Live]:
        """Also gives what is live before it. Its scope goes on with `later`."""
        out, used = list[host.Statement](), {name for own in host.walk(later) for name in buffers_of(own)}
        for node in reversed(block):
            if isinstance(node, host.Allocate) and node.buffer not in used:
                live -= {node.buffer}
                continue
            kept, live = self._statement(node, live, at_break)
            live = live.union(*(names_in(*formulas_of(own)) for own in kept))
            used.update(name for own in host.walk(kept) for name in buffers_of(own))
            out += kept
        return tuple(reversed(out)), live

    def _statement(self, node: host.Statement, live: Live, at_break: Live) -> tuple[host.Block, Live]:
        match node:
            case host.Set():
                return (node,) * (node.name in live), live - {node.name}
            case host.Fetch() if node.name in live:
                return (node,), live - {node.name} | {node.cell}
            case host.Guard() if self._keeps_guards:
                return (node,), live
            case host.Allocate():
                return (node,), live - {node.buffer}
            case host.Fill():
                return (node,) * (node.buffer in live), live - {node.buffer}
            case host.Swap() if {node.first, node.second} & live:
                return (node,), swapped(live, node)
            case host.Launch():
                return self._launch(node, live)
            case host.Jump():
                return (node,), at_break
            case host.If(condition):
                (then, first), (rest, second) = (self.block(own, live, at_break) for own in host.blocks_of(node))
                return (host.If(condition, then, rest),) * bool(then or rest), first | second
            case host.For() | host.Loop():
                return self._loop(node, live)
        return (), live

    @property
    def _keeps_guards(self) -> bool:
        """A replay may see other data, where updates have rounded in another order. Its slices must still fit."""
        return self.faults is not None or self.draft.waits

    def _loop(self, loop: host.For | host.Loop, after: Live) -> tuple[host.Block, Live]:
        inside = list(host.walk(loop.body))
        is_noticed = self._keeps_guards and any(isinstance(own, host.Guard) for own in inside)
        launches = (own for own in inside if isinstance(own, host.Launch))
        is_noticed = is_noticed or any(self._is_noticed(own) != 0 for own in launches)
        if not is_noticed and (after - self.frozen).isdisjoint(self.draft.writes(loop.body)):
            return (), after
        own = {loop.name} if isinstance(loop, host.For) else set()
        head = after if own else frozenset()
        while True:
            body, live = self.block(loop.body, head, after)
            if live - own <= head:
                return (replace(loop, body=body),) * bool(body or not own), head
            head |= live - own

    def _is_noticed(self, launch: host.Launch) -> Formula:
        return self.faults.is_noticed(launch) if self.faults else 0

    def _launch(self, launch: host.Launch, live: Live) -> tuple[host.Block, Live]:
        stage, changed = self.draft.stages[launch.kernel], self.draft.changed(launch)
        dead = [own for own in changed if own.buffer not in live or own.buffer in self.frozen]
        is_noticed = self._is_noticed(launch)
        if dead == changed and is_noticed == 0:
            return (), live
        launch = launch if self.faults else replace(launch, loops=())  # which only a fault's report needs
        if is_noticed == 0 and stage.is_primal:
            launch = without_stores(self.draft, launch, frozenset(own.accessor for own in dead))
        modes = self.draft.stages[launch.kernel].modes
        replaced = [own for own in changed if own not in dead and own.accessor in stage.overwritten]
        read = (
            own for own in launch.operands if modes[own.accessor] not in ("write", "reduce") and own not in replaced
        )
        live = live - {own.buffer for own in replaced if not own.subscripts} | {own.buffer for own in read}
        if dead == changed and is_noticed != 1:
            return (host.If(is_noticed, (launch,)),), live | names_in(*formulas_of(launch))
        return (launch,), live
