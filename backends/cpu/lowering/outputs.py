"""Stores that begin on a cache line, and pass the cache by when the output is too large to stay in it."""

from __future__ import annotations

from dataclasses import dataclass

from krn.backends.cpu.target import CACHE_LINE, Target
from krn.compiler import build, ir
from krn.compiler.nest.model import Stage
from krn.compiler.nest.strides import Stride, Strides, weighted
from krn.compiler.passes.flatten import flat_index
from krn.compiler.traverse import MemoryAccess, accesses_in, variables_in
from krn.dsl.layout import size_of
from krn.dsl.types import F64, I64

_STREAMED_BYTES = 32 << 20
_AMD_ROW_BYTES = 4000  # at least, since there a partly stored line among streamed ones stalls for about 400 ns
_DENSE = {Stride.ZERO, Stride.UNIT, Stride.NEAR}


@dataclass(frozen=True)
class Output:
    """A store that every work-item makes, with the lanes side by side."""

    place: ir.Place  # in terms of the kernel's scalars and axes
    address: ir.Var  # of its buffer
    streamed: frozenset[ir.Memory]  # the buffers that are written so, and never read
    streams: ir.Expr  # whether this launch is large enough

    @property
    def per_line(self) -> int:
        return CACHE_LINE // size_of(self.place.memory.element)

    def to_next_line(self) -> ir.Expr:
        """In elements."""
        first = build.op("div", self.address, size_of(self.place.memory.element))
        return build.op("and", build.op("neg", build.add(first, flat_index(self.place))), self.per_line - 1)


def find_output(kernel: ir.Kernel, stage: Stage, strides: Strides, target: Target) -> Output | None:
    known, body = {*kernel.scalars, *(axis.var for axis in stage.axes)}, stage.usual_body
    known |= {kernel.pipeline.turn} if kernel.pipeline else set()
    places = [
        place
        for store in body
        if isinstance(store, ir.Store) and store.place.memory in kernel.buffers
        if strides.of(store.place) == Stride.UNIT and (place := strides.closed(store.place, known))
    ]
    if not places:
        return None
    accesses = [access for access, _ in weighted(body) if isinstance(access, MemoryAccess)]
    read = {access.place.memory for access in accesses_in(body) if not isinstance(access, ir.Store)}
    # A gather waits for the streamed stores before it, which made a transpose three times slower.
    may_stream = target.is_x86 and not kernel.aliased and {strides.of(each.place) for each in accesses} <= _DENSE
    streamed = [place for place in places if place.memory not in read and may_stream]
    written: ir.Expr = build.const(sum(size_of(place.memory.element) for place in streamed), F64)
    for axis in stage.axes:
        written = build.mul(written, build.cast(axis.length, F64))
    if (pipeline := kernel.pipeline) and any(pipeline.turn in variables_in(*place.indices) for place in streamed):
        written = build.mul(written, build.cast(pipeline.turns, F64))
    streams = build.op("ge", written, _STREAMED_BYTES) if streamed else ir.FALSE
    if streamed and target.is_amd:
        (row,) = (axis.length for axis in stage.axes if axis.var is strides.var)
        streams = build.op("and", streams, build.op("ge", row, _AMD_ROW_BYTES // size_of(streamed[0].memory.element)))
    return Output((streamed or places)[0], ir.Var("address", I64), frozenset(each.memory for each in streamed), streams)
