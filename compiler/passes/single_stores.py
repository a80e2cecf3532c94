"""Store sinking: a place that is stored on every path is stored once, at the end.

if c { b[i] = 1; } else { b[i] = 0; }         var b = 0;  if c { b = 1; } else { b = 0; }  b[i] = b;
"""

from __future__ import annotations

from collections.abc import Callable, Set

from krn.compiler import build, ir
from krn.compiler.traverse import accesses_in, exits_of, place_expressions, rewrite, variables_in


def with_single_stores(body: ir.Block, fixed: Set[ir.Var], may_meet: Callable[[ir.Place, ir.Place], bool]) -> ir.Block:
    """For places in buffers that no other access may meet. `fixed` has the variables that the body does not define."""
    accesses = list(accesses_in(body))
    stores = {own.place: own.value.type for own in accesses if isinstance(own, ir.Store)}
    nested = {own.place for own in accesses_in(tuple(s for s in body if not isinstance(s, ir.Store)))}
    values: dict[ir.Place, ir.Var] = {}
    for place, type_ in stores.items():
        if place not in nested or place.memory.space != ir.Space.BUFFER or place.when != ir.TRUE or exits_of(body):
            continue
        others = (own.place for own in accesses if not isinstance(own, ir.Store) or own.place != place)
        is_alone = not any(may_meet(place, other) for other in others)
        if is_alone and variables_in(*place_expressions(place)) <= fixed and _stores(body, place, False, {}):
            values[place] = ir.Var(place.memory.name, type_, mutable=True)
    if not values:
        return body

    def assigned(own: ir.Statement) -> ir.Block:
        return (ir.Assign(values[own.place], own.value) if isinstance(own, ir.Store) and own.place in values else own,)

    starts = (ir.Let(var, build.const(0, var.type)) for var in values.values())
    return (*starts, *rewrite(body, assigned), *map(ir.Store, values, values.values()))


def _stores(block: ir.Block, place: ir.Place, is_stored: bool, exits: dict[ir.Label, bool]) -> bool:
    """Whether all paths that reach the block's end have. `exits` gets the same for the paths that leave it."""
    for own in block:
        if isinstance(own, ir.Exit):
            exits[own.label] = exits.get(own.label, True) and is_stored
            return True
        if isinstance(own, ir.If):
            arms = [_stores(arm, place, is_stored, exits) for arm in (own.then, own.otherwise)]
            is_stored = all(arms)
        elif isinstance(own, ir.Scope):
            is_stored = _stores(own.body, place, is_stored, exits) and exits.get(own.label, True)
        elif isinstance(own, ir.For | ir.Loop):  # it may make no turn, so only its exits count
            _stores(own.body, place, is_stored, exits)
        is_stored |= isinstance(own, ir.Store) and own.place == place
    return is_stored
