"""Moves the reset of a cell into an earlier block of one work-item, so that it needs no launch of its own.

for ... {                           total = 0.0;
    total = 0.0;                    for ... {
    over (...) { total += ...; }        over (...) { total += ...; }
    x[k] = total;                       x[k] = total;  total = 0.0;
}                                   }
"""

from __future__ import annotations

from dataclasses import replace

from krn.compiler.program import trees
from krn.compiler.program.grouping import may_share_a_kernel
from krn.compiler.program.names import Names
from krn.dsl import tree

_MAX_DISTANCE = 64  # in statements


def merge_resets(block: tree.Block, names: Names) -> tree.Block:
    return _Mover(names).block(block)[0]


def _is_resets(node: tree.Statement) -> bool:
    return isinstance(node, tree.Over) and not node.domain and all(isinstance(own, trees.Reset) for own in node.body)


class _Mover:
    def __init__(self, names: Names) -> None:
        self.names = names

    def block(self, block: tree.Block, repeats: bool = False) -> tuple[tree.Block, list[tree.Over]]:
        """Also gives the resets that now end a loop's body, and so must come before the loop too."""
        out: list[tree.Statement] = []
        for node in block:
            if isinstance(node, tree.For | tree.While):
                body, before = self.block(node.body, "continue" not in trees.jumps_from(node.body))
                out += *before, replace(node, body=body)
            else:
                out.append(trees.with_blocks(node, [self.block(inner)[0] for inner in trees.blocks_of(node)]))
        before, at = [], 0
        while at < len(out):
            stage = out[at]
            if isinstance(stage, tree.Over) and _is_resets(stage):
                earlier = list(reversed(range(max(0, at - _MAX_DISTANCE), at)))
                later = list(reversed(range(at + 1, len(out)))) if repeats and len(out) <= _MAX_DISTANCE else []
                left = []
                for reset in stage.body:
                    if (target := self.target(reset, out, earlier + later, at)) is None:
                        left.append(reset)
                        continue
                    host = out[target]
                    assert isinstance(host, tree.Over)
                    out[target] = replace(host, body=(*host.body, reset))
                    before += [replace(stage, body=(reset,))] * (target > at)
                out[at : at + 1] = [replace(stage, body=tuple(left))] * bool(left)
                at -= not left
            at += 1
        return tuple(out), before

    def target(self, reset: tree.Statement, block: list[tree.Statement], places: list[int], start: int) -> int | None:
        """The first of these places that can take the reset, unless the cell is used on the way there."""
        cells = self.names.roots(reset)
        for at in places:
            node = block[at]
            if isinstance(node, tree.Over) and not node.domain and (at < start or not _is_resets(node)):
                return at if may_share_a_kernel(self.names, trees.names_in((node, reset))) else None
            if not isinstance(node, tree.Alias) and not cells.isdisjoint(self.names.roots(node)):
                break
        return None
