"""Gives a launch one accessor for two operands that are the same elements, so that each has its own derivative."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from krn.compiler.gradients.draft import Draft
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.fusion.context import either
from krn.compiler.program.regions import are_same
from krn.compiler.program.trees import unused_name
from krn.dsl import tree
from krn.dsl.mistakes import mistake


def without_aliases(draft: Draft, block: host.Block) -> host.Block:
    out: list[host.Statement] = []
    for node in block:
        if isinstance(node, host.Launch) and node.aliased:
            if program := draft.stages[node.kernel].ruled:
                message = f"`{program.name}` has no derivative where two of its arguments may be the same elements"
                raise mistake(message, node.span, "pass a second buffer")
            out += _cases(draft, node, frozenset())
        else:
            out.append(host.map_blocks(node, lambda inner: without_aliases(draft, inner)))
    return tuple(out)


def _cases(draft: Draft, launch: host.Launch, apart: frozenset[frozenset[str]]) -> host.Block:
    """`apart` has the pairs of accessors that are known to be."""
    modes = draft.stages[launch.kernel].modes
    for first, second in combinations(launch.operands, 2):
        pair = frozenset((first.accessor, second.accessor))
        kinds = {modes[name] for name in pair}
        is_plain = kinds != {"read"} and kinds <= {"read", "write", "readwrite"}
        if first.buffer == second.buffer and is_plain and pair not in apart:
            same = Facts({}).simplified(are_same(draft.region(first), draft.region(second)))
            together = _cases(draft, _merged(draft, launch, first, second), apart) if same != 0 else ()
            return either(same, together, _cases(draft, launch, apart | {pair}) if same != 1 else ())
    return (replace(launch, aliased=False),)


def _merged(draft: Draft, launch: host.Launch, first: host.Operand, second: host.Operand) -> host.Launch:
    stage = draft.stages[launch.kernel]
    kernel, pair = stage.kernel, (first.accessor, second.accessor)
    name = unused_name(first.accessor, {own.name for own in (*kernel.parameters, *kernel.symbols)})
    if (key := ("merged", kernel, pair)) not in draft.made:
        views = [own for own in kernel.parameters if isinstance(own, tree.Accessor) and own.name in pair]
        both = replace(views[0], name=name, mode="readwrite", borders=(), window=None)
        parameters = (both if own is views[0] else own for own in kernel.parameters if own is not views[1])
        lets = (tree.LetView(own.span, own, tree.Whole(own.span, both)) for own in views)
        draft.made[key] = replace(kernel, parameters=tuple(parameters), body=(*lets, *kernel.body))
    operands = (replace(own, accessor=name) if own is first else own for own in launch.operands if own is not second)
    return replace(launch, kernel=draft.number(draft.made[key], is_primal=True), operands=tuple(operands))
