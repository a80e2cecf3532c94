"""Adds a float `reduce` up in a workspace with wider elements, between a stage that clears and one that commits it.

The elements are binned sums, which any order leaves the same, or else wider floats, which keep a sum accurate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from krn.compiler import build, ir
from krn.compiler.binning import ADD_BINS, Binning
from krn.compiler.lowering.values import scalar_paths
from krn.compiler.nest.model import Axis, Stage, Temporary, temporary
from krn.compiler.nest.reduce_stages import ReduceStage, with_last_axis, writers_of
from krn.compiler.reductions import bins
from krn.compiler.reductions.accumulators import added_to
from krn.compiler.reductions.sites import Indices, part_number, reductions_in
from krn.compiler.traverse import rewrite
from krn.compiler.writer import Writer
from krn.dsl.layout import scalars_in
from krn.dsl.types import F32, I64, U64, Scalar


def _axis(name: str, length: ir.Expr) -> Axis:
    return Axis(ir.Var(name, I64), build.ZERO, length, (build.ZERO, length))


class Shadow:
    """Has an element for each of a buffer's, but for the axes on which all updates have one fixed index."""

    def __init__(self, kernel: ir.Kernel, buffer: ir.Memory) -> None:
        indices = Indices(kernel)
        columns = zip(*map(indices.of, reductions_in(kernel.body)[buffer]), strict=True)
        self._buffer, self._fixed = buffer, {}
        for at, column in enumerate(columns):
            if len({*column}) == 1 and indices.are_fixed(*column):
                self._fixed[at] = column[0]
        self.extents = self.moving(buffer.extents)

    def moving(self, values: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return tuple(value for at, value in enumerate(values) if at not in self._fixed)

    def stages(
        self, type_: Scalar, words: int, value: Callable[[Writer, list[ir.Var]], ir.Expr], is_used: ir.Expr = ir.TRUE
    ) -> tuple[Stage, Temporary, Stage]:
        """The workspace, with `words` scalars for each of the buffer's, and the stages around its updates."""
        name, lengths = self._buffer.name, (build.select(is_used, extent, 0) for extent in self.extents)
        axes = tuple(_axis(f"{name}.{at}", length) for at, length in enumerate(lengths))
        paths, moving = list(scalar_paths(self._buffer.element)), iter(axes)
        count = words * len(paths)
        memory, out = temporary(name, type_, (*axes, _axis("word", build.const(count)))), Writer()
        places = [ir.Place(memory, (*(axis.var for axis in axes), build.const(word))) for word in range(count)]
        indices = tuple(self._fixed.get(at) or next(moving).var for at in range(len(self._buffer.extents)))
        for first, path in zip(range(0, count, words), paths, strict=True):
            total = value(out, [out.load("word", type_, place) for place in places[first : first + words]])
            added_to(ir.Place(self._buffer, indices, path), total, out)
        clear = Stage(f"{name}.clear", axes, tuple(ir.Store(place, build.const(0, type_)) for place in places))
        return clear, memory, Stage(f"{name}.commit", axes, out.draft.block)


def in_f32(kernel: ir.Kernel, buffer: ir.Memory) -> ir.Kernel:
    """For a sum of halves that the body or several folds add to. In bf16 itself, adding ones would stop at 256."""
    shadow = Shadow(kernel, buffer)
    clear, totals, commit = shadow.stages(F32, 1, lambda _, words: words[0])

    def redirected(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Reduce) or update.place.memory is not buffer:
            return (update,)
        indices = (*shadow.moving(update.place.indices), build.ZERO)
        return (replace(update, place=ir.Place(totals, indices, when=update.place.when)),)

    # `widen` may put stages with the usual names between these.
    early = replace(clear, name=f"{buffer.name}.zero")
    late = ReduceStage(f"{buffer.name}.round", commit.axes, commit.body, follows_body=True)
    if buffer in writers_of(kernel.stages):
        folds = (replace(stage, body=rewrite(stage.body, redirected)) for stage in kernel.stages)
        return replace(kernel, stages=(early, *folds, late))
    return replace(kernel, body=rewrite(kernel.body, redirected), stages=(*kernel.stages, early, late))


def in_bins(kernel: ir.Kernel, buffer: ir.Memory, form: Binning, *, is_partial: bool) -> ir.Kernel:
    """A rank's private copy already has words for elements."""
    shadow = Shadow(kernel, buffer)
    if is_partial:
        words = with_last_axis(replace(buffer, element=U64), build.const(form.words * scalars_in(buffer.element)))
        kernel = replace(kernel, buffers=tuple(words if own is buffer else own for own in kernel.buffers))
    else:
        clear, words, commit = shadow.stages(U64, form.words, lambda out, own: bins.value_of(out, form, own))
        late = ReduceStage(commit.name, commit.axes, commit.body, follows_body=True)
        kernel = replace(kernel, stages=(*kernel.stages, clear, late))

    def binned(update: ir.Statement) -> ir.Block:
        if not isinstance(update, ir.Reduce) or update.place.memory is not buffer:
            return (update,)
        out, place = Writer(), update.place
        indices = place.indices if is_partial else shadow.moving(place.indices)
        for position, word in bins.words_of_term(out, form, update.value):
            at = build.add(position, part_number(place) * form.words)
            out.emit(ir.Reduce(ADD_BINS, ir.Place(words, (*indices, at), when=place.when), word))
        return out.draft.block

    return replace(kernel, body=rewrite(kernel.body, binned))
