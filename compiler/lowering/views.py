"""Indexing accessors, spans and fixed arrays, with what the language requires of each access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from krn.compiler import build, ir
from krn.compiler.borders import bordered_index
from krn.compiler.lowering import values
from krn.compiler.lowering.values import Path, Ref, Stored
from krn.compiler.signature import Site
from krn.compiler.writer import Writer
from krn.dsl import tree
from krn.dsl.source import Span
from krn.dsl.types import I64, Array, Border, Filled, Type

Access = Literal["read", "write"]
Window = tuple[tuple[ir.Expr, ir.Expr] | None, ...]


@dataclass(frozen=True)
class View:
    """All of a memory, or a span: the stretch of its last axis from `offset`, at the `leading` indices."""

    name: str
    memory: ir.Memory
    extents: tuple[ir.Expr, ...]
    window: Window | None = None
    borders: tuple[Border | Filled, ...] = ()  # a function's parameter may declare its own
    leading: tuple[ir.Expr, ...] = ()
    offset: ir.Expr | None = None
    row: tuple[ir.Expr, ...] = ()  # the indices that come before those of each access, as written

    @property
    def shape(self) -> tuple[ir.Expr, ...]:
        return self.extents[len(self.row) :]

    def passed_as(self, accessor: tree.Accessor) -> View:
        """A row keeps its buffer's name, since a report gives all the indices. Its borders too are for all of those."""
        if self.row:
            return replace(self, borders=accessor.borders) if len(accessor.borders) == len(self.extents) else self
        return replace(self, name=accessor.name, borders=accessor.borders or self.borders)

    @property
    def has_memory_borders(self) -> bool:
        """Then a later pass maps the indices, and the analysis sees them as written."""
        return self.offset is None and rules_of(self.borders) == self.memory.borders

    def absolute(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(indices) if self.offset is None else (*self.leading, build.add(self.offset, indices[0]))


def rules_of(borders: Sequence[Border | Filled]) -> tuple[Border, ...]:
    return tuple("zero" if isinstance(rule, Filled) else rule for rule in borders)


class _WithFill(Stored):
    """Loads as under `border zero`, and then takes the constant past the edge. In a corner the last axis decides."""

    def __init__(self, stored: Stored, exists: ir.Expr, fills: Sequence[tuple[ir.Expr, Ref]]) -> None:
        """`fills` has a test for being inside an axis, and the element beyond it."""
        super().__init__(stored.out, stored.memory, stored.indices, stored.sites)
        self.exists, self.fills = exists, fills

    def read(self, path: Path, when: ir.Expr) -> ir.Expr:
        value = super().read(path, build.op("and", when, self.exists))
        in_element = path[len(self.memory.extents) - len(self.indices) :]
        for inside, fill in self.fills:
            value = build.select(inside, value, fill.holder.read(in_element, when))
        return self.out.named(self.memory.name, value)


def _inside(indices: Sequence[ir.Expr], extents: Sequence[ir.Expr]) -> list[ir.Expr]:
    return [build.op("inside", index, extent) for index, extent in zip(indices, extents, strict=False)]


def _widened(indices: Sequence[ir.Expr]) -> list[ir.Expr]:
    # A u64 past the i64s turns negative, so it is outside too.
    return [build.cast(index, I64) for index in indices]


def _padded(indices: Sequence[ir.Expr], extents: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    """Evidence for a report. A row is named by its first element."""
    return (*indices, *[build.ZERO] * (len(extents) - len(indices)), *extents)


def element(out: Writer, view: View, written: Sequence[ir.Expr], type_: Type, span: Span, access: Access) -> Ref:
    """An element of a view, or with fewer indices than axes the fixed array that starts there."""
    written, rules = (*view.row, *written), rules_of(view.borders)
    indices = _widened(written)
    row = [build.const(length) for length in type_.shape] if len(indices) < len(view.extents) else []  # type: ignore[union-attr]
    if view.borders:
        valid = [build.op("gt", n, 0) for n, rule in zip(view.extents, rules, strict=True) if rule != "zero"]
    else:
        valid = _inside(indices, view.extents)
    # A function may declare a row that is longer than what it was given.
    valid += [build.op("le", length, n) for length, n in zip(row, view.extents[len(indices) :], strict=True)]
    site = Site("out-of-bounds", span, view.name, access, len(view.extents))
    allowed, number = out.require(site, build.all_of(valid), _padded(written, view.extents))
    sites: dict[str, int] = {access: number}
    if access == "read" and view.memory.writable:
        sites["write"] = out.site(replace(out.sites[number], access="write"))

    fills, exists = _fills(out, view, indices), list[ir.Expr]()
    if not view.has_memory_borders:
        for axis, rule in enumerate(rules[: len(indices)]):
            indices[axis], is_there = bordered_index(out, rule, indices[axis], view.extents[axis])
            exists.append(is_there)
    absolute = view.absolute(indices)
    if view.window:
        allowed = build.op("and", allowed, _in_window(out, view, absolute, row, span, access))
    stored = Stored(out, view.memory, absolute, sites)
    if fills:
        return Ref(_WithFill(stored, build.all_of(exists), fills), type_, when=allowed)
    return Ref(stored, type_, when=build.all_of([allowed, *exists]))


def _fills(out: Writer, view: View, indices: Sequence[ir.Expr]) -> list[tuple[ir.Expr, Ref]]:
    """From the first axis with a `fill` on, since a later `zero` decides a corner."""
    element, found = view.memory.element, list[tuple[ir.Expr, Ref]]()
    for rule, inside in zip(view.borders, _inside(indices, view.extents), strict=False):
        if isinstance(rule, Filled):
            found.append((inside, values.constant(out, "fill", element, rule.value)))
        elif rule == "zero" and found:
            found.append((inside, values.computed(out, "fill", element, values.zero_of(element))))
    return found


def _in_window(
    out: Writer, view: View, indices: Sequence[ir.Expr], row: Sequence[ir.Expr], span: Span, access: Access
) -> ir.Expr:
    assert view.window
    touched = [(index, index) for index in indices] + [(build.ZERO, build.sub(length, 1)) for length in row]
    conditions = [
        build.op("and", build.op("ge", first, bounds[0]), build.op("lt", last, bounds[1]))
        for (first, last), bounds in zip(touched, view.window, strict=True)
        if bounds
    ]
    site = Site("outside-window", span, view.memory.name, access, len(touched))
    return out.require(site, build.all_of(conditions), _padded(indices, view.memory.extents))[0]


def sliced(
    out: Writer, view: View, written: Sequence[ir.Expr], begin: ir.Expr, end: ir.Expr, span: Span, access: Access
) -> View:
    """A span that is out of bounds comes out empty."""
    leading = _widened(written := (*view.row, *written))
    ordered = [build.op("ge", begin, 0), build.op("le", begin, end), build.op("le", end, view.extents[-1])]
    site = Site("out-of-bounds", span, view.name, access, len(view.extents), is_slice=True)
    valid, _ = out.require(
        site, build.all_of(_inside(leading, view.extents) + ordered), (*written, begin, *view.extents, end)
    )
    length = out.named("length", build.select(valid, build.sub(end, begin), 0))
    *outer, offset = view.absolute([*leading, begin])
    return View(view.name, view.memory, (length,), view.window, (), tuple(outer), out.shared(offset))


def array_item(out: Writer, array: Ref, name: str, written: Sequence[ir.Expr], span: Span, access: Access) -> Ref:
    assert isinstance(array.type, Array)
    extents = [build.const(length) for length in array.type.shape]
    indices = _widened(written)
    site = Site("out-of-bounds", span, name, access, len(extents))
    valid, _ = out.require(site, build.all_of(_inside(indices, extents)), _padded(written, extents))
    return array.part(*indices, when=valid)
