"""Keeps a `reduce` in registers where all work-items update the same few elements, and helps back ends to run it.

    t[step] += x[i];    becomes    total = total + x[i];    with an `ir.Accumulator` for t[step]

A float sum becomes an `ir.BinnedSum` instead.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from itertools import combinations

from krn.compiler import build, ir
from krn.compiler.binning import ADD_BINS, binning_of
from krn.compiler.linear import expression, linear
from krn.compiler.nest.reduce_stages import with_last_axis
from krn.compiler.reductions.bins import value_of
from krn.compiler.reductions.sites import (
    Indices,
    as_element,
    is_float,
    old_value,
    part_number,
    reductions_in,
    surely_differ,
)
from krn.compiler.traverse import clone, rewrite, subexpressions
from krn.compiler.writer import Writer
from krn.dsl import arithmetic
from krn.dsl.layout import scalars_in
from krn.dsl.types import U64, Scalar

_MAX_ELEMENTS = 16  # of one buffer


def has_few_elements(kernel: ir.Kernel, memory: ir.Memory) -> bool:
    """Whether each update goes to one of a few elements, which are the same in all work-items and surely differ."""
    sites, indices = reductions_in(kernel.body)[memory], Indices(kernel)
    if not all(indices.are_fixed(*site.place.indices) for site in sites):
        return False
    # An accumulator's place lies outside the body, where a back end does not expand math functions.
    nodes = (node for site in sites for index in indices.of(site) for node in subexpressions(index))
    if any(isinstance(own, ir.Op) and own.type.is_float and own.name in (*ir.APPROXIMATE, "mod") for own in nodes):
        return False
    elements = {tuple(map(linear, indices.of(site))): indices.of(site) for site in sites}.values()
    return len(elements) <= _MAX_ELEMENTS and all(surely_differ(*pair) for pair in combinations(elements, 2))


def hold_in_registers(kernel: ir.Kernel, binned: Container[str], partial: Container[str]) -> ir.Kernel:
    """`binned` names the float sums that are held so. Their bits depend on that, so all variants must agree.

    Those that are `partial` too leave their words in a rank's private copy.
    """
    accumulators: dict[Hashable, ir.Accumulator] = {}
    updates: dict[int, ir.Statement] = {}
    buffers = list(kernel.buffers)
    for memory, sites in reductions_in(kernel.body).items():
        op, type_, is_sum = sites[0].op, sites[0].value.type, is_float(sites, "add")
        if not (memory.name in binned if is_sum else has_few_elements(kernel, memory)):
            continue
        indices, words = Indices(kernel), None
        if is_sum and memory.name in partial:
            count = build.const(binning_of(type_, "registers").words * scalars_in(memory.element))
            words = buffers[buffers.index(memory)] = with_last_axis(replace(memory, element=U64), count)
        for site in sites:
            forms = tuple(map(linear, indices.of(site)))
            place = ir.Place(memory, tuple(map(expression, forms)), site.place.path)
            new = _binned_sum(place, type_, words) if is_sum else _plain(place, op, type_)
            updates[id(site.place)] = _update(accumulators.setdefault((memory, forms, place.path), new), site)

    def updated(site: ir.Statement) -> ir.Block:
        return (updates.get(id(site.place), site) if isinstance(site, ir.Reduce) else site,)

    held = (*kernel.accumulators, *accumulators.values())
    return replace(kernel, body=rewrite(kernel.body, updated), buffers=tuple(buffers), accumulators=held)


def _plain(place: ir.Place, op: str, type_: Scalar, count: int = 1) -> ir.Accumulator:
    totals = tuple(ir.Var(place.memory.name, type_, mutable=True) for _ in range(count))
    others = tuple(ir.Var(f"{place.memory.name}_other", type_) for _ in totals)
    merge = tuple(ir.Assign(own, build.combined(op, own, other)) for own, other in zip(totals, others, strict=True))
    identity = (build.const(arithmetic.identity(op, type_), type_),) * count
    return ir.Accumulator((place,), totals, identity, others, merge, op)


def _binned_sum(place: ir.Place, type_: Scalar, words: ir.Memory | None) -> ir.BinnedSum:
    form, terms = binning_of(type_, "registers"), ir.Memory(place.memory.name, ir.Space.BUFFER, type_, (), ())
    plain = _plain(place, ADD_BINS, U64, form.words)
    if words:
        first = part_number(place) * form.words
        places = (ir.Place(words, (*place.indices, build.const(first + at))) for at in range(form.words))
        plain = replace(plain, places=tuple(places))
    return ir.BinnedSum(**vars(plain), form=form, terms=terms)


def _update(accumulator: ir.Accumulator, site: ir.Reduce) -> ir.Statement:
    if isinstance(accumulator, ir.BinnedSum):
        return replace(site, place=ir.Place(accumulator.terms, (), when=site.place.when))
    (total,) = accumulator.totals
    return ir.Assign(total, build.select(site.place.when, build.combined(site.op, total, site.value), total))


# For back ends


def binned_sums_in(kernel: ir.Kernel, block: ir.Block) -> list[ir.BinnedSum]:
    """Those to which the block adds."""
    sums = [own for own in kernel.accumulators if isinstance(own, ir.BinnedSum)]
    reduced = reductions_in(block) if sums else {}
    return [own for own in sums if own.terms in reduced]


def merged(accumulator: ir.Accumulator, totals: Sequence[ir.Var], values: Sequence[ir.Expr]) -> ir.Block:
    """Merges some values into one set of an accumulator's totals."""
    definitions = (ir.Let(other, value) for other, value in zip(accumulator.others, values, strict=True))
    return clone((*definitions, *accumulator.merge), dict(zip(accumulator.totals, totals, strict=True)))


def committed(accumulator: ir.Accumulator, totals: Sequence[ir.Var]) -> ir.Block:
    """Merges totals into their places. An element that nothing changes is not touched, since it may not exist."""
    out, places = Writer(), accumulator.places
    if isinstance(accumulator, ir.BinnedSum) and len(places) == 1:
        return added_to(places[0], value_of(out, accumulator.form, totals), out)
    pairs = zip(totals, accumulator.identity, strict=True)
    changes = build.any_of(build.op("ne", *pair) for pair in pairs) if accumulator.op else ir.TRUE
    with out.when(changes):
        olds = [old_value(out, place, total.type) for total, place in zip(totals, places, strict=True)]
        out.emit(*merged(accumulator, totals, olds), *map(ir.Store, places, map(as_element, places, totals)))
    return out.draft.block


def added_to(place: ir.Place, total: ir.Expr, out: Writer) -> ir.Block:
    """Ends a block with a binned sum's way into its element, which a sum of 0 leaves alone."""
    with out.when(build.op("ne", total, 0.0)):
        new = out.let("new", as_element(place, build.add(old_value(out, place, total.type), total)))
        out.emit(ir.Store(place, one_nan(new)))
    return out.draft.block


def one_nan(value: ir.Expr) -> ir.Expr:
    """Which NaN an operation gives depends on the device and on the order of its operands. A result has NumPy's."""
    bits = build.const(value.type.format.quiet_nan, value.type.word)
    return build.select(build.op("eq", value, value), value, build.bitcast(bits, value.type))
