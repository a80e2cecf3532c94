"""A launch as formulas of its integers: which code it needs, and the fields of its argument block.

Python prints these formulas as a function, and a program's native loop compiles them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from krn.compiler import arguments
from krn.compiler.formula import Formula, Values, evaluate
from krn.compiler.signature import SMALL, AccessorParameter, Addressing, Conditions, Signature, Sizes, Variant, rounded
from krn.compiler.slices import SliceAddress


class Address(NamedTuple):
    """How an accessor's indices map to its pointer."""

    addressing: Addressing
    elements: Formula  # from the pointer to the end of the memory
    origins: tuple[Formula, ...] = ()
    extents: tuple[Formula, ...] = ()
    strides: tuple[Formula, ...] = ()
    offset: Formula | None = None


def dense_address(accessor: AccessorParameter) -> Address:
    return Address("dense", ("mul", 1, *accessor.dims))


def sliced_address(address: SliceAddress, block_extents: tuple[Formula, ...]) -> Address:
    addressing, offset, *axes = address
    return Address(addressing, ("mul", 1, *block_extents), *axes, offset=offset)  # type: ignore[misc]


def clip_names(axis: int) -> tuple[str, str]:
    """Of the bounds of the box that a rank's part lies in."""
    return f"clip.begin{axis}", f"clip.end{axis}"


def _within(formula: Formula, limit: int) -> Formula:
    return ("and", ("ge", formula, -limit), ("le", formula, limit))


def _size_class(size: Formula) -> Formula:
    """Sizes that have the same are rounded to the same."""
    return ("select", ("gt", size, 0), ("bit_length", ("sub", size, 1)), ("sub", ("max", size, -1), 1))


