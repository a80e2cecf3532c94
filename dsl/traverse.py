"""Walks and rewrites the typed tree. Variables and accessors are leaves, and what a node calls is not entered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

from krn.dsl import tree

Part: TypeAlias = tree.Node | tree.Range
Tree = TypeVar("Tree")  # a part, or tuples of them to any depth
_LEAVES = tree.Variable, tree.Accessor, tree.Constant, tree.Function, tree.Kernel, tree.Program


@cache
def _fields_of(kind: Any) -> tuple[str, ...]:
    return (
        () if issubclass(kind, _LEAVES) else tuple(own.name for own in fields(kind) if own.name not in ("span", "type"))
    )


def walk(root: object) -> Iterator[Part]:
    """Each part, before those inside it. The dimensions of a `local` array count as inside its declaration."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, tuple | list):
            pending += reversed(node)
        elif isinstance(node, tree.Node | tree.Range):
            yield node
            pending += [getattr(node, name) for name in reversed(_fields_of(cast(Any, type(node))))]
            if isinstance(node, tree.Local):
                pending.append(node.accessor.dims)


def uses(root: object, names: Collection[tree.Variable | tree.Accessor]) -> bool:
    return any(part in names for part in walk(root))


def rewrite(root: Tree, change: Callable[[Part], Part | None]) -> Tree:
    """From the top down: a part for which `change` gives None is rebuilt from its own parts."""
    if isinstance(root, tuple):
        return cast(Tree, tuple([rewrite(item, change) for item in root]))
    if not isinstance(root, tree.Node | tree.Range):
        return root
    return cast(Tree, change(root) or rewrite_inside(root, change))


def rewrite_inside(node: Tree, change: Callable[[Part], Part | None]) -> Tree:
    parts = {name: rewrite(getattr(node, name), change) for name in _fields_of(cast(Any, type(node)))}
    return cast(Tree, replace(cast(Any, node), **parts)) if parts else node
