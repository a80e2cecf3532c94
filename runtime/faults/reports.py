"""Turns the numbers in a fault record into a report."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from krn.compiler.formula import Values
from krn.compiler.program import host
from krn.compiler.program.guards import message_of
from krn.compiler.records import FaultRecord
from krn.compiler.reports import OTHER_LABEL, Party, Text, program_note, wording
from krn.compiler.signature import PAST_TENSE, AccessorParameter, Signature
from krn.dsl.arithmetic import COMPARISONS
from krn.dsl.errors import excerpt
from krn.runtime.faults.fault import KernelFault, Point

if TYPE_CHECKING:
    from krn.runtime.compiled.launch_shape import LaunchShape

# In a program: its name, its statement, and the values of the enclosing loops' variables.
Where: TypeAlias = tuple[str, host.Launch | host.Guard, tuple[int, ...]] | None


def work_item(number: int, launch_shape: LaunchShape) -> Point:
    """The work-item with this row-major number."""
    item: list[int] = []
    for begin, end in reversed(launch_shape.domain):
        number, offset = divmod(number, end - begin)
        item.insert(0, begin + offset)
    return launch_shape.work_item(item)


def outside_label(index: Point, shape: Point) -> str:
    for axis, (position, extent) in enumerate(zip(index, shape, strict=False)):
        if not 0 <= position < extent:
            return f"axis {axis}: {position} is not in 0..{extent}"
    return ""


def element_text(name: str | None, index: tuple[object, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else str(name)


def report(launch_shape: LaunchShape, record: FaultRecord, rank: int, device: str) -> KernelFault:
    signature = launch_shape.signature
    site = signature.sites[record.site]
    evidence = record.evidence(site.evidence)
    index, shape, rest = evidence[: site.axes], evidence[site.axes : 2 * site.axes], evidence[2 * site.axes :]
    item = work_item(record.item, launch_shape)
    slots: dict[object, object] = {Party.ITEM: item, **dict(enumerate(evidence))}
    if site.kind == "race":
        other, other_item = signature.sites[rest[1]], work_item(rest[0], launch_shape)
        slots |= {Party.OTHER_ITEM: other_item, Party.OTHER_DID: PAST_TENSE[other.access]}

    def filled(text: Text) -> str:
        return "".join(piece if isinstance(piece, str) else str(slots[piece]) for piece in text)

    message, labels = wording(site)
    label = next(own for own in labels if COMPARISONS[own.test](slots.get(own.left, 0), slots.get(own.right, 0)))
    has_element = site.name is not None and site.kind not in ("assert", "division-by-zero", "stack-full")
    fault = KernelFault(
        kind=site.kind,
        message=f"kernel {signature.name} {filled(message)}",
        kernel=signature.name,
        name=site.name,
        access=site.access,
        index=index if has_element else None,
        shape=shape if has_element else None,
        item=item,
        file=site.span.source.name,
        line=site.span.line,
        column=site.span.column,
        count=record.count,
        rank=rank,
        device=device,
        excerpt=excerpt(site.span, filled(label.text)),
    )
    if site.kind != "race":
        return fault
    return replace(
        fault,
        other_item=other_item,
        other_access=other.access,
        other_line=other.span.line,
        other_column=other.span.column,
        excerpt=f"{fault.excerpt}\n{excerpt(other.span, filled(OTHER_LABEL))}",
    )


def placed(fault: KernelFault, where: Where) -> KernelFault:
    """With a last note that says where in a program it was."""
    if where is None:
        return fault
    program, statement, counters = where
    pieces = program_note(program, statement.span, statement.loops)
    note = "".join(piece + number for piece, number in zip(pieces, (*map(str, counters), ""), strict=True))
    names = (name for name, _ in statement.loops)
    return replace(fault, notes=(*fault.notes, note), loops=dict(zip(names, counters, strict=True)))


def failed_guard(program: str, guard: host.Guard, values: Values, rank: int, device: str) -> KernelFault:
    span = guard.span
    fault = KernelFault(
        kind=guard.kind,
        message=f"program {program}: {message_of(guard, values)}",
        kernel=program,
        file=span.source.name,
        line=span.line,
        column=span.column,
        rank=rank,
        device=device,
        excerpt=excerpt(span),
    )
    return placed(fault, (program, guard, tuple(values[name] for _, name in guard.loops)))


def unwritten_total(signature: Signature, accessor: AccessorParameter) -> KernelFault:
    span = accessor.span
    return KernelFault(
        kind="uninitialized",
        message=f"kernel {signature.name} reduces onto {accessor.name}, which has never been written",
        kernel=signature.name,
        name=accessor.name,
        access="read",
        index=(),
        shape=(),
        file=span.source.name,
        line=span.line,
        column=span.column,
        excerpt=excerpt(span, "its old value counts"),
        notes=("make it with krn.zeros or krn.full, or leave the argument out",),
    )
