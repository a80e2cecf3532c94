"""Kernels for a replay. One prints nothing, stores only what is needed, and may store elsewhere than it loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from krn.compiler.gradients.draft import Draft
from krn.compiler.passes.updates import updates_in
from krn.compiler.program import host, trees
from krn.dsl import tree
from krn.dsl.traverse import Part, rewrite, rewrite_inside, uses, walk

OLD = ".old"  # ends the name of the accessor that `out_of_place` adds


def without_stores(draft: Draft, launch: host.Launch, dead: frozenset[str]) -> host.Launch:
    """Without its prints, and as far as can be without its stores to these accessors."""
    kernel = draft.stages[launch.kernel].kernel
    if (key := ("sliced", kernel, dead)) not in draft.made:
        draft.made[key] = _sliced(kernel, dead)
    number = draft.number(draft.made[key], is_primal=True)
    operands = (own for own in launch.operands if own.accessor in draft.stages[number].modes)
    return replace(launch, kernel=number, operands=tuple(operands))


def out_of_place(draft: Draft, launch: host.Launch, name: str) -> host.Launch | None:
    """It loads an accessor's old contents through another, and stores all of the new ones. None if it cannot."""
    stage = draft.stages[launch.kernel]
    is_shared = any(own.name == name for own in updates_in(stage.instance.prepared.body))
    if not stage.is_primal or stage.modes[name] != "readwrite" or is_shared:
        return None
    if (key := ("out of place", stage.kernel, name)) not in draft.made:
        draft.made[key] = _split(stage.kernel, name)
    if name not in draft.stages[number := draft.number(draft.made[key], is_primal=True)].overwritten:
        return None
    old = next(replace(own, accessor=name + OLD) for own in launch.operands if own.accessor == name)
    return (
        replace(launch, kernel=number, operands=(*launch.operands, old))
        if draft.made[key] is not stage.kernel
        else None
    )


def _split(kernel: tree.Kernel, name: str) -> tree.Kernel:
    """The kernel itself, unless all its stores are plain and come after its loads."""
    both = next(own for own in kernel.parameters if isinstance(own, tree.Accessor) and own.name == name)
    views = [own for own in kernel.body if isinstance(own, tree.LetView) and trees.root_of(own.view) is both]
    body = tuple(own for own in kernel.body if own not in views)
    whole = trees.substitute(body, dict.fromkeys((own.accessor for own in views), both))
    stores = [own for own in walk(body) if isinstance(own, tree.Assign) and trees.root_of(own.target) is both]
    is_passed = any(isinstance(own, tree.Whole | tree.Row) and own.accessor is both for own in walk(body))
    is_bordered = all(own.accessor.mode == "read" for own in views)
    if is_passed or not is_bordered or _sees_own_stores(replace(kernel, body=whole), both) or kernel.group:
        return kernel
    old, new = replace(both, name=name + OLD, mode="read"), replace(both, mode="write")

    def change(part: Part) -> Part | None:
        if isinstance(part, tree.Assign) and part in stores:
            span, type_, loaded = part.span, part.target.type, trees.substitute(part.target, {both: old})
            value = trees.substitute(part.value, {both: old})
            value = tree.Chain(span, type_, loaded, (tree.Link(span, type_, part.op, value),)) if part.op else value
            return tree.Assign(span, trees.substitute(part.target, {both: new}), value)
        return old if part is both else None

    if any(own.op and (own is not stores[0] or own not in body) for own in stores):  # it may load what was stored
        return kernel
    if any(list(walk(own.target)).count(both) > 1 or trees.changed_in(own.target) for own in stores):
        return kernel
    body = rewrite(kernel.body, change)
    parameters = *(new if own is both else own for own in kernel.parameters), old
    return kernel if old in trees.changed_in(body) else replace(kernel, parameters=parameters, body=body)


def _sliced(kernel: tree.Kernel, dead: frozenset[str]) -> tree.Kernel:
    accessors = [own for own in kernel.parameters if isinstance(own, tree.Accessor) and own.name in dead]
    # A store through another name, or by a function, stays.
    views = {trees.root_of(part) for part in walk(kernel.body) if isinstance(part, tree.Whole | tree.Row)}
    dropped = {own for own in accessors if own not in views and not _sees_own_stores(kernel, own)}
    functions: dict[tree.Function, tree.Function] = {}

    def statements(block: tree.Block) -> Iterator[tree.Statement]:
        for node in block:
            is_store = isinstance(node, tree.Assign | tree.Contribute) and trees.root_of(node.target) in dropped
            if not (is_store or isinstance(node, tree.Print)):
                yield trees.with_blocks(node, [tuple(statements(own)) for own in trees.blocks_of(node)])
            else:
                yield from (tree.Discard(node.span, own) for own in _effects(node))

    def silent(part: Part) -> Part | None:
        if not isinstance(part, tree.Call | tree.Invoke) or not _prints(function := part.function):
            return None
        if function not in functions:
            functions[function] = replace(function, body=rewrite(tuple(statements(function.body)), silent))
        return replace(rewrite_inside(part, silent), function=functions[function])

    if not dropped and not _prints(kernel):
        return kernel
    body = rewrite(tuple(statements(kernel.body)), silent)
    changes: dict[trees.Named, trees.Named] = {
        own: replace(own, mode="read") for own in dropped - trees.changed_in(body) if own.mode == "readwrite"
    }
    parameters = tuple(own for own in kernel.parameters if own not in dropped or uses(body, {own}))
    parameters, body = trees.substitute((parameters, body), changes)
    return replace(kernel, parameters=parameters, body=body)


def _sees_own_stores(kernel: tree.Kernel, accessor: tree.Accessor) -> bool:
    """Whether a load may come after a store to it."""
    is_stored = False
    for node in kernel.body:
        is_plain = isinstance(node, tree.Assign | tree.Contribute)
        parts = list(walk(node))
        targets = [own.target for own in parts if isinstance(own, tree.Assign | tree.Contribute)]
        stores = sum(trees.root_of(own) is accessor for own in targets)
        if parts.count(accessor) > stores and (is_stored or (stores and not is_plain)):
            return True
        is_stored |= stores > 0
    return False


def _effects(node: tree.Statement) -> Iterator[tree.Expr]:
    """Its outermost calls and the like, which may change something else."""
    found: list[tree.Expr] = []

    def visit(part: Part) -> Part | None:
        if part is not node and isinstance(part, tree.Expr) and trees.changed_in(part) | _collectives(part):
            found.append(part)
            return part
        return None

    rewrite(node, visit)
    return iter(found)


def _collectives(root: tree.Expr) -> set[object]:
    """Each is a barrier too."""
    return {part for part in walk(root) if isinstance(part, tree.Collective)}


def _prints(routine: tree.Kernel | tree.Function) -> bool:
    parts = list(walk(routine.body))
    called = {part.function for part in parts if isinstance(part, tree.Call | tree.Invoke)}
    return any(isinstance(part, tree.Print) for part in parts) or any(map(_prints, called))
