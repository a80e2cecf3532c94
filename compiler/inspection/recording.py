"""Makes a kernel of one level's touches. It fills each accessor's set and summary, which `ghosts` describes.

It cannot fault, and it always ends: it gives up on a very long loop, which the kernel may only leave by a fault.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from krn.compiler import arguments, build, ghosts, ir
from krn.compiler.borders import bordered_index
from krn.compiler.inspection.slicing import sliced, with_ranges
from krn.compiler.inspection.touches import Touch
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.lowering.services import word, words
from krn.compiler.passes.ghost_access import hashed, is_near, page_and_bit
from krn.compiler.passes.simplify import simplify_block
from krn.compiler.signature import AccessorParameter, Signature, ValueParameter, Variant
from krn.compiler.traverse import accesses_in, replace_memories, rewrite
from krn.compiler.writer import Writer
from krn.dsl.types import I64, U32, U64

_MAX_LAPS = 1 << 14  # of all of a work-item's `while` loops
_MAX_TRIPS = 1 << 26  # of one `for`


def inspector(
    kernel: ir.Kernel, signature: Signature, body: ir.Block, axes: Mapping[str, int]
) -> tuple[ir.Kernel, Signature]:
    """`axes` has the accessors to list, each with how many of its axes number its rows."""
    lists = {name: _List(name, count) for name, count in axes.items()}

    def by_rows(touch: ir.Statement) -> ir.Block:
        if not isinstance(touch, Touch):
            return (touch,)
        indices = touch.place.indices[: axes[touch.place.memory.name]]
        return (replace(touch, place=replace(touch.place, indices=indices)),)

    def recorded(touch: ir.Statement) -> ir.Block:
        return lists[touch.place.memory.name].record(touch) if isinstance(touch, Touch) else (touch,)

    body = sliced(with_ranges(rewrite(body, by_rows)), lambda _: True)
    loaded = {access.place.memory for access in accesses_in(body) if isinstance(access, ir.Load)}
    body = simplify_block(rewrite(_bounded(body, next(iter(lists.values())).note(ghosts.GAVE_UP)), recorded))
    inputs = {memory: replace(memory, writable=False) for memory in kernel.buffers if memory in loaded}
    names, symbols = {memory.name for memory in inputs}, [var for own in lists.values() for var in own.symbols]
    parameters = [
        own if isinstance(own, ValueParameter) else _as_input(own)
        for own in signature.parameters
        if isinstance(own, ValueParameter) or own.name in names
    ]
    signature = replace(
        signature,
        name=f"{signature.name}_inspector",
        parameters=(*parameters, *(output for own in lists.values() for output in own.parameters(signature))),
        symbols=(*signature.symbols, *(var.name for var in symbols)),
        local_arrays=(),
        prints=(),
    )
    block = arguments.block_of(signature, Variant())
    passed = {name for name, _ in block.fields}
    kernel = replace(
        kernel,
        name=signature.name,
        block=block,
        scalars=(*(var for var in kernel.scalars if var.name in passed), *symbols),
        sizes=(*(var for var in kernel.sizes if var.name in passed), *symbols),
        buffers=(*inputs, *(memory for own in lists.values() for memory in (own.pages, own.summary))),
        body=body,
        locals=(),
        accumulators=(),
    )
    return replace_memories(kernel, inputs), signature


def _as_input(accessor: AccessorParameter) -> AccessorParameter:
    return replace(accessor, mode="read", reduce_op=None, identity=None, window_inputs=(), binning=None, cuts=())


def _bounded(body: ir.Block, give_up: ir.Statement) -> ir.Block:
    laps, done = ir.Var("laps", U32, mutable=True), ir.Label("given_up")

    def bounded(loop: ir.Statement) -> ir.Block:
        if isinstance(loop, ir.Loop):
            count = (
                ir.Assign(laps, build.add(laps, 1)),
                ir.If(build.op("gt", laps, _MAX_LAPS), (give_up, ir.Exit(done))),
            )
            return (ir.Loop((*count, *loop.body), always_ends=True),)
        if isinstance(loop, ir.For) and build.integer_value(build.length(loop)) is None:
            trips = build.sub(build.op("max", loop.end, loop.begin), loop.begin)
            return (ir.If(build.op("inside", build.cast(trips, I64), _MAX_TRIPS), (loop,), (give_up,)),)
        return (loop,)

    return ir.Let(laps, build.const(0, U32)), ir.Scope(done, rewrite(body, bounded))


class _List:
    def __init__(self, name: str, axes: int) -> None:
        self._home, self._slots = (
            [ir.Var(own, I64) for own in ghosts.home(name, axes)],
            ir.Var(ghosts.slots(name), I64),
        )
        self.symbols = (*self._home, self._slots)
        self.pages = ir.Memory(
            ghosts.pages(name), ir.Space.BUFFER, U64, (build.add(self._slots, ghosts.PROBES),), (build.ONE,)
        )
        self.summary = words(ghosts.summary(name), I64, 2 * axes + 1)

    def parameters(self, signature: Signature) -> list[AccessorParameter]:
        pages, summary = (tuple(map(formula_of, own.extents)) for own in (self.pages, self.summary))
        return [
            AccessorParameter(self.pages.name, "atomic", U64, pages, (), None, None, (), signature.span),
            AccessorParameter(self.summary.name, "reduce", I64, summary, (), "max", I64.lowest, (), signature.span),
        ]

    def note(self, outcome: int) -> ir.Statement:
        return ir.Reduce("max", word(self.summary, len(self._home)), build.const(outcome))

    def record(self, touch: Touch) -> ir.Block:
        out, memory, when, indices = Writer(), touch.place.memory, touch.place.when, []
        for axis, index in enumerate(touch.place.indices):
            if memory.borders:
                index, _ = bordered_index(out, memory.borders[axis], out.shared(index), memory.extents[axis])
            indices.append(out.named("index", index))
        length, extents = touch.value, memory.extents[: len(indices)]
        if is_range := length != build.ONE:
            end = build.op("min", build.add(build.op("min", indices[-1], extents[-1]), length), extents[-1])
            indices[-1] = out.let("begin", build.op("max", indices[-1], 0))
            length = out.let("length", build.sub(build.op("max", end, indices[-1]), indices[-1]))
            when = build.op("and", when, build.op("gt", length, 0))
        lasts = [*indices[:-1], build.add(indices[-1], build.sub(length, 1))]
        with out.when(
            build.all_of([when, *(build.op("inside", *pair) for pair in zip(indices, extents, strict=True))])
        ):
            for axis, (first, last) in enumerate(zip(indices, lasts, strict=True)):
                out.emit(ir.Reduce("max", word(self.summary, 2 * axis), build.op("neg", first)))
                out.emit(ir.Reduce("max", word(self.summary, 2 * axis + 1), build.add(last, 1)))
            with out.when(build.negate(build.op("and", is_near(indices, self._home), is_near(lasts, self._home)))):
                row = out.let("row", build.row_major(indices, extents))
                if is_range:
                    self._insert_range(out, row, build.add(row, length))
                else:
                    self._insert(out, *page_and_bit(row))
        return out.draft.block

    def _insert_range(self, out: Writer, begin: ir.Expr, end: ir.Expr) -> None:
        first = out.let("first_page", build.op("shr", begin, ghosts.PAGE_SHIFT))
        with out.counting(build.sub(build.parts(end, ghosts.PAGE_ROWS), first)) as turn:
            start = out.let("start", build.mul(page := build.add(first, turn), ghosts.PAGE_ROWS))
            low, high = (build.clamp(build.sub(own, start), 0, build.const(ghosts.PAGE_ROWS)) for own in (begin, end))
            bits = build.sub(*(build.op("shl", build.const(1, U64), own) for own in (high, low)))
            self._insert(out, build.cast(page, U32), build.cast(bits, U32))

    def _insert(self, out: Writer, page: ir.Expr, bits: ir.Expr) -> None:
        key = out.let("key", build.add(build.cast(page, U64), 1))
        new = out.let("new", build.op("or", build.op("shl", key, 32), build.cast(bits, U64)))
        first = out.let("slot", hashed(build.mul(page, ghosts.MULTIPLIER), self._slots))

        def is_same_page(old: ir.Expr) -> ir.Expr:
            return build.op("eq", build.op("shr", old, 32), key)

        def lacks_bits(old: ir.Expr) -> ir.Expr:
            return build.op("ne", build.op("or", old, new), old)

        seen = out.load("seen", U64, ir.Place(self.pages, (first,)))  # most rows are touched many times
        with out.when(build.op("or", build.negate(is_same_page(seen)), lacks_bits(seen))):
            probe = out.let("probe", build.ZERO, mutable=True)
            with out.repeating(always_ends=True) as done:
                place = ir.Place(self.pages, (build.add(first, probe),))
                old = out.atomic("cas", U64, place, build.const(0, U64), new)
                with out.when(build.op("or", build.op("eq", old, 0), is_same_page(old))):
                    out.atomic("or", U64, replace(place, when=build.op("and", is_same_page(old), lacks_bits(old))), new)
                    out.emit(done)
                out.emit(ir.Assign(probe, build.add(probe, 1)))
                out.emit(ir.If(build.op("eq", probe, ghosts.PROBES), (self.note(ghosts.SET_IS_FULL), done)))
