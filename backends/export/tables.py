"""Kernels and their variants, as the constant tables that the host code takes. See host/model.h."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from math import prod

from krn.backends.cfamily.names import string
from krn.backends.export.devices import DeviceCode
from krn.backends.export.text import braced, fields, identifier
from krn.compiler import arguments
from krn.compiler.arguments import Arguments
from krn.compiler.instance import Instance
from krn.compiler.printing import pieces_of
from krn.compiler.reports import OTHER_LABEL, Party, Text, wording
from krn.compiler.signature import PAST_TENSE, Conditions, Signature, Site, Variant
from krn.dsl.errors import excerpt
from krn.dsl.layout import size_of
from krn.dsl.types import U64, Scalar


def _letter(type_: Scalar) -> str:
    if type_.is_float:
        return {"f16": "h", "bf16": "g", "f32": "f", "f64": "d"}[type_.name]
    return "b" if type_.kind == "bool" else "u" if type_ == U64 else "i"


def _table(type_: str, symbol: str, rows: list[str]) -> list[str]:
    return [f"static const {type_} {symbol}[] = {{", *(f"    {row}," for row in rows), "};"] if rows else []


def _slot(slot: int | Party | None) -> str:
    return "KRN_NONE" if slot is None else f"KRN_{slot.name}" if isinstance(slot, Party) else str(slot)


@cache
def _pieces(text: Text) -> str:
    pieces, words = [], ""
    for piece in (*text, None):
        if isinstance(piece, str):
            words += piece
        else:
            pieces.append(braced([string(words), _slot(piece)]))
            words = ""
    return f"(const krn_piece[]){braced(pieces)}"


def _site(site: Site) -> str:
    message, labels = wording(site)
    rows = (braced([_pieces(own.text), int(own.test == "lt"), _slot(own.left), _slot(own.right)]) for own in labels)
    return fields(
        kind=string(site.kind),
        did=string(PAST_TENSE[site.access]),
        message=_pieces(message),
        labels=f"(const krn_label[]){braced(rows)}",
        other_label=site.kind == "race" and _pieces(OTHER_LABEL),
        other_at=site.kind == "race" and 2 * site.axes,
        excerpt=string(excerpt(site.span)),
        gutter=len(f" {site.span.line}"),
        evidence=string("".join(map(_letter, site.evidence))),
    )


def _pointers(signature: Signature, layout: Arguments) -> list[str]:
    known = {arguments.FAULTS: fields(role="KRN_FAULTS"), arguments.PRINTS: fields(role="KRN_PRINTS")}
    history = dict(layout.history_bytes)
    for number, own in enumerate(signature.accessors):
        known[own.name] = fields(role="KRN_DATA", accessor=number)
        known[arguments.counters(own.name)] = fields(role="KRN_COUNTERS", accessor=number)
        known[arguments.history(own.name)] = fields(
            role="KRN_HISTORY", accessor=number, element_bytes=size_of(own.element), history_bytes=history.get(own.name)
        )
    return [known[name] for name in layout.pointers]


@dataclass
class Kernel:
    instance: Instance
    label: str
    conditions: Conditions
    variants: dict[Variant, tuple[str, Arguments]] = field(default_factory=dict)

    @property
    def symbol(self) -> str:
        return f"krn_{self.label}_kernel"


class Tables:
    """Takes each kernel and each variant once, however many launches ask for it."""

    def __init__(self, device: DeviceCode, check: str, fast_math: bool) -> None:
        self.is_checked = check != "off"
        self.base = Variant(full=check == "full", fast_math=fast_math)
        self.lines: list[str] = []
        self.max_pointers = self.max_recalled = 1
        self._device = device
        self._kernels: dict[Instance, Kernel] = {}

    def kernel(self, instance: Instance) -> Kernel:
        if instance not in self._kernels:
            label = f"k{len(self._kernels)}_{identifier(instance.signature.name)}"
            self._add(self._kernels.setdefault(instance, Kernel(instance, label, instance.conditions())))
        return self._kernels[instance]

    def _add(self, kernel: Kernel) -> None:
        signature, stem = kernel.instance.signature, f"krn_{kernel.label}"
        sites = [
            _site(site) if self.base.full or site.kind != "race" else "{0}"
            for site in signature.sites
            if self.is_checked
        ]
        prints = [
            braced(braced([string(text), f"'{_letter(type_)}'" if type_ else 0]) for text, type_ in pieces_of(items))
            for items in signature.prints
        ]
        table = fields(
            name=string(signature.name),
            axes=len(signature.domain),
            has_slopes=bool(signature.bounds),
            group_size=prod(signature.group or ()),
            sites=sites and f"{stem}_sites",
            prints=prints and f"{stem}_prints",
        )
        self.lines += _table("krn_site", f"{stem}_sites", sites)
        self.lines += _table("krn_printed *const", f"{stem}_prints", [f"(const krn_printed[]){own}" for own in prints])
        self.lines.append(f"static const krn_kernel {kernel.symbol} = {table};")

    def variant(self, kernel: Kernel, variant: Variant) -> tuple[str, Arguments]:
        """Its symbol, and how it takes its arguments."""
        if variant not in kernel.variants:
            label = f"{kernel.label}_v{len(kernel.variants)}"
            code, layout = kernel.instance.build(variant)
            table = fields(
                may_fault=variant.full or bool(variant.checked),
                pointer_count=len(layout.pointers),
                pointers=f"krn_{label}_pointers",
                code=braced(self._device.add(label, code)),
            )
            self.lines += _table("krn_pointer", f"krn_{label}_pointers", _pointers(kernel.instance.signature, layout))
            self.lines.append(f"static const krn_variant krn_{label} = {table};")
            self.max_pointers = max(self.max_pointers, len(layout.pointers))
            kernel.variants[variant] = f"krn_{label}", layout
        return kernel.variants[variant]
