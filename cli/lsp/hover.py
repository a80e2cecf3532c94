"""What is known of the name under the cursor: its declaration and type, its footprint, and its checks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache

from krn.cli.lsp.document import Document
from krn.cli.lsp.outline import Definition, Position, holds, start_of, text_of
from krn.compiler.formula import evaluate
from krn.compiler.instance import Instance
from krn.compiler.modules import instance_of
from krn.compiler.signature import Box, Site
from krn.dsl import tree
from krn.dsl.errors import CompileError
from krn.dsl.limits import deep_recursion
from krn.dsl.source import Span

_EXAMPLE_SIZE, _EXAMPLE_INTEGER = 1024, 2  # for shape symbols, and for integer parameters


def hover(document: Document, position: Position) -> str:
    """In Markdown; empty if there is nothing to say."""
    found = document.definition_at(position)
    parts = []
    if found:
        owner, definition = found
        declaration = _code(text_of(definition.declaration))
        is_bare = definition.declaration is definition.span
        parts += [declaration, definition.kind * is_bare, _as_text(owner.outline.doc(definition))]
    try:
        with deep_recursion():
            parts += _analysed(document, position, found[1] if found else None)
    except CompileError:
        pass  # which is among the diagnostics
    return "\n\n".join(filter(None, parts))


def _code(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}krn\n{text}\n{fence}"


def _as_text(comment: str) -> str:
    """Code between backticks stays code, and no other mark is read as Markdown."""
    return re.sub(r"(`[^`]*`)|([\\*_<>\[\]#|~`&])", lambda match: match[1] or f"\\{match[2]}", comment)


@lru_cache(maxsize=8)
def _instances(document: Document) -> list[tuple[list[tree.Node], tuple[Instance, ...], bool]]:
    """For each kernel or program: its nodes, with those of all it calls; its kernels; whether its types are a guess."""
    module = document.module
    if isinstance(module, CompileError):
        return []
    found = []
    for name, header in sorted(module.kernels.items(), key=lambda item: item[1].is_program):
        if node := next(module.trials(name), None):
            is_generic = bool(header.type_parameters) or any(own.kind == "const" for own in header.parameters)
            instance = instance_of(node)
            kernels = (instance,) if isinstance(instance, Instance) else instance.kernels
            found.append((list(_nodes(node, set())), kernels, is_generic))
    return found


def _nodes(value: object, seen: set[int]) -> Iterator[tree.Node]:
    if isinstance(value, tuple):
        for item in value:
            yield from _nodes(item, seen)
    elif is_dataclass(value) and type(value).__module__ == tree.__name__ and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, tree.Node):
            yield value
        for field in fields(value):
            yield from _nodes(getattr(value, field.name), seen)


def _analysed(document: Document, position: Position, definition: Definition | None) -> list[str]:
    """From the first kernel that uses the code at the cursor."""

    def is_here(span: Span) -> bool:
        return span.source.name == str(document.path) and holds(span, position)

    for nodes, kernels, is_generic in _instances(document):
        here = [node for node in nodes if is_here(node.span)]
        values = [node for node in here if isinstance(node, tree.Typed | tree.Variable | tree.Accessor)]
        if not values:
            continue
        node = min(values, key=lambda own: (own.span.end_line - own.span.line, len(own.span.text)))
        verdicts = (entry for kernel in kernels for entry in kernel.explain(None))
        sites = [entry for entry in verdicts if entry[0].span.source.name == str(document.path)]
        parts = []
        if not isinstance(node, tree.Accessor):
            parts.append(f"`{node.span.text}` has the type `{node.type}`{', for one choice of types' * is_generic}.")
        accessor = node.accessor if isinstance(node, tree.Element) else node
        if isinstance(accessor, tree.Accessor) and definition and definition.name == accessor.name:
            users = [own for own in kernels if any(site.span == node.span for site in own.signature.sites)]
            parts += [_footprint(kernel, accessor) for kernel in (users or kernels * (len(kernels) == 1))[:1]]
        if isinstance(node, tree.Accessor):
            sites = [entry for entry in sites if entry[0].name == node.name]
        else:
            sites = [entry for entry in sites if start_of(entry[0].span) == start_of(node.span)]
        return [*parts, "\n".join(dict.fromkeys(_verdict(*entry) for entry in sites))]
    return []


def _verdict(site: Site, proved: bool, reason: str) -> str:
    what = f"`{site.span.text}`, {' '.join(filter(None, [site.access, site.kind]))}"
    return f"- **{'proved' if proved else 'checked'}**: {what}{': ' * bool(reason)}{_as_text(reason)}"


def _footprint(instance: Instance, accessor: tree.Accessor) -> str:
    """By example: what one work-item or group in the middle of the domain touches."""
    signature = instance.signature
    if not any(
        (own.span, own.name) == (accessor.span, accessor.name) and own.mode != "push" and own.dims
        for own in signature.accessors
    ):
        return ""
    values = dict.fromkeys(sorted(signature.shaping), _EXAMPLE_INTEGER) | dict.fromkeys(
        signature.symbols, _EXAMPLE_SIZE
    )
    part = []
    for bounds, size in zip(signature.domain, signature.group or (1,) * len(signature.domain), strict=True):
        begin, end = (evaluate(bound, values) for bound in bounds)
        if end - begin < size:
            return ""
        first = begin + (end - begin) // size // 2 * size
        part.append((first, first + size))
    footprint = instance.footprints(values, tuple(part))[accessor.name]
    uses = [
        f"{verb} {', '.join(f'`{accessor.name}[{_box(box)}]`' for box in boxes)}"
        for verb, boxes in (("reads", footprint.reads), ("writes", footprint.writes))
        if boxes
    ]
    given = ", ".join(f"{name} = {value}" for name, value in values.items())
    who = f"{'the group at' if signature.group else 'work-item'} ({_box(tuple(part))})" if part else "the kernel"
    return f"**Footprint**{f' with {given}' * bool(given)}: {who} {' and '.join(uses) or 'does not touch it'}."


def _box(box: Box) -> str:
    return ", ".join(str(begin) if end == begin + 1 else f"{begin}..{end}" for begin, end in box)
