"""Turns the numbers in a fault record into a report."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from krn.compiler.records import FaultRecord
from krn.compiler.signature import PAST_TENSE, AccessorParameter, Signature, Site
from krn.dsl.errors import excerpt
from krn.runtime.faults.fault import KernelFault, Point

if TYPE_CHECKING:
    from krn.runtime.compiled.geometry import Geometry


def work_item(number: int, geometry: Geometry) -> Point:
    """The work-item with this row-major number."""
    item: list[int] = []
    for begin, end in reversed(geometry.domain):
        number, offset = divmod(number, end - begin)
        item.insert(0, begin + offset)
    return geometry.work_item(item)


def outside_label(index: Point, shape: Point) -> str:
    for axis, (position, extent) in enumerate(zip(index, shape, strict=False)):
        if not 0 <= position < extent:
            return f"axis {axis}: {position} is not in 0..{extent}"
    return ""


def element_text(name: str | None, index: tuple[object, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else str(name)


def report(geometry: Geometry, record: FaultRecord, rank: int, device: str) -> KernelFault:
    signature = geometry.signature
    site = signature.sites[record.site]
    evidence = record.evidence(site.evidence)
    index, shape, rest = evidence[: site.axes], evidence[site.axes : 2 * site.axes], evidence[2 * site.axes :]
    message, label = _explain(site, index, shape, rest)
    has_element = site.name is not None and site.kind not in ("assert", "division-by-zero", "stack-full")
    fault = KernelFault(
        kind=site.kind,
        message=f"kernel {signature.name} {message}",
        kernel=signature.name,
        name=site.name,
        access=site.access,
        index=index if has_element else None,
        shape=shape if has_element else None,
        item=work_item(record.item, geometry),
        file=site.span.source.name,
        line=site.span.line,
        column=site.span.column,
        count=record.count,
        rank=rank,
        device=device,
        excerpt=excerpt(site.span, label),
    )
    return _with_other_party(fault, geometry, *rest[:2]) if site.kind == "race" else fault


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


def _explain(site: Site, index: Point, shape: Point, rest: Point) -> tuple[str, str]:
    """What the kernel did, and the label for the caret."""
    did = f"{PAST_TENSE[site.access]} {element_text(site.name, index)}"
    if site.is_slice:
        did = f"took the span {element_text(site.name, (*index[:-1], f'{index[-1]}..{rest[0]}'))}"
    match site.kind:
        case "out-of-bounds":
            label = outside_label(index[:-1] if site.is_slice else index, shape)
            if site.is_slice and not label:
                label = "it ends before it begins" if rest[0] < index[-1] else f"it is not within 0..{shape[-1]}"
            return f"{did}, but {site.name} has shape {shape}", label
        case "outside-window":
            return f"{did}, which is outside this work-item's window", f"not in the window declared for {site.name}"
        case "division-by-zero":
            return "divided an integer by zero", "the divisor is 0"
        case "assert":
            return f"failed an assert{f': {site.message}' if site.message else ''}", "this is false"
        case "stack-full":
            return f"pushed onto {site.name}, which is full at {rest[0]} items", "nothing tests whether this fitted"
        case "uninitialized":
            return f"{did}, which has never been written", "nothing has written this element"
        case "race":
            return did, "nothing orders this with the access below"


def _with_other_party(fault: KernelFault, geometry: Geometry, item: int, number: int) -> KernelFault:
    site, other = geometry.signature.sites[number], work_item(item, geometry)
    element = element_text(fault.name, fault.index or ())
    return replace(
        fault,
        message=f"kernel {fault.kernel} has a race on {element}: work-item {fault.item} {PAST_TENSE[fault.access]} it "
        f"and work-item {other} {PAST_TENSE[site.access]} it",
        other_item=other,
        other_access=site.access,
        other_line=site.span.line,
        other_column=site.span.column,
        excerpt=f"{fault.excerpt}\n{excerpt(site.span, f'work-item {other} {PAST_TENSE[site.access]} it here')}",
    )
