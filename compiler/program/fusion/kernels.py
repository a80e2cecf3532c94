"""Makes a kernel, and the arguments of its launch, from IR in a program's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from krn.compiler import arguments, ir
from krn.compiler.formula import Formula
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.program import host
from krn.compiler.program.fusion.binding import Bounds, Names, buffers_in, with_memories
from krn.compiler.signature import AccessorParameter, Signature, Site, ValueParameter, Variant
from krn.compiler.traverse import MemoryAccess, accesses_in, rewrite, used_in, variables_in
from krn.dsl.source import Span
from krn.dsl.types import I64, U64, Mode


@dataclass(frozen=True)
class Assembled:
    kernel: ir.Kernel  # prepared, with memories of its own that keep the names
    signature: Signature  # as the lowering gives one
    scalars: tuple[tuple[str, Formula], ...]  # see `host.Launch`
    operands: tuple[host.Operand, ...]


def assemble(
    names: Names, name: str, span: Span, axes: Sequence[ir.Var], domain: Sequence[Bounds], body: ir.Block
) -> Assembled:
    """Its parameters are what the code uses. A buffer that it writes must have only one view in it, without borders."""
    buffers = buffers_in(body, ir.Load, ir.Store, ir.Reduce, ir.Atomic)
    loaded, stored = buffers_in(body, ir.Load, ir.Atomic), buffers_in(body, ir.Store, ir.Atomic)
    extents = [extent for memory in buffers for extent in memory.extents]
    used: set[object] = {*used_in(body), *variables_in(*extents, *(end for bounds in domain for end in bounds))}
    used |= {own.place.memory for own in accesses_in(body)}
    passed = [own for own in names.values if own in used]
    # A whole dimension or a shape symbol is never negative, which helps the analysis and the scheduler.
    scalars = (own for own in passed if isinstance(own, ir.Var) and own.type == I64)
    symbols = [own for own in scalars if own in extents or names.values[own][0] in names.symbols]
    accessors, memories = [], {}
    for memory in buffers:
        view = names.views[memory]
        mode: Mode = "read" if memory not in stored else "readwrite" if memory in loaded else "write"
        mode = "reduce" if view.reduction else mode
        op, identity = view.reduction or (None, None)
        dims = tuple(map(formula_of, memory.extents))
        accessors.append(AccessorParameter(memory.name, mode, view.element, dims, view.borders, op, identity, (), span))
        memories[memory] = replace(memory, writable=mode != "read")
    body, sites = _with_sites(with_memories(body, memories), span)
    values = [ValueParameter(own.name, names.values[own][1]) for own in passed if own not in symbols]
    signature = Signature(
        name=name,
        span=span,
        parameters=(*accessors, *values),
        symbols=tuple(own.name for own in symbols),
        domain=tuple((formula_of(begin), formula_of(end)) for begin, end in domain),
        group=None,
        local_arrays=(),
        sites=sites,
        prints=(),
        shaping=frozenset(),
    )
    own_axes = tuple(_axis(number, *own) for number, own in enumerate(zip(axes, domain, strict=True)))
    parts = (var for axis in own_axes for var in (axis.part_begin, axis.part_end))
    kernel = ir.Kernel(
        name=name,
        span=span,
        block=arguments.block_of(signature, Variant()),
        scalars=(ir.Var(arguments.LAUNCH_ID, U64), *(own for own in passed if isinstance(own, ir.Var)), *parts),
        buffers=tuple(memories.values()),
        axes=own_axes,
        group=None,
        body=body,
        sizes=tuple(symbols),
    )
    operands = (host.Operand(own.name, names.views[own].buffer, names.views[own].subscripts) for own in buffers)
    return Assembled(kernel, signature, tuple((own.name, names.values[own][0]) for own in passed), tuple(operands))


def _axis(number: int, var: ir.Var, bounds: Bounds) -> ir.Axis:
    others = arguments.part_begin(number), arguments.part_end(number), f"{var.name}_local", f"{var.name}_group"
    return ir.Axis(var, *bounds, *(ir.Var(name, I64) for name in others))


def _with_sites(body: ir.Block, span: Span) -> tuple[ir.Block, tuple[Site, ...]]:
    """The analysis follows only the accesses that have one. No check stands at any."""
    sites: list[Site] = []

    def numbered(statement: ir.Statement) -> ir.Block:
        if not isinstance(statement, MemoryAccess) or (
            isinstance(statement, ir.Reduce) and not statement.place.indices
        ):
            return (statement,)
        memory, access = statement.place.memory, "read" if isinstance(statement, ir.Load) else "write"
        if memory.space != ir.Space.BUFFER:
            return (replace(statement, place=replace(statement.place, site=None)),)
        sites.append(Site("out-of-bounds", span, memory.name, access, len(memory.extents)))  # type: ignore[arg-type]
        return (replace(statement, place=replace(statement.place, site=len(sites) - 1)),)

    return rewrite(body, numbered), tuple(sites)


def structure_of(made: Assembled) -> object:
    """Equal for two kernels that differ only in their names and lines. Their parameters then agree in order."""
    numbers: dict[object, int] = {}

    def described(node: Any) -> object:
        if isinstance(node, tuple):
            return tuple(described(own) for own in node if not isinstance(own, ir.Line))
        if isinstance(node, ir.Const) or type(node).__module__ != ir.__name__ or not is_dataclass(node):
            return node
        if isinstance(node, ir.Var | ir.Memory | ir.Label):
            if node in numbers:
                return numbers[node]
            numbers[node] = len(numbers)
        skipped = "name" if isinstance(node, ir.Var | ir.Memory | ir.Label) else ""
        parts = (getattr(node, own.name) for own in fields(node) if own.name != skipped)
        return type(node), *(
            repr(own) if isinstance(node, ir.Memory) and own is node.values else described(own) for own in parts
        )

    kernel, signature = made.kernel, made.signature
    order = [name for name, _ in made.scalars]
    values = [(order.index(own.name), own.type) for own in signature.parameters if isinstance(own, ValueParameter)]
    arguments_ = (own.place.memory for own in accesses_in(kernel.body) if own.place.memory.space == ir.Space.ARGUMENT)
    reductions = repr([(own.reduce_op, own.identity) for own in signature.accessors])
    code = described((kernel.scalars, kernel.sizes, kernel.buffers, kernel.axes, kernel.body))
    return code, tuple(values), tuple(order.index(own.name) for own in arguments_), reductions
