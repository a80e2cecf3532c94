"""A thread's binned sum, in a form to which a term is added in a few operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from krn.compiler import build, ir
from krn.compiler.binning import Binning
from krn.compiler.reductions import bins
from krn.compiler.traverse import blocks_of, map_blocks
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, Scalar

_MAX_WAITING = 16  # terms, each of which takes a register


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

    def added(self, terms: Sequence[ir.Var]) -> ir.Block:
        """One test, and one rare path, serve all the terms. That path sets those that are not finite to 0."""
        out, form = Writer(), self.form
        fit = build.all_of(bins.fits(form, term, self.scale) for term in terms)
        is_full = build.op("gt", self.count, bins.max_count(form) - len(terms))
        with out.when(build.op("or", build.negate(fit), is_full), rare=True):
            for term in terms:
                finite = out.let("finite", build.select(bins.is_finite(term), term, 0.0))
                out.emit(ir.Assign(self.infinite, build.add(self.infinite, build.sub(term, finite))))
                out.emit(ir.Assign(term, finite))
            tops = [self.top, *(bins.top_bin(form, term) for term in terms)]
            self._make_room(out, out.let("top", reduce(partial(build.op, "max"), tops)))
        digits = [bins.anchored_digits(out, form, term, self.scale) for term in terms]
        for low, *own in zip(self.lows, *digits, strict=True):
            out.emit(ir.Assign(low, build.total([low, *own])))
        out.emit(ir.Assign(self.count, build.add(self.count, len(terms))))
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
    """Comes after all passes that interleave work-items, since it branches. Terms wait until straight code ends."""
    if not sums:
        return block
    out, waiting = Writer(), defaultdict[ir.Memory, list[ir.Var]](list)

    def add_waiting() -> None:
        out.emit(*(statement for memory, terms in waiting.items() for statement in sums[memory].added(terms)))
        waiting.clear()

    for statement in block:
        if isinstance(statement, ir.Reduce) and statement.place.memory in sums:
            term = build.select(statement.place.when, statement.value, 0.0)
            waiting[statement.place.memory].append(out.let("term", term, mutable=True))
            if sum(map(len, waiting.values())) >= _MAX_WAITING:
                add_waiting()
            continue
        if blocks_of(statement) or isinstance(statement, ir.Exit):
            add_waiting()
        out.emit(map_blocks(statement, lambda inner: with_running_sums(inner, sums)))
    add_waiting()
    return out.draft.block
