"""When a launch must run although its results are not needed: if it may fault or print."""

from __future__ import annotations

from krn.compiler.formula import Formula, substituted
from krn.compiler.gradients.draft import Draft
from krn.compiler.program import host
from krn.compiler.program.facts import Facts, joined, negated
from krn.compiler.signature import SMALL, Signature


class Faults:
    """Knows the loops around the primal's launches, which a forward sweep in segments would hide."""

    def __init__(self, draft: Draft, signature: Signature, body: host.Block) -> None:
        self._draft, self._proofs = draft, dict[object, Formula]()
        integers = (name for name in signature.shaping if name not in signature.symbols)
        ranges = dict.fromkeys(signature.symbols, (0, SMALL)) | dict.fromkeys(integers, (-SMALL, SMALL))
        self._follow(body, Facts(ranges))

    def _follow(self, block: host.Block, facts: Facts) -> None:
        for node in block:
            if isinstance(node, host.Launch):
                key = node.kernel, node.scalars
                self._proofs[key] = joined("and", [self._proofs.get(key, 1), self._proof(node, facts)])
            inner = facts.in_loop(node.name, node.begin, node.end, node.step) if isinstance(node, host.For) else facts
            for own in host.blocks_of(node):
                self._follow(own, inner)

    def _proof(self, launch: host.Launch, facts: Facts) -> Formula:
        return facts.simplified(substituted(self._draft.stages[launch.kernel].is_silent, dict(launch.scalars)))

    def is_noticed(self, launch: host.Launch) -> Formula:
        known = self._proofs.get((launch.kernel, launch.scalars))
        return negated(self._proof(launch, Facts({})) if known is None else known)
