"""Forward mode: each launch also computes its tangents, under the same control flow.

The tangent of a buffer that is not varied is zero, and is written out only where paths meet or a slice is changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.compiler.gradients.activity import Active, Activity
from krn.compiler.gradients.draft import Draft
from krn.compiler.gradients.routines import inlined
from krn.compiler.gradients.stages import derivative_of
from krn.compiler.program import host


class Tangents:
    def __init__(self, draft: Draft, given: Mapping[str, str]) -> None:
        """`given` has where some parameters' tangents are."""
        self._draft, self._activity, self.names = draft, Activity(draft), dict(given)

    def of(self, buffer: str) -> str:
        return self._draft.derivative_of(buffer, self.names)

    def zeros(self, buffers: Active) -> host.Block:
        return tuple(host.Fill(self.of(name)) for name in sorted(buffers))

    def block(
        self, block: host.Block, varied: Active, useful: Active, ends: Active, at_break: tuple[Active, Active]
    ) -> host.Block:
        """Afterwards each buffer that is in `ends` and `useful` has its tangent. `at_break` has the same two."""
        activity, out = self._activity, list[host.Statement]()
        afterwards = [useful]
        for node in reversed(block[1:]):
            afterwards.insert(0, activity.useful((node,), afterwards[0], at_break[1]))
        for node, later in zip(block, afterwards, strict=False):
            after = activity.varied((node,), varied)
            match node:
                case host.Allocate():
                    out += node, host.Allocate(self.of(node.buffer), node.dims)
                case host.Swap() if {node.first, node.second} & after & later:
                    out += node, replace(node, first=self.of(node.first), second=self.of(node.second))
                case host.Launch():
                    out += self._launch(node, varied, after & later)
                case host.If():
                    branches = (self.block(own, varied, later, after, at_break) for own in host.blocks_of(node))
                    out.append(host.If(node.condition, *branches))
                case host.For() | host.Loop():
                    inside = activity.useful_in(node, later)
                    out += self.zeros((after - varied) & inside)
                    out.append(replace(node, body=self.block(node.body, after, inside, after, (after, later))))
                case host.Jump():
                    return *out, *self.zeros((at_break[0] - varied) & at_break[1]), node
                case _:
                    out.append(node)
            varied = after
        return *out, *self.zeros((ends - varied) & useful)

    def _launch(self, launch: host.Launch, varied: Active, active: Active) -> host.Block:
        draft = self._draft
        if not (changed := [own for own in draft.changed(launch) if own.buffer in active]):
            return (launch,)
        sliced = frozenset(own.buffer for own in changed if own.subscripts) - varied
        sources = frozenset[str]().union(*(self._activity.sources(launch, own) for own in changed))
        inputs = [own for own in draft.arguments(launch) if own.buffer in varied and own.accessor in sources]
        routine = draft.stages[launch.kernel].tangent(
            *(frozenset(own.accessor for own in it) for it in (inputs, changed))
        )
        scalars, operands = dict(launch.scalars), {own.accessor: own for own in launch.operands}
        for own in (*inputs, *changed):
            if own.accessor in scalars:
                scalars[derivative_of(own.accessor)] = self.names[own.buffer]
            else:
                operands[derivative_of(own.accessor)] = replace(own, buffer=self.of(own.buffer))
        body = inlined(draft, routine, scalars, operands, launch.loops)
        return *self.zeros(sliced), *(_at(own, launch) for own in body)


def _at(node: host.Statement, launch: host.Launch) -> host.Statement:
    """A fault is reported at the primal's launch."""
    return replace(node, span=launch.span) if isinstance(node, host.Launch) else node
