"""A thread's binned sum, in a form to which a term is added in a few operations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from krn.compiler import build, ir
from krn.compiler.binning import Binning
from krn.compiler.reductions import bins
from krn.compiler.traverse import rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, Scalar


@dataclass(frozen=True)
class RunningSum:
    """The bins are listed from the top. Each holds `(high << low_bits) + low`, less its anchor's bits for each term."""

    form: Binning
    top: ir.Var
    scale: ir.Var  # the inverse of the top bin's unit
    count: ir.Var  # of the terms since the lows were last emptied
    infinite: ir.Var  # the sum of the terms that are not finite
    lows: tuple[ir.Var, ...]
    highs: tuple[ir.Var, ...]

    @staticmethod
    def of(form: Binning, name: str) -> RunningSum:
        def variable(role: str, type_: Scalar) -> ir.Var:
            return ir.Var(f"{name}_{role}", type_, mutable=True)

        whole = bins.whole_type(form)
        return RunningSum(
            form,
            variable("top", U32),
            variable("scale", form.type),
            variable("count", whole),
            variable("infinite", form.type),
            tuple(variable("low", whole) for _ in range(form.bins)),
            tuple(variable("high", I64) for _ in range(form.bins)),
        )

    @property
    def start(self) -> tuple[ir.Let, ...]:
        top = build.const(self.form.bins - 1, U32)
        zeros = (ir.Let(var, build.const(0, var.type)) for var in (self.count, self.infinite, *self.lows, *self.highs))
        scale = bins.unit(self.form, top, inverse=True)
        return (ir.Let(self.top, top), ir.Let(self.scale, scale), *zeros)

    def added(self, term: ir.Expr) -> ir.Block:
        out, form = Writer(), self.form
        term = out.let("term", term, mutable=True)
        is_full = build.op("eq", self.count, bins.max_count(form))
        with out.when(build.op("or", build.negate(bins.fits(form, term, self.scale)), is_full), rare=True):
            finite = out.let("finite", build.select(bins.is_finite(term), term, 0.0))
            out.emit(
                ir.Assign(self.infinite, build.add(self.infinite, build.sub(term, finite))), ir.Assign(term, finite)
            )
            self._make_room(out, out.let("top", build.op("max", self.top, bins.top_bin(form, finite))))
        for low, digit in zip(self.lows, bins.anchored_digits(out, form, term, self.scale), strict=True):
            out.emit(ir.Assign(low, build.add(low, digit)))
        out.emit(ir.Assign(self.count, build.add(self.count, 1)))
        return out.draft.block

    def _settled(self, out: Writer) -> tuple[list[ir.Expr], list[ir.Expr]]:
        """The highs, and the lows without anchors and within their bits."""
        highs, lows, bits = list[ir.Expr](), list[ir.Expr](), self.form.low_bits
        for high, low, anchor in zip(self.highs, self.lows, bins.anchors(self.form), strict=True):
            plain = out.let("low", build.sub(low, build.mul(self.count, build.bitcast(anchor, low.type))))
            highs.append(out.let("high", build.add(high, build.cast(build.op("shr", plain, bits), I64))))
            lows.append(out.let("low", build.op("and", plain, (1 << bits) - 1)))
        return highs, lows

    def _make_room(self, out: Writer, top: ir.Expr) -> None:
        rise = out.let("rise", build.sub(top, self.top))
        for variables, values in zip((self.highs, self.lows), self._settled(out), strict=True):
            for at, var in enumerate(variables):
                out.emit(ir.Assign(var, bins.chosen(rise, [*values[at::-1], build.const(0, var.type)])))
        out.emit(ir.Assign(self.top, top), ir.Assign(self.scale, bins.unit(self.form, top, inverse=True)))
        out.emit(ir.Assign(self.count, build.const(0, self.count.type)))

    def words(self, out: Writer) -> list[ir.Expr]:
        form, words = self.form, list[ir.Expr]()
        belows = [out.let("below", build.op("mod", build.sub(self.top, at), form.bins)) for at in range(form.bins)]
        for digits in self._settled(out):
            words += (bins.word(form, build.sub(self.top, below), bins.chosen(below, digits)) for below in belows)
        for at, is_marked in enumerate(bins.marks(self.infinite)):
            words[at] = build.select(is_marked, bins.MARK, words[at])
        return words


def with_running_sums(block: ir.Block, sums: Mapping[ir.Memory, RunningSum]) -> ir.Block:
    """Comes after all passes that interleave work-items, since it branches."""

    def added(statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.Reduce) and statement.place.memory in sums:
            return sums[statement.place.memory].added(build.select(statement.place.when, statement.value, 0.0))
        return (statement,)

    return rewrite(block, added) if sums else block
