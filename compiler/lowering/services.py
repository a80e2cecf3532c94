"""Stacks and `print` as plain atomics and stores. `krn.compiler.records` describes the words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from krn.compiler import arguments, build, ir, records
from krn.compiler.lowering import values
from krn.compiler.lowering.values import Path, Ref, Stored
from krn.compiler.lowering.views import View
from krn.compiler.signature import Site
from krn.compiler.writer import Writer
from krn.dsl.layout import scalars_in
from krn.dsl.source import Span
from krn.dsl.types import F64, I64, U64, Scalar


def words(name: str, type_: Scalar, count: int) -> ir.Memory:
    return ir.Memory(name, ir.Space.BUFFER, type_, (build.const(count),), (build.ONE,))


def word(memory: ir.Memory, index: int, when: ir.Expr = ir.TRUE) -> ir.Place:
    return ir.Place(memory, (build.const(index),), when=when)


@dataclass(frozen=True)
class Stack:
    slots: ir.Memory
    counters: ir.Memory

    def _reserve(self, out: Writer, count: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The first slot, and whether they all fit. A request that can never fit leaves the cursor alone."""
        capacity = self.slots.extents[0]
        wanted = build.op("gt", count, 0)
        possible = wanted if count == build.ONE else build.op("and", wanted, build.op("le", count, capacity))
        first = out.atomic("add", I64, word(self.counters, records.STACK_CURSOR, possible), count)
        fits = out.let("fits", build.op("and", possible, build.op("le", build.add(first, count), capacity)))
        with out.when(build.op("and", wanted, build.negate(fits)), rare=True):
            out.atomic("min", I64, word(self.counters, records.STACK_REFUSED_AT, possible), first)
            out.atomic("add", I64, word(self.counters, records.STACK_DROPPED), count)
        return first, fits

    def _slot(self, out: Writer, index: ir.Expr) -> Ref:
        return Ref(Stored(out, self.slots, (index,)), self.slots.element)

    def push(self, out: Writer, value: Ref) -> ir.Expr:
        first, fits = self._reserve(out, build.ONE)
        with out.when(fits):
            values.assign(out, self._slot(out, first), value)
        return fits

    def require_room(self, out: Writer, fitted: ir.Expr, span: Span) -> None:
        out.require(Site("stack-full", span, self.slots.name, "write"), fitted, self.slots.extents)

    def alloc(self, out: Writer, count: ir.Expr) -> View:
        first, fits = self._reserve(out, count)
        length = out.named("length", build.select(fits, count, 0))
        zero = values.zero_of(self.slots.element)
        with out.counting(length) as index:
            slot = self._slot(out, build.add(first, index))
            values.each_scalar(out, slot.type, lambda path: slot.write(path, zero(path)))
        return View(self.slots.name, self.slots, (length,), offset=first)


PRINT_LOG = words(arguments.PRINTS, U64, records.PRINT_WORDS)


def print_line(out: Writer, header: Sequence[ir.Expr], items: Sequence[Ref]) -> None:
    """`header` is the launch id, the work-item's number and the print's number."""
    length = records.PRINT_LINE_HEADER + sum(scalars_in(item.type) for item in items)
    used = out.atomic("add", U64, word(PRINT_LOG, records.PRINT_USED), build.const(length, U64))
    fits = out.let("fits", build.op("le", used, max(0, records.PRINT_WORDS - records.PRINT_LINES - length)))
    with out.when(build.negate(fits), rare=True):
        out.atomic("add", U64, word(PRINT_LOG, records.PRINT_LOST), build.const(1, U64))
    with out.when(fits):
        cursor = out.let("cursor", build.add(build.cast(used, I64), records.PRINT_LINES), mutable=True)

        def append(value: ir.Expr) -> None:
            bits = build.bitcast(build.cast(value, F64), U64) if value.type.is_float else build.cast(value, U64)
            out.emit(ir.Store(ir.Place(PRINT_LOG, (cursor,)), bits), ir.Assign(cursor, build.add(cursor, 1)))

        for value in (build.const(length), *header):
            append(value)
        for item in items:

            def append_scalar(path: Path, item: Ref = item) -> None:
                append(item.read(path))

            values.each_scalar(out, item.type, append_scalar)
