"""Activity analysis. A buffer is varied if it may depend on a named input, and useful if an output may depend on it.

Only what is both has a derivative. The blocks are normalised (see `jumps`).
"""

from __future__ import annotations

from krn.compiler.gradients.draft import Draft
from krn.compiler.program import host

Active = frozenset[str]


def swapped(names: Active, swap: host.Swap) -> Active:
    return frozenset({swap.first: swap.second, swap.second: swap.first}.get(name, name) for name in names)


class Activity:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def replaces(self, launch: host.Launch, operand: host.Operand) -> bool:
        """Whether nothing of its buffer's old contents passes into the new ones."""
        depends = self._draft.stages[launch.kernel].derivatives.depends
        return not operand.subscripts and operand.accessor not in depends.get(operand.accessor, (operand.accessor,))

    def sources(self, launch: host.Launch, operand: host.Operand) -> frozenset[str]:
        """The parameters whose old values flow into a changed one."""
        depends = self._draft.stages[launch.kernel].derivatives.depends
        return depends.get(operand.accessor, frozenset({operand.accessor}))

    def varied(self, block: host.Block, varied: Active, at_breaks: set[str] | None = None) -> Active:
        """After it. Adds to `at_breaks`."""
        for node in block:
            match node:
                case host.Allocate() | host.Fill():
                    varied -= {node.buffer}
                case host.Swap():
                    varied = swapped(varied, node)
                case host.Launch() if given := {a.accessor for a in self._draft.arguments(node) if a.buffer in varied}:
                    changed = self._draft.changed(node)
                    varied -= {own.buffer for own in changed if self.replaces(node, own)}
                    varied |= {own.buffer for own in changed if given & self.sources(node, own)}
                case host.If():
                    varied = self.varied(node.then, varied, at_breaks) | self.varied(node.otherwise, varied, at_breaks)
                case host.For() | host.Loop():
                    varied = self.varied_in(node, varied)
                case host.Jump() if at_breaks is not None:
                    at_breaks |= varied
        return varied

    def varied_in(self, loop: host.For | host.Loop, varied: Active) -> Active:
        """At the start of any turn, or at the loop's end."""
        while True:
            found = set[str]()
            if (more := self.varied(loop.body, varied, found) | found) <= varied:
                return varied
            varied |= more

    def useful(self, block: host.Block, useful: Active, at_break: Active = frozenset()) -> Active:
        """Before it."""
        for node in reversed(block):
            match node:
                case host.Allocate() | host.Fill():
                    useful -= {node.buffer}
                case host.Swap():
                    useful = swapped(useful, node)
                case host.Launch() if changed := [own for own in self._draft.changed(node) if own.buffer in useful]:
                    sources = frozenset[str]().union(*(self.sources(node, own) for own in changed))
                    useful -= {own.buffer for own in changed if self.replaces(node, own)}
                    useful |= {own.buffer for own in self._draft.arguments(node) if own.accessor in sources}
                case host.If():
                    useful = self.useful(node.then, useful, at_break) | self.useful(node.otherwise, useful, at_break)
                case host.For() | host.Loop():
                    useful = self.useful_in(node, useful)
                case host.Jump():
                    useful = at_break
        return useful

    def useful_in(self, loop: host.For | host.Loop, after: Active) -> Active:
        """At the start of any turn, or at the loop's end."""
        useful = after
        while not (more := self.useful(loop.body, useful, after)) <= useful:
            useful |= more
        return useful
