"""A derivative leaves a stack as it is, like all else that it is given."""

from __future__ import annotations

from dataclasses import replace

from krn.compiler.gradients.activity import Active
from krn.compiler.gradients.draft import Draft
from krn.compiler.program import host, trees
from krn.dsl import tree
from krn.dsl.mistakes import mistake
from krn.dsl.traverse import Part, rewrite, walk


def without_pushes(draft: Draft, block: host.Block, varied: Active) -> host.Block:
    """Raises `CompileError` if a stack is `varied` at the end, or if anything depends on one."""

    def statement(node: host.Statement) -> host.Statement:
        if not isinstance(node, host.Launch):
            return host.map_blocks(node, lambda inner: tuple(map(statement, inner)))
        stage = draft.stages[node.kernel]
        for own in (own for own in node.operands if stage.modes[own.accessor] == "push"):
            is_varied = own.buffer in varied and bool(stage.derivatives.depends[own.accessor] - {own.accessor})
            kernel = _without(draft.stages[node.kernel].kernel, own.accessor, is_varied)
            operands = tuple(other for other in node.operands if other is not own)
            node = replace(node, kernel=draft.number(kernel, is_primal=True), operands=operands)
        return node

    return tuple(map(statement, block))


def _without(kernel: tree.Kernel, name: str, is_varied: bool) -> tree.Kernel:
    stack = next(own for own in kernel.parameters if own.name == name)

    def change(part: Part) -> Part | None:
        if isinstance(part, tree.Discard) and isinstance(push := part.value, tree.Push) and push.stack is stack:
            return part if is_varied else replace(part, value=push.value)
        return None

    body, uses = rewrite(kernel.body, change), tree.Push | tree.Alloc | tree.Whole
    if left := next((own for own in walk(body) if isinstance(own, uses) and stack in trees.names_in(own)), None):
        why = "a derivative would flow into" if is_varied else "a derivative cannot tell what fits into"
        raise mistake(f"{why} the stack `{name}`", left.span, "fill the stack in a kernel of its own")
    return replace(kernel, parameters=tuple(own for own in kernel.parameters if own is not stack), body=body)