@dataclass(frozen=True)
class LaunchForm:
    """For launches that have work, and whose guards hold."""

    signature: Signature
    conditions: Conditions
    base: Variant  # what no integer bears on
    addresses: Mapping[str, Address]
    is_checked: bool
    is_clipped: bool = False  # it runs only what the domain has of a box

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        return tuple(sorted(self.signature.shaping | set(self.signature.symbols)))

    @cached_property
    def in_range(self) -> Formula:
        """Whether `conditions` apply. If not, take the form that `beyond_range` gives."""
        return ("and", 1, *(_within(name, SMALL) for name in self.scalars))

    def beyond_range(self) -> LaunchForm:
        every_site = frozenset(range(len(self.signature.sites)))
        return replace(self, conditions=Conditions(every_site, pinned=self.scalars, complete=0))

    @cached_property
    def part(self) -> tuple[tuple[Formula, Formula], ...]:
        if not self.is_clipped:
            return self.signature.domain
        axes = ((*bounds, *clip_names(axis)) for axis, bounds in enumerate(self.signature.domain))
        return tuple((("max", begin, low), ("min", end, high)) for begin, end, low, high in axes)

    @cached_property
    def is_empty(self) -> Formula:
        return ("or", 0, *(("le", end, begin) for begin, end in self.part))

    @cached_property
    def fields(self) -> tuple[Formula, ...]:
        """Those of the argument block that lie between the launch's id and the values. Each is an i64."""
        found: dict[str, Formula] = {symbol: symbol for symbol in self.signature.symbols}
        for axis, (begin, end) in enumerate(self.part):
            found |= {arguments.part_begin(axis): begin, arguments.part_end(axis): end}
        for name, address in self.addresses.items():
            found |= {arguments.capacity(name): arguments.capacity(name), arguments.offset(name): address.offset or 0}
            found |= {arguments.origin(name, axis): own for axis, own in enumerate(address.origins)}
            found |= {arguments.extent(name, axis): own for axis, own in enumerate(address.extents)}
            found |= {arguments.stride(name, axis): own for axis, own in enumerate(address.strides)}
        block = arguments.block_of(self.signature, self.addressed).fields
        return tuple(
            found.get(name, name)
            for name, _ in block[1 : len(block) - len(self.signature.parameters) + len(self.signature.accessors)]
        )

    @cached_property
    def facts(self) -> tuple[Formula, ...]:
        """Launches that agree in these can run the same code, if they also agree in the scalars that are pinned."""
        conditions, signature = self.conditions, self.signature
        proofs = (("select", conditions.all_proofs, 1, own) for own, _ in conditions.proofs if self.is_checked)
        found = (
            self.is_small,
            *proofs,
            *(formula for formula, _ in (*conditions.apart, *conditions.overwritten)),
            *(_size_class(name) for name in sorted(signature.sizing) if name not in self.lengths),
            *(("bit_length", ("sub", length, 1)) for length in self.lengths),
            *self._is_cut,
            *(dim for _, dims in signature.local_arrays for dim in dims),
        )
        return tuple(formula for formula in dict.fromkeys(found) if not isinstance(formula, int))

    @cached_property
    def volume(self) -> Formula:
        return ("mul", 1, *self.lengths)

    @cached_property
    def lengths(self) -> tuple[Formula, ...]:
        return tuple(end if begin == 0 else ("sub", end, begin) for begin, end in self.part)

    @cached_property
    def _is_cut(self) -> tuple[Formula, ...]:
        pairs = zip(self.part, self.signature.domain, strict=True)
        return tuple(("or", ("ne", a, c), ("ne", b, d)) if self.is_clipped else 0 for (a, b), (c, d) in pairs)

    @cached_property
    def is_small(self) -> Formula:
        sizes = [dense_address(accessor).elements for accessor in self.signature.accessors]
        sizes += [address.elements for address in self.addresses.values()]
        bounds = (*self.signature.symbols, *(bound for axis in self.signature.domain for bound in axis))
        limits = (*(("le", size, SMALL) for size in sizes), *(_within(bound, SMALL) for bound in bounds))
        return ("and", 1, *dict.fromkeys(limits))

    @cached_property
    def addressed(self) -> Variant:
        addresses = sorted(self.addresses.items())
        return replace(
            self.base,
            addressing=tuple((name, own.addressing) for name, own in addresses if own.addressing != "dense"),
            shifted=frozenset(name for name, own in addresses if own.offset is not None),
        )

    def variant(self, values: Values) -> Variant:
        conditions = self.conditions
        unproved = (sites for formula, sites in conditions.proofs if not evaluate(formula, values))
        return replace(
            self.addressed,
            checked=conditions.checked.union(*unproved) if self.is_checked else frozenset(),
            apart=frozenset(memory for formula, memory in conditions.apart if evaluate(formula, values)),
            split=frozenset(axis for axis, _ in self.signature.quanta if evaluate(self._is_cut[axis], values)),
            small=bool(evaluate(self.is_small, values)),
        )

    def overwritten(self, values: Values) -> frozenset[str]:
        return frozenset(name for formula, name in self.conditions.overwritten if evaluate(formula, values))

    def sizes(self, values: Values, stepping: Mapping[str, int]) -> Sizes:
        """Each of the `stepping` scalars is taken to go up to its number or the longest axis, under one schedule."""
        signature = self.signature
        known = {name: values[name] for name in sorted(signature.sizing) if 0 <= values[name] <= SMALL}
        capped = tuple(name for name in known if name in stepping)
        longest = max((values[name] for name in signature.symbols if name not in stepping), default=1)
        known |= {name: max(known[name], longest, min(stepping[name], SMALL)) for name in capped}
        ends = [dict(values) | {name: (known[name] - 1) * end for name in capped} for end in (0, 1) if capped]
        part = tuple(rounded(max(evaluate(length, own) for own in (values, *ends))) for length in self.lengths)
        return Sizes(
            tuple((name, rounded(value)) for name, value in known.items()),
            part,
            tuple(axis for axis, is_cut in enumerate(self._is_cut) if evaluate(is_cut, values)),
            capped,
            self._shares(values, part[0]) if part else (),
        )

    def _shares(self, values: Values, rows: int) -> tuple[tuple[str, int], ...]:
        """Guesses for the blocks of vectors, by which ragged rows seem as long on any rank as in the whole launch."""
        begin, end = self.signature.domain[0]
        all_rows = max(rounded(evaluate(("sub", end, begin), values)), rows, 1)
        return tuple(
            (arguments.extent(own.name, 0), rounded(evaluate(own.dims[0], values)) * rows // all_rows)
            for own in self.signature.accessors
            if len(own.dims) == 1 and own.mode != "push" and self.addresses[own.name].addressing == "part"
        )
