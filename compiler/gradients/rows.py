"""Finds the arrays of which each turn of a loop writes a row or a few, such as `history[t]`. None is saved whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from krn.compiler import ir
from krn.compiler.formula import Formula, names_in, substituted
from krn.compiler.gradients.draft import Draft, formulas_of
from krn.compiler.instance import Instance
from krn.compiler.linear import Definitions, Linear, expression
from krn.compiler.lowering.kernel import formula_of
from krn.compiler.program import host
from krn.compiler.program.facts import Facts
from krn.compiler.program.lifetimes import buffers_of
from krn.compiler.traverse import accesses_in, walk

_MAX_ROWS = 8  # of one turn, which are saved one by one
_FAR = 1 << 40  # no row is, so sums of integers that lead to one do not wrap
Reach: TypeAlias = "tuple[Formula | None, Formula | None]"  # the least and the greatest index, where they are known


@dataclass(frozen=True)
class Row:
    axis: int
    index: Formula  # of the loop's variable, and of names that the loop leaves alone
    count: int  # of the rows from there on
    direction: int  # 1 or -1 if each turn has new rows, beyond those of the turn before; else 0

    @property
    def indices(self) -> list[Formula]:
        return [self.index, *(_plus(self.index, offset) for offset in range(1, self.count))]


@dataclass(frozen=True)
class _Touch:
    is_store: bool
    is_load: bool
    reaches: tuple[Reach, ...]


def rows_in(draft: Draft, loop: host.For) -> dict[str, Row]:
    statements, changing = list(host.walk(loop.body)), draft.writes(loop.body)
    launches = [own for own in statements if isinstance(own, host.Launch)]
    others = {name for own in statements if not isinstance(own, host.Launch) for name in buffers_of(own)}
    found = {}
    for buffer in sorted(changing & draft.dims.keys() - others):
        stores = [own for launch in launches for own in _touches(draft, launch, buffer) if own.is_store]
        for axis in range(len(draft.dims[buffer]) if stores else 0):
            row = _row(loop, axis, [end for own in stores for end in own.reaches[axis]])
            if row and changing.isdisjoint(names_in(row.index)):
                found[buffer] = row
                break
    return found


def _row(loop: host.For, axis: int, ends: list[Formula | None]) -> Row | None:
    forms = {own: Facts({}).form(own, may_wrap=True) for own in ends if own is not None}
    if None in ends or any(own.terms != next(iter(forms.values())).terms for own in forms.values()):
        return None
    index, last = (pick(forms, key=lambda own: forms[own].constant) for pick in (min, max))
    form, count = forms[index], forms[last].constant - forms[index].constant + 1
    if loop.name not in names_in(index) or count > _MAX_ROWS:
        return None
    if not isinstance(loop.step, int) or loop.name in names_in(*form.without(loop.name).terms):
        return Row(axis, index, count, 0)
    change = form.coefficient(loop.name) * loop.step
    return Row(axis, index, count, (change >= count) - (change <= -count))


def launches_on(block: host.Block, buffer: str) -> list[host.Launch]:
    return [own for own in host.walk(block) if isinstance(own, host.Launch) and buffer in buffers_of(own)]


def early_readers(draft: Draft, loop: host.For, buffer: str, row: Row) -> Iterator[host.Launch]:
    """The launches that may load an element which the loop has yet to store for the last time."""
    last = max(at for at, node in enumerate(loop.body) if buffer in draft.writes((node,)))
    for at, node in enumerate(loop.body):
        for launch in launches_on((node,), buffer):
            for touch in (own for own in _touches(draft, launch, buffer) if own.is_load):
                end = touch.reaches[row.axis][row.direction > 0]
                op = ("g", "l")[row.direction > 0] + ("e" if at > last else "t")
                limit = row.indices[-1 if (row.direction > 0) == (at > last) else 0]
                if end is None or not _always(loop, (op, end, limit)):
                    yield launch
                    break


def _always(loop: host.For, condition: Formula) -> bool:
    facts = Facts(dict.fromkeys(names_in(condition, *formulas_of(loop)), (-_FAR, _FAR)))
    return facts.in_loop(loop.name, loop.begin, loop.end, loop.step).simplified(condition) == 1


def _touches(draft: Draft, launch: host.Launch, buffer: str) -> Iterator[_Touch]:
    """In the buffer's own indices, and the host's names."""
    scalars = dict(launch.scalars)
    for operand in (own for own in launch.operands if own.buffer == buffer):
        for touch in _touches_of(
            draft.stages[launch.kernel].instance, operand.accessor, bool(draft.stages[launch.kernel].ruled)
        ):
            inner, reaches = iter(touch.reaches), list["Reach"]()
            for own in draft.region(operand).axes:
                if own.end is None:
                    reaches.append((own.begin, own.begin))
                    continue
                low, high = (None, None) if operand.is_reshaped else next(inner)
                ends = (own.begin, low), (("sub", own.end, 1), high)
                low, high = (
                    outer if end is None else _plus(own.begin, substituted(end, scalars)) for outer, end in ends
                )
                reaches.append((low, high))
            yield _Touch(touch.is_store, touch.is_load, tuple(reaches))


def _plus(begin: Formula, offset: Formula) -> Formula:
    return offset if begin == 0 else ("typed", "add", "i64", begin, offset)


@lru_cache(maxsize=256)
def _touches_of(instance: Instance, name: str, is_opaque: bool) -> tuple[_Touch, ...]:
    """In the kernel's scalars."""
    kernel, accessor = instance.prepared, next(own for own in instance.signature.accessors if own.name == name)
    if is_opaque:
        return (_Touch(accessor.mode != "read", accessor.mode != "write", ((None, None),) * len(accessor.dims)),)
    definitions = Definitions(kernel.body, kernel.scalars)
    ranges: dict[ir.Expr, tuple[ir.Expr, ir.Expr]] = {own.var: (own.begin, own.end) for own in kernel.axes}
    ranges |= {own.var: (own.begin, own.end) for own in walk(kernel.body) if isinstance(own, ir.For)}

    def extreme(form: Linear[ir.Expr], sign: int) -> Formula | None:
        for term, factor in form.terms.items():
            if term in ranges:
                is_last = factor * sign > 0
                return extreme(form.without(term) + (definitions.form(ranges[term][is_last]) - is_last) * factor, sign)
        return formula_of(expression(form)) if definitions.is_fixed(*form.terms) else None

    def reach(place: ir.Place, axis: int) -> Reach:
        if place.memory.borders and place.memory.borders[axis] != "zero":
            return None, None
        return extreme(form := definitions.form(place.indices[axis]), -1), extreme(form, 1)

    return tuple(
        _Touch(
            not isinstance(own, ir.Load),
            type(own) is not ir.Store,
            tuple(reach(own.place, axis) for axis in range(len(accessor.dims))),
        )
        for own in accesses_in(kernel.body)
        if own.place.memory.space == ir.Space.BUFFER and own.place.memory.name == name
    )
