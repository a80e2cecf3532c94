"""A kernel as the initialisers and expressions that the host code takes. See host/model.h."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from krn.backends.cfamily.names import Names, string
from krn.backends.export.formulas import c_text
from krn.backends.export.variants import Built, Exported
from krn.compiler import arguments
from krn.compiler.formula import Formula, describe
from krn.compiler.printing import pieces_of
from krn.compiler.signature import PAST_TENSE, AccessorParameter, Site, ValueParameter
from krn.dsl.errors import excerpt
from krn.dsl.layout import layout_of, offset_of, size_of
from krn.dsl.types import F32, U64, Array, Scalar

_WRAPPER_NAMES = {"ctx", "block", "arguments", "integers", "call"}


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items)) or 0}}}"


def fields(**values: object) -> str:
    """An initialiser that leaves out what is zero."""
    return braced(f".{name} = {'true' if value is True else value}" for name, value in values.items() if value)


def _letter(type_: Scalar) -> str:
    if type_.is_float:
        return "f" if type_ == F32 else "d"
    return "b" if type_.kind == "bool" else "u" if type_ == U64 else "i"


def _site(site: Site) -> str:
    return fields(
        kind=string(site.kind),
        name=string(site.name),
        did=string(PAST_TENSE[site.access]),
        message=string(site.message),
        excerpt=string(excerpt(site.span)),
        gutter=len(f" {site.span.line}"),
        axes=site.axes,
        is_slice=site.is_slice,
        evidence=string("".join(map(_letter, site.evidence))),
    )


class Tables:
    def __init__(self, kernel: Exported) -> None:
        self.exported, self.signature = kernel, kernel.signature
        self.block = kernel.variants[0].arguments.block
        names = Names()
        names.used |= _WRAPPER_NAMES
        wishes = [*(own.name for own in self.signature.parameters), *self.signature.symbols]
        # A prefix keeps them clear of the macros and functions of the C library.
        self.names = {name: names.fresh(f"the_{name}") for name in wishes}
        self.values = [own for own in self.signature.parameters if isinstance(own, ValueParameter)]

    def sites(self) -> list[str]:
        is_checked = any(own.variant.checked or own.variant.full for own in self.exported.variants)
        return list(map(_site, self.signature.sites)) if is_checked else []

    def prints(self) -> list[str]:
        lines = map(pieces_of, self.signature.prints)
        return [
            braced(braced([string(text), f"'{_letter(type_)}'" if type_ else 0]) for text, type_ in pieces)
            for pieces in lines
        ]

    def accessors(self) -> list[str]:
        return [
            fields(
                name=string(own.name),
                axes=len(own.dims),
                element_bytes=size_of(own.element),
                alignment=layout_of(own.element).alignment,
                is_written=own.mode != "read",
                may_be=sum(1 << i for i, j in self.exported.may_be_same if j == number and i < 63),
            )
            for number, own in enumerate(self.signature.accessors)
        ]

    def pointers(self, built: Built) -> list[str]:
        known = {arguments.FAULTS: fields(role="KRN_FAULTS"), arguments.PRINTS: fields(role="KRN_PRINTS")}
        history = dict(built.arguments.history_bytes)
        for number, name in enumerate(own.name for own in self.signature.accessors):
            known[name] = fields(role="KRN_DATA", accessor=number)
            known[arguments.counters(name)] = fields(role="KRN_COUNTERS", accessor=number)
            known[arguments.history(name)] = fields(
                role="KRN_HISTORY", accessor=number, history_bytes=history.get(name)
            )
        return [known[name] for name in built.arguments.pointers]

    def kernel(self) -> dict[str, object]:
        axes = len(self.signature.domain)
        group = self.signature.group or (1,) * axes
        return {
            "name": string(self.signature.name),
            "axes": axes,
            "group": braced(group),
            "group_size": prod(group),
            "block_bytes": size_of(self.block),
            "ticket_at": offset_of(self.block, arguments.TICKET),
            "bounds_at": offset_of(self.block, arguments.part_begin(0)) if axes else 0,
            "accessor_count": len(self.signature.accessors),
        }

    # The launch function's body

    def _value(self, name: str) -> str:
        stacks = {arguments.capacity(own.name): own.name for own in self.signature.accessors}
        if name in stacks:
            return f"{self.names[stacks[name]]}->capacity"
        return self.names[name] if name in self.signature.symbols else f"(krn_wide){self.names[name]}"

    def formula(self, formula: Formula) -> str:
        return f"krn_clamped({c_text(formula, self._value, {})})"

    def required(self) -> list[tuple[str, str]]:
        """The pointers that the function itself follows: each one's C name, and its own as a literal."""
        followed = [own.name for own in self.values if isinstance(own.type, Array)]
        followed += [own.name for own in self.signature.accessors if own.mode == "push"]
        return [(self.names[name], string(name)) for name in followed]

    def stores(self) -> list[str]:
        lines = []
        for field, type_ in self.block.fields:
            offset = offset_of(self.block, field)
            if field in self.names and isinstance(type_, Array):
                lines.append(f"memcpy((unsigned char *)block + {offset}, {self.names[field]}, {size_of(type_)});")
            elif field in self.names or field.endswith(arguments.capacity("")):
                lines.append(f"KRN_PUT(block, {offset}, {self.names.get(field) or self._value(field)});")
        return lines

    def argument(self, accessor: AccessorParameter) -> str:
        name, shape = self.names[accessor.name], braced(map(self.formula, accessor.dims))
        if accessor.mode == "push":
            return fields(memory=f"{name}->items", shape=shape, size=f"&{name}->size", dropped=f"&{name}->dropped")
        return fields(memory=f"(void *){name}", shape=shape)

    def integers(self) -> list[str]:
        found = [(name, self.names[name], "true") for name in self.signature.symbols]
        for own in self.values:
            if own.name in self.signature.shaping:
                value = self.formula(own.name)
                found.append((own.name, value, "false"))
        for name, dims in self.signature.local_arrays:
            dynamic = (dim for dim in dims if not isinstance(dim, int))
            found += [(f"{describe(dim)} in local array {name}", self.formula(dim), "true") for dim in dynamic]
        return [*(braced([string(name), *rest]) for name, *rest in found), "{NULL, 0, false}"]

    def domain(self) -> str:
        return braced([braced(map(self.formula, bounds)) for bounds in self.signature.domain] or ["{0}"])

    def slopes(self) -> str:
        return braced([braced(map(self.formula, own.slopes)) for own in self.signature.bounds] or ["{0}"])

    def dynamic_local_bytes(self) -> str:
        return self.formula(
            ("max", *dict.fromkeys(own.arguments.dynamic_local_bytes for own in self.exported.variants))
        )
