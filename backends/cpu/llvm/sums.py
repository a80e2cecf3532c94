"""A thread's binned sum. The loop keeps a vector for each bin, and leaves all else to a function that it seldom calls.

All lanes share the top bin, and an idle lane adds 0. So terms may come in vectors of any width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from krn.backends.cpu.llvm.state import UNIFORM, State
from krn.backends.cpu.llvm.storage import Storage
from krn.backends.cpu.llvm.vectors import Mask, Value, Vectors, constant, scalar_type
from krn.backends.cpu.llvm.writer import Writer
from krn.backends.cpu.lowering.plan import thread_array
from krn.backends.cpu.lowering.reductions import StartSum
from krn.compiler import build, ir, writer
from krn.compiler.binning import ADD_BINS, Binning
from krn.compiler.reductions import bins
from krn.dsl.types import I64, U32, U64

_MAX_TERMS = 64  # in a vector
_COUNT, _LENGTH = ir.Var("count", I64), ir.Var("length", I64)


class ThreadSum:
    def __init__(self, state: State, start: StartSum, run: Callable[[State, ir.Block], None]) -> None:
        """`run` writes the code of a block."""
        out, form, target = state.out, start.form, state.lanes.target
        self._out, self._form = out, form
        self._lanes = Vectors(out, target, 8 * target.vector_bytes // form.type.bits, form.type.bits)
        self._state = State(self._lanes, state.storage, {})
        self._lows = [ir.Var("low", bins.whole_type(form), mutable=True) for _ in range(form.bins)]
        self._scale, self._count = ir.Var("scale", form.type, mutable=True), replace(_COUNT, mutable=True)
        self._state.variation = replace(UNIFORM, varying=frozenset([*self._lows, self._scale]))
        self._words = state.storage.address(ir.Place(start.words, (build.ZERO,)), state.lanes, state.evaluate).base
        self._spilled = out.array(form.bins * target.vector_bytes, 0)
        self._terms = out.array(_MAX_TERMS * form.type.bits // 8, 0)
        self._function = f"settle_{form.type}"
        if self._function not in out.declarations:
            out.declarations[self._function] = self._definition(state.storage.kernel, run)
        self._run([ir.Let(var, build.const(0, var.type)) for var in (*self._lows, self._count)])
        self._run([ir.Let(self._scale, bins.unit(form, build.const(form.bins - 1, U32), inverse=True))])

    def _run(self, block: Sequence[ir.Statement]) -> None:
        for statement in block:
            assert isinstance(statement, ir.Let | ir.Assign)
            self._state.simple(statement)

    def add(self, lanes: Vectors, term: Value, mask: Mask | None) -> None:
        form, state, out = self._form, self._state, self._out
        zeros = lanes.vector(constant(0.0, form.type))
        vector, width = lanes.blend(mask, lanes.type_of(form.type), lanes.vector(term), zeros), self._lanes.width
        pieces = [ir.Var("term", form.type, mutable=True) for _ in range(0, lanes.width, width)]
        state.variation = replace(state.variation, varying=state.variation.varying | set(pieces))
        for number, piece in enumerate(pieces):
            picks = (min(number * width + lane, lanes.width) for lane in range(width))
            state.define(piece, Value(form.type, lanes.shuffle(lanes.type_of(form.type), vector, zeros, picks), None))
        fits = build.all_of(bins.fits(form, piece, self._scale) for piece in pieces)
        is_full = state.evaluate(build.op("gt", self._count, bins.max_count(form) - _MAX_TERMS))
        overflows = self._lanes.any(self._lanes.mask(state.evaluate(build.negate(fits)).text))
        with out.only_if(out.value(f"or i1 {overflows}, {is_full.text}"), rare=True):
            self.settle(pieces)
        steps = writer.Writer()
        for piece in pieces:
            for low, digit in zip(self._lows, bins.anchored_digits(steps, form, piece, self._scale), strict=True):
                steps.emit(ir.Assign(low, build.add(low, digit)))
        self._run([*steps.draft.block, ir.Assign(self._count, build.add(self._count, len(pieces)))])

    def settle(self, pieces: Sequence[ir.Var] = ()) -> None:
        """Empties the lows into the words, and prepares for some terms."""
        state, out, size = self._state, self._out, self._lanes.target.vector_bytes

        def spilled(variables: Sequence[ir.Var], array: str) -> list[str]:
            places = [out.value(f"getelementptr i8, ptr {array}, i64 {size * at}") for at in range(len(variables))]
            for var, place in zip(variables, places, strict=True):
                out.do(f"store {self._lanes.type_of(var.type)} {state.evaluate(var).text}, ptr {place}")
            return places

        spilled(self._lows, self._spilled)
        places = spilled(pieces, self._terms)
        pointers = (("ptr", pointer) for pointer in (self._words, self._spilled, self._terms))
        counts = (("i64", text) for text in (state.evaluate(self._count).text, str(len(pieces) * self._lanes.width)))
        scale = out.call(scalar_type(self._form.type), self._function, *pointers, *counts)
        state.assign(self._scale, Value(self._form.type, scale))
        self._run([ir.Assign(var, build.const(0, var.type)) for var in (*self._lows, self._count)])
        for piece, place in zip(pieces, places, strict=True):
            loaded = out.value(f"load {self._lanes.type_of(piece.type)}, ptr {place}")
            state.assign(piece, Value(piece.type, loaded, None))

    def _definition(self, kernel: ir.Kernel, run: Callable[[State, ir.Block], None]) -> str:
        out, form = Writer(self._out.declarations), self._form
        state = State(Vectors(out, self._lanes.target, 1, 32), Storage(out, kernel), {})
        words = thread_array("words", U64, form.words + 1)
        lows = thread_array("lows", bins.whole_type(form), form.bins, self._lanes.width)
        terms = thread_array("terms", form.type, _MAX_TERMS)
        for memory in (words, lows, terms):
            state.storage.locate(memory, f"%{memory.name}")
        for var in (_COUNT, _LENGTH):
            state.define(var, Value(I64, f"%{var.name}"))
        block, scale = _settling(form, words, lows, terms)
        run(state, block)
        out.do(f"ret {scalar_type(form.type)} {state.evaluate(scale).text}")
        parameters = "ptr noalias %words, ptr noalias %lows, ptr noalias %terms, i64 %count, i64 %length"
        return out.definition(f"define internal {scalar_type(form.type)} @{self._function}({parameters}) noinline")


def _settling(form: Binning, words: ir.Memory, lows: ir.Memory, terms: ir.Memory) -> tuple[ir.Block, ir.Expr]:
    """The statements, and the new scale. The last of the `words` has the top bin, or 0."""
    out, whole, top_place = writer.Writer(), bins.whole_type(form), ir.Place(words, (build.const(form.words),))

    def merge(position: ir.Expr, word: ir.Expr) -> None:
        place = ir.Place(words, (build.cast(position, I64),))
        out.emit(ir.Store(place, build.combined(ADD_BINS, out.load("word", U64, place), out.let("word", word))))

    top = out.let("top", build.op("max", build.cast(out.load("top", U64, top_place), U32), form.bins - 1), True)
    anchors = [build.bitcast(anchor, whole) for anchor in bins.anchors(form)]
    with out.counting(build.const(form.bins)) as below:
        total = out.let("total", build.ZERO, mutable=True)
        excess = out.let("excess", build.mul(build.cast(_COUNT, whole), bins.chosen(below, anchors)))
        with out.counting(lows.extents[1]) as lane:
            low = build.sub(out.load("low", whole, ir.Place(lows, (below, lane))), excess)
            out.emit(ir.Assign(total, build.add(total, build.cast(low, I64))))
        number = out.let("number", build.sub(top, build.cast(below, U32)))
        position = out.let("position", build.op("mod", number, form.bins))
        merge(position, bins.word(form, number, build.op("shr", total, form.low_bits)))
        merge(build.add(position, form.bins), bins.word(form, number, build.op("and", total, (1 << form.low_bits) - 1)))
    largest = out.let("largest", build.const(0, whole), mutable=True)  # as bits, where a NaN is the greatest
    with out.counting(_LENGTH) as at:
        term = out.load("term", form.type, ir.Place(terms, (at,)))
        out.emit(ir.Assign(largest, build.op("max", largest, build.bitcast(build.op("abs", term), whole))))
    with out.when(build.negate(bins.is_finite(build.bitcast(largest, form.type))), rare=True):
        out.emit(ir.Assign(largest, build.const(0, whole)))
        with out.counting(_LENGTH) as at:
            term = out.load("term", form.type, ir.Place(terms, (at,)))
            for slot, is_marked in enumerate(bins.marks(term)):
                out.emit(ir.Store(ir.Place(words, (build.const(slot),), when=is_marked), bins.MARK))
            finite = out.let("finite", build.select(bins.is_finite(term), term, 0.0))
            out.emit(ir.Store(ir.Place(terms, (at,)), finite))
            out.emit(ir.Assign(largest, build.op("max", largest, build.bitcast(build.op("abs", finite), whole))))
    out.emit(ir.Assign(top, build.op("max", top, bins.top_bin(form, build.bitcast(largest, form.type)))))
    out.emit(ir.Store(top_place, build.cast(top, U64)))
    return out.draft.block, bins.unit(form, top, inverse=True)
