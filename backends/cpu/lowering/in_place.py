"""Speeds up rows that update a buffer in place, where LLVM must assume that any store may change any load."""

from __future__ import annotations

from collections.abc import Set

from krn.backends.cpu.lowering.cost import own_cost
from krn.compiler import build, ir
from krn.compiler.nest.effects import writes_in
from krn.compiler.nest.strides import Stride, Strides
from krn.compiler.traverse import accesses_in, exits_of, without_lines

_MAX_SPECULATED_COST = 8


def without_invariant_loads(body: ir.Block, var: ir.Var, known: Set[ir.Var]) -> tuple[ir.Block, ir.Block]:
    """The loads that can be made once for the row, as of `a[i, k]` along `j`, and the rest of the body.

    Work-items have no order, so each may make its first loads before any other stores.
    """
    written = {access.place.memory for access in accesses_in(body) if not isinstance(access, ir.Load)}
    strides, before, rest = Strides(body, var), list[ir.Statement](), list[ir.Statement]()
    for position, each in enumerate(body):
        if writes_in((each,)) or exits_of((each,)):
            return tuple(before), (*rest, *body[position:])
        is_changed = (
            type(each) is ir.Load and each.place.memory.space == ir.Space.BUFFER and each.place.memory in written
        )
        if is_changed and isinstance(each, ir.Load) and (place := strides.closed(each.place, known - {var})):
            before.append(ir.Load(each.var, place))
        else:
            rest.append(each)
    return tuple(before), tuple(rest)


def with_unconditional_store(body: ir.Block, axes: tuple[ir.Var, ...], var: ir.Var) -> ir.Block:
    """If-conversion, for a processor whose masked stores are slow. The element must be the work-item's own.

    let old = d[i, j];  if via < old { d[i, j] = via; }         d[i, j] = via < old ? via : old;
    """
    *before, branch = without_lines(body) or (None,)
    if not isinstance(branch, ir.If) or branch.otherwise or branch.rare or own_cost(branch.then) > _MAX_SPECULATED_COST:
        return body
    *lets, store = without_lines(branch.then) or (None,)
    if type(store) is not ir.Store or store.place.when != ir.TRUE or not all(type(each) is ir.Let for each in lets):
        return body
    place, first = store.place, tuple(each for each in before if each is not None)
    old = next((each.var for each in first if type(each) is ir.Load and each.place == place), None)
    is_own = set(axes) <= set(place.indices) and Strides(body, var).of(place) == Stride.UNIT
    if old is None or not is_own or place.memory.space != ir.Space.BUFFER or writes_in(first):
        return body
    return (
        *first,
        *branch.then[: branch.then.index(store)],
        ir.Store(place, build.select(branch.condition, store.value, old)),
    )
