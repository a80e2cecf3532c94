"""Moves a thread's part of a row from and to buffers, 16 bytes at a time where the launch's addresses allow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from krn.backends.cfamily.entry import ALIGNED
from krn.backends.cfamily.lowering.addresses import Addresses
from krn.backends.cfamily.lowering.vectors import Access, Vectors
from krn.compiler import build, ir
from krn.compiler.traverse import map_place, substitute
from krn.dsl.types import Scalar


def in_buffer(place: ir.Place) -> list[ir.Expr]:
    """Tests of the indices of a stream's element. Any element of a buffer may be loaded, needed or not."""
    pairs = zip(place.indices, place.memory.extents, strict=True)
    return [build.op("inside", index, extent) for index, extent in pairs]


def load_row(
    source: ir.Place,
    positions: Sequence[Mapping[ir.Var, ir.Expr]],
    targets: Sequence[ir.Place],
    vectors: Vectors,
    masked: bool,
) -> ir.Block:
    """Copies a stream's elements at adjacent positions. With `masked`, one that the buffer lacks gives zero."""
    type_ = targets[0].memory.element
    assert isinstance(type_, Scalar)
    places = [map_place(source, lambda index, at=at: substitute(index, at)) for at in positions]  # type: ignore[misc]
    exists = [build.all_of(in_buffer(place) if masked else ()) for place in places]
    single: list[ir.Statement] = []
    for place, when, target in zip(places, exists, targets, strict=True):
        single += ir.Load(var := ir.Var("element", type_), replace(place, when=when)), ir.Store(target, var)
    line = [Access(place, Addresses().of(place), ir.Var("element", type_), {ir.TRUE: None}) for place in places]
    loads = [statement for block in vectors.loads(line).values() for statement in block]
    if not vectors.joined:
        return tuple(single)
    wide = (*loads, *(ir.Store(target, access.value) for target, access in zip(targets, line, strict=True)))
    return (ir.If(build.all_of([ALIGNED, *vectors.conditions, exists[0], exists[-1]]), wide, tuple(single)),)


class WideStores(Vectors):
    """Each wide store tests the alignment itself, so that one copy of the stages serves all launches."""

    def loads(self, line: Sequence[Access]) -> dict[Access, ir.Block]:
        return Vectors({}, (), self.any_of).loads(line)

    def chosen(self, whole: ir.Expr, wide: ir.Block, single: ir.Block, is_all_or_none: bool) -> ir.If:
        aligned = build.all_of([ALIGNED, *self.conditions])
        if is_all_or_none:
            return ir.If(whole, (ir.If(aligned, wide, single),))
        return ir.If(build.op("and", aligned, whole), wide, single)
